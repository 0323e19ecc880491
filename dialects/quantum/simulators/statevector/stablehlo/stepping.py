"""One step, applied to amplitudes or undone."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable

from bridge import hlo
from dialects.quantum.simulators.schedule import Schedule, real_entries
from dialects.quantum.simulators.simulator import COTANGENT, STATE, Tensor, conjugate_transpose
from dialects.quantum.simulators.statevector.stablehlo.algebra import overlaps


def matrices_of(schedule: Schedule, copies: int) -> Tensor:
    """Shape (copies, rows, ENTRIES)."""
    shared = hlo.broadcast_to(schedule.shared, (copies, *schedule.shared.shape))
    return hlo.concatenate([shared, schedule.batched], 1) if schedule.batched.shape[1] else shared


@dataclasses.dataclass(frozen=True)
class RuntimeStep:
    """A step at run time. The leading dimensions of `matrix` are those of the amplitudes just before their last."""

    matrix: Tensor
    is_one: Tensor
    """For each amplitude, whether the target is 1."""
    is_active: Tensor
    partners: Callable[[Tensor], Tensor]
    """The amplitudes with the target flipped."""

    def _times(self, matrix: Tensor, x: Tensor) -> Tensor:
        flat = hlo.reshape(hlo.convert(matrix, x.dtype), (*matrix.shape[:-2], 4))
        m00, m01, m10, m11 = (hlo.narrow(flat, flat.ndim - 1, k, 1) for k in range(4))
        mixed = hlo.select(self.is_one, m11, m00) * x + hlo.select(self.is_one, m10, m01) * self.partners(x)
        return hlo.select(self.is_active, mixed, x)

    def apply(self, x: Tensor) -> Tensor:
        return self._times(self.matrix, x)

    def unapply(self, pair: Tensor) -> tuple[Tensor, Tensor]:
        """The pair before the step, and the matrix's cotangent, with ENTRIES for the amplitudes' dimension."""
        before = self._times(conjugate_transpose(self.matrix), pair)
        same, after = hlo.pick(before, 0, STATE), hlo.pick(pair, 0, COTANGENT)
        other = self.partners(same)
        zero, one = (hlo.select(self.is_active & side, after, 0) for side in (~self.is_one, self.is_one))
        # Entry (a, b) is Σ after[a] conj(before[b]).
        entries = overlaps([(same, zero), (other, zero), (other, one), (same, one)])
        found = real_entries(hlo.reshape(hlo.stack(entries, same.ndim - 1), (*same.shape[:-1], 2, 2)))
        return before, hlo.pick(found, found.ndim - 2, 0)
