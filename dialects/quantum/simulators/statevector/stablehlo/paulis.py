"""Pauli words on amplitudes of shape (copies, 2^qubits), one pass for each."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from bridge import hlo
from dialects.quantum.simulators.schedule import integer_table
from dialects.quantum.simulators.simulator import Pauli, Tensor
from dialects.quantum.simulators.statevector.stablehlo.algebra import repeat
from dialects.quantum.simulators.statevector.stablehlo.basis import Basis


class Terms:
    def __init__(self, terms: Sequence[Pauli], basis: Basis) -> None:
        self._table = integer_table([(term.flips, term.signs, term.ys) for term in terms], 3)
        self._count, self._basis = len(terms), basis
        self._are_diagonal = not any(term.flips for term in terms)

    def _times(self, term: hlo.Size, state: Tensor) -> Tensor:
        row = hlo.pick(self._table, 0, term)
        flips, signs = (self._basis.index_mask(hlo.pick(row, 0, column)) for column in (0, 1))
        turns = hlo.pick(row, 0, 2) + 2 * hlo.unary("popcnt", flips & signs)  # Signs are those before the flip.
        phase = hlo.pick(hlo.constant([1, 1j, -1, -1j], state.dtype), 0, turns & 3)
        flipped = state if self._are_diagonal else self._basis.flipped(state, flips)
        return flipped * hlo.select(self._basis.is_odd(signs), -phase, phase)

    def add_to(self, start: Tensor, weights: Tensor, state: Tensor) -> Tensor:
        """`start` + Σ weight P |state⟩."""

        def add_term(k: hlo.Size, total: Tensor) -> list[Tensor]:
            return [total + hlo.convert(hlo.narrow(weights, 1, k, 1), state.dtype) * self._times(k, state)]

        return repeat(self._count, add_term, start)[0]

    def overlaps(self, bra: Tensor, ket: Tensor) -> Tensor:
        """Re ⟨bra|P|ket⟩ for each term."""

        def one_term(k: hlo.Size, values: Tensor) -> list[Tensor]:
            # XLA would keep the bra's conjugate outside the loop, as one more state.
            products = hlo.unary("real", bra * hlo.conjugate(self._times(k, ket)))
            value = hlo.reduce("add", hlo.convert(products, torch.float64), [1])
            return [hlo.update_slice(values, hlo.unsqueeze(value, 1), [0, k])]

        return repeat(self._count, one_term, hlo.full((ket.shape[0], self._count), 0, torch.float64))[0]
