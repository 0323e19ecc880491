"""The kernels of the tree of outcomes. Shots that have drawn the same outcomes share a branch, and so one state.

Operand 0 is the books, and operand 1 the states, of shape (vectors, slots, size of a slot) with a branch in each lane.
The books hold the number of branches, the branch of each shot, and one shot of each branch, which speaks for it.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from bridge import kernels as k
from bridge.kernels import Frame, Pointer, Value
from dialects.quantum.simulators.sparse import sweeps
from dialects.quantum.simulators.sparse.engine import LANES, PARALLEL_PAIRS
from dialects.quantum.simulators.sparse.sweeps import ENTRIES, ROW, SHARED, SOURCE, STEP_COLUMNS, TEST, VARYING, Variant

_BOOKS, _STATES = range(2)


def books_size(shots: int) -> int:
    return 1 + 2 * shots + LANES


class _Tree:
    def __init__(self, variant: Variant, frame: Frame, *, is_new: bool = False) -> None:
        self.variant, self.frame = variant, frame
        self.books = frame.result(_BOOKS, torch.int64) if is_new else frame.operand(_BOOKS, torch.int64)
        size = (frame.result_shape if is_new else frame.operand_shape)(_BOOKS)[0]
        self.shots = (size - 1 - LANES) // 2
        self.branches, self.speakers = self.books + 1, self.books + 1 + self.shots

    @property
    def vectors(self) -> Value:
        return (self.books[0] + (LANES - 1)) // LANES

    def states(self, *, are_new: bool = False) -> tuple[Pointer, Value]:
        """Their start, and how far apart their vectors are."""
        get, shape = (
            (self.frame.result, self.frame.result_shape) if are_new else (self.frame.operand, self.frame.operand_shape)
        )
        return get(_STATES, torch.float64), shape(_STATES)[1] * self.variant.slot_size

    def lane(self, branch: Value, *, is_new: bool = False) -> Pointer:
        start, stride = self.states(are_new=is_new)
        return start + (branch // LANES * stride + branch % LANES)

    def each_vector(self, work: Value, body: Callable[..., None], *args: Any) -> None:
        """Run `body(tree, vector, *args)` on all vectors. `work` is about that of one."""

        def share(thread: Value, first: Value, last: Value, address: Pointer, *rest: Any) -> None:
            tree = _Tree(self.variant, Frame(address))
            with k.loop(first, last) as vector:
                body(tree, vector, *rest)

        k.parallel(self.vectors, share, self.frame.address, *args, worthwhile=work * self.vectors > PARALLEL_PAIRS)


def _scratch(count: Value, dtype: torch.dtype) -> Pointer:
    return Pointer.at(k.call_c("malloc", torch.int64, count * dtype.itemsize), dtype)


def _release(*memories: Pointer) -> None:
    for memory in memories:
        k.call_c("free", None, memory.address)


def start(variant: Variant, frame: Frame) -> None:
    """One branch, with the amplitudes of operand 0: a row of a real and an imaginary part for each slot."""
    tree, given = _Tree(variant, frame, is_new=True), frame.operand(0, torch.float64)
    state, stride = tree.states(are_new=True)
    sweeps.clear(tree.books, frame.result_shape(_BOOKS)[0])
    sweeps.clear(state, stride)
    tree.books[0] = 1
    with k.loop(frame.operand_shape(0)[0]) as slot:
        variant.store(state, slot, (variant.spread(given[2 * slot]), variant.spread(given[2 * slot + 1])))


def advance(variant: Variant, frame: Frame) -> None:
    """Apply steps. After their tables come their range and work, the shared cos and sin, each shot's, and its tests."""

    def run(tree: _Tree, vector: Value) -> None:
        inner, (states, stride) = tree.frame, tree.states()
        steps, matrices, pairs = (
            inner.operand(2, torch.int64),
            inner.operand(3, torch.float64),
            inner.operand(4, torch.int32),
        )
        span, shared, varying = (
            inner.operand(5, torch.int64),
            inner.operand(6, torch.float64),
            inner.operand(7, torch.float64),
        )
        speakers = [tree.speakers[vector * LANES + lane] for lane in range(LANES)]

        def gathered(read: Callable[[Value], Value]) -> Value:
            lanes = k.constant(range(LANES))
            return functools.reduce(
                lambda x, j: k.select(lanes == j, read(speakers[j]), x),
                range(1, LANES),
                k.splat(read(speakers[0]), LANES),
            )

        with k.loop(span[0], span[1]) as position:
            row = steps + position * len(STEP_COLUMNS)
            cos, sin, is_taken = k.variable(variant.spread(0.0)), k.variable(variant.spread(1.0)), k.variable(True)
            with k.when(row[SOURCE] == SHARED):
                cos.set(shared[row[ROW]])
                sin.set(shared[inner.operand_shape(6)[1] + row[ROW]])
            with k.when(row[SOURCE] == VARYING):
                cos.set(gathered(lambda shot: varying[row[ROW] * tree.shots + shot]))
                sin.set(gathered(lambda shot: varying[(inner.operand_shape(7)[1] + row[ROW]) * tree.shots + shot]))
            with k.when(row[TEST] >= 0):
                tests = inner.operand(8, torch.int8) + row[TEST] * tree.shots
                holds = gathered(lambda shot: tests[shot].to(torch.int64))
                cos.set(k.select(holds != 0, cos, 1.0))
                sin.set(k.select(holds != 0, sin, 0.0))
                is_taken.set(k.vector_sum(holds) != 0)
            with k.when(is_taken):
                step = sweeps.Step(row, matrices + position * ENTRIES, pairs)
                sweeps.apply(variant, step, cos.get(), sin.get(), states + vector * stride)

    _Tree(variant, frame).each_vector(frame.operand(5, torch.int64)[2], run)


