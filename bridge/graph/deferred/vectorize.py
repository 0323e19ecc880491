"""Computing thousands of small values by a few ops on vectors, level by level.

Which values, and with which numbers, is in tables. So programs that differ only in that have the same ops.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
import torch
from torch import fx

from bridge.graph.deferred.expansion import Expander
from bridge.graph.deferred.records import Kind, Record, Site
from bridge.hlo import padded_size

aten = torch.ops.aten
_MAX_LEVEL = 16  # A deeper value, such as a running sum, would make levels of one value each.
_ON_VECTORS = {aten.rsub.Scalar: aten.rsub.Tensor}


@torch.library.custom_op("bridge::take_rows", mutates_args=())
def take_rows(x: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
    """`x[positions]`, for positions that are known to be in range."""
    return x[positions]


@torch.library.custom_op("bridge::sum_rows", mutates_args=())
def sum_rows(rows: torch.Tensor, positions: torch.Tensor, count: int) -> torch.Tensor:
    """The transpose of `take_rows` from `count` rows."""
    return rows.new_zeros(count, *rows.shape[1:]).index_add(0, positions, rows)


def _keep_positions(ctx: Any, inputs: Sequence[torch.Tensor], output: torch.Tensor) -> None:
    ctx.count, ctx.positions = len(inputs[0]), inputs[1]


take_rows.register_fake(lambda x, positions: x.new_empty(len(positions), *x.shape[1:]))
sum_rows.register_fake(lambda rows, positions, count: rows.new_empty(count, *rows.shape[1:]))
take_rows.register_autograd(
    lambda ctx, cotangent: (sum_rows(cotangent, ctx.positions, ctx.count), None), setup_context=_keep_positions
)


@dataclasses.dataclass(eq=False)
class _Group:
    """Values that one op computes, as the rows of its result. `rows` has what tells each from the others."""

    level: int
    label: str
    """Orders the groups of a level, whatever the order of the calls."""
    first: Record
    view: tuple[fx.Node, tuple[int, ...]] | None = None
    """For picks, the tensor and the dimensions that they keep."""
    rows: dict[Any, int] = dataclasses.field(default_factory=dict)
    node: Any = None


_Place = tuple[_Group, int]


def _exact(number: Any) -> Any:
    return number if number else repr(number)  # -0.0 equals 0.0.


class Vectorizer:
    """Builds at the insertion point of `expander`. Its nodes get the line of `site`."""

    def __init__(self, expander: Expander, site: Site) -> None:
        self._expander, self._site = expander, site
        self._groups: dict[Hashable, _Group] = {}
        self._places: dict[Record, _Place] = {}
        self._views: dict[Record, tuple[Record, list[Any]]] = {}

    def stack(self, values: Sequence[Record], shape: tuple[int, ...], dtype: torch.dtype) -> tuple[fx.Node, list[int]]:
        """A tensor with each value as a row, and the position of each."""
        if not values:
            return self._table(torch.zeros((0, *shape), dtype=dtype, device="cpu")), []
        places = [self._place(value, _MAX_LEVEL) for value in values]
        for group in sorted(self._groups.values(), key=_order):
            group.node = self._build(group)
        return self._joined(places, dtype)

    def _place(self, record: Record, depth: int) -> _Place:
        """The group and the row of a value. It is taken as it is if it lies more than `depth` ops from its inputs."""
        if record not in self._places:
            kind, shape = record.form.kind, record.type.shape
            place = self._picked(record) if kind is Kind.PICK or kind is Kind.ITEM else None
            if kind is Kind.CONSTANT:
                place = self._row(record.form, 0, record, _exact(record.operands[0]))
            elif kind is Kind.POINTWISE and depth and record not in self._expander.nodes:
                place = self._computed(record, depth)
            self._places[record] = place or self._row(
                (shape, record.type.dtype), 0, record, self._expander.node_of(record)
            )
        return self._places[record]

    def _row(self, key: Hashable, level: int, record: Record, row: Hashable) -> _Place:
        if key not in self._groups:
            self._groups[key] = _Group(level, str(key), record)
        group = self._groups[key]
        return group, group.rows.setdefault(row, len(group.rows))

    def _computed(self, record: Record, depth: int) -> _Place | None:
        tensors = [x for x in record.operands if type(x) is Record]
        if any(x.type.shape and x.type.shape != record.type.shape for x in tensors):
            return None
        level = 1 + max(self._place(x, depth - 1)[0].level for x in tensors)
        row = tuple(self._places[x] if type(x) is Record else _exact(x) for x in record.operands)
        key = (
            level,
            record.form.target,
            *record.form.args,
            *(x.type.shape if type(x) is Record else None for x in record.operands),
            record.type.dtype,
        )
        return self._row(key, level, record, row) if level <= _MAX_LEVEL else None

    def _view(self, record: Record) -> tuple[Record, list[Any]]:
        """The tensor that a value is a view of, with a position or a range of them for each of its dimensions."""
        kind = record.form.kind
        if kind is not Kind.PICK and kind is not Kind.ITEM:
            return record, list(map(range, record.type.shape))
        source, index = record.operands
        if kind is Kind.ITEM:
            source, dim = source.operands
            index = (*[slice(None)] * dim, index)
        if source not in self._views:
            self._views[source] = self._view(source)
        root, axes = self._views[source]
        items = iter(index)
        return root, [axis if type(axis) is int else axis[next(items, slice(None))] for axis in axes]

    def _picked(self, record: Record) -> _Place | None:
        root, axes = self._view(record)
        row, kept = 0, []
        for dim, (axis, size) in enumerate(zip(axes, root.type.shape, strict=True)):
            if type(axis) is int:
                row = row * size + axis
            elif len(axis) == size:
                kept.append(dim)
            else:
                return None
        view = self._expander.node_of(root), tuple(kept)
        if view not in self._groups:
            self._groups[view] = _Group(0, str(view), record, view)
        return self._groups[view], row

    def _add(
        self, target: Any, args: Sequence[Any], shape: Sequence[int], dtype: torch.dtype, /, **kwargs: Any
    ) -> fx.Node:
        return self._expander.add(target, args, torch.empty(shape, dtype=dtype, device="meta"), self._site, **kwargs)

    def _table(self, values: torch.Tensor) -> fx.Node:
        node = self._expander.graph.create_node("get_attr", "table")
        node.meta.update(self._expander.describe(self._site), attribute=values, val=values, is_table=True)
        return node

    def _numbers(self, numbers: Sequence[Any], rank: int, dtype: torch.dtype) -> fx.Node:
        values = torch.from_numpy(np.array(list(map(float, numbers)))).to(dtype)
        return self._table(values.reshape(len(numbers), *[1] * rank))

    def _build(self, group: _Group) -> fx.Node:
        form, (shape, _, dtype), rows = group.first.form, group.first.type, list(group.rows)
        if group.view:
            return self._as_rows(*group.view)
        if isinstance(rows[0], fx.Node):
            return self._add(aten.stack.default, [rows], (len(rows), *shape), dtype)
        # Padding repeats a real row, so that it brings no NaN of its own into a gradient.
        rows += rows[:1] * (padded_size(len(rows), is_costly=bool(shape)) - len(rows))
        if form.kind is Kind.CONSTANT:
            return self._numbers(rows, 0, dtype)
        operands = [
            self._gathered(column, len(shape), dtype)
            if type(column[0]) is tuple
            else self._numbers(column, len(shape), dtype)
            for column in zip(*rows, strict=True)
        ]
        return self._add(_ON_VECTORS.get(form.target, form.target), form.filled(operands), (len(rows), *shape), dtype)

    def _as_rows(self, root: fx.Node, kept: tuple[int, ...]) -> fx.Node:
        shape, dtype = root.meta["val"].shape, root.meta["val"].dtype
        order = [*(dim for dim in range(len(shape)) if dim not in kept), *kept]
        if order != sorted(order):
            root = self._add(aten.permute.default, (root, order), [shape[dim] for dim in order], dtype)
        sizes = [int(np.prod([shape[dim] for dim in order if dim not in kept])), *(shape[dim] for dim in kept)]
        return self._reshaped(root, sizes)

    def _reshaped(self, node: fx.Node, shape: list[int]) -> fx.Node:
        fake = node.meta["val"]
        return (
            node if list(fake.shape) == shape else self._add(aten.view_copy.default, (node, shape), shape, fake.dtype)
        )

    def _joined(self, places: Sequence[_Place], dtype: torch.dtype) -> tuple[fx.Node, list[int]]:
        """All the groups of these places as one tensor, and the position of each place in it."""
        starts, parts = dict[_Group, int](), []
        total = 0
        for group in sorted(dict.fromkeys(group for group, _ in places), key=_order):
            node, fake = group.node, group.node.meta["val"]
            if fake.dtype is not dtype:
                node = self._add(aten._to_copy.default, [node], fake.shape, dtype, dtype=dtype)
            parts.append(node)
            starts[group], total = total, total + len(fake)
        joined = self._add(aten.cat.default, [parts], (total, *fake.shape[1:]), dtype) if parts[1:] else parts[0]
        return joined, [starts[group] + row for group, row in places]

    def _gathered(self, places: Sequence[_Place], rank: int, dtype: torch.dtype) -> fx.Node:
        source, positions = self._joined(places, dtype)
        shape = [len(positions), *source.meta["val"].shape[1:]]
        table = self._table(torch.from_numpy(np.array(positions, np.int64)))
        rows = self._add(torch.ops.bridge.take_rows.default, (source, table), shape, dtype)
        return self._reshaped(rows, shape + [1] * (1 + rank - len(shape)))


def _order(group: _Group) -> tuple[int, str]:
    return group.level, group.label
