"""A padded tensor as a rule sees it. What lies past its true sizes may be anything."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

aten = torch.ops.aten


class Extent(NamedTuple):
    """One dimension. `count` is its true size as a 0-d tensor, or None if that is the `bound`."""

    bound: int
    count: Any = None
    name: str = ""
    """Equal for counts that are known to be equal."""

    @property
    def size(self) -> Any:
        return self.bound if self.count is None else self.count

    @property
    def is_one(self) -> bool:
        return self.count is None and self.bound == 1


class Padded(NamedTuple):
    """A tensor, or a result that a rule is to make. For that, `data` is its dtype."""

    data: Any
    extents: tuple[Extent, ...]

    @property
    def bounds(self) -> list[int]:
        return [extent.bound for extent in self.extents]

    @property
    def dims(self) -> list[int]:
        """Those that are padded."""
        return [dim for dim, extent in enumerate(self.extents) if extent.count is not None]

    def is_padded(self, dims: Iterable[int]) -> bool:
        return any(dim % len(self.extents) in self.dims for dim in dims) if self.extents else False

    def valid(self, dims: Iterable[int] | None = None) -> Tensor:
        """Where it is real along these dimensions, or along all. The mask broadcasts."""
        found, rank = torch.ones((), dtype=torch.bool), len(self.extents)
        for dim in self.dims if dims is None else {dim % rank for dim in dims if rank}.intersection(self.dims):
            found = found & along(torch.arange(self.extents[dim].bound) < self.extents[dim].count, dim, rank)
        return found

    def masked(self, fill: Any, dims: Iterable[int] | None = None) -> Tensor:
        """The data, with `fill` in the padding of these dimensions, or of all."""
        dims = self.dims if dims is None else list(dims)
        return (
            torch.where(self.valid(dims), self.data, self.data.new_full((), fill))
            if self.is_padded(dims)
            else self.data
        )

    def broadcastable_to(self, out: Padded) -> Padded:
        """It with the bounds of a result that it broadcasts to."""
        pairs = zip(self.extents, out.extents[len(out.extents) - len(self.extents) :], strict=False)
        extents = tuple(own if own.is_one else theirs for own, theirs in pairs)
        return Padded(fitted(self.data, [extent.bound for extent in extents]), extents)


def along(vector: Tensor, dim: int, rank: int) -> Tensor:
    """A vector that broadcasts along one dimension."""
    return vector.view(-1 if vector.numel() else 0, *[1] * (rank - 1 - dim % rank))


def fitted(x: Tensor, bounds: Sequence[int]) -> Tensor:
    """`x`, cut or padded at its ends to these sizes."""
    edges = [edge for size, bound in zip(x.shape[::-1], bounds[::-1], strict=True) for edge in (0, bound - size)]
    return aten.constant_pad_nd(x, edges) if any(edges) else x


def taken(x: Tensor, dim: int, positions: Tensor) -> Tensor:
    """The slices at a vector of positions. One that is out of range gives anything."""
    if not x.shape[dim]:
        return x.new_zeros(*x.shape[:dim], len(positions), *x.shape[dim:][1:])
    return x.index_select(dim, positions.clamp(0, x.shape[dim] - 1))


def as_count(number: Any) -> Any:
    """An int as it is, and a run-time one as a 0-d tensor."""
    return torch.scalar_tensor(number, dtype=torch.int64) if isinstance(number, torch.SymInt) else number  # type: ignore[arg-type]


def extreme(dtype: torch.dtype, *, largest: bool) -> Any:
    """The `largest` value of a dtype, or else the least."""
    if dtype is torch.bool or dtype.is_floating_point:
        return largest if dtype is torch.bool else torch.inf if largest else -torch.inf
    return torch.iinfo(dtype).max if largest else torch.iinfo(dtype).min
