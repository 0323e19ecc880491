"""The loops of the sparse kernels. A slot holds a vector of real parts, and one of imaginary parts if there are any."""

from __future__ import annotations

import dataclasses
import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from bridge import kernels as k
from bridge.kernels import Pointer, Value
from dialects.quantum.simulators.sparse.support import Form, Kind, PairStep

STEP_COLUMNS = KIND, FIRST, LAST, SOURCE, ROW, TEST = range(6)
"""A step's pairs are from FIRST to LAST. Its cos and sin are in that ROW of its SOURCE. TEST is -1, or a condition."""
FIXED, SHARED, VARYING = range(3)
ENTRIES = 8
SOURCES = ["dialects.quantum.simulators.sparse"]
Number = tuple[Any, Any]
"""A real and an imaginary part, each a value or None for 0."""


class Tables:
    """Steps and forms as the kernels read them. Forms have three bounds each, around their two parts."""

    def __init__(self) -> None:
        self.steps: list[tuple[int, ...]] = []
        self.bounds: list[int] = []
        self._matrices, self._pairs, self._paired = list[np.ndarray](), [np.zeros((1, 2), np.int32)], 1
        self._links, self._values, self._linked = [np.zeros((1, 2), np.int32)], [np.zeros(1)], 1

    def add_step(self, step: PairStep, source: int, row: int, test: int = -1) -> None:
        self.steps.append((int(step.kind), self._paired, self._paired + len(step.pairs), source, row, test))
        self._paired += len(step.pairs)
        self._pairs.append(step.pairs)
        self._matrices.append(step.matrix)

    def add_output(self, forms: Sequence[Form]) -> None:
        self.bounds.append(self._linked)
        for form in forms:
            self._linked += len(form.pairs)
            self.bounds.append(self._linked)
            self._links.append(form.pairs)
            self._values.append(form.values)

    def of_steps(self) -> list[np.ndarray]:
        matrices = np.array(self._matrices, complex).reshape(-1, 4).view(np.float64)
        return [np.array(self.steps, np.int64).reshape(-1, len(STEP_COLUMNS)), matrices, np.concatenate(self._pairs)]

    def of_forms(self) -> list[np.ndarray]:
        return [np.array(self.bounds, np.int64), np.concatenate(self._links), np.concatenate(self._values)]


@dataclasses.dataclass(frozen=True)
class Variant:
    lanes: int
    is_complex: bool

    @property
    def slot_size(self) -> int:
        return self.lanes << self.is_complex

    def __str__(self) -> str:
        return f"{self.lanes}x{'c128' if self.is_complex else 'f64'}"

    def spread(self, number: Value | float) -> Value:
        return k.splat(k.as_value(number), self.lanes) if self.lanes > 1 else k.as_value(number)

    def vector(self, at: Pointer, offset: Value | int = 0) -> Value:
        return at.load(offset, self.lanes if self.lanes > 1 else None)

    def load(self, state: Pointer, slot: Value) -> Number:
        at = state + slot * self.slot_size
        return self.vector(at), self.vector(at, self.lanes) if self.is_complex else None

    def store(self, state: Pointer, slot: Value, number: Number) -> None:
        for part in range(1 + self.is_complex):
            (state + slot * self.slot_size)[part * self.lanes] = number[part]


def _sum(products: Sequence[tuple[int, Any, Any]]) -> Any:
    """Σ sign · a · b, in an order that lets each product fuse with an addition."""
    terms = sorted(((sign, a * b) for sign, a, b in products if a is not None and b is not None), key=lambda x: -x[0])
    if not terms:
        return None
    start = terms[0][1] if terms[0][0] > 0 else -terms[0][1]
    return functools.reduce(
        lambda total, term: (operator.add if term[0] > 0 else operator.sub)(total, term[1]), terms[1:], start
    )


def _dot(row: Sequence[Number], column: Sequence[Number]) -> Number:
    pairs = list(zip(row, column, strict=True))
    real = [product for a, b in pairs for product in ((1, a[0], b[0]), (-1, a[1], b[1]))]
    return _sum(real), _sum([product for a, b in pairs for product in ((1, a[0], b[1]), (1, a[1], b[0]))])


def _overlap(a: Number, b: Number, is_imaginary: bool) -> Any:
    """Re(conj(a) b), or that with i b."""
    return _sum([(1, a[1], b[0]), (-1, a[0], b[1])] if is_imaginary else [(1, a[0], b[0]), (1, a[1], b[1])])


class Step(NamedTuple):
    """One row of the steps, with its matrix B and all the pairs."""

    row: Pointer
    entries: Pointer
    pairs: Pointer


def _generator(variant: Variant, kind: Kind, entries: Pointer) -> list[list[Number]]:
    def entry(row: int, column: int) -> Number:
        has_real = kind is not Kind.CROSSED
        has_imaginary = variant.is_complex and kind is not Kind.REAL and (kind is not Kind.CROSSED or row != column)
        parts = enumerate((has_real, has_imaginary), 4 * row + 2 * column)
        real, imaginary = (variant.spread(entries[place]) if is_there else None for place, is_there in parts)
        return real, imaginary

    size = 1 if kind is Kind.SCALE else 2
    return [[entry(row, column) for column in range(size)] for row in range(size)]


