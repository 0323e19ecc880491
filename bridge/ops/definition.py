"""The MLIR op that a `torch.library` schema yields."""

from __future__ import annotations

import dataclasses
import enum
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch_mlir import ir
from torch_mlir.dialects import irdl
from torch_mlir.dialects.irdl import Variadicity

from bridge import hlo
from bridge.adapters.torch import OpOverload, schema
from bridge.errors import BridgeError
from bridge.ops import attributes, lists
from bridge.ops.irdl import extending, identifier
from bridge.ops.opaque import Opaque, OpaqueType, opaque_kind, wrap

_VARYING = ("ListType", "OptionalType", "TupleType", "NoneType")
_SEGMENTS = "operandSegmentSizes"


class Slot(enum.Enum):
    """How an argument appears on the op."""

    TENSOR = Variadicity.single
    OPTIONAL_TENSOR = Variadicity.optional
    TENSOR_LIST = Variadicity.variadic
    ATTRIBUTE = None


@dataclasses.dataclass(frozen=True)
class Declaration:
    """What a schema cannot say about an op. See `declare_op`."""

    operands: Mapping[str, OpaqueType] = dataclasses.field(default_factory=dict)
    results: Mapping[int, OpaqueType] = dataclasses.field(default_factory=dict)
    consumes: bool = True
    verify: Callable[..., None] | None = None
    is_random: Callable[..., bool] | None = None


def _slot(op: OpOverload, argument: Any) -> Slot:
    kind = argument.real_type
    if attributes.is_attribute(kind):
        return Slot.ATTRIBUTE
    if attributes.innermost(kind) != "TensorType":
        raise BridgeError(
            f"argument {argument.name} of {op} has type {kind}, which the IR cannot hold",
            fix="pass tensors, numbers, strings, dtypes or lists of those",
        )
    if kind.kind() == "TensorType":
        return Slot.TENSOR
    return Slot.OPTIONAL_TENSOR if str(kind) == "Optional[Tensor]" else Slot.TENSOR_LIST


def _is_empty(value: object) -> bool:
    return value is None or value is False or (isinstance(value, list | tuple) and not value)


def _may_be_left_out(argument: Any) -> bool:
    is_optional = argument.real_type.kind() == "OptionalType"
    return is_optional or (argument.has_default_value() and _is_empty(argument.default_value))


def _left_out_value(argument: Any) -> Any:
    return None if argument.real_type.kind() == "OptionalType" else argument.default_value


