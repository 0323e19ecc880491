"""The parameters of a circuit in the IR, and their gradients."""

from __future__ import annotations

import numpy as np
import torch

from bridge import hlo
from dialects.quantum.ir.circuits import Places

Tensor = hlo.Tensor
_MAX_INLINE_ELEMENTS = 1 << 12


def data(array: np.ndarray) -> Tensor:
    """A constant for a kernel. A large one stays out of XLA's compiler."""
    return (hlo.table if array.size > _MAX_INLINE_ELEMENTS else hlo.constant)(np.ascontiguousarray(array))


def rows_of(x: Tensor, rows: np.ndarray) -> Tensor:
    """`x[rows]`, as a slice where that will do."""
    step = int(rows[1] - rows[0]) if len(rows) > 1 else 1
    if len(rows) and (step < 1 or (np.diff(rows) != step).any()):
        return hlo.gather(x, [hlo.constant(rows)])
    return hlo.narrow(x, 0, int(rows[0]) if len(rows) else 0, len(rows), step)


def summed_rows(count: int, rows: np.ndarray, x: Tensor) -> Tensor:
    """The transpose of `rows_of`: so many rows, each the sum of those of `x` that name it."""
    if len(rows) == count and (np.sort(rows) == np.arange(count)).all():
        return rows_of(x, np.argsort(rows))
    zeros = hlo.full((count, *x.shape[1:]), 0, x.dtype)
    return hlo.scatter(zeros, [hlo.constant(rows)], x, lambda a, b: a + b) if len(rows) else zeros


class Angles:
    """A circuit's parameters, by the `positions` of its `Places`. If none has a batch, there is one copy."""

    def __init__(self, shared: Tensor, batched: Tensor, places: Places) -> None:
        self.positions, self._given, self._batched = places.positions, shared.type.shape[0], batched
        self._shared, self._numbers = hlo.concatenate([shared, hlo.constant(places.numbers)]), places.numbers
        self.copies: int = batched.type.shape[1] if (self.positions < 0).any() else 1
        self._gradients: list[tuple[np.ndarray, Tensor]] = []

    def number(self, position: int) -> float | None:
        """The value at a position, if it is a constant."""
        return float(self._numbers[position - self._given]) if position >= self._given else None

    def shared(self, positions: np.ndarray) -> Tensor:
        return rows_of(self._shared, positions)

    def batched(self, positions: np.ndarray) -> Tensor:
        return rows_of(self._batched, ~positions) if len(positions) else hlo.full((0, self.copies), 0, torch.float64)

    def rows(self, positions: np.ndarray) -> Tensor:
        """Shape (positions, copies)."""
        is_shared = positions >= 0
        spread = hlo.broadcast_in_dim(self.shared(positions[is_shared]), (int(is_shared.sum()), self.copies), [0])
        both = hlo.concatenate([spread, self.batched(positions[~is_shared])])
        return rows_of(both, np.argsort(np.argsort(~is_shared, kind="stable")))

    def add_gradients(self, positions: np.ndarray, rows: Tensor) -> None:
        """`rows` has one for each position. That of a shared one is summed."""
        self._gradients.append((positions, rows))

    def gradients(self) -> list[Tensor]:
        """Those of the op's two operands."""
        shared, batched = (hlo.full(x.shape, 0, torch.float64) for x in (self._shared, self._batched))
        for positions, rows in self._gradients:
            if len(own := np.flatnonzero(positions >= 0)):
                shared += summed_rows(shared.type.shape[0], positions[own], hlo.reduce("add", rows_of(rows, own), [1]))
            if len(own := np.flatnonzero(positions < 0)):
                batched += summed_rows(batched.type.shape[0], ~positions[own], rows_of(rows, own))
        return [hlo.narrow(shared, 0, 0, self._given), batched]

    def unless_nan(self, outputs: Tensor) -> Tensor:
        """A method may skip a gate that no output depends on, but an angle that is not finite spoils them all."""
        shared, batched = (np.unique(self.positions[side]) for side in (self.positions >= 0, self.positions < 0))
        zeros = hlo.reduce("add", 0 * self.shared(shared), [0]) + hlo.reduce(
            "add", 0 * self.batched(batched[::-1]), [0]
        )
        return outputs + hlo.unsqueeze(zeros, 1)
