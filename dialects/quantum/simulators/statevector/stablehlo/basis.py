"""Moving amplitudes about, in ways that XLA's partitioner carries out without gathering them on one device.

A *place* is a bit of an amplitude's index, counted from the most significant. Between runs of gates, wire w has
place w. If the register is split, its first places are *outer*: they number the device. Only two things ever move data:
a gather within each device's share, and the reversal of one outer place, for which pairs of devices trade shares.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence

import torch

from bridge import ext, hlo
from dialects.quantum.ir.checks import Wire
from dialects.quantum.simulators.simulator import Tensor
from dialects.quantum.simulators.statevector.stablehlo.algebra import repeat, take

_NONE = 1 << 20  # Above every place.


def _ranks(keys: Tensor) -> Tensor:
    """Where each of these distinct keys comes when they are sorted."""
    return hlo.reduce("add", hlo.convert(keys < hlo.unsqueeze(keys, 1), torch.int64), [1])


def _least(where: Tensor, places: Tensor) -> Tensor:
    return hlo.reduce("minimum", hlo.select(where, places, _NONE), [0])


def _tabulated(bits: int, function: Callable[[Tensor], Tensor]) -> Tensor:
    """For each index of so many bits, a `function` that distributes over `|`.

    Two tables of half as many bits cost next to nothing, where XLA would keep one whole table outside a loop.
    """
    low = bits // 2
    table = hlo.unsqueeze(function(hlo.iota([2 ** (bits - low)]) << low), 1) | function(hlo.iota([2**low]))
    return hlo.reshape(table, [2**bits])


def _moved_bits(bits: int, source: Tensor, target: Tensor, dtype: torch.dtype) -> Tensor:
    """For each index, the number that has its bit `source[k]` as bit `target[k]`."""

    def moved(index: Tensor) -> Tensor:
        return hlo.convert(hlo.reduce("or", ((hlo.unsqueeze(index, 1) >> source) & 1) << target, [1]), dtype)

    return _tabulated(bits, moved)


@dataclasses.dataclass(frozen=True)
class Basis:
    """The last dimension of a tensor of amplitudes. Any `places` is a vector with the place of each wire."""

    qubits: int
    outer: int = 0

    @property
    def inner(self) -> int:
        return self.qubits - self.outer

    def wires(self) -> Tensor:
        return hlo.iota([self.qubits])

    def split(self, x: Tensor, dim: int = -1) -> Tensor:
        return ext.split_over_devices(x, x.ndim + dim) if self.outer else x

    def shares(self, x: Tensor, *sizes: int) -> Tensor:
        """The last dimension as the device, and then these sizes."""
        return self.split(hlo.reshape(x, (*x.shape[:-1], 2**self.outer, *sizes)), -1 - len(sizes))

    def joined(self, x: Tensor, rank: int) -> Tensor:
        """The inverse of `shares`, for `rank` sizes."""
        return self.split(hlo.reshape(self.split(x, -1 - rank), (*x.shape[: -1 - rank], 2**self.qubits)))

    def index_mask(self, mask: Wire, places: Tensor | None = None) -> Tensor:
        """A mask with bit w for wire w, as a mask of an index's bits."""
        bits = (hlo.as_tensor(mask, torch.int64) >> self.wires()) & 1
        return hlo.reduce("or", bits << (self.qubits - 1 - (self.wires() if places is None else places)), [0])

    def has_all(self, index_mask: Tensor) -> Tensor:
        return hlo.compare("EQ", self._bits_of(index_mask), index_mask)

    def is_odd(self, index_mask: Tensor) -> Tensor:
        """For each index, whether it has an odd number of these bits."""
        return hlo.compare("NE", hlo.unary("popcnt", self._bits_of(index_mask)) & 1, 0)

    def _bits_of(self, index_mask: Tensor) -> Tensor:
        return self.split(_tabulated(self.qubits, lambda index: index & index_mask))

    def _gathered(self, x: Tensor, sources: Tensor) -> Tensor:
        return self.joined(take(self.shares(x, 2**self.inner), sources), 1)

    @property
    def _index_dtype(self) -> torch.dtype:
        return torch.int32 if self.inner < 31 else torch.int64

    def flipped(self, x: Tensor, index_mask: Tensor) -> Tensor:
        """`x[..., index ^ index_mask]`."""
        for place in range(self.outer):

            def trade(_: hlo.Size, x: Tensor, place: int = place) -> list[Tensor]:
                bits = hlo.reshape(self.split(x), (*x.shape[:-1], 2**place, 2, 2 ** (self.qubits - 1 - place)))
                return [self.split(hlo.reshape(hlo.reverse(bits, [x.ndim]), x.shape))]

            # A loop of one trip or none, since it leaves its carry in place, where a branch would copy it.
            (x,) = repeat((index_mask >> (self.qubits - 1 - place)) & 1, trade, x)
        inner_mask = hlo.convert(index_mask & (2**self.inner - 1), self._index_dtype)
        return self._gathered(x, hlo.iota([2**self.inner], 0, self._index_dtype) ^ inner_mask)

    def _exchanged(
        self, x: Tensor, places: Tensor, next_pair: Callable[[Tensor], tuple[Tensor, Tensor]]
    ) -> Sequence[Tensor]:
        """Swap the wires in the two places that `next_pair(places)` names, until the first is `_NONE`."""

        def exchange(x: Tensor, places: Tensor) -> list[Tensor]:
            a, b = next_pair(places)
            both = (1 << (self.qubits - 1 - a)) | (1 << (self.qubits - 1 - b))
            is_moved = hlo.compare("EQ", places, a) | hlo.compare("EQ", places, b)
            swapped = hlo.select(self.is_odd(both), self.flipped(x, both), x)
            return [swapped, hlo.select(is_moved, a + b - places, places)]

        if not self.outer:
            return x, places
        return hlo.while_loop(lambda _, places: next_pair(places)[0] < _NONE, exchange, [x, places])

    def _rearranged_inside(self, x: Tensor, old: Tensor, new: Tensor) -> Tensor:
        last = self.qubits - 1
        return self._gathered(x, _moved_bits(self.inner, last - new, last - old, self._index_dtype))

    def rearranged(self, x: Tensor, old: Tensor, new: Tensor) -> Tensor:
        """Amplitudes whose wires are in the places `old`, with them in the places `new`."""

        def first_misplaced(places: Tensor) -> tuple[Tensor, Tensor]:
            place = _least((new < self.outer) & hlo.compare("NE", places, new), new)
            return place, _least(hlo.compare("EQ", new, place), places)

        x, old = self._exchanged(x, old, first_misplaced)
        return self._rearranged_inside(x, old, new)

    def brought_forward(self, x: Tensor, places: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
        """Give the wires of `mask` the first inner places, in order. Returns the amplitudes and the new places."""
        is_wanted = hlo.compare("NE", (mask >> self.wires()) & 1, 0)

        def eviction(places: Tensor) -> tuple[Tensor, Tensor]:
            # The wires in front were used last, so in a layered circuit they are needed last.
            is_outer = places < self.outer
            return _least(is_outer & is_wanted, places), _least(~is_outer & ~is_wanted, places)

        x, places = self._exchanged(x, places, eviction)
        inner_keys = self.wires() + hlo.select(is_wanted, hlo.constant(self.qubits), 2 * self.qubits)
        new = _ranks(hlo.select(places < self.outer, places, inner_keys))
        return self._rearranged_inside(x, places, new), new

    def places_with(self, wires: Sequence[Wire], *, last: bool = False) -> Tensor:
        """The places if `wires` come first, or last, in their own order."""
        keys = self.wires()
        for position, wire in enumerate(wires):
            key = position + (self.qubits if last else -self.qubits)
            keys = hlo.select(hlo.compare("EQ", self.wires(), wire), key, keys)
        return _ranks(keys)

    def outcomes(self, wires: Sequence[Wire]) -> Tensor:
        """For each index, the number that the bits of `wires` spell."""
        last, places = self.qubits - 1, self.places_with(wires)
        moved = self.split(_moved_bits(self.qubits, last - self.wires(), last - places, torch.int64))
        return moved >> (self.qubits - len(wires))
