"""Spelling ops on dynamic sizes in the forms that consumers of StableHLO take."""

from __future__ import annotations

import numpy as np
from torch_mlir import ir

from bridge import hlo
from bridge.ir.context import before
from bridge.ir.passes import register_pass
from bridge.ir.walk import replace, walk

_WINDOW_ATTRIBUTES = ("window_dimensions", "window_strides", "window_dilations", "base_dilations")


def _is_dynamic_pooling(op: ir.Operation) -> bool:
    if op.name != "stablehlo.reduce_window" or len(op.results) != 1 or op.result.type.has_static_shape:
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


@register_pass("portable-dynamic-ops")
def portable_dynamic_ops(module: ir.Operation) -> None:
    """Measure shapes in StableHLO, where CHLO's expansions use the shape dialect, and pool with channels last."""
    for op in walk(module):
        if op.name == "shape.shape_of":
            with before(op):
                sizes = hlo.size_vector(hlo.Tensor(op.operands[0]).shape)
            replace(op, [sizes.value])
        elif _is_dynamic_pooling(op):
            with before(op):
                pooled = _with_channels_last(op)
            replace(op, [pooled.value])
