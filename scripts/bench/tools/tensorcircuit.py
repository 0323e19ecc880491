"""TensorCircuit-NG on JAX under `jit`: `scan`, `vmap`, a sparse Hamiltonian, and one network for a shallow circuit."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import cotengra
import jax
import jax.flatten_util
import jax.numpy as jnp
import numpy as np
import tensorcircuit as tc
import tensornetwork as tn

from scripts.bench.structured import Noisy, Quanvolution, Wide
from scripts.bench.workloads import Call, Circuit, Classifier, vqe

tc.set_backend("jax")
tc.set_dtype("complex128")
_MAX_CONTRACTED_LAYERS = 5
_I, _X, _Z = np.eye(2), np.array([[0.0, 1], [1, 0]]), np.diag([1.0, -1])


def _timed(function: Callable[..., Any], gradient: bool, *given: Any) -> Call:
    def results(*args: Any) -> Any:
        if not gradient:
            return function(*args)[None]
        value, slopes = jax.value_and_grad(function)(*args)
        return jnp.stack([value, jnp.linalg.norm(jax.flatten_util.ravel_pytree(slopes)[0])])

    args = jax.tree.map(jnp.asarray, given)
    compiled = jax.jit(results).lower(*args).compile()
    return lambda: np.asarray(compiled(*args)).tolist()


def _contract_well() -> None:
    search = cotengra.ReusableHyperOptimizer(methods=["greedy"], minimize="combo", max_time=20, parallel=False)
    tc.set_contractor("custom", optimizer=search, preprocessing=True)


def _operator(blocks: np.ndarray, qubits: int) -> Any:
    """The matrix product operator with these blocks, from its last row to its first column."""
    tensors = [blocks[-1:], *[blocks] * (qubits - 2), blocks[:, :1]]
    return tc.quantum.tn2qop(tn.FiniteMPO([x.astype(complex) for x in tensors], backend="jax"))


def _turn(circuit: Any, angles: Any) -> None:
    for wire, (tilt, twist) in enumerate(angles):
        circuit.ry(wire, theta=tilt)
        circuit.rz(wire, theta=twist)


def _scanned(layer: Callable[[Any, Any], None], start: Any, rows: Any) -> Any:
    def step(state: Any, row: Any) -> tuple[Any, None]:
        layer(circuit := tc.Circuit(len(row), inputs=state), row)
        return circuit.state(), None

    return tc.Circuit(rows.shape[1], inputs=jax.lax.scan(step, start.state(), rows)[0])


def _rot_layers(features: Any, angles: Any) -> Any:
    wires = range(features.shape[1])

    def layer(circuit: Any, own: Any) -> None:
        for wire in wires:
            for gate, angle in zip((circuit.rz, circuit.ry, circuit.rz), own[wire], strict=True):
                gate(wire, theta=angle)
        for wire in wires:
            circuit.cnot(wire, (wire + 1) % len(wires))

    def one(row: Any) -> Any:
        circuit = tc.Circuit(len(row))
        for wire in wires:
            circuit.ry(wire, theta=row[wire])
        signs = 1.0 - 2 * (np.arange(1 << len(row))[:, None] >> np.arange(len(row))[::-1] & 1)
        return _scanned(layer, circuit, angles).probability() @ signs

    return jax.vmap(one)(features)


@functools.singledispatch
def _prepare(workload: object) -> Call | None:
    return None


@_prepare.register
def _(workload: Circuit) -> Call | None:
    if workload != vqe():
        return None
    words, weights = zip(*workload.terms, strict=True)
    matrix = tc.quantum.PauliStringSum2COO([list(map("IXYZ".index, word)) for word in words], weights)

    def layer(circuit: Any, angles: Any) -> None:
        _turn(circuit, angles)
        for wire in range(workload.qubits - 1):
            circuit.cnot(wire, wire + 1)

    def energy(theta: Any) -> Any:
        circuit = tc.Circuit(workload.qubits)
        circuit.x([gate.wires[0] for gate in workload.gates if gate.name == "x"])
        circuit = _scanned(layer, circuit, theta.reshape(-1, workload.qubits, 2))
        return tc.templates.measurements.sparse_expectation(circuit, matrix)

    return _timed(energy, workload.gradient, workload.theta)


@_prepare.register
def _(workload: Classifier) -> Call:
    def loss(weights: dict[str, Any], x: Any, labels: Any) -> Any:
        z = _rot_layers(jnp.tanh(x @ weights["first"].T + weights["first_bias"]), weights["angles"])
        logits = jax.nn.log_softmax(z @ weights["last"].T + weights["last_bias"])
        return -logits[jnp.arange(len(labels)), labels].mean()

    weights = workload.data()
    return _timed(loss, True, weights, weights.pop("x"), weights.pop("labels"))


@_prepare.register
def _(workload: Quanvolution) -> Call:
    return _timed(lambda theta, x: (_rot_layers(x, theta) ** 2).mean(), True, workload.theta, workload.pixels)


@_prepare.register
def _(workload: Noisy) -> Call:
    qubits = workload.qubits

    def layer(circuit: Any, angles: Any) -> Any:
        _turn(circuit, angles)
        for wire in range(qubits - 1):
            circuit.cnot(wire, wire + 1)
            for own in (wire, wire + 1):
                circuit.depolarizing(own, **dict.fromkeys(("px", "py", "pz"), workload.depolarizing / 3))
        for wire in range(qubits):
            circuit.amplitudedamping(wire, gamma=workload.damping, p=1.0)
        return circuit

    def contracted(theta: Any) -> Any:
        state = functools.reduce(layer, theta, tc.DMCircuit(qubits)).get_dm_as_quoperator()
        return (state @ _operator(np.array([[_I, 0 * _I], [_Z, _I]]), qubits)).trace().eval().real.reshape(())

    def scanned(theta: Any) -> Any:
        start = tc.DMCircuit(qubits).densitymatrix()
        end, _ = jax.lax.scan(lambda x, row: (layer(tc.DMCircuit(qubits, dminputs=x), row).state(), None), start, theta)
        return end.diagonal().real @ (qubits - 2.0 * np.bitwise_count(np.arange(1 << qubits)))

    _contract_well()
    return _timed(contracted if workload.layers <= _MAX_CONTRACTED_LAYERS else scanned, False, workload.theta)


@_prepare.register
def _(workload: Wide) -> Call:
    def energy(theta: Any) -> Any:
        circuit, zero = tc.Circuit(workload.qubits), 0 * _I
        # RZ · RY for all wires at once. With an op for each gate, XLA takes many minutes to compile the gradient.
        tilts, twists = jnp.moveaxis(theta / 2, -1, 0)[..., None, None]
        matrices = jnp.exp(-1j * twists * np.array([[1], [-1]])) * (jnp.cos(tilts) * _I + jnp.sin(tilts) * (_X @ _Z))
        for layer, row in enumerate(matrices):
            for wire, matrix in enumerate(row):
                circuit.any(wire, unitary=matrix)
            for pair in workload.pairs(layer):
                circuit.cz(*pair)
        chain = _operator(np.array([[_I, zero, zero], [_Z, zero, zero], [-_X, -_Z, _I]]), workload.qubits)
        return tc.templates.measurements.mpo_expectation(circuit, chain)

    _contract_well()
    return _timed(energy, workload.gradient, workload.theta)


def prepare(workload: object) -> Call | None:
    tc.set_contractor("greedy", preprocessing=True)
    return _prepare(workload)
