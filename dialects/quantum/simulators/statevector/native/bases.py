"""The subspace of a register's indices that the tiles of one pass are cosets of."""

from __future__ import annotations

import torch

from bridge import kernels as k
from bridge.kernels import Pointer, Value
from dialects.quantum.simulators.statevector.native import state as layout
from dialects.quantum.simulators.statevector.native.numbers import each_bit, parity
from dialects.quantum.simulators.statevector.native.state import Machine
from dialects.quantum.simulators.statevector.native.tiles import ENTRY, LANE_FLIP

_WORD_BITS = 64


class Basis:
    """In reduced echelon form: each member alone has its pivot, which is a bit above the lanes.

    A member may move the lanes too. The tile's copy then has that done already, and the gate needs no shuffles.
    """

    def __init__(self, machine: Machine, size: int) -> None:
        self._lanes, self._size, self.rank, self._used = machine.lanes, size, k.variable(0), k.variable(0)
        self.members, self._pivots = k.allocate(size, torch.int64), k.allocate(size, torch.int64)

    def _remainder(self, index: Value) -> Value:
        rest = k.variable(index)
        with k.loop(self.rank.get()) as j:
            rest.set(rest ^ k.select(index & self._pivots[j] != 0, self.members[j], 0))
        return rest.get()

    def include(self, index: Value) -> Value:
        """Whether `index` is in the subspace but for its lanes, after growing that if there is room."""
        rest, has_room = self._remainder(index), self.rank < self._size
        with k.when((rest >= self._lanes) & has_room):
            pivot = 1 << (_WORD_BITS - 1 - k.unary("ctlz", rest))
            with k.loop(self.rank.get()) as j:
                self.members[j] ^= k.select(self.members[j] & pivot != 0, rest, 0)
            self.members[self.rank], self._pivots[self.rank] = rest, pivot
            self.rank.set(self.rank + 1)
        return (rest < self._lanes) | has_room

    def finish(self) -> Value:
        """Put the members in order of their pivots, and return all those bits."""
        pivots, by_pivot = k.variable(0), k.allocate(_WORD_BITS, torch.int64)
        with k.loop(self.rank.get()) as j:
            pivots.set(pivots | self._pivots[j])
            self._used.set(self._used | self.members[j])
            by_pivot[k.trailing_zeros(self._pivots[j])] = self.members[j]
        with each_bit(pivots.get()) as bit:
            j = k.count_ones(pivots & ((1 << bit) - 1))
            self.members[j], self._pivots[j] = by_pivot[bit], 1 << bit
        return pivots.get()

    @property
    def used_bits(self) -> Value:
        return self._used.get()

    def place(self, entry: Pointer, placed: Pointer) -> None:
        """Write the gate's masks in this basis."""
        placed[ENTRY] = entry.address
        with k.loop(layout.MASKS) as word:
            mask, local = entry[word] & ~layout.ONE, k.variable(0)
            duals = Pointer.at(k.select(word < layout.SIGN, self._pivots.address, self.members.address), torch.int64)
            with k.when(mask != 0), k.loop(self.rank.get()) as j:
                local.set(local | parity(mask & duals[j]) << j)
            placed[word] = local
        with k.loop(layout.SIGN) as word:
            placed[LANE_FLIP + word] = self._remainder(entry[word])
