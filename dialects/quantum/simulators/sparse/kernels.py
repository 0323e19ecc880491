"""The kernel that runs whole circuits on their supports, or their gradients. A vector holds several of them."""

from __future__ import annotations

import functools

import torch

from bridge import kernels as k
from bridge.kernels import Frame, Pointer, Value
from dialects.quantum.simulators.sparse import sweeps
from dialects.quantum.simulators.sparse.sweeps import ENTRIES, ROW, SHARED, SOURCE, STEP_COLUMNS, VARYING, Variant

TASK_COLUMNS = FIRST_STEP, LAST_STEP, FIRST_OUTPUT, LAST_OUTPUT, SLOTS, START, STOP, WIDTH, WAVES, VALUES = range(10)
"""A task runs one part for its columns from START to STOP, of WIDTH in all. The part's rows of cos and sin begin at
WAVES, and those of its outputs at VALUES."""
_TASKS, _STEPS, _MATRICES, _PAIRS, _BOUNDS, _LINKS, _WEIGHTS, _SHARED, _VARYING, _IS_MUCH, _COTANGENT = range(11)
_CACHE_LINE = 64


def _run_column(
    variant: Variant, is_backward: bool, frame: Frame, number: Value, column: Value, state: Pointer
) -> None:
    task = frame.operand(_TASKS, torch.int64) + number * len(TASK_COLUMNS)
    steps, matrices = frame.operand(_STEPS, torch.int64), frame.operand(_MATRICES, torch.float64)
    pairs, shared, varying = (
        frame.operand(_PAIRS, torch.int32),
        *(frame.operand(j, torch.float64) for j in (_SHARED, _VARYING)),
    )
    sizes = frame.operand_shape(_SHARED)[1], frame.operand_shape(_VARYING)[1]
    forms = sweeps.Forms(
        frame.operand(_BOUNDS, torch.int64), frame.operand(_LINKS, torch.int32), frame.operand(_WEIGHTS, torch.float64)
    )

    def read(position: Value) -> tuple[sweeps.Step, Value, Value, Value]:
        row = steps + position * len(STEP_COLUMNS)
        cos, sin = k.variable(variant.spread(0.0)), k.variable(variant.spread(1.0))
        place = task[WAVES] + row[ROW] * task[WIDTH] + column
        with k.when(row[SOURCE] == SHARED):
            cos.set(shared[row[ROW]])
            sin.set(shared[sizes[0] + row[ROW]])
        with k.when(row[SOURCE] == VARYING):
            cos.set(variant.vector(varying, place))
            sin.set(variant.vector(varying, sizes[1] + place))
        return sweeps.Step(row, matrices + position * ENTRIES, pairs), cos.get(), sin.get(), place

    size = task[SLOTS] * variant.slot_size
    sweeps.clear(state, size << int(is_backward))
    state[0] = variant.spread(1.0)
    with k.loop(task[FIRST_STEP], task[LAST_STEP]) as position:
        sweeps.apply(variant, *read(position)[:3], state)
    with k.loop(task[FIRST_OUTPUT], task[LAST_OUTPUT]) as output:
        place = task[VALUES] + (output - task[FIRST_OUTPUT]) * task[WIDTH] + column
        if is_backward:
            weight = variant.vector(frame.operand(_COTANGENT, torch.float64), place)
            sweeps.add_cotangent(variant, forms, output, weight, state, state + size)
        else:
            frame.result(0, torch.float64)[place] = sweeps.evaluate(variant, forms, output, state)
    if is_backward:
        sums = frame.result(0, torch.float64) + number * sizes[0] * variant.lanes
        with k.loop(task[LAST_STEP] - task[FIRST_STEP]) as done:
            step, cos, sin, place = read(task[LAST_STEP] - 1 - done)
            slope = sweeps.unapply(variant, step, cos, sin, state, state + size)
            with k.when(step.row[SOURCE] == SHARED):
                sums[step.row[ROW] * variant.lanes] = variant.vector(sums, step.row[ROW] * variant.lanes) + slope
            with k.when(step.row[SOURCE] == VARYING):
                frame.result(1, torch.float64)[place] = slope


def _run(variant: Variant, is_backward: bool, frame: Frame) -> None:
    """Backward, it gives each task's sums for the shared rows, and the slope at each varying place."""

    def tasks(thread: Value, first: Value, last: Value, address: Pointer) -> None:
        inner = Frame(address)
        with k.loop(first, last) as number:
            task = inner.operand(_TASKS, torch.int64) + number * len(TASK_COLUMNS)
            size = (task[SLOTS] * (variant.slot_size * 8 << is_backward) + _CACHE_LINE) & -_CACHE_LINE
            state = Pointer.at(k.call_c("aligned_alloc", torch.int64, k.constant(_CACHE_LINE), size), torch.float64)
            if is_backward:
                count = inner.operand_shape(_SHARED)[1] * variant.lanes
                sweeps.clear(inner.result(0, torch.float64) + number * count, count)
            with k.loop(task[START], task[STOP], variant.lanes) as column:
                _run_column(variant, is_backward, inner, number, column, state)
            k.call_c("free", None, state.address)

    is_much = frame.operand(_IS_MUCH, torch.int8)[0] != 0
    k.parallel(frame.operand_shape(_TASKS)[0], tasks, frame.address, worthwhile=is_much)


@functools.cache
def target(variant: Variant, is_backward: bool) -> str:
    name = f"quantum_sparse_{'backward' if is_backward else 'forward'}_{variant}"
    return k.Library(name, {"run": functools.partial(_run, variant, is_backward)}, sources=sweeps.SOURCES).target("run")