def bind(op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Every argument of a call by its name, in the schema's order, with the defaults filled in."""
    return {
        argument.name: args[position] if position < len(args) else kwargs.get(argument.name, argument.default_value)
        for position, argument in enumerate(schema(op).arguments)
    }


def unbind(op: OpOverload, arguments: Mapping[str, Any]) -> tuple[list[Any], dict[str, Any]]:
    """Named arguments as the schema's positional and keyword-only ones."""
    declared = schema(op).arguments
    positional = [arguments[argument.name] for argument in declared if not argument.kwarg_only]
    return positional, {argument.name: arguments[argument.name] for argument in declared if argument.kwarg_only}


def written_arguments(op: OpOverload) -> list[str]:
    return [argument.name for argument in schema(op).arguments if argument.is_write]


class OpDefinition:
    """Tensors are operands and constants are attributes. The results are the schema's, flattened, and then the new
    value of each tensor that the op mutates."""

    def __init__(self, name: str, op: OpOverload, declaration: Declaration) -> None:
        self.name = name
        self.op = op
        self.declaration = declaration
        self.signature = str(schema(op))
        self._arguments = [(argument, _slot(op, argument)) for argument in schema(op).arguments]
        self._segments = [
            (identifier(a.name), slot.value, a.name) for a, slot in self._arguments if slot.value is not None
        ]
        self._takes_numbers = any(attributes.is_number(argument.real_type) for argument, _ in self._arguments)
        if self._takes_numbers:
            self._segments.append(("run_time_numbers", Variadicity.variadic, ""))
        given = [result.real_type for result in (*schema(op).returns, *(a for a in schema(op).arguments if a.is_write))]
        self._result_count = None if any(kind.kind() in _VARYING for kind in given) else len(given)
        self._has_segment_sizes = sum(kind != Variadicity.single for _, kind, _ in self._segments) > 1

    def load(self) -> None:
        for opaque in (*self.declaration.operands.values(), *self.declaration.results.values()):
            opaque.load()
        dialect, _, mnemonic = self.name.partition(".")
        with extending(dialect), ir.InsertionPoint(irdl.operation_(mnemonic).body):
            # The numbers keep IRDL's names distinct, whatever the schema calls things.
            irdl.operands_(
                [self._constraint(kind, self.declaration.operands.get(source)) for _, kind, source in self._segments],
                [f"{name}_{position}" for position, (name, _, _) in enumerate(self._segments)],
                [kind for _, kind, _ in self._segments],
            )
            # IRDL has no optional attributes: `read` and the verifier do the rest.
            count = self._result_count
            kinds = [Variadicity.variadic] if count is None else [Variadicity.single] * count
            irdl.results_([irdl.any() for _ in kinds], [f"result_{k}" for k in range(len(kinds))], kinds)

    @staticmethod
    def _constraint(kind: Variadicity, opaque: OpaqueType | None) -> ir.Value:
        if kind == Variadicity.variadic and opaque is None:
            return irdl.any()  # Tensors, or one tuple of them.
        return irdl.base(base_name=f"!{opaque.name}" if opaque else "!builtin.tensor")

    def result_type(self, position: int, spec: hlo.Spec) -> ir.Type:
        opaque = self.declaration.results.get(position)
        if opaque is None:
            return spec.type
        return opaque.get(*opaque.from_tensor([s if isinstance(s, int) else None for s in spec.shape], spec.dtype))

    def build(self, arguments: Mapping[str, Any], results: Sequence[ir.Type]) -> ir.Operation:
        """Create the op from all its arguments, by name."""
        groups: list[list[Any]] = []
        numbers: list[hlo.Tensor] = []
        constants: dict[str, ir.Attribute] = {}
        for argument, slot in self._arguments:
            value = arguments[argument.name]
            if slot is not Slot.ATTRIBUTE:
                group = [] if value is None else list(value) if slot is Slot.TENSOR_LIST else [value]
                groups.append([self._operand(argument.name, entry) for entry in group])
            elif not (
                _may_be_left_out(argument)
                and _is_empty(value)
                and (value is None) == (_left_out_value(argument) is None)
            ):
                constants[argument.name] = attributes.encode(value, argument.real_type, numbers)
        if self._takes_numbers:
            groups.append(numbers)
        groups = [lists.packed([entry.value for entry in group]) for group in groups]
        if self._has_segment_sizes:
            constants[_SEGMENTS] = ir.DenseI32ArrayAttr.get([len(group) for group in groups])
        operands = list(itertools.chain.from_iterable(groups))
        types = lists.packed_types(results) if self._result_count is None else list(results)
        return ir.Operation.create(self.name, results=types, operands=operands, attributes=constants)

    def _operand(self, name: str, value: Any) -> hlo.Tensor | Opaque:
        if not isinstance(value, hlo.Tensor | Opaque):
            raise BridgeError(f"argument {name} of {self.op} holds {value!r}", fix="pass a tensor")
        wanted, given = self.declaration.operands.get(name), opaque_kind(value.type)
        if wanted is not given:
            nouns = [kind.noun if kind else "plain tensor" for kind in (wanted, given)]
            raise BridgeError(
                f"argument {name} of {self.op} must be a {nouns[0]}, but is a {nouns[1]}",
                fix=f"make and use a {(wanted or given).noun} with its dialect's ops, inside the compiled program",  # type: ignore[union-attr]
            )
        return value

    def read(self, op: ir.Operation) -> dict[str, Any]:
        """The inverse of `build`."""
        operands = iter(op.operands)
        groups = [lists.unpacked(list(itertools.islice(operands, size))) for size in self._segment_sizes(op)]
        numbers = iter(groups.pop() if self._takes_numbers else [])
        tensors = iter(groups)
        constants = op.attributes
        arguments: dict[str, Any] = {}
        for argument, slot in self._arguments:
            name = argument.name
            if slot is not Slot.ATTRIBUTE:
                group = [wrap(value) for value in next(tensors)]
                is_list = slot is Slot.TENSOR_LIST and (group or argument.real_type.kind() == "ListType")
                arguments[name] = group if is_list else next(iter(group), None)
            elif name in constants:
                try:
                    arguments[name] = attributes.decode(constants[name], argument.real_type, numbers)
                except BridgeError as error:
                    raise BridgeError(f"attribute {name}: {error.cause}") from None
            elif _may_be_left_out(argument):
                arguments[name] = _left_out_value(argument)
            else:
                raise BridgeError(f"attribute {name} is missing")
        if next(numbers, None) is not None:
            raise BridgeError("there are too many operands")
        for name in constants:
            if name not in arguments and name != _SEGMENTS and "." not in name:
                raise BridgeError(f"there is no attribute {name} in {self.signature}")
        return arguments

    def _segment_sizes(self, op: ir.Operation) -> list[int]:
        if self._has_segment_sizes:
            return list(op.attributes[_SEGMENTS])
        rest = len(op.operands) - len(self._segments) + 1
        return [1 if kind == Variadicity.single else rest for _, kind, _ in self._segments]
