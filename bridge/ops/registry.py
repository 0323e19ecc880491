"""Finding the MLIR op for a torch op and back. An op is defined the first time it is needed."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from torch_mlir import ir

from bridge import hlo
from bridge.adapters.torch import OpOverload, as_overload, custom_ops, schema
from bridge.errors import BridgeError
from bridge.ir.context import mlir_context
from bridge.ir.dtypes import torch_dtype
from bridge.ops.declaration import Declaration
from bridge.ops.definition import SOURCE, OpDefinition, bind
from bridge.ops.irdl import Origin, dialect_name, given_dialects, identifier, origin_of, require_name
from bridge.ops.lists import result_types, result_values
from bridge.ops.opaque import OpaqueType, wrap
from bridge.ops.typed_attributes import Attribute
from bridge.ops.verifier import attach_verifier

_declarations: dict[str, Declaration] = {}
_by_signature: dict[str, OpDefinition] = {}
_by_op: dict[OpOverload, OpDefinition] = {}
_by_name: dict[str, list[OpDefinition]] = {}
_UNDECLARED = Declaration()
_PORTABLE_DIALECTS = ("stablehlo.", "chlo.")
_OWN_DIALECTS = ("bridge.", "builtin.", "func.", "scf.")
_OWN_OPS = ("arith.constant", "arith.index_cast", "arith.select", "tensor.extract", "tensor.from_elements")


def overload(op: object) -> OpOverload:
    found = as_overload(op)
    if found is None:
        raise BridgeError(f"{op!r} is not one torch op", fix="name an overload, such as torch.ops.acme.scale.default")
    return found


def declare_op(
    op: object,
    *,
    name: str | None = None,
    attributes: Mapping[str, Attribute | str] | None = None,
    constants: Mapping[str, str] | None = None,
    operands: Mapping[str, OpaqueType] | None = None,
    results: Mapping[int, OpaqueType] | None = None,
    consumes: bool = True,
    verify: Callable[..., None] | None = None,
    is_random: Callable[..., bool] | None = None,
) -> None:
    """Say what an op's schema cannot, before the op is first compiled.

    `name` is its exact name in the IR. In a dialect that MLIR has, or that `load_irdl` has read, that is the real op.
    `attributes` gives the MLIR type of constant arguments, as text or as an `Attribute`. `constants` adds attributes
    that never change, each as its text.

    `operands` and `results` give opaque types, by name and by position. With `consumes=False` the op only looks at its
    opaque operands. `verify` takes the op's arguments, with IR values for tensors, and raises if they are wrong.
    `is_random` takes them by name, and says whether the call draws random numbers; without it, any call may.

    Raises `BridgeError` if the name is taken, or the schema does not fit the op of that name.
    """
    typed = {argument: Attribute.of(kind) for argument, kind in (attributes or {}).items()}
    given = (operands or {}, results or {}, consumes, verify, is_random, name, typed, dict(constants or {}))
    declare(overload(op), Declaration(*given))


def declare(op: OpOverload, declaration: Declaration) -> None:
    if (compiled := _by_signature.get(str(schema(op)))) and compiled.declaration != declaration:
        raise BridgeError(f"{op} has been compiled already", fix="declare an op right after defining it")
    for name in (declaration.name, declaration.terminator):
        if name is not None:
            require_name(name, "an op")
    if (name := declaration.name) and (name.startswith(_OWN_DIALECTS) or name in _OWN_OPS):
        raise BridgeError(f"{name} is an op that the compiler itself builds", fix="use bridge.register_builder")
    if declaration.is_exact or given_dialects:
        with mlir_context():
            definition = OpDefinition(name or _preferred_name(op), op, declaration)
        if definition.origin is Origin.OWN and name and not compiled and _is_taken(name, op):
            raise BridgeError(f"there is an op named {name} already", fix="give each torch op a name of its own")
    _declarations[op.name()] = declaration


def declaration_of(op: Any) -> Declaration:
    return _declarations.get(op.name(), _UNDECLARED)


def _preferred_name(op: OpOverload) -> str:
    return declaration_of(op).name or f"{dialect_name(op.namespace)}.{identifier(op.name().partition('::')[2])}"


def _is_taken(name: str, op: OpOverload) -> bool:
    others = (other for key, other in _declarations.items() if key != op.name())
    return name in _by_name or any(name in (other.name, other.terminator) for other in others)


def definition_of(op: OpOverload) -> OpDefinition:
    if op not in _by_op:
        signature = str(schema(op))
        if signature not in _by_signature:
            _by_signature[signature] = _define(op)
        _by_op[op] = _by_signature[signature]
        _by_op[op].op = op
    return _by_op[op]


def _define(op: OpOverload) -> OpDefinition:
    name = _preferred_name(op)
    if origin_of(name) is Origin.OWN:
        # MLIR cannot forget an op, so one that is defined again with another schema gets a number.
        names = itertools.chain([name], (f"{name}_{number}" for number in itertools.count(2)))
        name = next(name for name in names if not _is_taken(name, op))
    definition = OpDefinition(name, op, declaration_of(op))
    definition.load()
    if name.startswith(_PORTABLE_DIALECTS):
        return definition  # From here on it is that op, and no longer a custom one.
    if name not in _by_name and definition.origin is not Origin.MLIR:
        attach_verifier(name, definition_for)
    _by_name.setdefault(name, []).append(definition)
    definition.shares_name = len(_by_name[name]) > 1
    return definition


def definition_for(op: ir.Operation) -> OpDefinition | None:
    """The definition of a custom op; None for an op of MLIR's that no torch op is bound to."""
    if (found := _by_name.get(op.name)) is None or SOURCE not in op.attributes:
        return found[0] if found else None
    source = getattr(op.attributes[SOURCE], "value", None)
    return next((definition for definition in reversed(found) if definition.op.name() == source), found[0])


def definitions_in(dialects: Collection[str]) -> list[OpDefinition]:
    """The definition of each torch op of these dialects that the IR can hold. New ones stay out of the context."""
    found = {name: each[0] for name, each in _by_name.items() if name.partition(".")[0] in dialects}
    for op in custom_ops():
        if (name := _preferred_name(op)).partition(".")[0] in dialects and name not in found:
            with contextlib.suppress(BridgeError):
                found[name] = OpDefinition(name, op, declaration_of(op))
    return [found[name] for name in sorted(found)]


def is_dialect(name: str) -> bool:
    """Whether MLIR has a dialect of this name, or some torch op yields an op of one."""
    is_loaded = ir.Context.current.is_dialect_loaded(name)
    return is_loaded or any(_preferred_name(op).startswith(f"{name}.") for op in custom_ops())


def define_named(names: set[str]) -> list[OpDefinition]:
    """Define those of these MLIR ops that some registered torch op yields, and return their definitions."""
    order = {name: position for position, name in enumerate(_declarations)}
    wanted = [op for op in custom_ops() if _preferred_name(op) in names]
    for op in sorted(wanted, key=lambda op: order.get(op.name(), len(order))):
        if _preferred_name(op) not in _by_name or origin_of(_preferred_name(op)) is not Origin.OWN:
            definition_of(op)
    return [definition for name in names for definition in _by_name.get(name, ())]


def arguments_of(op: ir.Operation) -> dict[str, Any]:
    """A custom op's arguments by name: IR values for its tensors, Python values for its attributes."""
    if (definition := definition_for(op.operation)) is None:
        raise BridgeError(f"{op.name} is not a custom op", fix="read its operands and attributes")
    return definition.read(op.operation)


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
