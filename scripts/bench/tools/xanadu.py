"""PennyLane on `lightning.qubit` or `default.qubit`, and Catalyst on `lightning.qubit`. Gradients are adjoint."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np
import pennylane as qml

from scripts.bench.structured import Quanvolution
from scripts.bench.workloads import WARM_UPS, Adapt, Call, Circuit, Classifier, Feedback, NewProcess, Slope, Workload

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
    "pauli_rot": qml.PauliRot,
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


@functools.cache
def _observable(terms: tuple[tuple[str, float], ...]) -> Any:
    return qml.Hamiltonian([weight for _, weight in terms], [qml.pauli.string_to_pauli_word(word) for word, _ in terms])


def _energy(circuit: Circuit, variant: str) -> Any:
    observable, dtype = _observable(tuple(circuit.terms)), np.complex64 if circuit.single_precision else np.complex128
    if variant in ("default.qubit", "hlo.qubit"):
        device = qml.device(variant, circuit.qubits)
    else:
        device = qml.device("lightning.qubit", circuit.qubits, c_dtype=dtype)

    @qml.qnode(device, diff_method="adjoint" if circuit.gradient else None)
    def energy(theta: Any) -> Any:
        if circuit.looped_layers and variant == "catalyst":
            _loops(theta, circuit.qubits, circuit.looped_layers)
            return qml.expval(observable)
        for name, wires, angle, matrix, word, scale in circuit.gates:
            angles = [] if angle is None else [theta[angle] if scale is None else scale * theta[angle]]
            GATES[name](*angles, *(given for given in (matrix, word) if given is not None), wires=wires)
        return qml.expval(observable)

    return energy


def _slope(circuit: Circuit) -> Slope:
    slope = qml.grad(_energy(circuit, "lightning.qubit"))
    return lambda theta: (slope(qml.numpy.array(theta)), slope.forward)[::-1]


def _circuit(circuit: Circuit, variant: str) -> Call:
    energy = _energy(circuit, variant)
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
    plain = circuit.theta  # PennyLane indexes its own kind of array more slowly.
    return lambda: [energy(plain)]


def _rot_layers(qubits: int, layers: int, device: str) -> Any:
    import torch

    torch.set_default_dtype(torch.float64)  # PennyLane gives its results in this.
    wires = range(qubits)

    @qml.qnode(qml.device(device, qubits), interface="torch")
    def circuit(features: Any, angles: Any) -> Any:
        qml.AngleEmbedding(features, wires, rotation="Y")
        qml.StronglyEntanglingLayers(angles, wires, ranges=[1] * layers)
        return [qml.expval(qml.Z(wire)) for wire in wires]

    return lambda features, angles: torch.stack(circuit(features, angles), -1)


def _classifier(workload: Classifier, device: str) -> Call:
    from scripts.bench.tools.hybrid import training_step

    return training_step(workload, _rot_layers(workload.qubits, workload.layers, device))


def _quanvolution(workload: Quanvolution) -> Call:
    import torch

    layer, pixels = _rot_layers(workload.qubits, workload.layers, "default.qubit"), torch.from_numpy(workload.pixels)
    theta = torch.from_numpy(workload.theta).requires_grad_()
    return lambda: [(x := layer(pixels, theta).square().mean()).item(), torch.autograd.grad(x, theta)[0].norm().item()]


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


_TINY_GRADIENT = """
import pennylane as qml
@qml.qnode(qml.device("lightning.qubit", 1))
def value(angle):
    qml.RX(angle, 0)
    return qml.expval(qml.Z(0))
slope = qml.grad(value)
print(*(slope(qml.numpy.array(0.3)), slope.forward)[::-1])
"""


def prepare(workload: Workload, variant: str) -> Call | None:
    if variant == "lightning.qubit":
        for other in WARM_UPS:
            _circuit(other, variant)()
        if isinstance(workload, Adapt):
            return lambda: workload.run(_slope)
        if isinstance(workload, NewProcess):
            return workload.running(_TINY_GRADIENT)
    if isinstance(workload, Circuit) and workload.is_eager == (variant == "default.qubit"):
        return None if workload.single_precision and variant == "catalyst" else _circuit(workload, variant)
    if isinstance(workload, Quanvolution) and variant == "default.qubit":
        return _quanvolution(workload)
    if isinstance(workload, Classifier) and variant != "catalyst":
        return _classifier(workload, variant)
    return _feedback(workload) if isinstance(workload, Feedback) and variant == "catalyst" else None
