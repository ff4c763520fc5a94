"""Frozen dataclasses that are quick to define, for the modules that a start imports many of.

`dataclass(frozen=True)` compiles six methods for each class, which was half of our import time.
These share theirs.
"""

from __future__ import annotations

import dataclasses
import operator
from collections.abc import Callable
from typing import Any, NoReturn, TypeVar, dataclass_transform

_Class = TypeVar("_Class", bound=type)


@dataclass_transform(frozen_default=True)
def frozen(*, eq: bool = True, kw_only: bool = False) -> Callable[[_Class], _Class]:
    """The class decorator. Fields may have defaults, but no factories."""

    def decorate(cls: Any) -> Any:
        cls.__doc__ = cls.__doc__ or cls.__name__  # or one is worked out from its signature
        dataclasses.dataclass(cls, init=False, repr=False, eq=False, kw_only=kw_only)
        fields = dataclasses.fields(cls)
        cls.__init__ = _initializer(fields)
        cls.__setattr__ = cls.__delattr__ = _refuse
        if "__repr__" not in vars(cls):
            cls.__repr__ = _shown
        if eq:
            values = operator.attrgetter(*(field.name for field in fields))
            cls.__eq__ = lambda a, b: (
                values(a) == values(b) if type(a) is type(b) else NotImplemented
            )
            cls.__hash__ = lambda a: hash(values(a))
        return cls

    return decorate


def _initializer(fields: tuple[dataclasses.Field[Any], ...]) -> Callable[..., None]:
    names = {field.name for field in fields}
    ordered = [field.name for field in fields if not field.kw_only]
    defaults = {x.name: x.default for x in fields if x.default is not dataclasses.MISSING}

    def initialize(self: object, /, *given: object, **named: object) -> None:
        own, count = vars(self), len(given) + len(named)
        named.update(zip(ordered, given, strict=False))
        own.update(defaults, **named)
        if len(named) != count or own.keys() != names:
            raise TypeError(f"{type(self).__name__} takes {[field.name for field in fields]}.")

    return initialize


def _refuse(self: object, name: str, *_: object) -> NoReturn:
    raise dataclasses.FrozenInstanceError(f"cannot change the field {name!r}")


def _shown(self: Any) -> str:
    fields = (f"{x.name}={getattr(self, x.name)!r}" for x in dataclasses.fields(self))
    return f"{type(self).__qualname__}({', '.join(fields)})"
