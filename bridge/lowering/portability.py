"""Spelling ops on dynamic sizes in the forms that consumers of StableHLO take."""

from __future__ import annotations

import numpy as np
import torch
from torch_mlir import ir

from bridge import hlo
from bridge.adapters.mlir import stablehlo
from bridge.ir.passes import register_pass
from bridge.ir.patterns import Conversion, convert_ops

INLINE = ("stablehlo-legalize-composite-to-call", "inline{default-pipeline=}", "symbol-dce")
"""The passes that leave `main` alone in its module."""
_WINDOW_ATTRIBUTES = ("window_dimensions", "window_strides", "window_dilations", "base_dilations")


def _is_dynamic_pooling(op: ir.Operation) -> bool:
    if len(op.results) != 1 or op.result.type.has_static_shape:
        return False
    window = list(op.attributes["window_dimensions"])
    return len(window) in (4, 5) and window[:2] == [1, 1] and window[-1] > 1


def _with_channels_last(op: ir.Operation) -> hlo.Tensor:
    """IREE pools over a dynamic batch only in this layout."""
    x, initial = map(hlo.Tensor, op.operands)
    order = [0, *range(2, x.ndim), 1]
    attributes = {
        name: [list(op.attributes[name])[dim] for dim in order] for name in _WINDOW_ATTRIBUTES if name in op.attributes
    }
    if "padding" in op.attributes:
        attributes["padding"] = ir.DenseElementsAttr.get(np.array(op.attributes["padding"])[order])
    kind = ir.RankedTensorType.get([op.result.type.shape[dim] for dim in order], op.result.type.element_type)
    moved = hlo.create_op("reduce_window", [kind], [hlo.transpose(x, order), initial], 1, **attributes)
    op.regions[0].blocks[0].append_to(moved.regions[0])
    return hlo.transpose(hlo.Tensor(moved.result), [order.index(dim) for dim in range(x.ndim)])


def _without_reshape(op: ir.Operation) -> hlo.Tensor:
    """IREE has no `dynamic_reshape`. New dimensions of size 1 are a broadcast, and anything else is a gather."""
    x, sizes = map(hlo.Tensor, op.operands)
    old, new = list(x.type.shape), list(op.result.type.shape)
    shape = [n if n >= 0 else hlo.convert(hlo.pick(sizes, 0, dim), torch.int64) for dim, n in enumerate(new)]
    kept = [dim for dim, n in enumerate(new) if n != 1]
    if [new[dim] for dim in kept] == old and sum(n < 0 for n in old) == 1:
        return hlo.broadcast_in_dim(x, shape, kept)
    if not old:
        return hlo.broadcast_to(x, shape)
    shared = 0  # Trailing dimensions that do not change are gathered whole.
    while shared + 1 < min(len(old), len(new)) and old[-1 - shared] == new[-1 - shared] >= 0:
        shared += 1
    leading = shape[: len(new) - shared]
    position = hlo.iota(leading)
    for dim in range(1, len(leading)):
        position = position * leading[dim] + hlo.iota(leading, dim)
    indices: list[hlo.Tensor] = []
    for size in reversed(x.shape[1 : len(old) - shared]):
        indices.insert(0, position % size)
        position = position // size
    # `hlo.gather` would stack the indices by reshaping them.
    column = [*leading, 1]
    columns = [hlo.broadcast_in_dim(index, column, range(len(leading))) for index in (position, *indices)]
    indexed = list(range(len(columns)))
    numbers = stablehlo.GatherDimensionNumbers.get(
        offset_dims=list(range(len(leading), len(new))),
        collapsed_slice_dims=indexed,
        operand_batching_dims=[],
        start_indices_batching_dims=[],
        start_index_map=indexed,
        index_vector_dim=len(leading),
    )
    operands, window = [x, hlo.concatenate(columns, len(leading))], [1] * len(indexed) + old[len(indexed) :]
    return hlo.create("gather", op.result.type, operands, dimension_numbers=numbers, slice_sizes=window)


_SHAPE_OF: dict[str, Conversion] = {
    "shape.shape_of": lambda op: [hlo.size_vector(hlo.Tensor(op.operands[0]).shape).value]
}
_WORKAROUNDS: dict[str, Conversion] = {
    "stablehlo.reduce_window": lambda op: [_with_channels_last(op).value] if _is_dynamic_pooling(op) else None,
    "stablehlo.dynamic_reshape": lambda op: None if op.result.type.has_static_shape else [_without_reshape(op).value],
}


@register_pass("portable-dynamic-ops")
def portable_dynamic_ops(module: ir.Operation) -> None:
    """Rewrite dynamic reshapes and pooling, and the `shape.shape_of` that CHLO's expansions use."""
    convert_ops(module, _SHAPE_OF | _WORKAROUNDS)


@register_pass("shape-of-to-stablehlo")
def shape_of_to_stablehlo(module: ir.Operation) -> None:
    """Rewrite the `shape.shape_of` that CHLO's expansions use."""
    convert_ops(module, _SHAPE_OF)
