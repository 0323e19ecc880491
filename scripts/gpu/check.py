"""Check and time the programs beside this file on JAX's first device, against the same circuit in plain JAX.

It needs only JAX. Each program is named KIND-LAYERS-QUBITS.mlir.
"""

from __future__ import annotations

import timeit
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import backend

PAULIS = np.array([[[0, 1], [1, 0]], [[0, -1j], [1j, 0]], [[1, 0], [0, -1]]])


def layers(theta: jax.Array) -> jax.Array:
    """The sum of ⟨Z⟩ after layers of RX, RY and RZ on each wire and a ring of CNOTs."""
    qubits = theta.shape[1]
    places = jnp.arange(1 << qubits, dtype=jnp.int32)

    def layer(state: jax.Array, angles: jax.Array) -> tuple[jax.Array, None]:
        halves = angles[..., None, None] / 2
        for wire, (x, y, z) in enumerate(jnp.cos(halves) * np.eye(2) - 1j * jnp.sin(halves) * PAULIS):
            pairs, matrix = state.reshape(1 << wire, 2, -1), z @ y @ x
            state = (matrix[:, :1] * pairs[:, :1] + matrix[:, 1:] * pairs[:, 1:]).ravel()
        sources = places
        for wire in reversed(range(qubits)):
            sources ^= (sources >> (qubits - 1 - wire) & 1) << (qubits - 1 - (wire + 1) % qubits)
        return state[sources], None

    state, _ = jax.lax.scan(jax.checkpoint(layer), (places == 0).astype(complex), theta)
    return (state.real**2 + state.imag**2) @ (qubits - 2.0 * jnp.bitwise_count(places))


def timed(run: Callable[[], Any]) -> tuple[np.ndarray, float]:
    """The result, and the least seconds of three calls after the first."""
    return np.asarray(run()), min(timeit.repeat(lambda: np.asarray(run()), number=1, repeat=3))


def check(path: Path, device: Any) -> None:
    kind, count, qubits = path.stem.split("-")
    theta = jnp.sin(jnp.arange(1.0, 1 + 3 * int(count) * int(qubits))).reshape(int(count), int(qubits), 3)
    options = backend.get_compile_options(num_replicas=1, num_partitions=1)
    emitted = device.client.compile_and_load(path.read_text(), [device], options)
    plain = jax.jit(jax.grad(layers) if kind == "gradient" else layers)
    (found, ours), (expected, theirs) = timed(lambda: emitted.execute([theta])[0]), timed(lambda: plain(theta))
    np.testing.assert_allclose(found, expected, rtol=0, atol=1e-10)
    print(f"{kind} on {qubits} qubits: {ours:.3g} s, plain JAX {theirs:.3g} s, {theirs / ours:.1f}×")


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    print(jax.devices()[0].device_kind)
    for _path in sorted(Path(__file__).parent.glob("*.mlir")):
        check(_path, jax.devices()[0])
