"""The rules for reading and writing by index, and for the ops whose sizes depend on the data."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx

from bridge.adapters.torch import OpOverload
from bridge.graph.nodes import example
from bridge.lowering.rules.common import require
from bridge.padding.rules import Arguments, call, checked, first, operands, reshaped, rule, sorted_along
from bridge.padding.tensors import Extent, Padded, fitted, taken

aten = torch.ops.aten
SELECTING = {
    aten.nonzero.default,
    aten.argwhere.default,
    aten.nonzero_numpy.default,
    aten.where.default,
    aten.masked_select.default,
    aten.index.Tensor,
    aten._unique2.default,
    aten._unique.default,
    aten.unique_consecutive.default,
}
"""The rule of each gets no `out`, and returns `Padded`s with the counts that it found."""


def selects(node: fx.Node) -> bool:
    """Whether the sizes of a node's results depend on the data, even if the program has assumed what they are."""
    if node.target is not aten.index.Tensor:
        return node.target in SELECTING
    return any(index is not None and index.dtype in (torch.bool, torch.uint8) for index in example(node.args[1]))


def _is_mask(index: Padded | None) -> bool:
    return index is not None and index.data.dtype in (torch.bool, torch.uint8)


def _places(chosen: Tensor) -> Padded:
    """The positions at which a vector is true."""
    bound = len(chosen)
    targets = torch.where(chosen, chosen.cumsum(0) - 1, bound)
    places = torch.zeros(bound + 1, dtype=torch.int64).scatter(0, targets, torch.arange(bound))
    return Padded(places[:bound], (Extent(bound, chosen.sum()),))


