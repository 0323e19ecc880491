"""Qiskit Aer, with its gate fusion and the method that suits each workload. It has no gradients of its own."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import qiskit
from qiskit.circuit import ParameterVector
from qiskit.quantum_info import SparsePauliOp
from qiskit_aer import AerSimulator, noise

from scripts.bench.structured import Noisy, Rounds, Wide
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


def _turn(circuit: qiskit.QuantumCircuit, angles: np.ndarray) -> None:
    for wire, (tilt, twist) in enumerate(angles):
        circuit.ry(tilt, wire)
        circuit.rz(twist, wire)


def _expectation(circuit: qiskit.QuantumCircuit, terms: list[tuple[str, tuple[int, ...], float]], method: str) -> Call:
    circuit.save_expectation_value(SparsePauliOp.from_sparse_list(terms, circuit.num_qubits), circuit.qubits)
    simulator = AerSimulator(method=method)
    return lambda: [simulator.run(circuit, shots=1).result().data()["expectation_value"]]


def _rounds(workload: Rounds) -> Call:
    circuit, last = qiskit.QuantumCircuit(workload.qubits, 1), workload.qubits - 1
    for angles in workload.theta:
        for wire, angle in enumerate(angles):
            circuit.ry(angle, wire)
        circuit.cx(range(last), range(1, last + 1))
        circuit.measure(last, 0)
        with circuit.if_test((0, 1)):
            circuit.x(last)
            circuit.rx(0.5, 0)
    circuit.measure(0, 0)
    simulator, shots = AerSimulator(method="statevector", shot_branching_enable=True), workload.shots
    return lambda: [1 - 2 * simulator.run(circuit, shots=shots).result().get_counts().get("1", 0) / shots]


def _noisy(workload: Noisy) -> Call:
    circuit, wires = qiskit.QuantumCircuit(workload.qubits), range(workload.qubits)
    error = noise.depolarizing_error(4 / 3 * workload.depolarizing, 1)
    for angles in workload.theta:
        _turn(circuit, angles)
        for wire in wires[:-1]:
            circuit.cx(wire, wire + 1)
            circuit.append(error.tensor(error), [wire, wire + 1])
        for wire in wires:
            circuit.append(noise.amplitude_damping_error(workload.damping), [wire])
    return _expectation(circuit, [("Z", (wire,), 1.0) for wire in wires], "density_matrix")


def _wide(workload: Wide) -> Call | None:
    circuit = qiskit.QuantumCircuit(workload.qubits)
    for layer, angles in enumerate(workload.theta):
        _turn(circuit, angles)
        for pair in workload.pairs(layer):
            circuit.cz(*pair)
    terms = [(*term, -1.0) for term in workload.terms]
    return None if workload.gradient else _expectation(circuit, terms, "matrix_product_state")


_SPECIAL: dict[type, Callable[..., Call | None]] = {Feedback: _feedback, Rounds: _rounds, Noisy: _noisy, Wide: _wide}


def prepare(workload: Workload) -> Call | None:
    if type(workload) in _SPECIAL:
        return _SPECIAL[type(workload)](workload)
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
