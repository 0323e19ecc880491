"""Qulacs. Its rotations turn the other way, and its first target is a matrix's least significant bit."""

from __future__ import annotations

import numpy as np
import qulacs

from scripts.bench.structured import Metric
from scripts.bench.workloads import Call, Circuit, Feedback, Workload

_PAULIS = {"rx": [1], "ry": [2], "rz": [3], "rzz": [3, 3]}
_FIXED = {
    "h": qulacs.gate.H,
    "x": qulacs.gate.X,
    "cnot": qulacs.gate.CNOT,
    "swap": qulacs.gate.SWAP,
    "toffoli": qulacs.gate.TOFFOLI,
}


def _feedback(workload: Feedback) -> Call:
    """The measurements are deferred, so the shots are samples of one state."""
    last = 2 * workload.hops
    circuit, state, z = qulacs.QuantumCircuit(last + 1), qulacs.QuantumState(last + 1), qulacs.Observable(last + 1)
    z.add_operator(1.0, f"Z {last}")
    circuit.add_RY_gate(0, -workload.angle)
    for a, b, c in (range(source, source + 3) for source in range(0, last, 2)):
        for name, *wires in (("H", b), ("CNOT", b, c), ("CNOT", a, b), ("H", a), ("CNOT", b, c), ("CZ", a, c)):
            circuit.add_gate(getattr(qulacs.gate, name)(*wires))

    def call() -> list[float]:
        state.set_zero_state()
        circuit.update_quantum_state(state)
        state.sampling(workload.shots)
        return [z.get_expectation_value(state)]

    return call


def _metric(workload: Metric) -> Call:
    """A rotation's derivative is half of it at π more."""
    circuit, state = qulacs.ParametricQuantumCircuit(workload.qubits), qulacs.QuantumState(workload.qubits)
    for layer in workload.theta:
        for wire, (tilt, twist) in enumerate(layer):
            circuit.add_parametric_RY_gate(wire, -tilt)
            circuit.add_parametric_RZ_gate(wire, -twist)
        for wire in range(workload.qubits - 1):
            circuit.add_CNOT_gate(wire, wire + 1)

    def shifted(position: int, shift: float) -> np.ndarray:
        circuit.set_parameter(position, (angle := circuit.get_parameter(position)) - shift)
        state.set_computational_basis((1 << workload.electrons) - 1)
        circuit.update_quantum_state(state)
        circuit.set_parameter(position, angle)
        return state.get_vector()

    def call() -> list[float]:
        slopes = np.array([shifted(k, np.pi) for k in range(workload.theta.size)]).view(float)
        phases = slopes @ (1j * shifted(0, 0.0)).view(float)
        matrix = (slopes @ slopes.T - np.outer(phases, phases)) / 4
        return [matrix.trace(), float(np.linalg.norm(matrix))]

    return call


def prepare(workload: Workload) -> Call | None:
    if isinstance(workload, Feedback):
        return _feedback(workload)
    if isinstance(workload, Metric):
        return _metric(workload)
    if not isinstance(workload, Circuit) or workload.single_precision or workload.is_cold or workload.is_eager:
        return None
    observable, theta = qulacs.Observable(workload.qubits), workload.theta
    for word, weight in workload.terms:
        observable.add_operator(weight, " ".join(f"{letter} {w}" for w, letter in enumerate(word) if letter != "I"))
    circuit, owners = qulacs.ParametricQuantumCircuit(workload.qubits), []
    for name, wires, angle, matrix, *_ in workload.gates:
        if name in _PAULIS and len(wires) == 1:
            getattr(circuit, f"add_parametric_{name.upper()}_gate")(wires[0], 0.0)
        elif name in _PAULIS:
            circuit.add_parametric_multi_Pauli_rotation_gate(list(wires), _PAULIS[name], 0.0)
        elif name == "cphase":
            gate = qulacs.gate.DenseMatrix(wires[1], np.diag([1, np.exp(1j * theta[angle])]))
            gate.add_control_qubit(wires[0], 1)
            circuit.add_gate(gate)
        else:
            circuit.add_gate(_FIXED[name](*wires) if matrix is None else qulacs.gate.DenseMatrix(wires[::-1], matrix))
        owners += [angle] if name in _PAULIS else []
    state = qulacs.QuantumState(workload.qubits)

    def call() -> list[float]:
        for position, owner in enumerate(owners):
            circuit.set_parameter(position, -theta[owner])
        state.set_zero_state()
        circuit.update_quantum_state(state)
        value = observable.get_expectation_value(state)
        if not workload.gradient:
            return [value]
        return [value, float(np.linalg.norm(np.bincount(np.array(owners), circuit.backprop(observable))))]

    return call
