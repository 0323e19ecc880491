"""A tile, which is what one sweep runs over, and a gate as placed on it."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import torch

from bridge import kernels as k
from bridge.kernels import Pointer, Value
from dialects.quantum.simulators.statevector.native import state as layout
from dialects.quantum.simulators.statevector.native.numbers import parity
from dialects.quantum.simulators.statevector.native.state import ONE, Amplitudes, Machine

# A placed gate starts with its entry's masks as they act on a tile's vectors, and what is left of its flips for the
# lanes. The last words depend on the sweep.
LANE_FLIP, SECOND_LANE_FLIP, ENTRY, SWEEP, COUNT, EXTRA = range(layout.MASKS, layout.MASKS + 6)
PLACED_WORDS = EXTRA + 4

START, SIZE, STRIDE, BASE, HOME, HOME_STRIDE, OFFSETS, FOLLOWING, UNFETCHED, FIXED, FIXED_VALUES, TILE_WORDS = range(12)
RUN_BITS = 2
"""So many of the lowest bits of a vector's index always belong to the tile."""

_FETCH_BITS = 2  # The next tile is fetched over four full sweeps, whose arithmetic hides the wait.
_CACHE_LINE = 64
_SPARE = 63  # More bits than a tile has.


def entry_of(placed: Pointer) -> Pointer:
    return Pointer.at(placed[ENTRY], torch.int64)


class Tile:
    """`size` vectors of each half. Amplitude (j, l) is the register's `base * lanes ^ offsets[j] ^ l`, or a copy."""

    def __init__(self, machine: Machine, words: Pointer) -> None:
        self.machine, self._words, self.size, self.base = machine, words, words[SIZE], words[BASE]
        self.halves, self.homes = self._halves(START, STRIDE), self._halves(HOME, HOME_STRIDE)
        self.offsets = Pointer.at(words[OFFSETS], torch.int64)

    def _halves(self, start: int, stride: int) -> list[Amplitudes]:
        first = Amplitudes(self.machine, Pointer.at(self._words[start], self.machine.real))
        return [Amplitudes(self.machine, first.vector(self._words[stride] * j)) for j in range(self.machine.halves)]

    @staticmethod
    def describe(start: Pointer, size: Value) -> Pointer:
        """The words of a tile that is a whole register."""
        words = k.allocate(TILE_WORDS, torch.int64)
        words[START] = words[HOME] = start.address
        words[SIZE] = words[STRIDE] = words[HOME_STRIDE] = size
        words[BASE] = words[OFFSETS] = words[FOLLOWING] = words[UNFETCHED] = words[FIXED] = words[FIXED_VALUES] = 0
        return words

    @staticmethod
    def fetch_next(words: Pointer, following: Value) -> None:
        """The next tile is scattered, so the processor would not fetch its cache lines by itself."""
        words[FOLLOWING], words[UNFETCHED] = following, words[SIZE] << _FETCH_BITS

    def vectors(self, cleared: Value) -> Vectors:
        """Those that may not be zero, and whose indices have none of the bits `cleared`."""
        return Vectors((self.size - 1) & ~(cleared | self._words[FIXED]), self._words[FIXED_VALUES])

    def odd_lanes(self, sign: Value) -> Value:
        """A wire's values on the first vector, as a bit for each lane."""
        return self.machine.odd_lanes(sign) ^ -parity(sign & (self.base << self.machine.lane_bits | ONE))

    def fetch(self, vectors: int) -> None:
        """Call in each step of a sweep that takes so many vectors at a time."""
        if not self.machine.plans:
            return
        with k.when((left := self._words[UNFETCHED]) >= vectors):
            self._words[UNFETCHED] = left - vectors
            for j in range(max(vectors >> _FETCH_BITS, 1)):
                position = self.size - 1 - j - ((left - vectors) >> _FETCH_BITS)
                self.fetch_home(self._words[FOLLOWING] ^ self.offsets[position] >> self.machine.lane_bits, 1)

    def fetch_home(self, index: Value, vectors: int) -> None:
        for home in self.homes:
            for line in range(0, 2 * self.machine.tuning.vector_bytes * vectors, _CACHE_LINE):
                (home.vector(index).view(torch.int8) + line).prefetch()


@k.function
def _narrow(steps: Pointer, sign: Value, wanted: Value) -> None:
    """See `Vectors` for `steps`."""
    size, chosen = steps[-1], k.variable(-1)
    with k.loop(size) as j:
        chosen.set(k.select(parity(steps[j] & sign) != 0, j, chosen))
    is_wrong = parity(steps[-2] & sign) != wanted
    with k.when(chosen >= 0):
        step = steps[chosen]
        steps[-2] ^= k.select(is_wrong, step, 0)
        steps[-1] = size - 1
        with k.loop(size - 1) as j:
            other = steps[j + (j >= chosen).to(torch.int64)]
            steps[j] = other ^ -parity(other & sign) & step
    with k.when((chosen < 0) & is_wrong):
        steps[-1] = -1


class Vectors:
    """An affine subspace of a tile: a basis, after its size (-1 if the subspace is empty) and one member."""

    def __init__(self, free_bits: Value, member: Value) -> None:
        self._steps, left = k.allocate(_SPARE + 2, torch.int64) + 2, k.variable(free_bits)
        self._steps[-1], self._steps[-2] = k.count_ones(left), member
        with k.loop(self._steps[-1] + 1) as j:
            self._steps[j] = left & -left
            left.set(left & (left - 1))

    def keep(self, sign: Value, wanted: Value) -> None:
        """Keep those whose parity under `sign` is `wanted`."""
        _narrow(self._steps, sign, wanted)

    @property
    def exist(self) -> Value:
        return self._steps[-1] >= 0

    @contextlib.contextmanager
    def each(self) -> Iterator[Value]:
        """This ends the subspace."""
        index = k.variable(self._steps[-2])
        with k.loop(1, self._steps[-1]) as j:
            self._steps[j] ^= self._steps[j - 1]
        with k.loop(1 << self._steps[-1]) as number:
            yield index.get()
            index.set(index ^ self._steps[k.trailing_zeros(number + 1)])
