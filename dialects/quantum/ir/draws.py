"""The random choices of noise, as every lowering builds them."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch

from bridge import hlo
from dialects.quantum.ir.channels import CHANNELS
from dialects.quantum.ir.checks import check_probability
from dialects.quantum.ir.matrices import pauli_basis

Tensor = hlo.Tensor
_ROUNDING = 1e-12


def drawn_term(chances: Tensor, uniform: Tensor) -> Tensor:
    """One term for each row of `chances`, by one uniform draw. A term without any chance is never drawn."""
    count = chances.type.shape[1]
    totals = hlo.dot(chances, hlo.constant(np.triu(np.ones((count, count)))), ([1], [0]))
    rest = hlo.unsqueeze(uniform, 1) * hlo.narrow(totals, 1, count - 1, 1)
    is_reached = (totals - chances <= rest) & (chances > 0)
    return hlo.reduce("maximum", hlo.select(is_reached, hlo.iota(is_reached.shape, 1), 0), [1])


def misread(bits: Tensor, probability: Tensor, uniform: Tensor) -> Tensor:
    check_probability(probability)
    return bits ^ (uniform < hlo.convert(probability, torch.float64))


def term_weights(name: str, probability: Tensor) -> Tensor:
    """The weights of a channel's terms, with a row for each probability. This checks those."""
    check_probability(probability)
    p = hlo.reshape(hlo.convert(probability, torch.float64), (hlo.numel(probability.shape), 1))
    return hlo.constant(CHANNELS[name].base) + p * hlo.constant(CHANNELS[name].slope)


def pauli_mixture(matrices: np.ndarray | None) -> tuple[Sequence[str], np.ndarray] | None:
    """The words and the chances of Kraus matrices that are multiples of Pauli words; None for any others."""
    if matrices is None or matrices.ndim != 3:
        return None
    basis = pauli_basis(matrices.shape[-1].bit_length() - 1)
    weights = abs(np.einsum("wij,kij->kw", np.stack(list(basis.values())).conj(), matrices) / matrices.shape[-1]) ** 2
    chances = weights.max(1)
    is_mixture = (weights.sum(1) - chances).max() < _ROUNDING**2 and abs(chances.sum() - 1) < 1e-6
    return ([list(basis)[k] for k in weights.argmax(1)], chances / chances.sum()) if is_mixture else None
