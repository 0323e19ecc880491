"""Ready layers. Each takes a register, or makes one, and returns it, so they chain in `torch.nn.Sequential`."""

from __future__ import annotations

import math

import torch

from bridge import BridgeError
from dialects.quantum import functions as qu
from dialects.quantum.functions import GATE_FUNCTIONS, Register, Wires


def _register_for(features: torch.Tensor, qubits: int, limit: int, dtype: torch.dtype) -> Register:
    if features.ndim not in (1, 2) or not 0 < features.shape[-1] <= limit:
        cause = f"the features have shape {tuple(features.shape)}"
        raise BridgeError(cause, fix=f"give at most {limit} of them, alone or behind a batch size")
    return qu.alloc(qubits, batch=features.shape[0] if features.ndim == 2 else None, dtype=dtype)


def _rotation(axis: str) -> str:
    if axis not in ("X", "Y", "Z"):
        raise BridgeError(f"there is no axis {axis!r}", fix='use "X", "Y" or "Z"')
    return f"r{axis.lower()}"


def _entangled(q: Register, qubits: int, distance: int) -> Register:
    for wire in range(qubits if qubits > 1 else 0):
        q = GATE_FUNCTIONS["cnot"](q, wire, (wire + distance) % qubits)
    return q


class AngleEmbedding(torch.nn.Module):
    """Makes a register of `qubits` wires in `dtype`, with wire k rotated about `axis` by feature k.

    `axis` is "X", "Y" or "Z". The default is "Y", where PennyLane's is "X". The features are a vector or a batch of
    vectors; more of them than wires raise a `BridgeError`.
    """

    def __init__(self, qubits: int, axis: str = "Y", dtype: torch.dtype = torch.complex128) -> None:
        super().__init__()
        self.qubits, self.rotation, self.dtype = qubits, _rotation(axis), dtype

    def forward(self, features: torch.Tensor) -> Register:
        q = _register_for(features, self.qubits, self.qubits, self.dtype)
        for wire in range(features.shape[-1]):
            q = GATE_FUNCTIONS[self.rotation](q, features[..., wire], wire)
        return q


class AmplitudeEmbedding(torch.nn.Module):
    """Makes a register of `qubits` wires in `dtype`, whose amplitudes are the features, padded and normalised.

    The features are a vector or a batch of vectors; more than 2^`qubits` of them raise a `BridgeError`.
    """

    def __init__(self, qubits: int, dtype: torch.dtype = torch.complex128) -> None:
        super().__init__()
        self.qubits, self.dtype = qubits, dtype

    def forward(self, features: torch.Tensor) -> Register:
        q = _register_for(features, self.qubits, 2**self.qubits, self.dtype)
        exact = features.to(torch.promote_types(features.dtype, self.dtype.to_real()))
        padded = torch.nn.functional.pad(exact, (0, 2**self.qubits - features.shape[-1]))
        return qu.prepare(q, padded / torch.linalg.vector_norm(padded, dim=-1, keepdim=True), range(self.qubits))


class BasicEntanglingLayers(torch.nn.Module):
    """Each of `layers` rotates every wire about `axis`, then has a CNOT from each wire to the next, in a ring.

    The angles are `weight`, of shape (layers, qubits).
    """

    def __init__(self, qubits: int, layers: int, axis: str = "X") -> None:
        super().__init__()
        self.rotation = _rotation(axis)
        self.weight = torch.nn.Parameter(torch.rand(layers, qubits) * 2 * math.pi)

    def forward(self, q: Register) -> Register:
        for layer in range(len(self.weight)):
            angles = self.weight[layer]
            for wire in range(len(angles)):
                q = GATE_FUNCTIONS[self.rotation](q, angles[wire], wire)
            q = GATE_FUNCTIONS["cnot"](q, 0, 1) if len(angles) == 2 else _entangled(q, len(angles), 1)
        return q


class StronglyEntanglingLayers(torch.nn.Module):
    """Each of `layers` has a `rot` on every wire, then a ring of CNOTs that reaches one wire further than the last.

    The angles are `weight`, of shape (layers, qubits, 3).
    """

    def __init__(self, qubits: int, layers: int) -> None:
        super().__init__()
        self.weight = torch.nn.Parameter(torch.rand(layers, qubits, 3) * 2 * math.pi)

    def forward(self, q: Register) -> Register:
        layers, qubits, _ = self.weight.shape
        for layer in range(layers):
            for wire in range(qubits):
                angles = self.weight[layer, wire]
                q = GATE_FUNCTIONS["rot"](q, angles[0], angles[1], angles[2], wire)
            q = _entangled(q, qubits, layer % max(qubits - 1, 1) + 1)
        return q


class ExpvalZ(torch.nn.Module):
    """Reads ⟨Z⟩ of `wires`, or of every wire, exactly or from `shots` samples.

    The result has `dtype`: by default torch's default, as the next classical layer expects. `.double()` changes it.
    """

    def __init__(self, wires: Wires | None = None, shots: int | None = None, dtype: torch.dtype | None = None) -> None:
        super().__init__()
        self.wires, self.shots = None if wires is None else qu.wire_list(wires), shots
        # An empty buffer carries the dtype, so that `.double()` and `.float()` reach this layer too.
        self.register_buffer("like", torch.empty(0, dtype=dtype), persistent=False)

    def forward(self, q: Register) -> torch.Tensor:
        return qu.expval_z(q, self.wires, shots=self.shots).to(self.get_buffer("like").dtype)