def _regroup(
    tree: _Tree, outcomes: Value | int, key: Callable[[Value, Value], Value], found: Callable[..., Value]
) -> None:
    """Sort the shots into branches by `key(shot, branch)`. `found(branch, key)` numbers each new one."""
    children = _scratch((parents := tree.books[0]) * outcomes, torch.int64)
    sweeps.clear(children, parents * outcomes)
    # The loops over the shots have no branch, since none could be predicted.
    with k.loop(tree.shots) as shot:
        place = (branch := tree.branches[shot]) * outcomes + key(shot, branch)
        tree.branches[shot], children[place] = place, shot + 1
    with k.loop(parents) as parent, k.loop(outcomes) as outcome:
        mark = children[place := parent * outcomes + outcome]
        with k.when(mark != 0):
            children[place] = child = found(parent, outcome)
            tree.speakers[child] = mark - 1
    with k.loop(tree.shots) as shot:
        tree.branches[shot] = children[tree.branches[shot]]
    _release(children)


def measure(variant: Variant, frame: Frame) -> None:
    """Operand 2 has the slots that collapse into each new one, and 3 each shot's draw, in the row that 4 names. It
    gives the books, the new states, each shot's outcome, and whether all the chances were numbers."""
    tree, slots = _Tree(variant, frame), frame.operand_shape(2)[0]
    chances, count = _scratch(2 * LANES * tree.vectors, torch.float64), k.variable(0)
    parents = _scratch(tree.shots + LANES, torch.int64)

    draws, bits = (
        frame.operand(3, torch.float64) + frame.operand(4, torch.int64)[0] * tree.shots,
        frame.result(2, torch.int8),
    )

    def place_of(branch: Value, outcome: Value | int) -> Value:
        return branch + (branch & -LANES) + outcome * LANES

    def add_up(tree: _Tree, vector: Value, chances: Pointer) -> None:
        (states, stride), sources = tree.states(), tree.frame.operand(2, torch.int32)
        sums = [k.variable(variant.spread(0.0)) for _ in range(2)]
        with k.loop(tree.frame.operand_shape(2)[0]) as slot:
            for outcome, total in enumerate(sums):
                real, imaginary = variant.load(states + vector * stride, sources[2 * slot + outcome].to(torch.int64))
                total.set(total + (real * real if imaginary is None else real * real + imaginary * imaginary))
        chances[2 * LANES * vector], chances[2 * LANES * vector + LANES] = sums

    def outcome_of(shot: Value, branch: Value) -> Value:
        zero = chances[place_of(branch, 0)]
        bit = draws[shot] * (zero + chances[place_of(branch, 1)]) >= zero
        bits[shot] = bit.to(torch.int8)
        return bit.to(torch.int64)

    def found(branch: Value, outcome: Value) -> Value:
        parents[child := count.get()] = 2 * branch + outcome
        count.set(child + 1)
        with k.when(~(chances[place_of(branch, 0)] + chances[place_of(branch, 1)] >= 0.0)):
            frame.result(3, torch.int8)[0] = 0
        return child

    def collapse(tree: _Tree, vector: Value, chances: Pointer, parents: Pointer) -> None:
        (states, stride), sources = tree.states(are_new=True), tree.frame.operand(2, torch.int32)
        kept = k.minimum(tree.frame.operand_shape(2)[0], stride // variant.slot_size)
        state, origins = states + vector * stride, list[Any]()
        for lane in range(LANES):
            parent = parents[k.minimum(vector * LANES + lane, tree.books[0] - 1)]
            scale = 1.0 / k.unary("sqrt", chances[place_of(parent >> 1, parent & 1)])
            origins.append((tree.lane(parent >> 1), sources + (parent & 1), scale))
        with k.loop(kept) as slot:
            for lane, (old, own, scale) in enumerate(origins):
                source = old + own[2 * slot].to(torch.int64) * variant.slot_size
                for part in range(0, variant.slot_size, LANES):
                    state[slot * variant.slot_size + (part + lane)] = source[part] * scale
        sweeps.clear(state + kept * variant.slot_size, stride - kept * variant.slot_size)

    frame.result(3, torch.int8)[0] = 1
    tree.each_vector(slots, add_up, chances)
    _regroup(tree, 2, outcome_of, found)
    tree.books[0] = count
    tree.each_vector(frame.result_shape(_STATES)[1] * 2, collapse, chances, parents)
    _release(chances, parents)


def split(variant: Variant, frame: Frame) -> None:
    """Part the shots by operand 2, which is below operand 3. A branch keeps its state, and its new siblings copy it."""
    tree, keys = _Tree(variant, frame), frame.operand(2, torch.int64)
    is_kept, count, (_, stride) = _scratch(tree.books[0], torch.int8), k.variable(tree.books[0]), tree.states()
    sweeps.clear(is_kept, tree.books[0])

    def found(branch: Value, key: Value) -> Value:
        child = k.variable(branch)
        with k.when(is_kept[branch] != 0):
            child.set(count)
            count.set(count + 1)
            old, new = tree.lane(branch), tree.lane(child.get())
            with k.when(child % LANES == 0):
                sweeps.clear(new, stride)
            with k.loop(0, stride, LANES) as place:
                new[place] = old[place]
        is_kept[branch] = 1
        return child.get()

    _regroup(tree, frame.operand(3, torch.int64)[0], lambda shot, branch: keys[shot], found)
    tree.books[0] = count
    _release(is_kept)


def read(variant: Variant, frame: Frame) -> None:
    """After the tables of the forms come the first output and the work. Result 2 has each shot's outputs."""
    tree, count = _Tree(variant, frame), frame.result_shape(2)[1]
    values = _scratch(count * LANES * tree.vectors, torch.float64)

    def evaluate(tree: _Tree, vector: Value, values: Pointer) -> None:
        inner, (states, stride) = tree.frame, tree.states()
        forms = sweeps.Forms(
            inner.operand(2, torch.int64), inner.operand(3, torch.int32), inner.operand(4, torch.float64)
        )
        with k.loop(count := inner.result_shape(2)[1]) as output:
            found = sweeps.evaluate(variant, forms, inner.operand(5, torch.int64)[0] + output, states + vector * stride)
            values[(vector * count + output) * LANES] = found

    tree.each_vector(frame.operand(5, torch.int64)[1], evaluate, values)
    with k.loop(tree.shots) as shot, k.loop(count) as output:
        branch = tree.branches[shot]
        frame.result(2, torch.float64)[shot * count + output] = values[
            (branch // LANES * count + output) * LANES + branch % LANES
        ]
    _release(values)


@functools.cache
def library(variant: Variant) -> k.Library:
    generators = {
        kernel.__name__: functools.partial(kernel, variant) for kernel in (start, advance, measure, split, read)
    }
    return k.Library(f"quantum_tree_{variant}", generators, sources=[*sweeps.SOURCES, __name__])
