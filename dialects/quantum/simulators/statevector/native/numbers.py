"""Complex numbers and bits in a kernel."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence

import torch

from bridge import kernels as k
from bridge.kernels import Pointer, Value


def parity(bits: Value) -> Value:
    return k.count_ones(bits) & 1


def lowest_bit(bits: Value) -> Value:
    return bits & -bits


@contextlib.contextmanager
def each_bit(bits: Value) -> Iterator[Value]:
    """The positions of the bits that are set, from the lowest."""
    left = k.variable(bits)
    with k.repeat_while(lambda: left != 0):
        yield k.trailing_zeros(left)
        left.set(left & (left - 1))


def span_of(masks: Sequence[Value]) -> list[Value]:
    """Entry j is the XOR of the masks that the bits of j name."""
    sums = [k.constant(0)]
    for mask in masks:
        sums += [other ^ mask for other in sums]
    return sums


def pivots_of(flips: Sequence[Value]) -> Value:
    """A bit for each independent flip. One index of each coset of their span has none of those bits."""
    pivots = k.constant(0)
    while flips:
        pivot = lowest_bit(flips[0])
        pivots, flips = pivots | pivot, [flip ^ k.select(flip & pivot != 0, flips[0], 0) for flip in flips[1:]]
    return pivots


def spread_around(number: Value, gaps: Value) -> Value:
    """`number` written in the bits other than `gaps`."""
    spread = k.variable(number)
    with each_bit(gaps) as bit:
        spread.set(spread + (spread >> bit << bit))
    return spread.get()


def next_around(spread: Value, gaps: Value) -> Value:
    return ((spread | gaps) + 1) & ~gaps


@dataclasses.dataclass(frozen=True, eq=False)
class Complex:
    """Numbers or vectors. The sums are ordered so that each product fuses with an addition."""

    re: Value
    im: Value

    def __mul__(self, other: Complex) -> Complex:
        return Complex(self.re * other.re - self.im * other.im, self.re * other.im + self.im * other.re)

    def plus(self, a: Complex, b: Complex) -> Complex:
        """self + a b."""
        return Complex(self.re + a.re * b.re - a.im * b.im, self.im + a.re * b.im + a.im * b.re)

    def plus_conjugated(self, a: Complex, b: Complex) -> Complex:
        """self + a conj(b)."""
        return Complex(self.re + a.re * b.re + a.im * b.im, self.im + a.im * b.re - a.re * b.im)

    def norm(self) -> Value:
        return self.re * self.re + self.im * self.im

    def conjugate(self) -> Complex:
        return Complex(self.re, -self.im)

    def map(self, function: Callable[..., Value], *others: Complex) -> Complex:
        return Complex(function(self.re, *(z.re for z in others)), function(self.im, *(z.im for z in others)))

    def where(self, condition: Value, other: Complex) -> Complex:
        return self.map(functools.partial(k.select, condition), other)

    def flipped(self, flip: Value) -> Complex:
        """Each lane's partner under a flip."""
        return self.map(lambda part: k.flip_lanes(part, flip))

    def to(self, dtype: torch.dtype) -> Complex:
        return self.map(lambda part: part.to(dtype))

    def scaled(self, factor: Value) -> Complex:
        return self.map(lambda part: part * factor)

    @staticmethod
    def of(number: complex) -> Complex:
        return Complex(k.constant(float(number.real)), k.constant(float(number.imag)))

    @staticmethod
    def at(pairs: Pointer, position: Value | int) -> Complex:
        return Complex(pairs[2 * position], pairs[2 * position + 1])

    def put(self, pairs: Pointer, position: Value | int) -> None:
        pairs[2 * position], pairs[2 * position + 1] = self.re, self.im

    def add_to(self, pairs: Pointer, position: Value | int) -> None:
        Complex.at(pairs, position).map(Value.__add__, self).put(pairs, position)


class Accumulator:
    def __init__(self, zero: Value) -> None:
        self._parts = k.variable(zero), k.variable(zero)

    def get(self) -> Complex:
        return Complex(self._parts[0].get(), self._parts[1].get())

    def set(self, value: Complex) -> None:
        self._parts[0].set(value.re)
        self._parts[1].set(value.im)


Matrix = Sequence[Complex]
"""A 2×2 matrix, row by row."""


def load_matrix(entries: Pointer) -> Matrix:
    return [Complex.at(entries, j) for j in range(4)]


def store_matrix(matrix: Matrix, entries: Pointer) -> None:
    for j, entry in enumerate(matrix):
        entry.put(entries, j)


def product(a: Matrix, b: Matrix) -> Matrix:
    return [(a[2 * row] * b[column]).plus(a[2 * row + 1], b[2 + column]) for row in (0, 1) for column in (0, 1)]


def adjoint(matrix: Matrix) -> Matrix:
    return [matrix[j].conjugate() for j in (0, 2, 1, 3)]
