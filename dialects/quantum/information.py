"""Reduced density matrices, and what follows from them."""

from __future__ import annotations

import torch

from bridge import BridgeError
from dialects.quantum.arguments import Register, Wires, call, fixed_wires, unconsumed
from dialects.quantum.ir import ops, validation
from dialects.quantum.ir.register import Layout
from dialects.quantum.reference import eager

Tensor = torch.Tensor
_ORDERS = 3
"""So many derivatives of a square root are exact."""


def _amplitudes(q: Register) -> Tensor:
    return call(ops.state, unconsumed(q))


def _noise_floor(matrix: Tensor) -> float:
    """An eigenvalue below this is rounding noise."""
    return 4 * torch.finfo(matrix.dtype).eps


def density_matrix(q: Register, wires: Wires | None = None) -> Tensor:
    """Return the density matrix of `wires`, or of all wires. The first is the most significant bit of an index."""
    layout = Layout.of(unconsumed(q))
    kept = fixed_wires(range(layout.qubits) if wires is None else wires, "density_matrix")
    validation.wires(layout, kept)
    if not layout.is_mixed:
        rows = eager.grouped(_amplitudes(q), kept)
        return rows @ rows.mH
    entries, size = eager.density(call(ops.entries, q)).flatten(-2), 2 ** len(kept)
    blocks = eager.grouped(entries, [*kept, *(wire + layout.qubits for wire in kept)])
    return blocks[..., :: 2 ** (layout.qubits - len(kept)) + 1].sum(-1).unflatten(-1, (size, size))


def entropy(q: Register, wires: Wires) -> Tensor:
    """Return the von Neumann entropy of `wires`, in nats."""
    layout, kept = Layout.of(unconsumed(q)), fixed_wires(wires, "entropy")
    validation.wires(layout, kept)
    others = [wire for wire in range(layout.qubits) if wire not in kept]
    if not layout.is_mixed and not others:
        return 0 * eager.probs(eager.register(_amplitudes(q)), None).sum(-1)
    # Both parts of a pure state have the same.
    chances = torch.linalg.eigvalsh(density_matrix(q, kept if layout.is_mixed else min(kept, others, key=len)))
    counted = torch.where(chances <= _noise_floor(chances), 1.0, chances)
    return 0.0 - (counted * counted.log()).sum(-1)  # A minus sign alone would give -0.0.


def _square_root(matrix: Tensor) -> Tensor:
    """The derivatives of eigenvectors are NaN at equal eigenvalues. Each Newton step here gives one order instead."""
    values, vectors = torch.linalg.eigh(matrix.detach())
    roots = torch.where(values <= _noise_floor(values), 0.0, values).sqrt()
    sums, root = roots[..., None] + roots[..., None, :], torch.diag_embed(roots).to(matrix.dtype)
    turned, scales = vectors.mH @ matrix @ vectors, torch.where(sums == 0, 0.0, 1 / sums)
    for _ in range(_ORDERS):
        residue = turned - root @ root
        root = root + (residue - residue.detach()) * scales
    return vectors @ root @ vectors.mH


def fidelity(q: Register, r: Register) -> Tensor:
    """Return the fidelity of two registers, pure or mixed. For pure ones it is |⟨q|r⟩|².

    Registers of different sizes raise a `BridgeError`.
    """
    a, b = Layout.of(unconsumed(q)), Layout.of(unconsumed(r))
    if a.qubits != b.qubits or (a.batch and b.batch and a.batch != b.batch):
        raise BridgeError(f"{a} has no fidelity with {b}", fix="compare registers of one size")
    if a.is_mixed and not b.is_mixed:
        return fidelity(r, q)
    dtype = torch.promote_types(a.dtype, b.dtype)
    if a.is_mixed:
        root = _square_root(density_matrix(q).to(dtype))
        return _square_root(root @ density_matrix(r).to(dtype) @ root).real.diagonal(0, -2, -1).sum(-1).square()
    psi = _amplitudes(q).to(dtype)
    if b.is_mixed:
        return (psi.conj()[..., None] * density_matrix(r) * psi[..., None, :]).real.sum((-2, -1))
    overlap = (psi.conj() * _amplitudes(r)).sum(-1)
    return overlap.real.square() + overlap.imag.square()
