"""The method `tree`: shots that share their outcomes share their work, on the wires that are live.

Each shot still has its own draws, the very ones that it would have in a loop. After a measurement its wire is at 0, and
gets its outcome back only if something uses it again.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

from bridge import ext, hlo
from dialects.quantum.ir import ops, validation
from dialects.quantum.ir.calls import angle_names
from dialects.quantum.ir.channels import CHANNELS
from dialects.quantum.ir.circuits import wires_in
from dialects.quantum.ir.draws import drawn_term, misread, term_weights
from dialects.quantum.ir.register import Layout
from dialects.quantum.ir.tables import Placed
from dialects.quantum.simulators import lives, plans
from dialects.quantum.simulators.angles import data
from dialects.quantum.simulators.plans import Limits, Method, Obstacle, Plan
from dialects.quantum.simulators.shots import kernels
from dialects.quantum.simulators.shots.loops import Shots
from dialects.quantum.simulators.sparse.engine import LANES, cos_and_sin
from dialects.quantum.simulators.sparse.support import Support
from dialects.quantum.simulators.sparse.sweeps import FIXED, SHARED, VARYING, Tables, Variant
from dialects.quantum.simulators.unrolling import tracer
from dialects.quantum.simulators.unrolling.elements import Elements, Source, Varies

Tensor = hlo.Tensor
MAX_STATE_BYTES = 1 << 30
"""Of all branches at one time."""
MAX_CALLS, _ROWS_OF_DRAWS = 3000, 32
_MIN_DENSE_WIRES, _MAX_DENSE_WIRES = 10, 22
"""The gates before the first draw run once, and on so many wires the dense kernels do that faster."""
_PER_LOOPED_DRAW, _PER_SORTED_SHOT, _PER_CALL = 700.0, 6.0, 2000.0


def dense_cost(shots: Shots) -> float:
    gates = [event.placed for event in shots.events if isinstance(event, tracer.Gate)]
    passes = (len(shots.events) - len(gates)) * (_PER_LOOPED_DRAW + 0.4 * plans.amplitudes(shots.layout.qubits))
    return shots.count * (plans.dense_gate_cost(shots.layout, gates) + passes)


@dataclasses.dataclass
class _Epoch:
    """The time between two measurements, in which the states keep their place."""

    slots: int = 0
    branches: int = 0
    """At most."""


@dataclasses.dataclass
class _Segment:
    """The steps of one call, with the angles and the tests that differ from shot to shot."""

    first: int
    work: int = 0
    waves: dict[tuple[int, float], int] = dataclasses.field(default_factory=dict)
    tests: dict[Any, int] = dataclasses.field(default_factory=dict)


class _Planner:
    """Turns the events into `actions`, each a method of `_Builder` with its arguments."""

    def __init__(self, shots: Shots, limits: Limits) -> None:
        self.shots, self._limits, self.tables, self.actions = shots, limits, Tables(), list[tuple[Any, ...]]()
        self.shared: dict[tuple[int, float], int] = {}
        self.prefix, self.prefix_wires = self._prefix()
        self.support, self.epochs, self.is_complex = Support(self.prefix_wires), [_Epoch()], bool(self.prefix_wires)
        self.cost = plans.dense_gate_cost(
            Layout(len(self.prefix_wires), torch.complex128), (x.placed for x in self.prefix)
        )
        self._segment, self._most, self._expected = _Segment(0), 1, 1.0
        self._measured: dict[int, int] = {}
        """For each wire that is at 0 in place of its outcome, that outcome's element."""
        self._parted: set[int] = set()
        outcomes = {id(x.origin): x.first for x in shots.pool.sources if isinstance(x.origin, tracer.Measurement)}
        for event in shots.events[len(self.prefix) :]:
            match event:
                case tracer.Gate():
                    self._gate(event)
                case tracer.Measurement():
                    self._measure(event, outcomes[id(event)])
                case tracer.PauliError():
                    self._error(event)
                case tracer.Readout():
                    self._read(event)
                case _:
                    self.actions.append(("check", event))
        self._end_epoch()
        if next((action[0] for action in reversed(self.actions) if action[0] != "check"), None) == "measure":
            self.epochs[-1].slots = 0  # Nothing reads the states that the last measurement leaves.

    def _prefix(self) -> tuple[list[tracer.Gate], list[int]]:
        def is_invariant(event: Any) -> bool:
            angles = map(self.shots.value, getattr(event, "angles", ()))
            return (
                isinstance(event, tracer.Gate) and not event.tests and not any(getattr(x, "varies", 0) for x in angles)
            )

        assert self.shots.start is not None
        if self.shots.start.name == "quantum.clone":
            if self.shots.layout.qubits > _MAX_DENSE_WIRES:
                raise Obstacle(f"it copies a register of more than {_MAX_DENSE_WIRES} qubits")
            return [], list(range(self.shots.layout.qubits))
        gates = list(itertools.takewhile(is_invariant, self.shots.events))
        wires = sorted({wire for gate in gates for wire in (*gate.placed.wires, *gate.placed.controls)})
        spreading = sum(gate.placed.name not in ("x", "cnot", "toffoli", "swap") for gate in gates)
        is_dense = _MIN_DENSE_WIRES <= len(wires) <= min(_MAX_DENSE_WIRES, spreading)
        return (gates, wires) if is_dense else ([], [])

    def _spend(self, per_vector: float, calls: int = 0) -> None:
        vectors = -(-self._expected // 4)
        self.cost += per_vector * max(vectors / 2, 1) + calls * (_PER_CALL + _PER_SORTED_SHOT * self.shots.count)
        self._limits.require(self.cost)
        if len(self.actions) > MAX_CALLS:
            raise Obstacle(f"a shot has more than {MAX_CALLS:,} draws and readouts")
        if (size := self._most * (len(self.support) + 1) * 16) > MAX_STATE_BYTES:
            raise Obstacle(f"its branches could take {ext.format_bytes(size)} or more")

    def _element(self, angle: Any) -> tuple[int, Varies]:
        found = self.shots.value(angle)
        if not isinstance(found, Elements):
            found = self.shots.pool.add((), torch.float64, Varies.NEVER, np.array(found, float))
        if found.varies is Varies.FREELY:
            raise Obstacle("an angle depends on a random number")
        return found.numbers.item(), found.varies

    def _apply(self, gate: Placed, angles: Sequence[Any] = (), test: Any = None) -> None:
        elements, segment = list(map(self._element, angles)), self._segment
        row = -1 if test is None else segment.tests.setdefault(test, len(segment.tests))
        for step in self.support.apply(gate, 0, is_certain=test is None):
            source, place = FIXED, 0
            if step.use is not None:
                number, varies = elements[step.use]
                source, waves = (VARYING, segment.waves) if varies else (SHARED, self.shared)
                place = waves.setdefault((number, step.rate), len(waves))
            self.tables.add_step(step, source, place, row)
            self.is_complex |= not step.is_real
            segment.work += len(step.pairs) + 8
            self._spend((len(step.pairs) + 8) * plans.PER_PAIR)

    def _restore(self, wires: Sequence[int]) -> None:
        for wire in wires:
            if wire in self._measured:
                self._apply(Placed("x", None, (wire,), (), False), test=((self._measured.pop(wire), True),))

    def _flush(self) -> None:
        if len(self.tables.steps) > self._segment.first:
            self.actions.append(("advance", self._segment, len(self.tables.steps)))
        self._segment = _Segment(len(self.tables.steps))

    def _branch(self, outcomes: int, expected: float) -> None:
        self._most = min(self._most * outcomes, self.shots.count)
        self._expected = min(expected, self._most)
        self._spend(0, calls=1)

    def _gate(self, gate: tracer.Gate) -> None:
        for number, _ in gate.tests:
            if self.shots.pool.source_of(number).varies is Varies.FREELY and number not in self._parted:
                self._flush()
                self._parted.add(number)
                self.actions.append(("part", number))
                self._branch(2, 2 * self._expected)
        self._restore([*gate.placed.controls, *gate.placed.wires])
        self._apply(gate.placed, gate.angles, gate.tests or None)

    def _end_epoch(self) -> None:
        self.epochs[-1].slots, self.epochs[-1].branches = len(self.support) + 1, self._most

    def _measure(self, event: tracer.Measurement, outcome: int) -> None:
        self._restore([event.wire])
        self._flush()
        self._end_epoch()
        sources = self.support.collapse(event.wire)
        outcomes = int((sources < self.epochs[-1].slots - 1).any(0).sum())
        self.epochs.append(_Epoch())
        self.actions.append(("measure", event, sources, self.epochs[-1]))
        self._branch(outcomes, outcomes * self._expected)
        self._spend(4 * len(sources) * plans.PER_PAIR)
        self._measured |= {} if event.reset else {event.wire: outcome}

    def _error(self, event: tracer.PauliError) -> None:
        self._restore(event.wires)
        self._flush()
        self.actions.append(("error", event))
        is_known = isinstance(event.chances, np.ndarray) and event.name in CHANNELS
        self._branch(len(event.words), self._expected + self.shots.count * (event.chances.item() if is_known else 0.1))
        for (place, wire), (name, letters) in itertools.product(enumerate(event.wires), (("x", "XY"), ("z", "YZ"))):
            if any(flags := tuple(word[place] in letters for word in event.words)):
                self._apply(Placed(name, None, (wire,), (), False), test=(event.draw, flags))

    def _read(self, event: tracer.Readout) -> None:
        name, weights = event.op.name.removeprefix("quantum."), self.shots.value(event.arguments.get("coefficients"))
        outputs = lives.outputs_of(name, event.arguments, self.shots.layout, weights)
        self._restore(wires_in(functools.reduce(int.__or__, (x.flips | x.signs for output in outputs for x in output))))
        self._flush()
        first, forms = len(self.tables.bounds) // 3, self.support.forms(outputs)
        for both in forms:
            self.tables.add_output(both)
        work = sum(len(form.pairs) + 4 for both in forms for form in both)
        self.actions.append(
            ("read", event, first, len(outputs), work, lives.is_weighted(name, event.arguments, weights))
        )
        self._spend(work * plans.PER_PAIR, calls=1)


class _Builder:
    def __init__(self, planner: _Planner) -> None:
        self._planner, self._shots, self._pool = planner, planner.shots, planner.shots.pool
        self._variant = Variant(LANES, planner.is_complex)
        self._keys, self._count = ext.keys_of_trips(self._shots.count, self._shots.draws), self._shots.count
        self._steps, self._forms = (list(map(data, x)) for x in (planner.tables.of_steps(), planner.tables.of_forms()))
        self._shared = self._waves(planner.shared, for_each_shot=False)
        self._found: dict[int, Tensor] = {}
        """The result of each measurement and readout, by the `id` of its event."""
        self._terms: dict[int, Tensor] = {}
        self._checks: list[Tensor] = []
        self._pool.build_other, self._measurement_draws = self._leaf, self._tables_of_draws()
        types = [hlo.tensor_type([kernels.books_size(self._count)], torch.int64), self._type(planner.epochs[0])]
        self._books, self._states = hlo.custom_call(self._target("start"), types, [self._first_state()])

    def _target(self, kernel: str) -> str:
        return kernels.library(self._variant).target(kernel)

    def _type(self, epoch: _Epoch) -> ext.ir.Type:
        return hlo.tensor_type((-(-epoch.branches // LANES), epoch.slots, self._variant.slot_size), torch.float64)

    def _first_state(self) -> Tensor:
        start, planner = self._shots.start, self._planner
        if not (wires := planner.prefix_wires):
            return hlo.constant([[1.0, 0.0]])
        assert start is not None
        if start.name == "quantum.clone":
            q, dtype = ext.Opaque(start.operands[0]), self._shots.layout.dtype
        else:
            layout, dtype = Layout(len(wires), torch.complex128), torch.complex128
            (q,) = ext.build_op(ops.alloc, [ops.REGISTER.get(*layout.parameters())], len(wires))
        for (name, word, own, controls, adjoint), angles, _ in planner.prefix:
            numbers = [self._pool.build(np.array(planner._element(x)[0]), dtype=torch.float64) for x in angles]
            given = dict(zip(angle_names(name), numbers, strict=True)) | ({} if word is None else {"word": word})
            places = {"wires": list(map(wires.index, own)), "controls": list(map(wires.index, controls))}
            (q,) = ext.build_op(getattr(torch.ops.quantum, name), [q.type], q, **given, **places, adjoint=adjoint)
        (state,) = ext.build_op(ops.state, [hlo.tensor_type([2 ** len(wires)], dtype)], q)
        return hlo.convert(hlo.stack([hlo.unary(part, state) for part in ("real", "imag")], 1), torch.float64)

    def _waves(self, waves: Any, *, for_each_shot: bool) -> Tensor:
        numbers = np.array([number for number, _ in waves], np.int64)
        rates = np.array([rate for _, rate in waves], float).reshape(-1, *[1] * for_each_shot)
        angles = self._pool.build(numbers, for_each_shot=for_each_shot, dtype=torch.float64)
        return hlo.stack(cos_and_sin(angles * hlo.constant(rates)))

    def _uniform(self, draw: int, shape: Sequence[int] = (1,)) -> Tensor:
        """With the shots last."""
        found = ext.random_uniform(shape, keys=hlo.pick(self._keys, 0, draw))
        return hlo.reshape(found, [self._count]) if shape == (1,) else found

    def _tables_of_draws(self) -> Iterator[tuple[Tensor, Tensor]]:
        """A table and a row for each measurement. XLA would send many independent ops to its threads, which is slow."""
        draws = [event.draw for event in self._shots.events if isinstance(event, tracer.Measurement)]
        for first in range(0, len(draws), _ROWS_OF_DRAWS):
            own = draws[first : first + _ROWS_OF_DRAWS]
            table = ext.random_uniform((1,), keys=hlo.gather(self._keys, [hlo.constant(own)]))
            yield from ((table, hlo.constant([row])) for row in range(len(own)))

    def _leaf(self, source: Source) -> Tensor:
        origin = source.origin
        if isinstance(origin, tracer.Draw):
            return hlo.pick(self._keys, 0, origin.draw)
        if isinstance(origin, tracer.Misread):
            bits, chance = (self._pool.build(x.numbers, for_each_shot=True) for x in origin[:2])
            return misread(bits, chance, self._uniform(origin.draw, source.shape))
        return self._found[id(origin)]

    def _call(self, kernel: str, operands: Sequence[Tensor], *more: Any, states: Any = None) -> list[Tensor]:
        types, in_place = [self._books.type, states or self._states.type, *more], {0: 0} if states else {0: 0, 1: 1}
        given = [self._books, self._states, *operands]
        self._books, self._states, *results = hlo.custom_call(self._target(kernel), types, given, in_place=in_place)
        return results

    def _test(self, test: Any) -> Tensor:
        if isinstance(test[0], tuple):
            return self._shots.holds(test)
        flags = sum(flag << term for term, flag in enumerate(test[1])) if len(test[1]) < 63 else None
        term = self._terms[test[0]]
        return (
            hlo.gather(hlo.constant(list(test[1])), [term]) if flags is None else (hlo.constant(flags) >> term) & 1 > 0
        )

    def advance(self, segment: _Segment, last: int) -> None:
        tests = hlo.stack(list(map(self._test, segment.tests))) if segment.tests else hlo.full([0], False, torch.bool)
        span, waves = hlo.constant([segment.first, last, segment.work]), self._waves(segment.waves, for_each_shot=True)
        self._call("advance", [*self._steps, span, self._shared, waves, tests])

    def measure(self, event: tracer.Measurement, sources: np.ndarray, epoch: _Epoch) -> None:
        results = hlo.tensor_type([self._count], torch.bool), hlo.tensor_type((), torch.bool)
        table, row = next(self._measurement_draws)
        bits, is_fine = self._call("measure", [data(sources), table, row], *results, states=self._type(epoch))
        self._found[id(event)] = bits
        self._checks.append(is_fine)

    def part(self, number: int) -> None:
        self._call(
            "split", [self._pool.build(np.array(number), for_each_shot=True, dtype=torch.int64), hlo.constant(2)]
        )

    def error(self, event: tracer.PauliError) -> None:
        given = event.chances
        if event.name not in CHANNELS:
            chances = hlo.constant(given[None])
        elif isinstance(given, Elements):
            chances = term_weights(event.name, self._pool.build(given.numbers, for_each_shot=bool(given.varies)))
        else:
            chances = term_weights(event.name, hlo.constant(given))
        self._terms[event.draw] = drawn_term(chances, self._uniform(event.draw))
        self._call("split", [self._terms[event.draw], hlo.constant(len(event.words))])

    def read(self, event: tracer.Readout, first: int, count: int, work: int, is_sum: bool) -> None:
        kind, given = hlo.tensor_type((self._count, count), torch.float64), dict(event.arguments)
        (values,) = self._call("read", [*self._forms, hlo.constant([first, work])], kind)
        if not is_sum and given.get("coefficients") is not None:
            numbers = self._shots.value(given["coefficients"]).numbers
            given["coefficients"] = hlo.transpose(self._pool.build(numbers, for_each_shot=True), [1, 0])
        layout = dataclasses.replace(self._shots.layout, batch=(self._count,))
        result = hlo.convert(
            lives.finish_readout(event.op, given, layout, values, is_sum), Tensor(event.op.result).dtype
        )
        self._found[id(event)] = hlo.transpose(result, [*range(1, result.ndim), 0])

    def check(self, event: tracer.Check) -> None:
        self._shots.build_check(event)

    def finish(self, dtypes: Sequence[torch.dtype]) -> list[Tensor | None]:
        for name, *arguments in self._planner.actions:
            getattr(self, name)(*arguments)
        if self._checks:
            ext.check(functools.reduce(Tensor.__and__, self._checks), validation.NOT_A_STATE, error=ValueError)
        return [row and self._shots.stacked(row, dtype) for row, dtype in zip(self._shots.rows, dtypes, strict=True)]


def _analyze(shots: Shots, limits: Limits) -> Plan:
    if not limits.is_native:
        raise Obstacle("it needs the native kernels of the cpu target")
    limits.require(plans.OVERHEAD)
    planner = _Planner(shots, limits._replace(cost=limits.cost - plans.OVERHEAD))
    branches, slots = (max(getattr(epoch, key) for epoch in planner.epochs) for key in ("branches", "slots"))
    reason = f"the {shots.count:,} shots fall into at most {branches:,} branches, of at most {slots - 1:,} amplitudes"
    return Plan(planner.cost, reason, lambda dtypes: _Builder(planner).finish(dtypes))


TREE = Method("tree", _analyze)
