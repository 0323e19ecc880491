"""The methods that run a whole circuit on its support: `sector`, and `batch` for many small registers."""

from __future__ import annotations

import collections
import functools
import itertools
import math
from typing import Any

from dialects.quantum.ir.circuits import Circuit, parameter_count
from dialects.quantum.ir.gates import GATES, WORD_GATES, excited_wires
from dialects.quantum.ir.records import Conserved
from dialects.quantum.ir.tables import Placed
from dialects.quantum.simulators import plans
from dialects.quantum.simulators.angles import Angles
from dialects.quantum.simulators.parts import whole
from dialects.quantum.simulators.plans import PER_PAIR, Limits, Method, Obstacle, Plan
from dialects.quantum.simulators.sparse import engine
from dialects.quantum.simulators.sparse.support import MAX_ENTRIES, MAX_SLOTS

MAX_BATCH_QUBITS, MIN_COPIES = 10, 8
_MAX_WIRES = 62
_THREADS = 2
"""How many a plan counts on where its work can be shared. The choice must not depend on the machine."""


def conserved_by(gate: Placed) -> int:
    return GATES[gate.name].conserves if gate.word is None else WORD_GATES[gate.name].conserves(gate.word)


def _exchanged(gate: Placed) -> list[int]:
    """The wires that gain a one and then those that lose it, or the other way round."""
    if gate.word is not None:
        return list(itertools.chain(*excited_wires(gate.word, gate.wires)[:2]))
    return list(gate.wires[GATES[gate.name].controls :])


def _groups(qubits: int, exchanges: list[list[int]]) -> list[int]:
    """A label for each wire. The wires with one label keep their number of ones."""
    labels = list(range(qubits))
    pending = sorted(exchanges, key=len)
    while unmet := next(
        (
            x
            for x in pending
            if len({tuple(sorted(labels[w] for w in half)) for half in (x[: len(x) // 2], x[len(x) // 2 :])}) > 1
        ),
        None,
    ):
        joined = {labels[wire] for wire in unmet}
        labels = [min(joined) if label in joined else label for label in labels]
        pending = pending[pending.index(unmet) + 1 :]
    return labels


def _build(circuit: Circuit, is_native: bool, angles: Angles, cotangent: Any = None) -> Any:
    part = whole(circuit, angles)
    return engine.run_natively([part], angles, cotangent) if is_native else engine.run_portably(part, angles, cotangent)


def vector_passes(copies: int) -> float:
    """How often each thread runs a circuit for so many copies."""
    return max(math.ceil(copies / 4) / _THREADS, 1)


def _analyze_sector(circuit: Circuit, limits: Limits) -> Plan:
    plans.require_pure(circuit)
    ones, touched, uses = set[int](), set[int](), collections.Counter[Placed]()
    for gate in circuit.gates:
        if gate.name == "x" and not gate.controls and gate.wires[0] not in touched:
            ones ^= set(gate.wires)
        elif gate in uses or conserved_by(gate) >= Conserved.WEIGHT:
            touched.update(gate.wires)
            uses[gate] += 1
        else:
            raise Obstacle(f"{plans.title(gate)} does not conserve the number of ones")
    if circuit.layout.qubits > _MAX_WIRES:
        raise Obstacle(f"the register has more than {_MAX_WIRES} wires")
    exchanges = {gate: _exchanged(gate) for gate in uses if conserved_by(gate) == Conserved.WEIGHT}
    labels = _groups(circuit.layout.qubits, list(exchanges.values()))
    sizes, counts = collections.Counter(labels), collections.Counter(labels[wire] for wire in ones)
    size = math.prod(math.comb(sizes[label], counts[label]) for label in sizes)
    # A gate on k wires pairs about one in 2^k of the amplitudes, and so does a term that flips as many.
    shares = [count * 0.5 ** len(exchanges.get(gate, ())) for gate, count in uses.items()]
    shares += [0.5 ** flips.bit_count() for output in circuit.outputs for flips in {term.flips for term in output}]
    if size > MAX_SLOTS or 2 * size * sum(shares) > MAX_ENTRIES:
        raise Obstacle(f"its {size:,} amplitudes would need tables of more than {MAX_ENTRIES:,} entries")
    cost = (size * sum(shares) * PER_PAIR + 10 * len(shares)) * vector_passes(circuit.layout.copies) + plans.OVERHEAD
    reason = f"after a basis state each gate conserves the number of ones, which leaves at most {size:,} amplitudes"
    return Plan(limits.require(cost), reason, functools.partial(_build, circuit, limits.is_native))


def full_support_pairs(qubits: int, gates: Any, outputs: Any) -> float:
    """About how many pairs a circuit has if nothing limits its support but that wires start at 0."""
    live, total = set[int](), 0.0
    for gate in gates:
        live.update(gate.wires)
        steps = 0 if gate.name in ("x", "cnot", "swap", "toffoli") else max(parameter_count(gate.name), 1)
        total += steps * (10 + plans.amplitudes(len(live)) / (4 if conserved_by(gate) == Conserved.BITS else 2))
    return total + plans.amplitudes(qubits) / 3 * sum(len({term.flips for term in output}) for output in outputs)


def _analyze_batch(circuit: Circuit, limits: Limits) -> Plan:
    plans.require_pure(circuit)
    layout = circuit.layout
    if not limits.is_native:
        raise Obstacle("it needs the native kernels of the cpu target")
    if not layout.batch or layout.qubits > MAX_BATCH_QUBITS:
        raise Obstacle(f"it is for a batch of registers of at most {MAX_BATCH_QUBITS} qubits")
    if (pairs := full_support_pairs(layout.qubits, circuit.gates, circuit.outputs)) > MAX_ENTRIES / 4:
        raise Obstacle(f"its tables would have more than {MAX_ENTRIES:,} entries")
    cost = limits.require(pairs * PER_PAIR * vector_passes(layout.copies) + plans.OVERHEAD)
    reason = f"the registers are small, so each vector holds several of the {layout.copies:,}"
    return Plan(cost, reason, functools.partial(_build, circuit, True))


SECTOR, BATCH = Method("sector", _analyze_sector), Method("batch", _analyze_batch)
