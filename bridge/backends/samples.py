"""The calls on which the conformance kit tries each primitive. They include the edges where implementations differ."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from typing import Any

import torch

from bridge.adapters.torch import OpOverload, schema

aten = torch.ops.aten
Sample = tuple[Any, ...]
"""An op's arguments in the order of its schema, keyword-only ones included. Later ones may be left out."""

_REALS = [-11, -4, -2.5, -1, -0.5, 0, 0.25, 1, 2.5, 4, 11, math.inf, -math.inf, math.nan]
_INTEGERS = [-11, -4, -1, 1, 2, 3, 4, 11]


def _pointwise(op: OpOverload) -> Iterator[Sample]:
    kinds = [str(argument.type) for argument in schema(op).arguments if not argument.has_default_value()]
    count = kinds.count("Tensor")
    endings: list[Sample] = [("floor",), ("trunc",), (None,)] if op is aten.div.Tensor_mode else [()]
    integers = [abs(n) for n in _INTEGERS] if "shift" in str(op) or "pow" in str(op) else _INTEGERS
    choices = (_REALS, torch.float32), (_REALS, torch.float64), (integers, torch.int64), ([0, 1], torch.bool)
    for (values, dtype), ending in itertools.product(choices, endings):
        line = torch.tensor(values, dtype=dtype)
        # Each operand lies along its own dimension, so that every combination occurs, by broadcasting.
        grid = [line.view(-1, *[1] * k) for k in range(count)]
        for operands in (grid, [line[1]] * count, [line[:0]] * count):
            if op is aten.where.self:
                operands = [operands[0] > 0, *operands[1:]]
            yield (*operands, *ending)


def _structured() -> dict[OpOverload, list[Sample]]:
    generator = torch.Generator().manual_seed(0)

    def r(*shape: int) -> torch.Tensor:
        return torch.randn(shape, generator=generator)

    x, t = r(3, 4, 5), torch.tensor
    ties = t([[1.0, math.nan, 3.0, math.nan], [2.0, 7.0, 7.0, -1.0]])
    counts, rows, places = torch.arange(-6, 6).view(3, 4), t([2, 0, 2]), t([[1, 0, 1, 2], [1, 2, 0, 0]])
    over_dims = [(x, [0, -1], False), (x, [1], True), (x, [], False), (ties, [1], False), (counts > 0, [0]), (r(), [])]
    along = [(x, 1), (x, -1), (ties, 1), (counts, 0)]
    positions = [*along, (x, 0, True), (ties, None)]
    windows = [([2, 2], [], [0, 0]), ([3, 2], [2, 1], [1, 1]), ([3], [2], [1])]
    image = r(2, 4, 7, 6)
    return {
        aten.reshape.default: [(x, [12, 5]), (x.permute(2, 0, 1), [-1]), (r(1), []), (r(0, 3), [3, 0])],
        aten.permute.default: [(x, [2, 0, 1]), (x, [-1, 1, 0]), (r(), [])],
        aten.expand.default: [(r(3, 1), [2, 3, 4]), (r(), [2]), (r(1, 2), [0, -1])],
        aten.flip.default: [(x, [0, -1]), (x, [])],
        aten.cat.default: [([x, r(3, 2, 5)], 1), ([x, r(3, 4, 0), x], -1)],
        aten.slice.Tensor: [(x, 1, 1, 3), (x, -1, -4, 2**62, 2), (x, 0, None, None), (x, 0, 2, 1)],
        aten.slice_scatter.default: [(x, r(3, 2, 5), 1, 1, 3), (x, r(3, 4, 2), -1, -4, 2**62, 2)],
        aten.select.int: [(x, 1, 2), (x, -1, -2), (r(3), 0, 0)],
        aten.select_scatter.default: [(x, r(3, 5), 1, -1)],
        aten.constant_pad_nd.default: [(x, [1, 2], 0.5), (x, [-1, 2, 0, -2], 0)],
        aten.full.default: [([2, 3], 1.5), ([], 7), ([0], True)],
        aten.arange.start_step: [(0, 5, 1), (7, -3, -4), (0.5, 2.0, 0.25)],
        aten._to_copy.default: [(x * 4, torch.int32), (counts, torch.float64), (ties, torch.bool)],
        aten.index.Tensor: [(x, [t([-1, 1, -3])]), (x, [None, rows]), (x, [rows, None, t([[0], [4]])])],
        aten.index_put.default: [(x, [rows], r(3, 4, 5), True), (x, [None, t([-1, 0])], r(), False)],
        aten.index_select.default: [(x, 1, rows), (x, -1, rows[:0]), (x, 0, t(1))],
        aten.embedding.default: [(r(3, 5), places), (r(3, 5), places[:, :0])],
        aten.gather.default: [(r(3, 4), 0, places), (r(3, 4), -1, places[:, :2])],
        aten.scatter.src: [(r(3, 4), 1, t([[2, 0], [1, 3]]), r(3, 4))],
        aten.scatter.value: [(r(3, 4), 0, places, 1.5)],
        aten.scatter_add.default: [(r(3, 4), 0, places, r(2, 4)), (r(3, 4), -1, places, r(3, 5))],
        aten.sum.dim_IntList: [*over_dims, (r(0, 2), [0])],
        aten.amax.default: over_dims,
        aten.amin.default: over_dims,
        aten.prod.default: [(r(2, 3),), (r(0),)],
        aten.prod.dim_int: along,
        aten.cumsum.default: along,
        aten.cumprod.default: along,
        aten.max.dim: positions[:-1],
        aten.min.dim: positions[:-1],
        aten.argmax.default: positions,
        aten.argmin.default: positions,
        aten.sort.stable: [(x, True, 1, False), (ties, True, -1, True), (ties, True, -1, False)],
        aten.mm.default: [(r(3, 4), r(5, 4).T), (r(2, 0), r(0, 3)), (counts, counts.T)],
        aten.bmm.default: [(x, r(3, 5, 2))],
        aten.convolution.default: [
            (image, r(3, 4, 3, 2), r(3), [1, 1], [0, 0], [1, 1], False, [0, 0], 1),
            (image, r(6, 2, 3, 2), None, [2, 1], [1, 2], [1, 2], False, [0, 0], 2),
            (image, r(4, 3, 3, 2), r(6), [2, 3], [1, 2], [2, 1], True, [1, 2], 2),
            (x, r(2, 4, 3), None, [2], [1], [1], False, [0], 1),
        ],
        aten.max_pool2d_with_indices.default: [
            *((image, *window, [1], ceil) for window in windows for ceil in (False, True)),
            (image[0], [2, 2], [1, 1], [0, 0], [2, 2]),
            (ties[None], [2, 2]),
        ],
        aten.avg_pool2d.default: [(image, *w, *flags) for w in windows for flags in ((False, True), (True, False))],
    }


def samples_of(op: OpOverload) -> list[Sample]:
    """PyTorch itself refuses some of them, such as the negative of a bool; the kit leaves those out."""
    structured = _structured()
    return structured.get(op) or (list(_pointwise(op)) if torch.Tag.pointwise in op.tags else [])
