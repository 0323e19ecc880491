"""Finding the MLIR op for a torch op and back. An op is defined the first time it is needed."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch_mlir import ir

from bridge import hlo
from bridge.adapters.torch import OpOverload, as_overload, custom_ops, schema
from bridge.errors import BridgeError
from bridge.ir.dtypes import torch_dtype
from bridge.ops.definition import Declaration, OpDefinition, bind
from bridge.ops.irdl import dialect_name, identifier
from bridge.ops.lists import result_types, result_values
from bridge.ops.opaque import OpaqueType, wrap
from bridge.ops.verifier import attach_verifier

_declarations: dict[str, Declaration] = {}
_by_signature: dict[str, OpDefinition] = {}
_by_op: dict[OpOverload, OpDefinition] = {}
_by_name: dict[str, OpDefinition] = {}


def overload(op: object) -> OpOverload:
    found = as_overload(op)
    if found is None:
        raise BridgeError(f"{op!r} is not one torch op", fix="name an overload, such as torch.ops.acme.scale.default")
    return found


def declare_op(
    op: object,
    *,
    operands: Mapping[str, OpaqueType] | None = None,
    results: Mapping[int, OpaqueType] | None = None,
    consumes: bool = True,
    verify: Callable[..., None] | None = None,
    is_random: Callable[..., bool] | None = None,
) -> None:
    """Say what an op's schema cannot, before the op is first compiled.

    `operands` and `results` give opaque types, by name and by position. With `consumes=False` the op only looks at its
    opaque operands. `verify` takes the op's arguments, with IR values for tensors, and raises if they are wrong.
    `is_random` takes them by name, and says whether the call draws random numbers; without it, any call may.
    """
    target = overload(op)
    if str(schema(target)) in _by_signature:
        raise BridgeError(f"{target} has been compiled already", fix="declare an op right after defining it")
    _declarations[target.name()] = Declaration(operands or {}, results or {}, consumes, verify, is_random)


def declaration_of(op: Any) -> Declaration:
    return _declarations.get(op.name(), Declaration())


def _preferred_name(op: OpOverload) -> str:
    return f"{dialect_name(op.namespace)}.{identifier(op.name().partition('::')[2])}"


def definition_of(op: OpOverload) -> OpDefinition:
    if op not in _by_op:
        signature = str(schema(op))
        if signature not in _by_signature:
            # MLIR cannot forget an op, so one that is defined again with another schema gets a number.
            preferred = _preferred_name(op)
            names = itertools.chain([preferred], (f"{preferred}_{number}" for number in itertools.count(2)))
            name = next(name for name in names if name not in _by_name)
            definition = OpDefinition(name, op, declaration_of(op))
            definition.load()
            attach_verifier(definition)
            _by_signature[signature] = _by_name[name] = definition
        _by_op[op] = _by_signature[signature]
        _by_op[op].op = op
    return _by_op[op]


def definition_named(name: str) -> OpDefinition | None:
    """The definition of a custom op that is in the context; None for MLIR's own ops."""
    return _by_name.get(name)


def define_named(names: set[str]) -> None:
    """Define those of these MLIR ops that some registered torch op yields."""
    for op in custom_ops():
        name = _preferred_name(op)
        if name in names and name not in _by_name:
            definition_of(op)


def arguments_of(op: ir.Operation) -> dict[str, Any]:
    """A custom op's arguments by name: IR values for its tensors, Python values for its attributes."""
    return _by_name[op.name].read(op)


def build_op(op: object, results: Sequence[ir.Type], *args: Any, **kwargs: Any) -> list[Any]:
    """Create the MLIR op for a call of the torch op `op`, and return its results."""
    target = overload(op)
    created = definition_of(target).build(bind(target, args, kwargs), results)
    return [wrap(result) for result in result_values(created)]


def result_specs(op: ir.Operation) -> list[hlo.Spec]:
    """The shapes and dtypes of an op's results, which must be static tensors."""
    types = result_types(op)
    if not all(isinstance(kind, ir.RankedTensorType) and kind.has_static_shape for kind in types):
        raise BridgeError(f"{op.name} has a result that is no tensor of a fixed shape", fix="lower it with a pass")
    return [hlo.Spec(tuple(kind.shape), torch_dtype(kind.element_type)) for kind in types]
