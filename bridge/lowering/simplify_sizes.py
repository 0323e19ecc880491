"""Computing each dynamic size once, from where it comes into the program."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch_mlir import ir

from bridge import hlo
from bridge.adapters.mlir import stablehlo
from bridge.ir.passes import register_pass
from bridge.ir.patterns import Conversion, convert_ops
from bridge.ir.walk import producer

Origin = tuple[ir.Value, int] | hlo.Tensor | None
"""The dimension of an operand that has the same size, or the size itself, if either is known."""

_ELEMENTWISE = """abs add and atan2 cbrt ceil compare complex convert cosine divide dynamic_update_slice exponential
exponential_minus_one floor imag is_finite log log_plus_one logistic map maximum minimum multiply negate not or power
real remainder reverse round_nearest_afz round_nearest_even rsqrt scatter shift_left shift_right_arithmetic
shift_right_logical sign sine sort sqrt subtract tan tanh xor"""


def size_at(sizes: ir.Value, position: int) -> hlo.Tensor | int | None:
    """An element of a vector that `hlo.size_vector` built; None for any other vector."""
    if (known := hlo.constant_value(hlo.Tensor(sizes))) is not None:
        return int(known[position])
    op = producer(sizes)
    if op is None or op.name != "stablehlo.concatenate" or len(op.operands) != sizes.type.shape[0]:
        return None
    if (part := producer(op.operands[position])) is not None and part.name == "stablehlo.reshape":
        return None if part.operands[0].type.rank else hlo.Tensor(part.operands[0])
    return size_at(op.operands[position], 0) if op.operands[position].type.shape == [1] else None


def _given(op: ir.Operation, dim: int) -> Origin:
    size = size_at(op.operands[len(op.operands) - 1], dim)
    return size if isinstance(size, hlo.Tensor) else None


def _reduced(op: ir.Operation, dim: int) -> Origin:
    return op.operands[0], [k for k in range(op.operands[0].type.rank) if k not in op.attributes["dimensions"]][dim]


def _contracted(op: ir.Operation, dim: int) -> Origin:
    numbers, (left, right) = stablehlo.DotDimensionNumbers(op.attributes["dot_dimension_numbers"]), op.operands
    dims = [(left, k) for k in numbers.lhs_batching_dimensions]
    for x, side in ((left, "lhs"), (right, "rhs")):
        taken = getattr(numbers, f"{side}_batching_dimensions") + getattr(numbers, f"{side}_contracting_dimensions")
        dims += [(x, k) for k in range(x.type.rank) if k not in taken]
    return dims[dim]


def _sliced(op: ir.Operation, dim: int) -> Origin:
    start, limit, step = (size_at(vector, dim) for vector in list(op.operands)[1:])
    return limit if (start, step) == (0, 1) and isinstance(limit, hlo.Tensor) else None


_ORIGINS: dict[str, Callable[[ir.Operation, int], Origin]] = {
    **dict.fromkeys(_ELEMENTWISE.split(), lambda op, dim: (op.operands[0], dim)),
    **dict.fromkeys(("select", "clamp"), lambda op, dim: (op.operands[1], dim)),
    **dict.fromkeys(("dynamic_reshape", "dynamic_broadcast_in_dim", "dynamic_iota"), _given),
    "transpose": lambda op, dim: (op.operands[0], list(op.attributes["permutation"])[dim]),
    "concatenate": lambda op, dim: None if op.attributes["dimension"].value == dim else (op.operands[0], dim),
    "reduce": _reduced,
    "dot_general": _contracted,
    "real_dynamic_slice": _sliced,
}


@register_pass("simplify-sizes", keeps_values=True)
def simplify_sizes(module: ir.Operation) -> None:
    """Measure each dynamic size where it first appears, and merge reshapes. `cse` then removes what repeats."""
    origins: dict[tuple[ir.Value, int], Origin] = {}

    def first_origin(value: ir.Value, dim: int) -> Origin:
        path: list[tuple[ir.Value, int]] = []
        found: Origin = (value, dim)
        while isinstance(found, tuple) and found not in origins:
            path.append(found)
            op = producer(found[0])
            rule = _ORIGINS.get(op.name.removeprefix("stablehlo.")) if op else None
            if (earlier := rule and rule(op, found[1])) is None:
                break
            found = earlier
        found = origins.get(found, found) if isinstance(found, tuple) else found
        origins.update(dict.fromkeys(path, found))
        return found

    def converted(op: ir.Operation) -> list[ir.Value] | None:
        source = producer(op.operands[0])
        if source is None or source.name != "stablehlo.get_dimension_size":
            return None
        found = first_origin(*(asked := (source.operands[0], source.attributes["dimension"].value)))
        if isinstance(found, tuple):
            if found == asked:
                return None
            measure = hlo.Tensor(found[0])
            found = hlo.create("get_dimension_size", source.result.type, [measure], dimension=found[1])
        return [hlo.convert(found, hlo.Tensor(op.result).dtype).value]  # type: ignore[arg-type]

    def neutral(element: int) -> Conversion:
        def other(op: ir.Operation) -> list[ir.Value] | None:
            pair = list(map(hlo.Tensor, op.operands))
            if pair[0].ndim or pair[0].dtype is not torch.int64:
                return None
            return next(([b.value] for a, b in (pair, pair[::-1]) if hlo.constant_value(a) == element), None)

        return other

    def reshaped(op: ir.Operation) -> list[ir.Value] | None:
        x = hlo.Tensor(op.operands[0])
        known = hlo.constant_value(x) if repr(x) == "i64[]" and op.result.type.rank == 1 else None
        return None if known is None else [hlo.constant(known[None]).value]

    def reshaped_again(op: ir.Operation) -> None:
        if (source := producer(op.operands[0])) is not None and source.name == op.name:
            op.operands[0] = source.operands[0]

    conversions = {"convert": converted, "add": neutral(0), "multiply": neutral(1), "reshape": reshaped}
    conversions |= {"dynamic_reshape": reshaped_again}
    convert_ops(module, {f"stablehlo.{name}": convert for name, convert in conversions.items()})
