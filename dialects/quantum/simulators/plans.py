"""What a method's analysis gives: a plan with its cost, or the obstacle that rules it out.

Costs are rough times of one call in nanoseconds. They only choose among methods that are all exact.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from dialects.quantum.ir.circuits import Circuit, Output
from dialects.quantum.ir.register import Layout
from dialects.quantum.ir.tables import Placed

_PER_GATE, _PER_AMPLITUDE, _PER_READ_AMPLITUDE, _PER_CHANNEL_ENTRY = 30.0, 0.12, 0.4, 2.0
_RENAMING = ("x", "cnot", "swap")
PER_PAIR = 2.5
"""Of the sparse kernels, for complex amplitudes. It is the same for one copy as for a vector of them."""
OVERHEAD = 20_000.0
"""A method must gain this much. That keeps small programs, which compile no further kernels then, as they are."""


class Obstacle(Exception):
    """Rules a method out. Its text says what does."""


class Limits(NamedTuple):
    cost: float
    """An analysis may stop once it cannot stay below this."""
    is_native: bool

    def require(self, cost: float) -> float:
        if cost > self.cost:
            raise Obstacle("it would take longer")
        return cost


@dataclasses.dataclass(frozen=True)
class Plan:
    cost: float
    reason: str
    build: Callable[..., Any]
    """For a circuit: from its `Angles`, the outputs; with their cotangent too, it adds to the angles' gradients.

    For a loop of shots, it takes nothing and gives the loop's results."""
    memory: int = 0
    """In bytes, where that can be much."""


class Method(NamedTuple):
    """One exact way to simulate."""

    name: str
    analyze: Callable[[Any, Limits], Plan]
    """Proves the method's condition, or raises an `Obstacle`."""


def amplitudes(bits: int) -> float:
    return math.ldexp(1, min(bits, 500))


def dense_gate_cost(layout: Layout, gates: Iterable[Placed]) -> float:
    """For one copy."""
    size, total = amplitudes(layout.index_bits), 0.0
    for gate in gates:
        share = 0 if gate.name in _RENAMING and not gate.controls else 1 + layout.is_mixed
        total += _PER_GATE + size * _PER_AMPLITUDE * share
    return total + size * _PER_CHANNEL_ENTRY * layout.is_mixed


def dense_readout_cost(layout: Layout, outputs: Iterable[Output]) -> float:
    passes = len({term.flips for output in outputs for term in output})
    return passes * (10 * _PER_GATE + amplitudes(layout.qubits) * _PER_READ_AMPLITUDE)


def dense_cost(circuit: Circuit) -> float:
    layout = circuit.layout
    return layout.copies * (dense_gate_cost(layout, circuit.gates) + dense_readout_cost(layout, circuit.outputs))


def require_pure(circuit: Circuit) -> None:
    if circuit.layout.is_mixed:
        raise Obstacle("the register is mixed")


def title(gate: Placed) -> str:
    return f"{gate.name} on wire{'s' * (len(gate.wires) > 1)} {', '.join(map(str, gate.wires))}"
