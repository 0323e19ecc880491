"""The shots of a Clifford circuit with Pauli noise, as one call of Stim's sampler.

Each bit that the program needs is followed as a parity of measurements, and becomes a detector. Feedback that is a
Pauli gate under such a parity becomes Stim's gate under each of those measurements.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from bridge import BridgeError, ext, hlo
from dialects.quantum.ir import arrays
from dialects.quantum.ir.calls import calls_of
from dialects.quantum.ir.channels import CHANNELS
from dialects.quantum.ir.checks import check_probability
from dialects.quantum.ir.gates import GATES
from dialects.quantum.ir.matrices import pauli_basis
from dialects.quantum.ir.tables import Placed
from dialects.quantum.simulators import plans
from dialects.quantum.simulators.plans import Obstacle, Plan
from dialects.quantum.simulators.shots import loops
from dialects.quantum.simulators.shots.loops import Shots
from dialects.quantum.simulators.unrolling import tracer
from dialects.quantum.simulators.unrolling.elements import Computation, Elements, Source
from dialects.quantum.transforms.decompose import decomposed

Tensor = hlo.Tensor
CLIFFORD_GATES = tuple(name for name, gate in GATES.items() if gate.stim)
_MAX_LOOKBACK = (1 << 24) - 1


class _Parity(NamedTuple):
    """The XOR of some measurements, and perhaps of 1."""

    measurements: frozenset[int] = frozenset()
    is_inverted: bool = False

    def __xor__(self, other: _Parity) -> _Parity:
        return _Parity(self.measurements ^ other.measurements, self.is_inverted != other.is_inverted)


_ONE = _Parity(is_inverted=True)


@functools.lru_cache(16)
def _circuit(text: str, probabilities: tuple[float, ...]) -> Any:
    import stim

    return stim.Circuit(text.format(*probabilities))


@torch.library.custom_op("quantum_device::sample_stim", mutates_args=())
def sample(seed: torch.Tensor, probabilities: torch.Tensor, text: str, shots: int, count: int) -> torch.Tensor:
    """Each shot's `count` detection events, eight in a byte. The `probabilities` go into the braces of the text."""
    sampler = _circuit(text, tuple(probabilities.tolist())).compile_detector_sampler(seed=int(seed) % 2**63)
    return torch.from_numpy(sampler.sample(shots, bit_packed=True))


