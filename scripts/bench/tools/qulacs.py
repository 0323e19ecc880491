"""Qulacs. Its rotations turn the other way, and its first target is a matrix's least significant bit."""

from __future__ import annotations

import numpy as np
import qulacs

from scripts.bench.workloads import Call, Circuit, Workload

_PAULIS = {"rx": [1], "ry": [2], "rz": [3], "rzz": [3, 3]}
_FIXED = {
    "h": qulacs.gate.H,
    "x": qulacs.gate.X,
    "cnot": qulacs.gate.CNOT,
    "swap": qulacs.gate.SWAP,
    "toffoli": qulacs.gate.TOFFOLI,
}


def prepare(workload: Workload) -> Call | None:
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