def _coordinates(x: Padded) -> list[Padded]:
    """The indices of the elements that are not zero, a vector for each dimension."""
    places, found = _places((x.masked(0) != 0).flatten()), []
    for dim, bound in enumerate(x.bounds):
        found.append(Padded(places.data // max(math.prod(x.bounds[dim + 1 :]), 1) % max(bound, 1), places.extents))
    return found


rule("where nonzero_numpy")(lambda op, out, given: _coordinates(_at_least_1d(first(given))))


def _at_least_1d(x: Padded) -> Padded:
    return x if x.extents else Padded(x.data[None], (Extent(1),))


@rule("nonzero argwhere")
def _nonzero(op: OpOverload, out: Any, arguments: Arguments) -> Padded:
    x = first(arguments)
    if not x.extents:
        return Padded(torch.zeros(1, 0, dtype=torch.int64), (Extent(1, (x.data != 0).long()), Extent(0)))
    columns = _coordinates(x)
    return Padded(torch.stack([column.data for column in columns], 1), (*columns[0].extents, Extent(len(columns))))


def _common(tensors: Sequence[Padded]) -> Padded:
    """What these broadcast to. A size that depends on the data does not broadcast."""
    extents = []
    for dim in range(-max(len(x.extents) for x in tensors), 0):
        own = [x.extents[dim] for x in tensors if len(x.extents) >= -dim and not x.extents[dim].is_one] or [Extent(1)]
        for other in own[1:]:
            if other.count is not own[0].count:
                require(torch.as_tensor(other.size == own[0].size), "shape mismatch: the indices differ in size")
        extents.append(min(own, key=lambda extent: (extent.count is not None, extent.bound)))
    return Padded(None, tuple(extents))


@rule("masked_select")
def _masked_select(op: OpOverload, out: Any, arguments: Arguments) -> Padded:
    whole = _common(operands(arguments))
    x, mask = (each.broadcastable_to(whole).data.expand(whole.bounds) for each in operands(arguments))
    places = _places((mask.bool() & whole.valid()).flatten())
    return Padded(taken(x.flatten(), 0, places.data), places.extents)


class _Indexing:
    """Advanced indexing, with masks turned into indices and every index in range."""

    def __init__(self, x: Padded, given: Sequence[Padded | None], *, wraps: bool = True) -> None:
        listed: list[Padded | None] = []
        for index in given:
            if index is not None and _is_mask(index):
                for own, theirs in zip(index.extents, x.extents[len(listed) :], strict=False):
                    if own.name != theirs.name:
                        require(torch.as_tensor(own.size == theirs.size), "the shape of the mask does not match")
            listed += _coordinates(index) if index is not None and _is_mask(index) else [index]
        self.dims = [dim for dim, index in enumerate(listed) if index is not None]
        self.common = _common([index for index in listed if index is not None])
        self.indices: list[Any] = [None] * len(listed)
        for dim in self.dims:
            index = listed[dim].broadcastable_to(self.common).data.expand(self.common.bounds)  # type: ignore[union-attr]
            # Padding must pass the check even where the dimension is empty.
            extent = x.extents[dim]
            extent = (
                extent._replace(count=torch.where(self.common.valid(), extent.count, 1))
                if x.is_padded([dim])
                else extent
            )
            self.indices[dim] = checked(Padded(index, self.common.extents).masked(0), extent, wraps=wraps)
        rest = [extent for dim, extent in enumerate(x.extents) if dim not in self.dims]
        place = self.dims[0] if self.dims == list(range(self.dims[0], self.dims[-1] + 1)) else 0
        self.extents = (*rest[:place], *self.common.extents, *rest[place:])


@rule("index.Tensor")
def _index(op: OpOverload, out: Any, arguments: Arguments) -> Any:
    x, given = first(arguments), arguments["indices"]
    if any(_is_mask(index) and not index.extents for index in given):
        return NotImplemented
    indexing = _Indexing(x, given)
    return Padded(aten.index(x.data, indexing.indices), indexing.extents)


@rule("index_select embedding gather")
def _gather(op: OpOverload, out: Padded, arguments: Arguments) -> Any:
    x, index = operands(arguments)
    dim, name = arguments.get("dim", 0) % max(len(x.extents), 1), "indices" if "indices" in arguments else "index"
    data = _Indexing(x, [*[None] * dim, index], wraps=False).indices[dim] if x.extents else index.masked(0)
    if op is not aten.gather.default:
        return call(op, arguments, **{name: data})
    bounds = [size if k == dim else max(size, index.bounds[k]) for k, size in enumerate(x.bounds)]
    return fitted(x.data, bounds).gather(dim, data)


def _with_spare(x: Padded, dim: int, index: Tensor, is_real: Tensor) -> tuple[Tensor, Tensor]:
    """The data with one more slice along `dim`, and indices that send all padding there."""
    bound = x.bounds[dim]
    torch.ops.bridge.check(
        ((index >= -bound) & (index < bound) | ~is_real).all(), None, "an index is out of bounds", "IndexError"
    )
    wider = fitted(x.data, [size + (k == dim) for k, size in enumerate(x.bounds)])
    return wider, torch.where(is_real, torch.where(index < 0, index + bound, index), bound)


@rule("index_put")
def _index_put(op: OpOverload, out: Padded, arguments: Arguments) -> Any:
    x, values = first(arguments), arguments["values"]
    if any(_is_mask(index) and not index.extents for index in arguments["indices"]):
        return NotImplemented
    indexing = _Indexing(x, arguments["indices"])
    dim, target = indexing.dims[0], Padded(None, indexing.extents)
    values = Padded(values.data.view(values.bounds[-len(target.extents) :]), values.extents[-len(target.extents) :])
    for own, theirs in zip(values.extents[::-1], target.extents[::-1], strict=False):
        if not own.is_one and (own.count is not None or theirs.count is not None):
            require(torch.as_tensor(own.size == theirs.size), "shape mismatch: the values do not fit the places")
    data, indexing.indices[dim] = _with_spare(x, dim, indexing.indices[dim], indexing.common.valid())
    return aten.index_put(data, indexing.indices, values.broadcastable_to(target).data, arguments["accumulate"])


@rule("scatter.src scatter.value scatter_add scatter_reduce.two")
def _scatter(op: OpOverload, out: Padded, arguments: Arguments) -> Any:
    x, index, *source = operands(arguments)
    dim = arguments["dim"] % len(x.extents)
    require(index.masked(0) >= 0, "scatter: an index is negative")
    inside = _Indexing(x, [*[None] * dim, index], wraps=False).indices[dim]
    data, places = _with_spare(x, dim, inside, index.valid())
    data = fitted(data, [size if k == dim else max(size, index.bounds[k]) for k, size in enumerate(data.shape)])
    values = {"src": fitted(source[0].data, index.bounds)} if source else {}
    return call(op, arguments, self=data, index=places, **values)


@rule("_unique2 _unique unique_consecutive")
def _unique(op: OpOverload, out: Any, arguments: Arguments) -> Any:
    if arguments.get("dim") is not None:
        return NotImplemented
    x = first(arguments)
    bound = math.prod(x.bounds)
    whole = Extent(bound, math.prod(extent.size for extent in x.extents) if x.dims else None, "all")
    flat = Padded(reshaped(x, [whole]), (whole,))
    values, order = (flat.data, torch.arange(bound)) if op is aten.unique_consecutive.default else sorted_along(flat, 0)
    is_real = torch.arange(bound) < whole.size
    is_new = is_real & ((values != values.roll(1)) | (torch.arange(bound) == 0))
    starts, groups = _places(is_new), (is_new.cumsum(0) - 1).clamp(min=0)
    inverse = reshaped(Padded(torch.empty_like(groups).scatter(0, order, groups), (whole,)), x.extents)
    counts = torch.zeros_like(groups).scatter_add(0, groups, is_real.long())
    nothing = Padded(groups[:0], (Extent(0),))
    return [
        Padded(taken(values, 0, starts.data), starts.extents),
        Padded(inverse, x.extents) if arguments["return_inverse"] else nothing,
        Padded(counts, starts.extents) if arguments.get("return_counts") else nothing,
    ][: 2 if op is aten._unique.default else 3]
