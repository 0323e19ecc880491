"""A program's calling convention as JSON. Reading it makes plain values and containers, and imports nothing."""

from __future__ import annotations

import collections
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch

from bridge.capture.convention import Convention, Template
from bridge.errors import BridgeError
from bridge.ir.dtypes import DTYPES

MAX_DEPTH = 32
_KINDS = {
    kind.name.lower(): kind
    for kind in (
        inspect.Parameter.POSITIONAL_ONLY,
        inspect.Parameter.POSITIONAL_OR_KEYWORD,
        inspect.Parameter.VAR_POSITIONAL,
        inspect.Parameter.KEYWORD_ONLY,
        inspect.Parameter.VAR_KEYWORD,
    )
}
# The values that JSON lacks, each with its tag and the way back from its text.
_TAGGED: dict[type, tuple[str, Callable[[str], Any]]] = {
    float: ("float", float),
    complex: ("complex", complex),
    torch.dtype: ("dtype", {str(dtype): dtype for dtype in DTYPES}.__getitem__),
    torch.device: ("device", torch.device),
}
_READERS = dict(_TAGGED.values())


class MalformedError(ValueError):
    """The JSON does not describe a convention."""


def _encoded(value: Any, holes: dict[int, int], depth: int = 0) -> Any:
    def inner(item: Any) -> Any:
        return _encoded(item, holes, depth + 1)

    if depth > MAX_DEPTH:
        raise BridgeError(f"the results nest more than {MAX_DEPTH} deep", fix="return a flatter structure")
    if id(value) in holes:
        return {"result": holes[id(value)]}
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


def _decoded(data: Any, holes: list[torch.Tensor], depth: int = 0) -> Any:
    def inner(item: Any) -> Any:
        return _decoded(item, holes, depth + 1)

    if depth > MAX_DEPTH:
        raise MalformedError(f"its results nest more than {MAX_DEPTH} deep")
    if data is None or isinstance(data, bool | int | str):
        return data
    ((tag, content),) = data.items()
    match tag:
        case "result":
            return holes[range(len(holes)).index(content)]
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


def _results(data: Any, count: int) -> Template:
    holes = [torch.empty(0) for _ in range(count)]
    found, template = Template.split(_decoded(data, holes))
    if list(map(id, found)) != list(map(id, holes)):
        raise MalformedError("its results do not match the program's")
    return template


def describe_convention(convention: Convention, result_count: int) -> dict[str, Any]:
    holes = [torch.empty(0) for _ in range(result_count)]
    results = _encoded(convention.results.fill(holes), {id(hole): k for k, hole in enumerate(holes)})
    try:
        _results(results, result_count)
    except MalformedError:
        cause = "the class of the program's results keeps its tensors in a way that cannot be saved"
        raise BridgeError(cause, fix="return tuples, lists or dicts of tensors") from None
    parameters = convention.signature and [
        {"name": p.name, "kind": p.kind.name.lower(), "optional": p.default is not p.empty}
        for p in convention.signature.parameters.values()
    ]
    return {
        "parameters": parameters,
        "tensors": list(convention.tensors),
        "constants": {name: _encoded(value, {}) for name, value in convention.constants.items()},
        "results": results,
    }


def read_convention(data: Any, result_count: int) -> Convention:
    try:
        signature = None
        if data["parameters"] is not None:
            signature = inspect.Signature(
                [
                    inspect.Parameter(
                        p["name"], _KINDS[p["kind"]], default=... if p["optional"] else inspect.Parameter.empty
                    )
                    for p in data["parameters"]
                ]
            )
        tensors = data["tensors"]
        if not isinstance(tensors, list) or len({name for name in tensors if isinstance(name, str)}) != len(tensors):
            raise MalformedError("its tensors do not have distinct names")
        constants = {name: _decoded(value, []) for name, value in data["constants"].items()}
        return Convention(signature, tensors, constants, _results(data["results"], result_count))
    except MalformedError:
        raise
    except (AttributeError, LookupError, TypeError, ValueError, RuntimeError):
        raise MalformedError("its signature is malformed") from None
