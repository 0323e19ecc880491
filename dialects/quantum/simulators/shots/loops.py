"""The loop of `qu.shots` as the events of one shot, for a method that runs all shots together."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from bridge import ext, hlo
from bridge.ext import ir
from dialects.quantum.ir import arrays
from dialects.quantum.simulators.plans import Obstacle, Plan
from dialects.quantum.simulators.unrolling.elements import Elements
from dialects.quantum.simulators.unrolling.tracer import Check, Tests, Tracer
from dialects.quantum.transforms.mark_shots import SHOTS

Tensor = hlo.Tensor
MAX_STEPS = 3_000_000


def is_shots(op: ir.Operation) -> bool:
    return op.name == "scf.for" and SHOTS in op.attributes


def first_register(loop: ir.Operation) -> ir.Operation | None:
    return next(
        (op for op in ext.walk(loop) if op.name in ("quantum.alloc", "quantum.alloc_mixed", "quantum.clone")), None
    )


class _Counter(NamedTuple):
    """A number that follows from the loop's counter alone, with its value for each shot."""

    values: np.ndarray


class _Stack(NamedTuple):
    """One of the loop's results, and the row that a shot has written into it."""

    position: int
    row: Elements | None = None


class Shots(Tracer):
    """Making one raises an `Obstacle` unless each trip is independent, and writes its own row of every result."""

    def __init__(self, loop: ir.Operation) -> None:
        super().__init__(MAX_STEPS)
        self.first_result = loop
        start, stop, step = map(self.value, list(loop.operands)[:3])
        if not all(isinstance(x, np.ndarray) for x in (start, stop, step)) or start != 0 or step != 1 or stop < 1:
            raise Obstacle("the number of shots is known only at run time")
        self.count = self.pool.shots = int(stop)
        given = [_Counter(np.arange(self.count)), *map(_Stack, range(len(loop.results)))]
        ends = self.block(loop.regions[0].blocks[0], given)
        if not all(isinstance(x, _Stack) and x.position == k and x.row is not None for k, x in enumerate(ends)):
            raise Obstacle("its loop does more than stack the results of its shots")
        if self.start is None or self.layout.batch or self.layout.is_mixed:
            raise Obstacle("the register is mixed, or has a batch")
        self.rows = [end.row if any(result.uses) else None for end, result in zip(ends, loop.results, strict=True)]

    def classical(self, op: ir.Operation, name: str) -> Sequence[Any]:
        operands = list(map(self.value, op.operands))
        if name == "scatter" and isinstance(operands[0], _Stack):
            return [self._stacked(op, *operands)]
        if not any(isinstance(x, _Counter) for x in operands):
            return super().classical(op, name)
        numbers = [x.values if isinstance(x, _Counter) else x for x in operands]
        is_scalar = all(isinstance(x, _Counter) or (isinstance(x, np.ndarray) and x.size == 1) for x in operands)
        if not is_scalar or (found := arrays.on_scalars(op, [x.ravel() for x in numbers])) is None:
            raise Obstacle("a shot reads its own number")
        return [_Counter(found)]

    def _stacked(self, op: ir.Operation, stack: _Stack, index: Any, row: Any) -> _Stack:
        is_own = isinstance(index, _Counter) and (index.values == np.arange(self.count)).all()
        is_plain = arrays.indexes_leading_dimensions(op) and arrays.overwrites(op) and not self.tests
        if not (is_own and is_plain and op.result.type.shape[0] == self.count):
            raise Obstacle("a shot writes more than its own results")
        return stack._replace(row=self.elements(row, op.operands[2]))

    def check(self, op: ir.Operation, name: str) -> Sequence[Any]:
        holds = self.value(op.operands[0])
        return [] if isinstance(holds, _Counter) and holds.values.all() else super().check(op, name)

    def holds(self, tests: Tests) -> Tensor:
        """For each shot, whether it is inside these branches."""
        sides = ((self.pool.build(np.array(number), for_each_shot=True), wanted) for number, wanted in tests)
        return functools.reduce(operator.and_, (side if wanted else ~side for side, wanted in sides))

    def build_check(self, check: Check) -> None:
        ok, *value = (self.pool.build(x.numbers, for_each_shot=True) for x in check.operands)
        given = ext.arguments_of(check.op)
        with check.op.location:
            ok = ok | ~self.holds(check.tests) if check.tests else ok
            first = hlo.reduce("minimum", hlo.select(ok, self.count - 1, hlo.iota([self.count])), [0])
            shown = hlo.pick(value[0], 0, first) if value else None
            ext.build_op(
                torch.ops.bridge.check, [], hlo.reduce("and", ok, [0]), shown, given["message"], given["error"]
            )

    def stacked(self, row: Elements, dtype: torch.dtype) -> Tensor:
        """A result of the loop, with one row for each shot."""
        return hlo.transpose(self.pool.build(row.numbers.ravel(), for_each_shot=True, dtype=dtype), [1, 0])

    def replace(self, plan: Plan) -> None:
        loop = self.first_result
        with ext.before(loop):
            results = [Tensor(result) for result in loop.results]
            built = plan.build([result.dtype for result in results])
            for result, rows in zip(results, built, strict=True):
                if rows is not None:
                    result.value.replace_all_uses_with(hlo.reshape(rows, result.shape).value)
        loop.erase()
