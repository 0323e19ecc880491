"""Following a circuit's support while it is compiled: the basis states that can have an amplitude, each in a slot.

A gate that permutes basis states only renames slots. Any other becomes steps that each apply cos · I + sin · B to a
list of pairs of slots, and may add slots. The global phase is dropped.
"""

from __future__ import annotations

import collections
import enum
import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from dialects.quantum.ir.calls import angle_names, calls_of, substitute
from dialects.quantum.ir.circuits import Output, wires_in
from dialects.quantum.ir.gates import GATES, excited_wires
from dialects.quantum.ir.records import Call
from dialects.quantum.ir.tables import Placed
from dialects.quantum.simulators.plans import Obstacle
from dialects.quantum.simulators.steps import Multiple

MAX_SLOTS, MAX_ENTRIES = 1 << 23, 1 << 26
_BITS = 62


class Kind(enum.IntEnum):
    """Which entries of B can be other than 0."""

    REAL = 0
    SCALE = 1
    """One complex number, on the first slot of each pair."""
    CROSSED = 2
    """Imaginary ones, off the diagonal."""
    DENSE = 3


class PairStep(NamedTuple):
    kind: Kind
    matrix: np.ndarray
    pairs: np.ndarray
    use: int | None
    """The number of its angle, of which it takes `rate` times. With none, cos is 0 and sin is 1."""
    rate: float

    @property
    def is_real(self) -> bool:
        return not self.matrix.imag.any()


class Form(NamedTuple):
    """Σ value · Re(conj(a) b) over pairs of amplitudes a and b, or if it `is_imaginary` with i b."""

    is_imaginary: bool
    pairs: np.ndarray
    values: np.ndarray


@functools.cache
def _blocks(name: str, adjoint: bool) -> list[tuple[int, int, Kind, np.ndarray]]:
    """A gate's matrix as blocks on one or two of its targets' basis states, without those that are the identity."""
    (factor,) = GATES[name].factors
    factor = factor.adjoint if adjoint else factor
    matrix, found = factor.sine if factor.rate else factor.constant, []
    matrix = np.where(abs(matrix.real) < 1e-15, 0, matrix.real) + 1j * np.where(
        abs(matrix.imag) < 1e-15, 0, matrix.imag
    )
    for a in range(len(matrix)):
        b = next((b for b in np.flatnonzero(matrix[a]).tolist() if b != a), a)
        block = matrix[np.ix_([a, b], [a, b])]
        if a == b and matrix[a, a] != (0 if factor.rate else 1):
            found.append((a, b, Kind.SCALE, np.diag([matrix[a, a], 0])))
        elif a < b:
            is_crossed = not (block.real.any() or block.diagonal().any())
            found.append((a, b, Kind.CROSSED if is_crossed else Kind.DENSE if block.imag.any() else Kind.REAL, block))
    return found


@functools.lru_cache(4096)
def _calls(gate: Placed) -> list[tuple[Call, tuple[int, ...]]]:
    """Gates of one matrix each, with the wires whose parity turns it the other way. Angles name those of `gate`."""
    angles = {key: Multiple(k) for k, key in enumerate(angle_names(gate.name))}
    if gate.name == "fermionic_excitation":
        gains, losses, string = excited_wires(gate.word or "", gate.wires)
        name = "single_excitation" if len(gains) == 1 else "double_excitation"
        return [(Call(name, (*gains, *losses), (Multiple(0),), gate.controls, gate.adjoint), tuple(string))]
    calls = calls_of(gate.name, gate._asdict() | angles, cnots_are_free=True)
    if len(angles) > 1:
        calls = substitute(calls[0], GATES[gate.name].decompositions[0])
    return [(call._replace(name="phase") if call.name == "rz" and not call.controls else call, ()) for call in calls]


