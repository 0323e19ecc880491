"""The classical values of an unrolled program that are not known yet, element by element.

Each element has a number, so an op that only moves elements about is done at once, and leaves nothing to build. What
the others compute is built on demand. A value that differs from shot to shot then has the shots as its last dimension.
"""

from __future__ import annotations

import bisect
import dataclasses
import enum
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from bridge import ext, hlo
from bridge.ext import ir
from dialects.quantum.ir import arrays
from dialects.quantum.simulators.angles import rows_of

Tensor = hlo.Tensor
ELEMENTWISE = frozenset(
    "abs add and atan2 cbrt ceil clamp compare complex convert cosine divide exponential exponential_minus_one floor "  # noqa: SIM905
    "imag is_finite log log_plus_one logistic maximum minimum multiply negate not or popcnt power real remainder "
    "round_nearest_even rsqrt select shift_left shift_right_arithmetic shift_right_logical sign sine sqrt subtract tan "
    "tanh xor".split()
)


class Varies(enum.IntEnum):
    NEVER = 0
    WITH_OUTCOMES = 1
    """Shots that have drawn the same outcomes agree on it."""
    FREELY = 2


@dataclasses.dataclass(eq=False)
class Source:
    """A tensor whose elements have the numbers from `first` on."""

    first: int
    shape: Sequence[int]
    dtype: torch.dtype
    varies: Varies
    origin: Any
    """A value of the IR, an array, a `Computation`, or something else that the method knows how to build."""
    built: Tensor | None = None


class Elements(NamedTuple):
    numbers: np.ndarray
    varies: Varies


class Computation(NamedTuple):
    """One result of an op, or with no op of a `select`. `operands` has what the op uses from outside, in order."""

    op: ir.Operation | None
    operands: Sequence[Elements]
    result: int = 0

    @property
    def name(self) -> str:
        return "select" if self.op is None else self.op.name.removeprefix("stablehlo.")


def is_vectorized(op: ir.Operation) -> bool:
    """Whether the op can be built for all shots at once."""
    name = op.name.removeprefix("stablehlo.")
    if name in ("gather", "dynamic_slice"):
        return math.prod(op.attributes["slice_sizes"]) == 1 and (name != "gather" or _reads_elements(op))
    return name in ELEMENTWISE or (name == "reduce" and len(arrays.free_values(op)) == len(op.operands) == 2)


def _reads_elements(gather: ir.Operation) -> bool:
    return (
        arrays.indexes_leading_dimensions(gather) and gather.operands[1].type.shape[-1] == gather.operands[0].type.rank
    )


class Pool:
    def __init__(self) -> None:
        self.sources: list[Source] = []
        self._firsts: list[int] = []
        self._count = 0
        self.shots = 1
        self.build_other: Callable[[Source], Tensor] | None = None

    def add(self, shape: Sequence[int], dtype: torch.dtype, varies: Varies, origin: Any) -> Elements:
        self.sources.append(Source(first := self._count, tuple(shape), dtype, varies, origin))
        self._firsts.append(first)
        self._count += max(size := math.prod(shape), 1)
        return Elements(np.arange(first, first + size).reshape(shape), varies)

    def source_of(self, number: int) -> Source:
        return self.sources[bisect.bisect(self._firsts, number) - 1]

    def sources_of(self, numbers: np.ndarray) -> list[Source]:
        found, rest = [], np.unique(numbers)
        while len(rest):
            found.append(source := self.source_of(int(rest[0])))
            rest = rest[np.searchsorted(rest, source.first + math.prod(source.shape)) :]
        return found

    def varies(self, numbers: np.ndarray) -> Varies:
        return max((source.varies for source in self.sources_of(numbers)), default=Varies.NEVER)

    def number(self, number: int) -> Any:
        """The element's value, if it is a constant."""
        source = self.source_of(number)
        return source.origin.flat[number - source.first] if isinstance(source.origin, np.ndarray) else None

    def build(self, numbers: np.ndarray, *, for_each_shot: bool = False, dtype: torch.dtype | None = None) -> Tensor:
        """The tensor of these elements. If they vary, it must be built `for_each_shot`."""
        sources, last = self.sources_of(numbers), [self.shots] * for_each_shot
        if not sources:
            return hlo.full((*numbers.shape, *last), 0, dtype or torch.float64)
        parts = [hlo.convert(self._flat(source, for_each_shot), dtype or sources[0].dtype) for source in sources]
        firsts, sizes = np.array([[source.first, math.prod(source.shape)] for source in sources]).T
        shifts = (np.cumsum(sizes) - sizes - firsts)[np.searchsorted(firsts, numbers.ravel(), "right") - 1]
        return hlo.reshape(rows_of(hlo.concatenate(parts), numbers.ravel() + shifts), (*numbers.shape, *last))

    def _flat(self, source: Source, for_each_shot: bool) -> Tensor:
        if source.built is None:
            source.built = self._built(source)
        size = math.prod(source.shape)
        if source.varies:
            return hlo.reshape(source.built, (size, self.shots))
        flat = hlo.reshape(source.built, [size])
        return hlo.broadcast_in_dim(flat, (size, self.shots), [0]) if for_each_shot else flat

    def _built(self, source: Source) -> Tensor:
        origin = source.origin
        if isinstance(origin, ir.Value):
            return Tensor(origin)
        if isinstance(origin, np.ndarray):
            return hlo.constant(np.array(origin), source.dtype)
        if isinstance(origin, Computation):
            return self._computed(origin, source)
        assert self.build_other is not None
        return self.build_other(source)

    def _computed(self, computation: Computation, source: Source) -> Tensor:
        (op, given, result), varies = computation, bool(source.varies)
        if varies and computation.name in ("gather", "dynamic_slice"):
            return self._looked_up(computation, source)
        is_spread = computation.name in ELEMENTWISE
        operands = [
            self.build(
                np.broadcast_to(x.numbers, source.shape) if is_spread else x.numbers,
                for_each_shot=varies and (is_spread or not k),
            )
            for k, x in enumerate(given)
        ]
        if op is None:
            return hlo.select(*operands)
        values, copy = dict(zip(arrays.free_values(op), operands, strict=True)), op.clone().operation
        for inner in (copy, *ext.walk(copy)):
            for position, value in enumerate(inner.operands):
                if value in values:
                    inner.operands[position] = values[value].value
        if varies:
            copy.result.set_type(hlo.tensor_type((*source.shape, self.shots), source.dtype))
        return Tensor(copy.results[result])

    def _looked_up(self, computation: Computation, source: Source) -> Tensor:
        table, *steering = computation.operands
        if computation.name == "gather":
            columns = list(np.moveaxis(steering[0].numbers, -1, 0))
        else:
            op: Any = computation.op
            columns = [computation.operands[arrays.free_values(op).index(x)].numbers for x in list(op.operands)[1:]]
        indices = [self.build(np.asarray(column), for_each_shot=True, dtype=torch.int64) for column in columns]
        shot = [hlo.iota(indices[0].shape, indices[0].ndim - 1)] if table.varies else []
        found = hlo.gather(self.build(table.numbers, for_each_shot=bool(table.varies)), [*indices, *shot])
        return hlo.reshape(found, (*source.shape, self.shots))
