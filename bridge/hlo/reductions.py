"""Reductions and contractions."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch_mlir import ir

from bridge.adapters.mlir import stablehlo
from bridge.hlo.regions import Body, results_of, scalar_region
from bridge.hlo.tensor import Number, Tensor, binary, constant, create, create_op, tensor_type

_ON_BOOL = {"add": "or", "maximum": "or", "multiply": "and", "minimum": "and"}


def extreme(dtype: torch.dtype, *, largest: bool) -> Number:
    """Return the `largest` value of a dtype, or else the least. For floats these are the infinities."""
    if dtype is torch.bool:
        return largest
    if dtype.is_floating_point:
        return math.inf if largest else -math.inf
    return torch.iinfo(dtype).max if largest else torch.iinfo(dtype).min


def identity(name: str, dtype: torch.dtype) -> Number:
    """The value that `combine(name, ...)` leaves the other operand unchanged with."""
    if name in ("maximum", "minimum"):
        return extreme(dtype, largest=name == "minimum")
    return {"add": 0, "or": 0, "xor": 0, "multiply": 1, "and": -1}[name]


def combine(name: str, a: Tensor, b: Tensor) -> Tensor:
    """Build `binary(name, a, b)`, with PyTorch's meaning for arithmetic on bools."""
    return binary(_ON_BOOL.get(name, name) if a.dtype is torch.bool else name, a, b)


def reduce_many(xs: Sequence[Tensor], initial: Sequence[Number], dims: Sequence[int], body: Body) -> list[Tensor]:
    """Reduce tensors of one shape together; `body(*left, *right)` merges two tuples of scalars."""
    kept = [size for dim, size in enumerate(xs[0].shape) if dim not in dims]
    starts = [constant(value, x.dtype) for value, x in zip(initial, xs, strict=True)]
    op = create_op("reduce", [tensor_type(kept, x.dtype) for x in xs], [*xs, *starts], 1, dimensions=sorted(dims))
    scalar_region(op.regions[0], [x.dtype for x in xs] * 2, body)
    return results_of(op)


def reduce(name: str, x: Tensor, dims: Sequence[int]) -> Tensor:
    """Reduce `dims` away by `name`: add, multiply, maximum, minimum, and, or, xor."""
    if not dims:
        return x
    return reduce_many([x], [identity(name, x.dtype)], dims, lambda a, b: [combine(name, a, b)])[0]


def full_precision(dtype: torch.dtype) -> dict[str, ir.Attribute]:
    """The attribute that keeps a GPU from rounding the float32 operands of a product to TF32. A CPU ignores it."""
    highest = ir.ArrayAttr.get([stablehlo.PrecisionAttr.get("HIGHEST")] * 2)
    return {"precision_config": highest} if dtype.to_real() is torch.float32 else {}


def dot(
    a: Tensor,
    b: Tensor,
    contract: tuple[Sequence[int], Sequence[int]],
    batch: tuple[Sequence[int], Sequence[int]] = ((), ()),
    dtype: torch.dtype | None = None,
) -> Tensor:
    """Contract two tensors. The result has the batch dimensions, then the rest of `a`'s, then the rest of `b`'s.

    It is summed in `dtype`, which may be wider than the operands'.
    """
    shapes = a.shape, b.shape
    shape = [shapes[0][dim] for dim in batch[0]]
    for side in (0, 1):
        shape += [size for dim, size in enumerate(shapes[side]) if dim not in (*contract[side], *batch[side])]
    numbers = stablehlo.DotDimensionNumbers.get(list(batch[0]), list(batch[1]), list(contract[0]), list(contract[1]))
    return create(
        "dot_general",
        tensor_type(shape, dtype or a.dtype),
        [a, b],
        dot_dimension_numbers=numbers,
        **full_precision(a.dtype),
    )
