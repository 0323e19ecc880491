"""monoprop's Pauli propagation, with a recorded graph and no truncation. Its gates are exp(i angle generator)."""

from __future__ import annotations

import math

import numpy as np
from monoprop import Circuit, ExpGate, Pauli, PauliOperator, PauliPropagator

from scripts.bench.structured import Wide
from scripts.bench.workloads import Call, Workload


def prepare(workload: Workload) -> Call | None:
    if not isinstance(workload, Wide):
        return None
    qubits, theta, gates = workload.qubits, workload.theta, []

    def add(word: str, wires: tuple[int, ...], weight: float, index: int) -> None:
        gates.append(ExpGate(PauliOperator({Pauli(word, wires): weight}, qubits), index))

    for layer in range(workload.layers):
        for wire in range(qubits):
            add("Y", (wire,), -0.5, first := 2 * (layer * qubits + wire))
            add("Z", (wire,), -0.5, first + 1)
        for a, b in workload.pairs(layer):
            for word, wires, sign in (("ZZ", (a, b), 1.0), ("Z", (a,), -1.0), ("Z", (b,), -1.0)):
                add(word, wires, sign, theta.size)
    observable = PauliOperator({Pauli(word, wires): -1.0 for word, wires in workload.terms}, qubits)
    propagator, angles = PauliPropagator(observable, [], cutoff=qubits), np.append(theta, math.pi / 4)
    propagator.build_graph(Circuit(gates, qubits))
    if not workload.gradient:
        energy = propagator.expectation_value_functional(pare_threshold=1e-14)
        return lambda: [energy(angles)]
    both = propagator.expectation_value_and_gradient_functional(pare_threshold=1e-14)
    return lambda: [(pair := both(angles))[0], np.linalg.norm(pair[1][:-1])]
