"""Types that a dialect keeps to itself: tensors in PyTorch, but not in the IR."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch_mlir import ir
from torch_mlir.dialects import irdl

from bridge import hlo
from bridge.errors import BridgeError
from bridge.ir.context import diagnostic_error
from bridge.ir.walk import blocks, producer, walk
from bridge.ops.irdl import Origin, extending, given_definition, identifier, origin_of, require_name
from bridge.ops.typed_attributes import Attribute

CAST = "builtin.unrealized_conversion_cast"
opaque_types: dict[str, OpaqueType] = {}


@dataclasses.dataclass(eq=False)
class OpaqueType:
    """The type `!dialect.name<parameters>`.

    `parameters` lists the names of ints and MLIR types, or maps each name to a type as `declare_op`'s `attributes` do.
    `from_tensor(shape, dtype)` gives the parameters for the tensor that holds such a value in PyTorch, with None for a
    dynamic size, and `to_tensor(*parameters)` is its inverse. `copy` is the op that `.clone()` stands for. If
    `reuse_fix` is given, an op consumes such a value, and using it again is an error that gives this advice.
    """

    name: str
    parameters: Sequence[str] | Mapping[str, Attribute | str]
    from_tensor: Callable[[Sequence[int | None], torch.dtype], Sequence[Any]]
    to_tensor: Callable[..., tuple[Sequence[int | None], torch.dtype]]
    copy: Any
    reuse_fix: str | None = None
    _loaded: bool = dataclasses.field(default=False, init=False)

    def __post_init__(self) -> None:
        if self.name in opaque_types:
            raise BridgeError(f"the type !{self.name} exists already", fix="define each type once")
        require_name(self.name, "a type")
        typed = self.parameters.values() if isinstance(self.parameters, Mapping) else ()
        self._typed = list(map(Attribute.of, typed))
        opaque_types[self.name] = self

    @property
    def noun(self) -> str:
        """The name without the dialect, as messages use it."""
        return self.name.partition(".")[2]

    def load(self) -> None:
        """Define the type in the MLIR context, unless that is done."""
        if self._loaded:
            return
        if origin_of(self.name) is Origin.OWN:
            with extending(self.name.partition(".")[0]):
                write_type(self)
        elif origin_of(self.name) is Origin.MLIR or given_definition(self.name, "irdl.type") is None:
            cause = f"!{self.name} cannot be added to a dialect that {origin_of(self.name).value} defines"
            raise BridgeError(cause, fix="name a type that its IRDL has, or use a dialect of your own")
        self._loaded = True

    def get(self, *parameters: Any) -> ir.Type:
        """Return the MLIR type with these parameters. Raises `BridgeError` if it cannot hold them."""
        self.load()
        if len(parameters) != len(self.parameters):
            cause = f"!{self.name} has the parameters {', '.join(self.parameters)}, but got {len(parameters)}"
            raise BridgeError(cause, fix="return one for each from from_tensor")
        if self._typed:
            attributes = [kind.encode(value) for kind, value in zip(self._typed, parameters, strict=True)]
        else:
            attributes = [hlo.attribute(p) if isinstance(p, int) else ir.TypeAttr.get(p) for p in parameters]
        if origin_of(self.name) is Origin.OWN:
            return ir.DynamicType.get(self.name, attributes)
        try:  # Only the parser checks the IRDL's constraints.
            return ir.Type.parse(f"!{self.name}<{', '.join(map(str, attributes))}>")
        except ir.MLIRError as error:
            raise diagnostic_error(error, f"the parameters do not fit !{self.name}", "correct from_tensor") from None


def write_type(opaque: OpaqueType) -> None:
    """Build a type's IRDL at the insertion point."""
    with ir.InsertionPoint(irdl.type_(opaque.noun).body):
        irdl.parameters([irdl.any() for _ in opaque.parameters], list(map(identifier, opaque.parameters)))


def opaque_kind(kind: ir.Type) -> OpaqueType | None:
    """Return the `OpaqueType` that an MLIR type belongs to, or None for any other type."""
    if isinstance(kind, ir.RankedTensorType):
        return None
    try:
        return opaque_types.get(ir.DynamicType(kind).type_name)
    except ValueError:
        return None


def type_parameters(kind: ir.Type) -> list[Any]:
    """An opaque type's parameters, as Python values and MLIR types."""
    dynamic = ir.DynamicType(kind)
    given = [parameter.maybe_downcast() for parameter in dynamic.params]
    if typed := getattr(opaque_types.get(dynamic.type_name), "_typed", None):
        return [declared.decode(value, keeps_types=True) for declared, value in zip(typed, given, strict=True)]
    return [parameter.value for parameter in given]


@dataclasses.dataclass(frozen=True)
class Opaque:
    """An IR value of an opaque type, as a verifier or a lowering gets it."""

    value: ir.Value

    @property
    def type(self) -> ir.Type:
        """Its MLIR type, with the parameters."""
        return self.value.type

    @property
    def kind(self) -> OpaqueType:
        """The `OpaqueType` that it belongs to."""
        return opaque_types[ir.DynamicType(self.type).type_name]


def wrap(value: ir.Value) -> hlo.Tensor | Opaque:
    return hlo.Tensor(value) if isinstance(value.type, ir.RankedTensorType) else Opaque(value)


def cast(value: ir.Value, kind: ir.Type) -> ir.Value:
    """Go between an opaque value and the tensor that will store it, until `store_as_tensors` removes the step."""
    source = producer(value)
    if source is not None and source.name == CAST and source.operands[0].type == kind:
        return source.operands[0]
    return ir.Operation.create(CAST, results=[kind], operands=[value]).result


def store_as_tensors(module: ir.Operation, opaque: OpaqueType, storage: Callable[[ir.Type], ir.Type]) -> None:
    """Finish a lowering: each value of `opaque` that regions still carry becomes a `storage(type)`."""
    ops = walk(module)
    for op in ops:
        for value in (*op.results, *(argument for block in blocks(op) for argument in block.arguments)):
            if opaque_kind(value.type) is opaque:
                value.set_type(storage(value.type))
    for op in ops:
        if op.name == CAST and op.operands[0].type == op.result.type:
            op.result.replace_all_uses_with(op.operands[0])
            op.erase()
