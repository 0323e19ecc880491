"""MindQuantum's state-vector simulator, with a sparse Hamiltonian and its adjoint gradient."""

from __future__ import annotations

import numpy as np
from mindquantum import Circuit as MindCircuit
from mindquantum import Hamiltonian, QubitOperator, Simulator

from scripts.bench.workloads import Call, Circuit, Workload

_MAX_SPARSE_QUBITS = 14


def prepare(workload: Workload) -> Call | None:
    if not isinstance(workload, Circuit) or not workload.gradient or workload.is_cold:
        return None
    circuit, operator = MindCircuit(), QubitOperator()
    for name, wires, angle, *_ in workload.gates:
        if name == "cnot":
            circuit.x(*wires[::-1])
        else:
            getattr(circuit, name)(*([] if angle is None else [str(angle)]), wires[0] if len(wires) == 1 else [*wires])
    for word, weight in workload.terms:
        operator += QubitOperator(" ".join(f"{x}{wire}" for wire, x in enumerate(word) if x != "I"), weight)
    hamiltonian = Hamiltonian(operator)
    if workload.qubits <= _MAX_SPARSE_QUBITS:
        hamiltonian.sparse(workload.qubits)
    both = Simulator("mqvector", workload.qubits).get_expectation_with_grad(hamiltonian, circuit)
    theta = workload.theta[list(map(int, circuit.params_name))]
    return lambda: [(pair := both(theta))[0].real.item(), np.linalg.norm(pair[1].real)]