class Support:
    """It starts with every basis state of `wires`, in order, and the other wires at 0."""

    def __init__(self, wires: Sequence[int] = ()) -> None:
        self._bits = {wire: 1 << k for k, wire in enumerate(reversed(wires))}
        self._states = np.arange(1 << len(wires))
        self._order: np.ndarray | None = None
        self._entries = 0

    def __len__(self) -> int:
        return len(self._states)

    def _bit(self, wire: int) -> int:
        """Only the wires in use have one, so a register may have any number."""
        if wire not in self._bits:
            taken = sum(self._bits.values())
            if (free := ~taken & (taken + 1)) >> _BITS:
                raise Obstacle(f"more than {_BITS} wires are in use at once")
            self._bits[wire] = free
        return self._bits[wire]

    def _known_bits(self, wires: Sequence[int]) -> int:
        return sum(self._bits.get(wire, 0) for wire in wires)

    def _change(self, states: np.ndarray) -> None:
        if len(states) > MAX_SLOTS:
            raise Obstacle(f"more than {MAX_SLOTS:,} amplitudes can be other than 0")
        self._states, self._order = states, None

    def _slots(self, states: np.ndarray) -> np.ndarray:
        """-1 for a state that has none."""
        if self._order is None:
            self._order = np.argsort(self._states, kind="stable")
            self._sorted = self._states[self._order]
        places = np.minimum(np.searchsorted(self._sorted, states), len(self) - 1)
        return np.where(self._sorted[places] == states, self._order[places], -1)

    def _counted(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        self._entries += len(first)
        if self._entries > MAX_ENTRIES:
            raise Obstacle(f"its tables would have more than {MAX_ENTRIES:,} entries")
        return np.stack([first, second], 1).astype(np.int32)

    def _pairs(self, mask: int, first: int, second: int, string: int) -> np.ndarray:
        """The slots whose `mask` shows `first` and `second`. A missing partner gets a slot."""
        shown, flip = self._states & mask, first ^ second
        members = np.flatnonzero((shown == first) | (shown == second))
        partners = self._slots(wanted := self._states[members] ^ flip)
        is_first, is_new = shown[members] == first, partners < 0
        if is_new.any():
            partners[is_new] = len(self) + np.arange(is_new.sum())
            self._change(np.concatenate([self._states, wanted[is_new]]))
        is_turned = ~is_first ^ (np.bitwise_count(wanted & string) & 1).astype(bool)
        kept = is_first | is_new
        return self._counted(np.where(is_turned, partners, members)[kept], np.where(is_turned, members, partners)[kept])

    def apply(self, gate: Placed, first_use: int, *, is_certain: bool = True) -> Iterator[PairStep]:
        """The steps of a gate whose angles are numbered from `first_use`. One that may be skipped renames nothing."""
        for call, string in _calls(gate):
            record, bits = GATES[call.name], [self._bit(wire) for wire in call.wires]
            targets, rate = bits[record.controls :], record.factors[0].rate
            controls = sum(bits[: record.controls]) + sum(map(self._bit, call.controls))
            angle: Any = call.angles[0] if call.angles else None
            for a, b, kind, matrix in _blocks(call.name, call.adjoint):
                first, second = (controls + sum(x for k, x in enumerate(targets[::-1]) if y >> k & 1) for y in (a, b))
                shown = self._states & (mask := controls + sum(targets))
                if kind is Kind.SCALE:
                    pairs = self._counted(*[np.flatnonzero(shown == first)] * 2)
                elif angle is None and (matrix == [[0, 1], [1, 0]]).all() and (is_certain or call.is_undone):
                    self._change(self._states ^ ((shown == first) | (shown == second)) * (first ^ second))
                    continue
                else:
                    pairs = self._pairs(mask, first, second, self._known_bits(string))
                if len(pairs):
                    yield PairStep(kind, matrix, pairs, angle and first_use + angle.key, angle and rate * angle.factor)

    def collapse(self, wire: int) -> np.ndarray:
        """Take a measured wire back to 0. For each new slot, its old one under either outcome, or one past them."""
        bit, before = self._bits.pop(wire, 0), self._states
        states, slots = np.unique(before & ~bit, return_inverse=True)
        sources = np.full((len(states), 2), len(before), np.int32)
        sources[slots, (before & bit != 0).astype(int)] = np.arange(len(before))
        self._change(states)
        return sources

    def forms(self, outputs: Sequence[Output]) -> list[list[Form]]:
        """Each output as a real and an imaginary form."""

        @functools.lru_cache(64)
        def linked(flips: int) -> tuple[np.ndarray, np.ndarray]:
            is_reachable = all(wire in self._bits for wire in wires_in(flips))
            partners = self._slots(self._states ^ self._known_bits(wires_in(flips))) if is_reachable else np.full(1, -1)
            return (kept := np.flatnonzero(partners >= np.arange(len(partners)))), partners[kept]

        def form(output: Output, is_imaginary: bool) -> Form:
            groups, pairs, values = collections.defaultdict(list), [np.zeros((0, 2), np.int32)], [np.zeros(0)]
            for flips, signs, weight in output:
                if (ys := (flips & signs).bit_count()) % 2 == is_imaginary:
                    groups[flips].append(
                        (self._known_bits(wires_in(signs)), weight * (1 - (ys & 2)) * (1 + bool(flips)))
                    )
            for flips, terms in groups.items():
                first, second = linked(flips)
                states, total = self._states[second], np.zeros(len(first))
                for signs, weight in terms:
                    total += np.where(np.bitwise_count(states & signs) & 1, -weight, weight)
                kept = np.flatnonzero(total)
                pairs.append(self._counted(first[kept], second[kept]))
                values.append(total[kept])
            return Form(is_imaginary, np.concatenate(pairs), np.concatenate(values))

        return [[form(output, False), form(output, True)] for output in outputs]
