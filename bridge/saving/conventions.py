"""A program's calling convention as JSON."""

from __future__ import annotations

import inspect
import json
import sys
from collections.abc import Sequence
from typing import Any

import torch

from bridge.capture.convention import Convention, Template, constant_of
from bridge.capture.objects import Argument
from bridge.errors import BridgeError
from bridge.saving.values import MalformedError, from_json, to_json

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


class _Arguments(Sequence[Any]):
    """Every `Argument`, by its position."""

    def __len__(self) -> int:
        return sys.maxsize

    def __getitem__(self, position: Any) -> Any:
        return Argument(position)


def _results(data: Any, count: int) -> Template:
    holes = [torch.empty(0) for _ in range(count)]
    found, template = Template.split(from_json(data, {"result": holes, "argument": _Arguments()}))
    if list(map(id, found)) != list(map(id, holes)):
        raise MalformedError("its results do not match the program's")
    return template


def describe_convention(convention: Convention, result_count: int) -> dict[str, Any]:
    """The `signature` of an entry in the manifest. Raises `BridgeError` unless it reads back as it is."""
    holes = [torch.empty(0) for _ in range(result_count)]
    objects = {id(x): {"argument": x.position} for x in convention.results.leaves if isinstance(x, Argument)}
    results = to_json(
        convention.results.fill(holes), {id(hole): {"result": k} for k, hole in enumerate(holes)} | objects
    )
    parameters = convention.signature and [
        {"name": p.name, "kind": p.kind.name.lower(), "optional": p.default is not p.empty}
        for p in convention.signature.parameters.values()
    ]
    described = {
        "parameters": parameters,
        "tensors": list(convention.tensors),
        "constants": {name: to_json(constant_of(value), {}) for name, value in convention.constants.items()},
        "results": results,
    }
    try:
        read_convention(json.loads(json.dumps(described)), result_count)
    except ValueError as error:
        cause = f"the program's arguments or results are of a kind that cannot be saved: {error}"
        raise BridgeError(cause, fix="take and return tuples, lists or dicts of tensors") from None
    return described


def read_convention(data: Any, result_count: int) -> Convention:
    """The inverse of `describe_convention`. Raises `MalformedError`."""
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
        constants = {name: from_json(value, {}) for name, value in data["constants"].items()}
        return Convention(signature, tensors, constants, _results(data["results"], result_count))
    except MalformedError:
        raise
    except (AttributeError, LookupError, TypeError, ValueError, RuntimeError):
        raise MalformedError("its signature is malformed") from None
