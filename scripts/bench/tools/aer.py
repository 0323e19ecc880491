"""Qiskit Aer's state-vector simulator, with its gate fusion. It has no gradients of its own."""

from __future__ import annotations

import qiskit
from qiskit.circuit import ParameterVector
from qiskit.quantum_info import SparsePauliOp
from qiskit_aer import AerSimulator

from scripts.bench.workloads import Call, Circuit, Feedback, Workload

_NAMES = {"cnot": "cx", "toffoli": "ccx", "cphase": "cp"}


def _feedback(workload: Feedback) -> Call:
    last = 2 * workload.hops
    circuit = qiskit.QuantumCircuit(last + 1, last)
    circuit.ry(workload.angle, 0)
    for source in range(0, last, 2):
        circuit.h(source + 1)
        circuit.cx(source + 1, source + 2)
        circuit.cx(source, source + 1)
        circuit.h(source)
        circuit.measure([source, source + 1], [source, source + 1])
        for bit, correct in ((source + 1, circuit.x), (source, circuit.z)):
            with circuit.if_test((bit, 1)):
                correct(source + 2)
    circuit.save_expectation_value(SparsePauliOp("Z"), [last])
    simulator = AerSimulator(method="statevector")
    return lambda: [simulator.run(circuit, shots=workload.shots).result().data()["expectation_value"]]


def prepare(workload: Workload) -> Call | None:
    if isinstance(workload, Feedback):
        return _feedback(workload)
    if not isinstance(workload, Circuit) or workload.gradient or workload.is_cold or workload.is_eager:
        return None
    circuit, theta = qiskit.QuantumCircuit(workload.qubits), ParameterVector("theta", len(workload.theta))
    for name, wires, angle, matrix, *_ in workload.gates:
        if matrix is None:
            getattr(circuit, _NAMES.get(name, name))(*([] if angle is None else [theta[angle]]), *wires)
        else:
            circuit.unitary(matrix, wires[::-1])
    circuit.save_expectation_value(
        SparsePauliOp.from_list([(word[::-1], c) for word, c in workload.terms]), circuit.qubits
    )
    simulator = AerSimulator(method="statevector", precision="single" if workload.single_precision else "double")
    bound = circuit.assign_parameters(workload.theta)
    return lambda: [simulator.run(bound, shots=1).result().data()["expectation_value"]]
