"""Python values as JSON. Reading them makes plain values and containers, and imports nothing."""

from __future__ import annotations

import collections
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from bridge.errors import BridgeError

MAX_DEPTH = 32
_NAMED = (torch.dtype, torch.layout, torch.memory_format)
_BY_NAME = {str(value): value for value in vars(torch).values() if type(value) in _NAMED}
# The values that JSON lacks, each with its tag and the way back from its text.
_TAGGED: dict[type, tuple[str, Callable[[str], Any]]] = {
    float: ("float", float),
    complex: ("complex", complex),
    torch.device: ("device", torch.device),
    **{kind: (kind.__name__, _BY_NAME.__getitem__) for kind in _NAMED},
}
_READERS = dict(_TAGGED.values())


class MalformedError(ValueError):
    """Part of a file is not as the format says. The message reads on from "the file is damaged: "."""


def to_json(value: Any, holes: Mapping[int, Any], depth: int = 0) -> Any:
    """`value` as JSON data. `holes` has the data for the objects, by `id`, that stand for tensors."""

    def inner(item: Any) -> Any:
        return to_json(item, holes, depth + 1)

    if depth > MAX_DEPTH:
        raise BridgeError(f"the results nest more than {MAX_DEPTH} deep", fix="return a flatter structure")
    if id(value) in holes:
        return holes[id(value)]
    if type(value) in (type(None), bool, int, str):
        return value
    if type(value) in _TAGGED:
        return {_TAGGED[type(value)][0]: str(value)}
    if isinstance(value, Mapping):
        return {"dict": [[inner(key), inner(item)] for key, item in value.items()]}
    if isinstance(value, tuple) and (fields := getattr(value, "__match_args__", ())):
        return {"namedtuple": [[field, inner(item)] for field, item in zip(fields, value, strict=True)]}
    if isinstance(value, tuple | list):
        return {"tuple" if isinstance(value, tuple) else "list": [inner(item) for item in value]}
    if hasattr(value, "__dict__") and type(value).__new__ is object.__new__ and not callable(value):
        return inner(vars(value))
    raise BridgeError(
        f"a saved program cannot take or return a {type(value).__name__}",
        fix="use tensors, Python's numbers and strings, or tuples, lists and dicts of them",
    )


def from_json(data: Any, holes: Mapping[str, Sequence[Any]], depth: int = 0) -> Any:
    """The inverse of `to_json`. `holes[tag][k]` is the value of `{tag: k}`."""

    def inner(item: Any) -> Any:
        return from_json(item, holes, depth + 1)

    if depth > MAX_DEPTH:
        raise MalformedError(f"its results nest more than {MAX_DEPTH} deep")
    if data is None or isinstance(data, bool | int | str):
        return data
    ((tag, content),) = data.items()
    match tag:
        case _ if tag in holes:
            return holes[tag][range(len(holes[tag])).index(content)]
        case "tuple":
            return tuple(map(inner, content))
        case "list":
            return list(map(inner, content))
        case "dict":
            return {inner(key): inner(item) for key, item in content}
        case "namedtuple":
            kind = collections.namedtuple("Result", [field for field, _ in content], rename=True)  # type: ignore[misc]
            return kind(*(inner(item) for _, item in content))
    return _READERS[tag](content)
