"""hlo-bridge."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

import bridge
from dialects import quantum as qu
from scripts.bench.tools import ours_structured, pytorch
from scripts.bench.tools.hybrid import training_step
from scripts.bench.workloads import WARM_UPS, Adapt, Call, Circuit, Classifier, Feedback, NewProcess, Slope, Workload

Tensor = torch.Tensor


def _looped(q: Tensor, theta: Tensor, qubits: int, count: int) -> Tensor:
    def layer(i: Tensor, q: Tensor) -> Tensor:
        def rotate(wire: Tensor, q: Tensor) -> Tensor:
            angles = theta.view(count, qubits, 3)[i, wire]
            return qu.rz(qu.ry(qu.rx(q, angles[0], wire), angles[1], wire), angles[2], wire)

        q = bridge.for_loop(qubits, rotate, q)
        return bridge.for_loop(qubits, lambda wire, q: qu.cnot(q, wire, (wire + 1) % qubits), q)

    return bridge.for_loop(count, layer, q)


def _energy(circuit: Circuit) -> Callable[[Tensor], Tensor]:
    qubits, count, terms = circuit.qubits, circuit.looped_layers, tuple(circuit.terms)
    dtype = torch.complex64 if circuit.single_precision else torch.complex128
    gates = tuple(
        (g.name, g.wires, g.angle, None if g.matrix is None else tuple(map(tuple, g.matrix.tolist())), g.word, g.scale)
        for g in circuit.gates
    )

    def energy(theta: Tensor) -> Tensor:
        q = qu.alloc(qubits, dtype=dtype)
        if count:
            return qu.expval(_looped(q, theta, qubits, count), terms)
        for name, wires, angle, matrix, word, scale in gates:
            angles = () if angle is None else (theta[angle] if scale is None else scale * theta[angle],)
            given: Any = (matrix or word, wires) if matrix or word else wires
            q = getattr(qu, name)(q, *angles, *given)
        return qu.expval(q, terms)

    return energy if circuit.is_eager else bridge.compile(energy)


def _circuit(circuit: Circuit) -> Call:
    return ours_structured.timed(_energy(circuit), circuit.theta, circuit.gradient)


def _slope(circuit: Circuit) -> Slope:
    energy = _energy(circuit)

    def slope(angles: np.ndarray) -> tuple[float, np.ndarray]:
        value = energy(theta := torch.from_numpy(angles).requires_grad_())
        return value.item(), torch.autograd.grad(value, theta)[0].numpy()

    return slope


def _feedback(workload: Feedback) -> Call:
    def shot(angle: Tensor) -> Tensor:
        q = qu.ry(qu.alloc(2 * workload.hops + 1), angle, 0)
        for source in range(0, 2 * workload.hops, 2):
            q = qu.cnot(qu.h(q, source + 1), source + 1, source + 2)
            q, m0 = qu.measure(qu.h(qu.cnot(q, source, source + 1), source), source)
            q, m1 = qu.measure(q, source + 1)
            q = bridge.cond(m1, qu.x, lambda q, _: q, (q, source + 2))
            q = bridge.cond(m0, qu.z, lambda q, _: q, (q, source + 2))
        return qu.expval_z(q, [2 * workload.hops])

    shots, angle = bridge.compile(qu.shots(shot, workload.shots)), torch.tensor(workload.angle, dtype=torch.float64)
    return lambda: [shots(angle).mean().item()]


_TINY_GRADIENT = """
import torch, bridge
from dialects import quantum as qu
angle = torch.tensor(0.3, dtype=torch.float64, requires_grad=True)
value = bridge.compile(lambda angle: qu.expval(qu.rx(qu.alloc(1), angle, 0), "Z"))(angle)
print(value.item(), torch.autograd.grad(value, angle)[0].item())
"""


def prepare(workload: Workload) -> Call | None:
    # A cold start is that of a new program, in a process that has compiled one before; the peers are treated alike.
    for other in WARM_UPS:
        _circuit(other)()
    if isinstance(workload, Circuit):
        return _circuit(workload)
    if isinstance(workload, Adapt):
        return lambda: workload.run(_slope)
    if isinstance(workload, NewProcess):
        return workload.running(_TINY_GRADIENT)
    if isinstance(workload, Classifier):
        return training_step(workload, ours_structured.rot_layers, bridge.compile)
    if isinstance(workload, Feedback):
        return _feedback(workload)
    return ours_structured.prepare(workload) or pytorch.compiled_by(bridge.compile, workload)
