"""hlo-bridge on the structured workloads. Each is written as a user would, and the compiler picks the method."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

import bridge
from dialects import quantum as qu
from scripts.bench.structured import Excitations, Memory, Metric, Noisy, Quanvolution, Rounds, Wide
from scripts.bench.workloads import Call

Tensor = torch.Tensor


def timed(program: Callable[..., Tensor], angles: Any, gradient: bool, *others: Tensor) -> Call:
    theta = torch.from_numpy(angles).requires_grad_(gradient)

    def call() -> list[float]:
        value = program(theta, *others)
        return [value.item(), *([torch.autograd.grad(value, theta)[0].norm().item()] if gradient else [])]

    return call


def _turned(q: Tensor, angles: Tensor) -> Tensor:
    for wire in range(len(angles)):
        q = qu.rz(qu.ry(q, angles[wire, 0], wire), angles[wire, 1], wire)
    return q


def _chained(q: Tensor, qubits: int) -> Tensor:
    for wire in range(qubits - 1):
        q = qu.cnot(q, wire, wire + 1)
    return q


def rot_layers(features: Tensor, angles: Tensor) -> Tensor:
    batch, qubits = features.shape
    q = qu.alloc(qubits, batch=batch)
    for wire in range(qubits):
        q = qu.ry(q, features[:, wire], wire)
    for layer in range(len(angles)):
        for wire in range(qubits):
            q = qu.rot(q, angles[layer, wire, 0], angles[layer, wire, 1], angles[layer, wire, 2], wire)
        for wire in range(qubits):
            q = qu.cnot(q, wire, (wire + 1) % qubits)
    return qu.expval_z(q)


@functools.singledispatch
def prepare(workload: object) -> Call | None:
    return None


@prepare.register
def _(workload: Excitations) -> Call:
    molecule, gates = workload.molecule, tuple(workload.wires)
    qubits, electrons, terms = molecule["qubits"], molecule["electrons"], tuple(map(tuple, molecule["terms"]))

    def energy(theta: Tensor) -> Tensor:
        q = qu.basis_state(qu.alloc(qubits), [1] * electrons, range(electrons))
        for k, wires in enumerate(gates):
            q = (qu.double_excitation if len(wires) == 4 else qu.single_excitation)(q, theta[k], *wires)
        return qu.expval(q, terms)

    return timed(bridge.compile(energy), workload.theta, True)


@prepare.register
def _(workload: Rounds) -> Call:
    def shot(theta: Tensor) -> Tensor:
        q = qu.alloc(workload.qubits)
        for angles in theta:
            for wire, angle in enumerate(angles):
                q = qu.ry(q, angle, wire)
            q, bit = qu.measure(_chained(q, workload.qubits), workload.qubits - 1, reset=True)
            q = bridge.cond(bit, lambda q: qu.rx(q, 0.5, 0), None, (q,))
        return qu.measure(q, 0)[1]

    return timed(
        bridge.compile(lambda theta: 1 - 2 * qu.shots(shot, workload.shots)(theta).double().mean()),
        workload.theta,
        False,
    )


@prepare.register
def _(workload: Noisy) -> Call:
    def total(theta: Tensor) -> Tensor:
        q = qu.alloc(workload.qubits, mixed=True)
        for angles in theta:
            q = _turned(q, angles)
            for wire in range(workload.qubits - 1):
                q = qu.depolarize(qu.cnot(q, wire, wire + 1), workload.depolarizing, [wire, wire + 1])
            q = qu.amplitude_damp(q, workload.damping, range(workload.qubits))
        return qu.expval_z(q).sum()

    return timed(bridge.compile(total), workload.theta, False)


@prepare.register
def _(workload: Wide) -> Call:
    terms = tuple((("I" * wires[0] + word).ljust(workload.qubits, "I"), -1.0) for word, wires in workload.terms)

    def energy(theta: Tensor) -> Tensor:
        q = qu.alloc(workload.qubits)
        for layer, angles in enumerate(theta):
            q = _turned(q, angles)
            for pair in workload.pairs(layer):
                q = qu.cz(q, *pair)
        return qu.expval(q, terms)

    return timed(bridge.compile(energy), workload.theta, workload.gradient)


@prepare.register
def _(workload: Metric) -> Call:
    def ansatz(theta: Tensor) -> Tensor:
        q = qu.basis_state(qu.alloc(workload.qubits), [1] * workload.electrons, range(workload.electrons))
        for angles in theta:
            q = _chained(_turned(q, angles), workload.qubits)
        return q

    metric, theta = bridge.compile(qu.metric_tensor(ansatz)), torch.from_numpy(workload.theta)

    def call() -> list[float]:
        matrix = metric(theta).view(theta.numel(), -1)
        return [matrix.trace().item(), matrix.norm().item()]

    return call


@prepare.register
def _(workload: Memory) -> Call:
    circuit = qu.from_stim(workload.text)

    def shot() -> tuple[Tensor, Tensor]:
        bits = circuit(qu.alloc(circuit.qubits))[1]
        return bits["detectors"], bits["observables"]

    sample = bridge.compile(qu.shots(shot, workload.shots), target="stim")
    return lambda: workload.means(*(bits.numpy() for bits in sample()))


@prepare.register
def _(workload: Quanvolution) -> Call:
    loss = bridge.compile(lambda theta, pixels: rot_layers(pixels, theta).square().mean())
    return timed(loss, workload.theta, True, torch.from_numpy(workload.pixels))