def _matrix(generator: list[list[Number]], cos: Value, sin: Value, is_inverse: bool) -> list[list[Number]]:
    def entry(row: int, column: int) -> Number:
        real, imaginary = generator[column][row] if is_inverse else generator[row][column]
        real = _sum([(1, sin, real)])
        if row == column:
            real = cos if real is None else cos + real
        return real, _sum([(-1 if is_inverse else 1, sin, imaginary)])

    return [[entry(row, column) for column in range(len(generator))] for row in range(len(generator))]


def _multiply(variant: Variant, matrix: list[list[Number]], state: Pointer, slots: Sequence[Value]) -> list[Number]:
    before = [variant.load(state, slot) for slot in slots]
    for row, slot in zip(matrix, slots, strict=True):
        variant.store(state, slot, _dot(row, before))
    return before


def _slots(pairs: Pointer, position: Value, count: int = 2) -> list[Value]:
    return [pairs[2 * position + side].to(torch.int64) for side in range(count)]


def _kinds(variant: Variant, step: Step) -> Iterator[Kind]:
    for kind in Kind if variant.is_complex else (Kind.REAL, Kind.SCALE):
        with k.when(step.row[KIND] == int(kind)):
            yield kind


def apply(variant: Variant, step: Step, cos: Value, sin: Value, state: Pointer) -> None:
    for kind in _kinds(variant, step):
        matrix = _matrix(_generator(variant, kind, step.entries), cos, sin, False)
        with k.loop(step.row[FIRST], step.row[LAST]) as position:
            _multiply(variant, matrix, state, _slots(step.pairs, position, len(matrix)))


def unapply(variant: Variant, step: Step, cos: Value, sin: Value, state: Pointer, cotangent: Pointer) -> Value:
    """Take both back over a step, and return Re ⟨cotangent|B|state⟩. A rotation's B is 0 on the diagonal of a pair."""
    slope = k.variable(variant.spread(0.0))
    for kind in _kinds(variant, step):
        generator = _generator(variant, kind, step.entries)
        matrix, last = _matrix(generator, cos, sin, True), len(generator) - 1
        places = [
            (row, part) for row in range(last + 1) for part in (0, 1) if generator[row][last - row][part] is not None
        ]
        sums = {place: k.variable(variant.spread(0.0)) for place in places}
        with k.loop(step.row[FIRST], step.row[LAST]) as position:
            slots = _slots(step.pairs, position, last + 1)
            amplitudes, changes = (_multiply(variant, matrix, half, slots) for half in (state, cotangent))
            for (row, part), total in sums.items():
                total.set(total + _overlap(changes[row], amplitudes[last - row], bool(part)))
        slope.set(_sum([(1, generator[row][last - row][part], total.get()) for (row, part), total in sums.items()]))
    return slope.get()


class Forms(NamedTuple):
    bounds: Pointer
    pairs: Pointer
    values: Pointer

    def each(self, variant: Variant, output: Value, visit: Callable[[bool, Value, Value, Value, int], None]) -> None:
        """Two entries a trip, so that their sums need not wait for each other."""
        for part in range(1 + variant.is_complex):
            first, last = self.bounds[3 * output + part], self.bounds[3 * output + part + 1]
            middle = last - (last - first) % 2
            for start, stop, count in ((first, middle, 2), (middle, last, 1)):
                with k.loop(start, stop, count) as position:
                    for j in range(count):
                        a, b = _slots(self.pairs, position + j)
                        visit(bool(part), a, b, variant.spread(self.values[position + j]), j)


def evaluate(variant: Variant, forms: Forms, output: Value, state: Pointer) -> Value:
    sums = [k.variable(variant.spread(0.0)) for _ in range(2)]

    def visit(is_imaginary: bool, a: Value, b: Value, value: Value, turn: int) -> None:
        sums[turn].set(sums[turn] + value * _overlap(variant.load(state, a), variant.load(state, b), is_imaginary))

    forms.each(variant, output, visit)
    return sums[0] + sums[1]


def add_cotangent(
    variant: Variant, forms: Forms, output: Value, weight: Value, state: Pointer, cotangent: Pointer
) -> None:
    def visit(is_imaginary: bool, a: Value, b: Value, value: Value, turn: int) -> None:
        scale = value * weight
        for target, source, factor in ((a, b, scale), (b, a, -scale if is_imaginary else scale)):
            change = _dot([(None, factor) if is_imaginary else (factor, None)], [variant.load(state, source)])
            old = variant.load(cotangent, target)
            variant.store(cotangent, target, (old[0] + change[0], None if old[1] is None else old[1] + change[1]))

    forms.each(variant, output, visit)


def clear(memory: Pointer, count: Value) -> None:
    k.call_c("memset", torch.int64, memory, k.constant(0, torch.int32), count * memory.dtype.itemsize)
