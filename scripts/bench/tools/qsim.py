"""qsim, which has single precision only."""

from __future__ import annotations

import os

import cirq
import qsimcirq

from scripts.bench.workloads import Call, Circuit, Workload


def prepare(workload: Workload) -> Call | None:
    if not isinstance(workload, Circuit) or not workload.single_precision:
        return None
    qubits, theta = cirq.LineQubit.range(workload.qubits), workload.theta
    gates = (
        (cirq.CNOT if angle is None else getattr(cirq, name)(theta[angle])).on(*(qubits[wire] for wire in wires))
        for name, wires, angle, *_ in workload.gates
    )
    circuit = qsimcirq.QSimCircuit(cirq.Circuit(gates))
    observable = sum(cirq.DensePauliString(word, coefficient=weight).on(*qubits) for word, weight in workload.terms)
    options = qsimcirq.QSimOptions(cpu_threads=int(os.environ["OMP_NUM_THREADS"]), max_fused_gate_size=4)
    simulator = qsimcirq.QSimSimulator(options, circuit_memoization_size=1)
    return lambda: [simulator.simulate_expectation_values(circuit, observable)[0].real]
