"""The pass that makes a program notice Ctrl-C. It runs on what XLA gets, so no stage shows it.

`main` takes an array of flags, which a signal handler sets while it runs. A loop that may be long also tests one of
them, and another on each trip, or XLA and LLVM would move the load out of the loop. It must not be a custom call: XLA
compiles a small loop into one function only if it has none, and else it is ten times slower. Code outside loops is
polled by a custom call that ends the run, after each stretch of heavy ops and before each call back.
"""

from __future__ import annotations

import math

import torch
from torch_mlir import ir

from bridge import hlo
from bridge.ir.context import before
from bridge.ir.passes import run_passes
from bridge.ir.walk import blocks, main_function, operations, producer, replace, set_operands, terminator
from bridge.lowering import signature
from bridge.lowering.callbacks import is_callback
from bridge.runtime.interrupts import FLAGS, POLL

_MAX_UNPOLLED = 1e8
"""Nanoseconds, as are all costs here. They are estimates, and need only be right to a factor of ten."""
_OP_COST, _ELEMENT_COST, _PRODUCT_COST, _KERNEL_COST = 20, 0.25, 0.02, 1e4
_HEAVY = {
    f"stablehlo.{name}": cost
    for cost, names in (
        (1, "dot_general convolution reduce"),
        (10, "reduce_window scatter fft custom_call"),
        (100, "sort"),
    )
    for name in names.split()
}
"""The cost for each element of the ops that end a fusion, so that a poll after one prevents none."""
_BRANCHES = ("stablehlo.if", "stablehlo.case")


def _elements(value: ir.Value) -> int:
    return math.prod(getattr(value.type, "shape", ()))


def _cost(op: ir.Operation) -> float:
    """Of an op that is no loop or branch."""
    if op.name not in _HEAVY:
        written = op.operands[1:2] if op.name == "stablehlo.dynamic_update_slice" else op.results
        return _OP_COST + _ELEMENT_COST * sum(map(_elements, written))
    sizes = [_elements(value) for value in (*op.operands, *op.results)]
    if op.name == "stablehlo.dot_general":  # Exact without batch dimensions, and too high with them.
        return _OP_COST + _PRODUCT_COST * math.sqrt(math.prod(sizes)) + _ELEMENT_COST * sum(sizes)
    if op.name == "stablehlo.convolution":
        channels = max(op.operands[1].type.shape[0], 1)
        return _OP_COST + _PRODUCT_COST * sizes[1] * sizes[2] / channels + sum(sizes)
    return (_KERNEL_COST if op.name == "stablehlo.custom_call" else _OP_COST) + _HEAVY[op.name] * max(sizes, default=0)


def _integer(value: ir.Value) -> int | None:
    known = None if value.type.shape else hlo.constant_value(hlo.Tensor(value))
    return int(known) if known is not None and known.dtype.kind == "i" else None


def _steps(loop: ir.Operation) -> dict[int, int]:
    """For each carried integer to which the body adds a constant, its position and that constant."""
    body, steps = loop.regions[1].blocks[0], {}
    for position, (old, new) in enumerate(zip(body.arguments, terminator(body).operands, strict=True)):
        op = producer(new)
        if op and op.name == "stablehlo.add" and op.operands[0] == old and (step := _integer(op.operands[1])):
            steps[position] = step
    return steps


def _max_trips(loop: ir.Operation, going: ir.Value, steps: dict[int, int]) -> float:
    """A bound on the trips while `going`, which is part of the loop's test."""
    op, test = producer(going), loop.regions[0].blocks[0]
    if op and op.name == "stablehlo.and":
        return min(_max_trips(loop, part, steps) for part in op.operands)
    if op and op.name == "stablehlo.compare" and str(op.attributes["comparison_direction"]).endswith(" LT>"):
        for position, step in steps.items():
            start, stop = _integer(loop.operands[position]), _integer(op.operands[1])
            if op.operands[0] == test.arguments[position] and start is not None and stop is not None and step == 1:
                return max(stop - start, 0)
    return math.inf


