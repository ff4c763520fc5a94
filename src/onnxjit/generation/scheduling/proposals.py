"""Guesses a text's next tokens from an earlier place where it ended in the same way."""

from __future__ import annotations

_ORDERS = 4, 2, 1
"""The lengths of the n-grams that are looked up, the longest first."""

_PRIORS = 0.0, 0.15, 0.35, 0.5, 0.65, 0.85, 0.95
"""How often a match goes on, by its class, until the text has shown its own rates."""

_CLASSES = 0, 1, 2, 3, *[4] * 3, *[5] * 9, 6
"""The class of a match by its length. Longer ones count as the last."""

_LONGEST = len(_CLASSES) - 1
_LEARNING_RATE = 0.05


class Proposer:
    """Each guess is compared with the token that came, whether or not it was proposed. So it knows
    how far to trust a match without spending a row on it. Its cost for a token is constant."""

    def __init__(self, tokens: list[int]) -> None:
        """The list is the text's own, and grows."""
        self._tokens, self._seen = tokens, len(tokens)
        self._places: dict[tuple[int, ...], int] = {}
        """Where the tokens start that followed each n-gram last."""
        for order in _ORDERS:
            grams = zip(*(tokens[i:] for i in range(order)), strict=False)
            self._places.update(zip(grams, range(order, len(tokens)), strict=False))
        self._rates = list(_PRIORS)
        self._source = self._length = 0
        """So many tokens before `_source` are the same as the last ones."""
        self._look_up()

    def update(self) -> float:
        """Takes in the tokens that have come, and returns the chance that its guess is right."""
        tokens, rates = self._tokens, self._rates
        while self._seen < len(tokens):
            if length := self._length:
                is_right, kind = tokens[self._source] == tokens[self._seen], _CLASSES[length]
                rates[kind] += (is_right - rates[kind]) * _LEARNING_RATE
                self._length = min(length + 1, _LONGEST) if is_right else 0
                self._source += 1
            self._seen += 1
            self._look_up()
        return rates[_CLASSES[self._length]]

    def _look_up(self) -> None:
        tokens, end, places = self._tokens, self._seen, self._places
        for order in _ORDERS:
            if order <= end:
                gram = tuple(tokens[end - order : end])
                if order > self._length and (source := places.get(gram)):
                    length, most = order, min(source, _LONGEST)
                    while length < most and tokens[source - length - 1] == tokens[end - length - 1]:
                        length += 1
                    self._source, self._length = source, length
                places[gram] = end

    def chances(self, least: float, most: int) -> list[float]:
        """The chance that each proposed token is accepted, for as long as it is above `least`."""
        chances: list[float] = []
        chance, length = 1.0, self._length
        while len(chances) < most:
            if (chance := chance * self._rates[_CLASSES[length]]) <= least:
                break
            chances.append(chance)
            length = min(length + 1, _LONGEST)
        return chances

    def proposal(self, count: int) -> list[int]:
        """A match that runs into the end of the text repeats itself."""
        tokens = self._tokens[self._source : self._source + count]
        return (tokens * count)[:count]