sample.register_fake(lambda seed, _, text, shots, count: seed.new_empty((shots, -(-count // 8)), dtype=torch.uint8))


@functools.lru_cache(1 << 14)
def _clifford(gate: Placed) -> list[tuple[str, str]]:
    """Stim's names and targets."""
    try:
        if gate.name in GATES and not GATES[gate.name].angles:
            calls = decomposed(calls_of(gate.name, gate._asdict())[0], frozenset(CLIFFORD_GATES))
            return [(GATES[call.name].stim or "", " ".join(map(str, call.wires))) for call in calls]
    except BridgeError:
        pass
    raise Obstacle(f"{plans.title(gate)} is not a Clifford gate")


class _Writer:
    def __init__(self, shots: Shots) -> None:
        self._shots, self._pool = shots, shots.pool
        self.lines, self.probabilities, self.count = list[str](), dict[int, int](), 0
        self._outcomes: dict[int, int] = {}
        self._parities: dict[int, _Parity | None] = {}
        assert shots.start is not None
        if shots.start.name != "quantum.alloc":
            raise Obstacle("it copies a register")
        for event in shots.events:
            match event:
                case tracer.Gate():
                    self._gate(event)
                case tracer.Measurement(wire, reset):
                    self._outcomes[id(event)] = self._record(f"{'MR' if reset else 'M'} {wire}")
                case tracer.PauliError():
                    self._error(event)
                case tracer.Readout():
                    raise Obstacle(f"a shot reads {event.op.name.removeprefix('quantum.')}, and not only outcomes")

    def _record(self, line: str) -> int:
        self.lines.append(line)
        self.count += 1
        if self.count > _MAX_LOOKBACK:
            raise Obstacle(f"a shot has more than {_MAX_LOOKBACK:,} measurements")
        return self.count - 1

    def records(self, parity: _Parity) -> list[str]:
        return [f"rec[{number - self.count}]" for number in sorted(parity.measurements)]

    def _probability(self, given: Any) -> str:
        known = self._pool.number(given.numbers.item()) if isinstance(given, Elements) else given.item()
        if known is not None and 0 <= known <= 1:
            return repr(float(known))
        if not isinstance(given, Elements) or given.varies:
            raise Obstacle("a probability is out of range, or differs from shot to shot")
        return f"{{{self.probabilities.setdefault(given.numbers.item(), len(self.probabilities))}!r}}"

    def _error(self, error: tracer.PauliError) -> None:
        targets = " ".join(map(str, error.wires))
        if error.name in CHANNELS:
            return self.lines.append(f"{CHANNELS[error.name].stim}({self._probability(error.chances)}) {targets}")
        left, name = 1.0, "E"
        for word, chance in zip(error.words, error.chances.tolist(), strict=True):
            if (letters := [f"{x}{wire}" for x, wire in zip(word, error.wires, strict=True) if x != "I"]) and chance:
                self.lines.append(f"{name}({min(chance / left, 1)!r}) {' '.join(letters)}")
                left, name = max(left - chance, 1e-300), "ELSE_CORRELATED_ERROR"
        return None

    def _gate(self, gate: tracer.Gate) -> None:
        parts = _clifford(gate.placed)
        if not gate.tests:
            self.lines += [f"{name} {targets}" for name, targets in parts]
            return
        (number, wanted), *others = gate.tests
        if others or (parity := self.parity(number)) is None:
            raise Obstacle("a condition is more than a parity of outcomes")
        for name, target in parts:
            if name not in pauli_basis(1):
                raise Obstacle(f"{plans.title(gate.placed)} is inside a branch, and is no Pauli gate")
            self.lines += [f"C{name} {record} {target}" for record in self.records(parity)]
            self.lines += [f"{name} {target}"] * (parity.is_inverted == wanted)

    def parity(self, number: int) -> _Parity | None:
        """The element as a parity, if its values are 0 and 1 and it is one."""
        if number not in self._parities:
            source = self._pool.source_of(number)
            self._parities[number] = self._parity(source, number - source.first)
        return self._parities[number]

    def _parity(self, source: Source, place: int) -> _Parity | None:
        origin = source.origin
        if isinstance(origin, np.ndarray):
            return _Parity(is_inverted=bool(origin.flat[place])) if origin.flat[place] in (0, 1) else None
        if isinstance(origin, tracer.Measurement):
            return _Parity(frozenset([self._outcomes[id(origin)]]))
        if isinstance(origin, tracer.Misread):
            if (bit := self.parity(int(origin.bits.numbers.flat[place]))) is None:
                raise Obstacle("a readout error is on a bit that is no parity of outcomes")
            return bit ^ _Parity(frozenset([self._record(f"MPAD({self._probability(origin.probability)}) 0")]))
        if isinstance(origin, tracer.Draw):
            raise Obstacle("a shot draws random numbers of its own")
        if not isinstance(origin, Computation) or origin.name not in ("convert", "not", "xor", "compare"):
            return None
        operands = [self.parity(int(x.numbers.flat[place])) for x in origin.operands]
        if None in operands or (origin.name == "not" and source.dtype is not torch.bool):
            return None
        if origin.name == "compare" and (relation := arrays.relation(origin.op)) not in ("EQ", "NE"):
            return None
        operands *= 2 if len(operands) < len(origin.op.operands) else 1  # type: ignore[union-attr]
        is_inverted = origin.name == "not" or (origin.name == "compare" and relation == "EQ")
        return functools.reduce(operator.xor, operands, _ONE if is_inverted else _Parity())

    def leaves(self, numbers: np.ndarray, found: dict[int, Source]) -> None:
        """Add the sources that these elements are computed from, as far back as they are all parities."""
        for source in self._pool.sources_of(numbers):
            if source.varies and source.first not in found:
                if all(self.parity(source.first + k) is not None for k in range(int(np.prod(source.shape)))):
                    found[source.first] = source
                else:
                    for operand in source.origin.operands:
                        self.leaves(operand.numbers, found)


def _bits(packed: Tensor, start: int, reference: np.ndarray) -> Tensor:
    """Shape (shots, bits): those from the byte `start` on, each XOR its `reference`."""
    flips = np.packbits(reference, bitorder="little")
    own = hlo.narrow(packed, 1, start, len(flips)) ^ hlo.constant(flips)
    bits = (hlo.unsqueeze(own, 2) & hlo.constant(1 << np.arange(8, dtype=np.uint8))) > 0
    return hlo.narrow(hlo.reshape(bits, (packed.shape[0], 8 * len(flips))), 1, 0, len(reference))


def _analyze(shots: Shots) -> Plan:
    writer, leaves = _Writer(shots), dict[int, Source]()
    checks = [event for event in shots.events if isinstance(event, tracer.Check)]
    is_direct = [row is not None and None not in map(writer.parity, row.numbers.ravel().tolist()) for row in shots.rows]
    needed = [row.numbers for row, flag in zip(shots.rows, is_direct, strict=True) if row and not flag]
    needed += [x.numbers for check in checks for x in check.operands]
    for numbers in (*needed, np.array([number for check in checks for number, _ in check.tests], int)):
        writer.leaves(numbers, leaves)
    groups: list[list[int]] = [
        row.numbers.ravel().tolist() if row and flag else [] for row, flag in zip(shots.rows, is_direct, strict=True)
    ]
    groups.append([source.first + k for source in leaves.values() for k in range(int(np.prod(source.shape)))])
    columns: list[list[Any]] = [[writer.parity(number) for number in group] for group in groups]
    padded = [parity for group in columns for parity in (*group, *[_Parity()] * (-len(group) % 8))]
    text = "\n".join([*writer.lines, *(" ".join(["DETECTOR", *writer.records(parity)]) for parity in padded)])

    def build(dtypes: Sequence[torch.dtype]) -> list[Tensor | None]:
        probabilities = shots.pool.build(np.array(list(writer.probabilities), np.int64), dtype=torch.float64)
        if writer.probabilities:
            check_probability(probabilities)
        outcomes = _circuit(text, (0.0,) * len(writer.probabilities)).reference_sample()
        kind, given = (
            hlo.tensor_type((shots.count, len(padded) // 8), torch.uint8),
            (ext.random_bits(()), probabilities),
        )
        (packed,), start, found = ext.build_op(sample, [kind], *given, text, shots.count, len(padded)), 0, []
        for group in columns:
            reference = [outcomes[list(parity.measurements)].sum() % 2 != parity.is_inverted for parity in group]
            found.append(_bits(packed, start, np.array(reference, bool)))
            start += -(-len(group) // 8)
        rest, start = hlo.transpose(found.pop(), [1, 0]), 0
        for source in leaves.values():
            source.built = hlo.convert(hlo.narrow(rest, 0, start, size := int(np.prod(source.shape))), source.dtype)
            start += size
        for check in checks:
            shots.build_check(check)
        return [
            row and (hlo.convert(bits, dtype) if flag else shots.stacked(row, dtype))
            for row, flag, bits, dtype in zip(shots.rows, is_direct, found, dtypes, strict=True)
        ]

    return Plan(0, f"its gates are Clifford, so one call of Stim's sampler gives all {shots.count:,} shots", build)


def lower_shots(module: ext.ir.Operation) -> dict[ext.ir.Operation, str]:
    """Replace each loop of shots that the sampler can run. For the first register of each other, say why not."""
    obstacles: dict[ext.ir.Operation, str] = {}
    while loop := next((op for op in reversed(ext.walk(module)) if _is_open(op, obstacles)), None):
        start: Any = loops.first_register(loop)
        try:
            with ext.before(start):
                plan = _analyze(shots := Shots(loop))
        except Obstacle as obstacle:
            obstacles[start] = str(obstacle)
            continue
        choice = ext.MethodChoice(str(shots.layout), "stim", plan.reason, ext.source_line(start.location))
        ext.method_request().choices.append(choice)
        shots.replace(plan)
    return obstacles


def _is_open(op: ext.ir.Operation, obstacles: Any) -> bool:
    return loops.is_shots(op) and (start := loops.first_register(op)) is not None and start not in obstacles
