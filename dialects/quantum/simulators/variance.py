"""The square of an observable as Pauli words, so that a variance needs no second state."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch

from bridge import hlo
from dialects.quantum.simulators.simulator import Pauli, Tensor


def _add_at(count: int, places: np.ndarray, values: Tensor) -> Tensor:
    zeros = hlo.full((count, values.shape[1]), 0, torch.float64)
    return hlo.scatter(zeros, [hlo.constant(places)], values, lambda a, b: a + b)


def _rows(x: Tensor, places: np.ndarray) -> Tensor:
    return hlo.gather(x, [hlo.constant(places)])


def _flipped(x: Tensor) -> Tensor:
    return hlo.transpose(x, [1, 0])


class Variance:
    """`terms` are the observable's words and then its square's. `weights` has shape (copies, words)."""

    def __init__(self, words: Sequence[str], weights: Tensor) -> None:
        own = [Pauli.of(word) for word in words]
        flips, signs, ys = np.array([(term.flips, term.signs, term.ys) for term in own], np.int64).T
        # A word is i^ys X^flips Z^signs. Two that anticommute cancel in the square.
        products = np.stack([flips[:, None] ^ flips, signs[:, None] ^ signs], -1)
        turns = ys[:, None] + ys + 2 * np.bitwise_count(signs[:, None] & flips).astype(np.int64)
        turns -= np.bitwise_count(products[..., 0] & products[..., 1])
        self._left, self._right = np.nonzero(turns % 2 == 0)
        distinct, places = np.unique(products[self._left, self._right], axis=0, return_inverse=True)
        self.terms = [*own, *(Pauli(x, z, (x & z).bit_count()) for x, z in distinct.tolist())]
        self._places, self._weights = len(own) + places.reshape(-1), _flipped(weights)
        self._signed = _rows(self._weights, self._right) * hlo.constant(1.0 - turns[self._left, self._right, None] % 4)

    def _own(self, x: Tensor) -> Tensor:
        return hlo.narrow(x, 0, 0, self._weights.shape[0])

    def _mean(self, values: Tensor) -> Tensor:
        return hlo.reduce("add", self._own(_flipped(values)) * self._weights, [0])

    def _square(self) -> Tensor:
        return _add_at(len(self.terms), self._places, _rows(self._weights, self._left) * self._signed)

    def of(self, values: Tensor) -> Tensor:
        """The variance, from the expectation value of each of `terms`."""
        mean = self._mean(values)
        return hlo.reduce("add", self._square() * _flipped(values), [0]) - mean * mean

    def term_gradients(self, values: Tensor) -> Tensor:
        return _flipped(hlo.update_slice(self._square(), -2 * self._mean(values) * self._weights, [0, 0]))

    def weight_gradients(self, values: Tensor) -> Tensor:
        paired = _add_at(self._weights.type.shape[0], self._left, self._signed * _rows(_flipped(values), self._places))
        return _flipped(2 * (paired - self._mean(values) * self._own(_flipped(values))))
