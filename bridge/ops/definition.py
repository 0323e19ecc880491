"""The MLIR op that a `torch.library` schema yields."""

from __future__ import annotations

import enum
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from torch_mlir import ir
from torch_mlir.dialects.irdl import Variadicity

from bridge import hlo
from bridge.adapters.torch import OpOverload, pytree, schema
from bridge.errors import BridgeError
from bridge.ops import attributes, lists
from bridge.ops.constraints import Group, inherent_defaults, load_terminator, require_fit, write_op
from bridge.ops.declaration import Declaration
from bridge.ops.irdl import Origin, extending, origin_of
from bridge.ops.opaque import Opaque, opaque_kind, wrap
from bridge.ops.typed_attributes import parse_attribute

_VARYING = ("ListType", "OptionalType", "TupleType", "NoneType")
_SEGMENTS = "operandSegmentSizes"
SOURCE = "bridge.op"
"""The attribute that names the torch op, where several are bound to one MLIR op."""


class Slot(enum.Enum):
    """How an argument appears on the op."""

    TENSOR = Variadicity.single
    OPTIONAL_TENSOR = Variadicity.optional
    TENSOR_LIST = Variadicity.variadic
    ATTRIBUTE = None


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


def _equal(found: ir.Attribute | None, wanted: ir.Attribute) -> bool:
    return found is not None and found == wanted  # The bindings cannot compare one with None.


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
        self.origin = origin_of(name)
        self.is_exact = declaration.is_exact or self.origin is not Origin.OWN
        self.shares_name = False
        """Whether another torch op is bound to the same op of someone else's dialect."""
        self._arguments = [(argument, _slot(op, argument)) for argument in schema(op).arguments]
        self._constants = [argument for argument, slot in self._arguments if slot is Slot.ATTRIBUTE]
        self.operands = [
            Group(a.name, slot.value, declaration.operands.get(a.name))
            for a, slot in self._arguments
            if slot.value is not None
        ]
        self._takes_numbers = not self.is_exact and any(attributes.is_number(a.real_type) for a in self._constants)
        if self._takes_numbers:
            self.operands.append(Group("run_time_numbers", Variadicity.variadic))
        given = [result.real_type for result in (*schema(op).returns, *(a for a in schema(op).arguments if a.is_write))]
        self._has_result_list = any(kind.kind() in _VARYING for kind in given)
        self.results = [Group("result", Variadicity.single, declaration.results.get(k)) for k in range(len(given))]
        self.results = [Group("result", Variadicity.variadic)] if self._has_result_list else self.results
        self._varying = sum(group.count != Variadicity.single for group in self.operands)
        self._has_segment_sizes = self._varying > 1
        self._defaults: dict[str, ir.Attribute] = {}
        """What MLIR gives an op of its own for the attributes that are left out."""
        self._require_valid()

    def _require_valid(self) -> None:
        declared, names = self.declaration, [argument.name for argument in self._constants]
        if unknown := sorted(declared.attributes.keys() - names):
            fix = f"name one of {', '.join(names)}" if names else "use constants= for a fixed attribute"
            raise BridgeError(f"{self.op} has no constant argument {', '.join(unknown)}", fix=fix)
        places = [*map(declared.place, names), *((name,) for name in declared.constants)]
        for first, second in itertools.permutations(places, 2):
            if first == second[: len(first)]:
                raise BridgeError(f"{self.op} has two attributes named {first[-1]}", fix="give each a name of its own")
        written = {place[0] for place in places}
        if self.origin is Origin.GIVEN:
            regions = len(declared.regions)
            self._has_segment_sizes = require_fit(self.name, self.op, self.operands, self.results, regions, written)
        elif self.origin is Origin.MLIR:
            self._defaults = inherent_defaults(self.name, self.op, written)
            self._has_segment_sizes = len(self._defaults.get(_SEGMENTS, ())) == len(self.operands) > 1
        self._has_segment_sizes &= _SEGMENTS not in declared.constants
        if self._varying > 1 and not self._has_segment_sizes:
            cause = f"{self.name} cannot tell apart the optional tensors and the lists of {self.op}"
            raise BridgeError(cause, fix="give the schema at most one, or one argument for each group of operands")

    def load(self) -> None:
        """Define the op in the context, unless someone else has."""
        for opaque in (*self.declaration.operands.values(), *self.declaration.results.values()):
            opaque.load()
        if self.origin is Origin.OWN:
            with extending(self.name.partition(".")[0]):
                write_op(self.name, self.operands, self.results, len(self.declaration.regions))
        if (end := self.declaration.terminator) and origin_of(end) is not Origin.MLIR:
            load_terminator(end, is_ours=origin_of(end) is Origin.OWN)

    def required_attributes(self) -> dict[str, list[ir.Attribute | str]]:
        """For each attribute that every such op has, its possible values or the names of its builtin kinds."""
        found: dict[str, list[Any]] = {name: [value] for name, value in self._fixed().items()}
        for argument in (argument for argument in self._constants if not self._may_lack(argument)):
            place, declared = self.declaration.place(argument.name), self.declaration.attributes.get(argument.name)
            if len(place) > 1 or declared:
                found[place[0]] = ["dictionary"] if len(place) > 1 else declared.choices()  # type: ignore[union-attr]
            else:
                found[place[0]] = attributes.choices(argument.real_type, self._takes_numbers)
        return found

    def _fixed(self) -> dict[str, ir.Attribute]:
        return {name: parse_attribute(text) for name, text in self.declaration.constants.items()}

    def _may_lack(self, argument: Any) -> bool:
        declared = self.declaration.attributes.get(argument.name)
        if argument.real_type.kind() == "OptionalType" or (declared and declared.type == "unit"):
            return True
        return not self.is_exact and argument.has_default_value() and _is_empty(argument.default_value)

    def _left_out_value(self, argument: Any) -> Any:
        if argument.real_type.kind() == "OptionalType":
            return None
        return False if self.is_exact else argument.default_value

    def result_type(self, position: int, spec: hlo.Spec) -> ir.Type:
        opaque = self.declaration.results.get(position)
        if opaque is None:
            return spec.type
        return opaque.get(*opaque.from_tensor([s if isinstance(s, int) else None for s in spec.shape], spec.dtype))

    def _encode(self, argument: Any, value: Any, numbers: list[hlo.Tensor]) -> ir.Attribute:
        if self.is_exact and any(isinstance(leaf, hlo.Tensor) for leaf in pytree.tree_leaves(value)):
            cause = f"argument {argument.name} of {self.op} is an attribute, but is known only at run time"
            raise BridgeError(cause, fix="pass a fixed number, or make the argument a tensor")
        if (declared := self.declaration.attributes.get(argument.name)) is None:
            return attributes.encode(value, argument.real_type, numbers)
        try:
            return declared.encode(value)
        except BridgeError as error:
            raise BridgeError(f"argument {argument.name} of {self.op}: {error.cause}", fix=error.fix) from None

    def _decode(self, argument: Any, attribute: ir.Attribute, numbers: Iterator[ir.Value]) -> Any:
        if (declared := self.declaration.attributes.get(argument.name)) is None:
            return attributes.decode(attribute, argument.real_type, numbers)
        value, kind = declared.decode(attribute), argument.real_type
        if isinstance(value, list) and len(value) == 1 and "List" not in str(kind):
            (value,) = value
        typed = attributes.decode(attributes.encode(value, kind, []), kind, numbers)
        if declared.encode(typed) != attribute:
            raise BridgeError(f"{attribute} is not of type {kind}")
        return typed

    def build(self, arguments: Mapping[str, Any], results: Sequence[ir.Type]) -> ir.Operation:
        """Create the op from all its arguments, by name. Its regions, if it has any, are empty."""
        groups: list[list[Any]] = []
        numbers: list[hlo.Tensor] = []
        constants: dict[str, Any] = self._fixed()
        for argument, slot in self._arguments:
            value = arguments[argument.name]
            if slot is not Slot.ATTRIBUTE:
                group = [] if value is None else list(value) if slot is Slot.TENSOR_LIST else [value]
                groups.append([self._operand(argument.name, entry) for entry in group])
            elif not (
                self._may_lack(argument)
                and _is_empty(value)
                and (value is None) == (self._left_out_value(argument) is None)
            ):
                *within, name = self.declaration.place(argument.name)
                holder = constants.setdefault(within[0], {}) if within else constants
                holder[name] = self._encode(argument, value, numbers)
        if self._takes_numbers:
            groups.append(numbers)
        if self.shares_name:
            constants[SOURCE] = self.op.name()
        given = {name: hlo.attribute(value) for name, value in constants.items()}
        op = self.create([[entry.value for entry in group] for group in groups], results, given)
        if self.origin is Origin.MLIR:
            self._confirm(op, given, arguments)
        return op

    def create(
        self, groups: Sequence[Sequence[ir.Value]], results: Sequence[ir.Type], given: Mapping[str, ir.Attribute]
    ) -> ir.Operation:
        """Create the op from its attributes, and a list of values for each of `operands`."""
        if self.origin is Origin.OWN:
            groups = list(map(lists.packed, groups))
            results = lists.packed_types(results) if self._has_result_list else results
        sizes = {_SEGMENTS: ir.DenseI32ArrayAttr.get(list(map(len, groups)))} if self._has_segment_sizes else {}
        operands = list(itertools.chain.from_iterable(groups))
        regions = len(self.declaration.regions)
        return ir.Operation.create(self.name, list(results), operands, {**given, **sizes}, regions=regions)

    def _confirm(self, op: ir.Operation, given: Mapping[str, ir.Attribute], arguments: Mapping[str, Any]) -> None:
        """MLIR drops an attribute of the wrong kind in silence, and no verifier can be added to its ops."""
        for name, value in given.items():
            if not _equal(op.attributes.get(name), value):
                cause = f"{self.name} does not take {value} for its attribute {name}"
                raise BridgeError(cause, fix="give declare_op the type that the dialect has for it")
        if self.declaration.verify:
            args, kwargs = unbind(self.op, arguments)
            self.declaration.verify(*args, **kwargs)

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

    def groups(self, op: ir.Operation) -> list[list[ir.Value]]:
        """The values for each of `operands`."""
        rest, operands = len(op.operands) - len(self.operands) + 1, iter(op.operands)
        sizes = [1 if group.count == Variadicity.single else rest for group in self.operands]
        sizes = list(op.attributes.get(_SEGMENTS, ())) if self._has_segment_sizes else sizes
        if len(sizes) != len(self.operands) or sum(sizes) != len(op.operands) or min(sizes, default=0) < 0:
            raise BridgeError(f"its {len(op.operands)} operands do not fit {self.signature}")
        return [lists.unpacked(list(itertools.islice(operands, size))) for size in sizes]

    def _attributes(self, op: ir.Operation) -> dict[tuple[str, ...], ir.Attribute]:
        """The attributes that stand for arguments, by their places."""
        found: dict[tuple[str, ...], ir.Attribute] = {(name,): value for name, value in op.attributes.items()}
        for name, value in self._fixed().items():
            if not _equal(found.pop((name,), None), value):
                raise BridgeError(f"attribute {name} must be {value}")
        for within in {declared.within for declared in self.declaration.attributes.values()}:
            if within and isinstance(found.get((within,)), ir.DictAttr):
                found |= {(within, entry.name): entry.attr for entry in found.pop((within,))}
        return found

    def read(self, op: ir.Operation) -> dict[str, Any]:
        """The inverse of `build`."""
        groups, constants = self.groups(op), self._attributes(op)
        numbers = iter(groups.pop() if self._takes_numbers else [])
        tensors = iter(groups)
        arguments: dict[str, Any] = {}
        for argument, slot in self._arguments:
            name = argument.name
            if slot is not Slot.ATTRIBUTE:
                group = [wrap(value) for value in next(tensors)]
                is_list = slot is Slot.TENSOR_LIST and (group or argument.real_type.kind() == "ListType")
                arguments[name] = group if is_list else next(iter(group), None)
            elif (place := self.declaration.place(name)) in constants:
                try:
                    arguments[name] = self._decode(argument, constants.pop(place), numbers)
                except BridgeError as error:
                    raise BridgeError(f"attribute {place[-1]}: {error.cause}") from None
            elif self._may_lack(argument):
                arguments[name] = self._left_out_value(argument)
            else:
                raise BridgeError(f"attribute {place[-1]} is missing")
        if next(numbers, None) is not None:
            raise BridgeError("there are too many operands")
        for (*_, name), value in constants.items():
            if name != _SEGMENTS and "." not in name and not _equal(self._defaults.get(name), value):
                raise BridgeError(f"there is no attribute {name} in {self.signature}")
        return arguments