class _Plan:
    """Where to poll in a block and the blocks inside it."""

    def __init__(self, block: ir.Block) -> None:
        self.loops: list[tuple[ir.Operation, int | None]] = []
        """Each with the position of a counter that takes odd steps, if it has one."""
        self.after: list[ir.Operation] = []
        self.callbacks: list[ir.Operation] = []
        self._block(block, in_loop=False)

    def _block(self, block: ir.Block, *, in_loop: bool) -> float:
        """The cost of a block. A polled loop counts as one trip."""
        total = unpolled = 0.0
        for op in operations(block):
            if (name := op.name) == "stablehlo.while":
                cost = self._loop(op)
            elif name in _BRANCHES:
                cost = max(self._block(inner, in_loop=in_loop) for inner in blocks(op))
            elif in_loop or name in _HEAVY:
                cost = _cost(op)
            else:
                continue
            total, unpolled = total + cost, unpolled + cost
            if is_callback(op):
                self.callbacks.append(op)
            elif unpolled > _MAX_UNPOLLED and name in _HEAVY and len(op.results):
                self.after.append(op)
                unpolled = 0
        return total

    def _loop(self, op: ir.Operation) -> float:
        trip, steps = sum(self._block(block, in_loop=True) for block in blocks(op)), _steps(op)
        total = trip * _max_trips(op, terminator(op.regions[0].blocks[0]).operands[0], steps)
        if total <= _MAX_UNPOLLED:
            return total
        self.loops.append((op, next((position for position, step in steps.items() if step % 2), None)))
        return trip


def _with_counter(loop: ir.Operation) -> ir.Operation:
    """Replace a loop by one that also counts its trips, in its last carry."""
    with before(loop):
        carry = [*map(hlo.Tensor, loop.operands), hlo.constant(0)]
        counted = hlo.create_op("while", [value.type for value in carry], carry, regions=2)
    for source, target in zip(loop.regions, counted.regions, strict=True):
        source.blocks[0].append_to(target)
        counter = hlo.Tensor(target.blocks[0].add_argument(carry[-1].type, loop.location))
    with before(end := terminator(counted.regions[1].blocks[0])):
        following = counter + 1
    set_operands(end, [*end.operands, following.value])
    replace(loop, list(counted.results)[:-1])
    return counted


def _poll(value: ir.Value, flags: hlo.Tensor) -> ir.Operation:
    """A poll that passes `value` through in place, which orders it among the other ops."""
    return producer(hlo.custom_call(POLL, [value.type], [hlo.Tensor(value), flags], in_place={0: 0})[0].value)


def add_polls(module: ir.Operation) -> bool:
    """Poll wherever a run may be long. If anywhere, `main` gets the flags as its last argument; returns whether so."""
    if len(module.regions[0].blocks[0].operations) > 1:
        run_passes(module, ["stablehlo-legalize-composite-to-call", "inline{default-pipeline=}"])
    main = main_function(module)
    plan = _Plan(signature.body(main))
    if not (plan.loops or plan.after or plan.callbacks):
        return False
    arguments, results = signature.roles(main)
    flags = hlo.Tensor(signature.body(main).add_argument(hlo.tensor_type([FLAGS], torch.int8), main.location))
    signature.declare(main, [*arguments, {}], results)
    for op in plan.after:
        with ir.InsertionPoint.after(op):
            poll = _poll(op.results[0], flags)
        op.results[0].replace_all_uses_except(poll.result, poll)
    for op in plan.callbacks:
        with before(op):
            op.operands[0] = _poll(op.operands[0], flags).result
    for loop, counter in plan.loops:
        test = (_with_counter(loop) if counter is None else loop).regions[0].blocks[0]
        with before(end := terminator(test)):
            index = hlo.Tensor(list(test.arguments)[-1 if counter is None else counter]) & (FLAGS - 1)
            is_clear = hlo.compare("EQ", hlo.pick(flags, 0, hlo.convert(index, torch.int64)), 0)
            end.operands[0] = (hlo.Tensor(end.operands[0]) & is_clear).value
    return True
