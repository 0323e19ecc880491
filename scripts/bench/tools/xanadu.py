"""PennyLane on `lightning.qubit` or `default.qubit`, and Catalyst on `lightning.qubit`. Gradients are adjoint."""

from __future__ import annotations

from typing import Any

import numpy as np
import pennylane as qml

from scripts.bench.workloads import Call, Circuit, Classifier, Feedback, Workload

GATES = {
    "h": qml.Hadamard,
    "x": qml.PauliX,
    "cnot": qml.CNOT,
    "swap": qml.SWAP,
    "toffoli": qml.Toffoli,
    "rx": qml.RX,
    "ry": qml.RY,
    "rz": qml.RZ,
    "rzz": qml.IsingZZ,
    "cphase": qml.ControlledPhaseShift,
    "unitary": qml.QubitUnitary,
}


def _loops(theta: Any, qubits: int, count: int) -> None:
    def rotate(wire: Any, i: Any) -> Any:
        for position, gate in enumerate((qml.RX, qml.RY, qml.RZ)):
            gate(theta[3 * (i * qubits + wire) + position], wires=wire)
        return i

    def entangle(wire: Any) -> None:
        qml.CNOT([wire, (wire + 1) % qubits])

    def layer(i: Any) -> None:
        qml.for_loop(qubits)(rotate)(i)
        qml.for_loop(qubits)(entangle)()

    qml.for_loop(count)(layer)()


def _circuit(circuit: Circuit, variant: str) -> Call:
    words = [qml.pauli.string_to_pauli_word(word) for word, _ in circuit.terms]
    observable = qml.Hamiltonian([weight for _, weight in circuit.terms], words)
    device = qml.device(
        "lightning.qubit", circuit.qubits, c_dtype=np.complex64 if circuit.single_precision else np.complex128
    )

    @qml.qnode(device, diff_method="adjoint" if circuit.gradient else None)
    def energy(theta: Any) -> Any:
        if circuit.looped_layers and variant == "catalyst":
            _loops(theta, circuit.qubits, circuit.looped_layers)
            return qml.expval(observable)
        for name, wires, angle, matrix in circuit.gates:
            GATES[name](*([matrix] if matrix is not None else [] if angle is None else [theta[angle]]), wires=wires)
        return qml.expval(observable)

    theta = qml.numpy.array(circuit.theta, requires_grad=circuit.gradient)
    if variant == "catalyst":
        import catalyst

        qml.qjit(qml.qnode(qml.device("lightning.qubit", 1))(lambda: qml.expval(qml.Z(0))))()
        compiled, plain = qml.qjit(catalyst.value_and_grad(energy) if circuit.gradient else energy), circuit.theta
        if not circuit.is_cold:
            compiled.jit_compile((plain,))  # A very slow call is timed only once.
        if circuit.gradient:
            return lambda: [(pair := compiled(plain))[0], np.linalg.norm(pair[1])]
        return lambda: [compiled(plain)]
    if circuit.gradient:
        slope = qml.grad(energy)
        return lambda: [np.linalg.norm(slope(theta)), slope.forward][::-1]
    return lambda: [energy(theta)]


def _classifier(workload: Classifier, device: str) -> Call:
    import torch

    from scripts.bench.tools.hybrid import training_step

    torch.set_default_dtype(torch.float64)  # PennyLane gives its results in this.
    wires = range(workload.qubits)

    @qml.qnode(qml.device(device, workload.qubits), interface="torch")
    def circuit(features: Any, angles: Any) -> Any:
        qml.AngleEmbedding(features, wires, rotation="Y")
        qml.StronglyEntanglingLayers(angles, wires, ranges=[1] * workload.layers)
        return [qml.expval(qml.Z(wire)) for wire in wires]

    return training_step(workload, lambda features, angles: torch.stack(circuit(features, angles), -1))


def _feedback(workload: Feedback) -> Call:
    import catalyst
    import jax

    @qml.qnode(qml.device("lightning.qubit", 2 * workload.hops + 1))
    def shot(angle: Any) -> Any:
        qml.RY(angle, 0)
        for source in range(0, 2 * workload.hops, 2):
            qml.Hadamard(source + 1)
            qml.CNOT([source + 1, source + 2])
            qml.CNOT([source, source + 1])
            qml.Hadamard(source)
            m0, m1 = catalyst.measure(source), catalyst.measure(source + 1)
            qml.cond(m1, qml.PauliX)(source + 2)
            qml.cond(m0, qml.PauliZ)(source + 2)
        return qml.expval(qml.Z(2 * workload.hops))

    @qml.qjit
    def mean(angle: float) -> Any:
        return qml.for_loop(workload.shots)(lambda _, total: total + shot(angle))(jax.numpy.zeros(())) / workload.shots

    return lambda: [mean(workload.angle)]


def prepare(workload: Workload, variant: str) -> Call | None:
    if isinstance(workload, Circuit) and variant != "default.qubit":
        is_possible = not (workload.single_precision if variant == "catalyst" else workload.is_cold)
        return _circuit(workload, variant) if is_possible else None
    if isinstance(workload, Classifier) and variant != "catalyst":
        return _classifier(workload, variant)
    return _feedback(workload) if isinstance(workload, Feedback) and variant == "catalyst" else None
