"""Prepares a JSON schema for llguidance, so that even a small model comes to an end."""

from __future__ import annotations

import json
from collections.abc import Iterator
from typing import Any

from onnxjit.errors import InvalidArgument
from onnxjit.generation.text.messages import as_json

_SPACING = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
"""White space would otherwise be allowed without end."""

_LENIENCE = {"lenient": True, "coerce_one_of": True}
_NEED_OPEN_OBJECTS = {"allOf", "oneOf", "not", "if", "minProperties", "dependentRequired"}
_OF_OBJECTS = {"properties", "required"}

DEEPEST = 1000
"""llguidance follows references on its stack, and overflows 8 MB at about twice this depth."""


def prepared(schema: object, is_strict: bool = True) -> dict[str, Any]:
    """A copy with llguidance's options. Unless it `is_strict`, what llguidance cannot enforce is
    ignored."""
    if isinstance(schema, str):
        try:
            schema = json.loads(schema)
        except (ValueError, RecursionError) as error:
            raise InvalidArgument(f"The schema is no valid JSON: {error}.") from None
    if not isinstance(copy := as_json("The schema", {} if schema is True else schema), dict):
        raise InvalidArgument(f"The schema must be a JSON object, not {schema!r:.80}.")
    if _depth_of_references(copy) > DEEPEST:
        raise InvalidArgument("The schema has too many definitions that refer to others.")
    _close_objects(list(_parts(copy)))
    return copy | {"x-guidance": _SPACING | ({} if is_strict else _LENIENCE)}


def _depth_of_references(schema: dict[str, Any]) -> int:
    """A bound on the nesting along any chain of references, which takes each target once."""
    found, bases = [], 0
    waiting: list[tuple[Any, int]] = [(schema, -2)]  # a definition lies two objects deep
    while waiting:
        part, depth = waiting.pop()
        if isinstance(part, dict):
            bases += "$id" in part
            found += [(depth + 1, str(part["$ref"]))] if "$ref" in part else []
        inner = part.values() if isinstance(part, dict) else part
        below = depth + isinstance(part, dict)
        waiting += [(x, below) for x in inner if isinstance(x, dict | list)]
    # Under several bases, one spelling can mean several targets.
    deepest = {n if bases > 1 else name: depth for n, (depth, name) in enumerate(sorted(found))}
    return sum(max(depth, 1) for depth in deepest.values())


def _close_objects(parts: list[dict[str, Any]]) -> None:
    """An object that lists its properties gets no others, which a model would go on inventing.
    What fits then still fits the schema, unless that combines or counts them."""
    for part in parts:
        is_extended = part.keys() & {"$ref", "anyOf"} and part.keys() & _OF_OBJECTS
        if is_extended or part.keys() & _NEED_OPEN_OBJECTS:
            return
    for part in parts:
        listed, required = part.get("properties"), part.get("required", [])
        is_plain = isinstance(listed, dict) and isinstance(required, list)
        if is_plain and listed and all(isinstance(x, str) and x in listed for x in required):
            part.setdefault("additionalProperties", False)


def _parts(schema: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """The schema and those inside it."""
    waiting: list[Any] = [schema]
    while waiting:
        if isinstance(part := waiting.pop(), list):
            waiting += part
        elif isinstance(part, dict):
            yield part
            waiting += map(part.get, ("items", "prefixItems", "anyOf", "additionalProperties"))
            for named in map(part.get, ("properties", "patternProperties", "$defs", "definitions")):
                waiting += named.values() if isinstance(named, dict) else ()
