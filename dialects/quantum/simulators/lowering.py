"""The walk that replaces the dialect's ops, gathering runs of gates as it goes."""

from __future__ import annotations

import copy
import dataclasses
import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, cast

import torch

from bridge import BridgeError, ext, hlo
from bridge.ext import ir
from dialects.quantum.ir.checks import Wire, check_wires
from dialects.quantum.ir.register import MAX_SIMULATED, PAIR, REGISTER, Layout
from dialects.quantum.simulators import if_conversion
from dialects.quantum.simulators.density import DensitySimulator
from dialects.quantum.simulators.rounds import in_rounds
from dialects.quantum.simulators.simulator import Simulator
from dialects.quantum.simulators.steps import Step

SimulatorClass = Callable[[Layout, int], Simulator]
Rule = Callable[..., Any]

rules: dict[str, Rule] = {}
"""`rule(ctx, **arguments)` gets a `PendingRegister` for each register or pair, and returns the results likewise.

A result may also be a function of the gradients of a run's steps, which exist once that run is built."""


def rule(*names: str) -> Callable[[Rule], Rule]:
    def enter(function: Rule) -> Rule:
        rules.update({f"quantum.{name}": function for name in names})
        return function

    return enter


@dataclasses.dataclass
class PendingRegister:
    """A register or a pair, with the steps that are still to be built for it.

    A pair's are in backward order, and may have `PauliSum`s between them.
    """

    simulator: Simulator
    steps: list[Any] = dataclasses.field(default_factory=list)
    waiting: dict[ir.Value, Callable[[dict[Step, hlo.Tensor]], hlo.Tensor]] = dataclasses.field(default_factory=dict)
    is_flushed: bool = False
    """Whether the simulator is known to have put off no work."""
    collapse: Step | None = None
    """The step of the latest measurement."""

    @property
    def layout(self) -> Layout:
        return self.simulator.layout

    def fork(self) -> PendingRegister:
        """Storage is a value like any other, so XLA makes the copy if one is needed."""
        return PendingRegister(copy.copy(self.build()), is_flushed=self.is_flushed)

    def build(self, *, before_readout: bool = False) -> Simulator:
        """Build the steps so far."""
        if self.simulator.halves > 1:
            if self.steps:
                gradients: dict[Step, hlo.Tensor] = {}
                for part in in_rounds(self.steps):
                    gradients |= self.simulator.undo(part.steps[::-1])
                    if part.sums:
                        self.simulator.add_paulis(part.terms(), hlo.concatenate([x.weights for x in part.sums], 1))
                for result, compute in self.waiting.items():
                    result.replace_all_uses_with(compute(gradients).value)
        elif self.steps or (before_readout and not self.is_flushed):
            self.simulator.run(self.steps, before_readout=before_readout)
            self.is_flushed = before_readout
        self.steps, self.waiting = [], {}
        return self.simulator

    def flushed(self) -> Simulator:
        return self.build(before_readout=True)

    def checked(self, wires: Sequence[Wire]) -> list[Wire]:
        """Check the wires that are known only at run time. The call goes on after a failure, so make them safe."""
        if all(isinstance(wire, int) for wire in wires):
            return list(wires)
        fine = functools.reduce(operator.and_, check_wires(self.layout, wires))
        return [hlo.select(fine, hlo.as_tensor(wire, torch.int64), place) for place, wire in enumerate(wires)]

    def per_copy(self, x: hlo.Tensor, rank: int, dtype: torch.dtype = torch.float64) -> hlo.Tensor:
        """A tensor of `rank` dimensions, perhaps behind the batch size, with the number of copies in front."""
        return hlo.full((self.layout.copies, *x.shape[x.ndim - rank :]), x, dtype)


@dataclasses.dataclass(frozen=True)
class LoweringContext:
    """The op being lowered."""

    op: ir.Operation
    make: SimulatorClass

    @property
    def name(self) -> str:
        return self.op.name.removeprefix("quantum.")

    def allocate(self) -> PendingRegister:
        """The op's first result, in the zero state."""
        simulator = _simulator(self.make, self.op.results[0].type)
        simulator.allocate()
        return PendingRegister(simulator)


def _halves(kind: ir.Type) -> int:
    return {REGISTER: 1, PAIR: 2}.get(ext.opaque_kind(kind), 0)  # type: ignore[arg-type]


def _simulator(make: SimulatorClass, kind: ir.Type) -> Simulator:
    layout = Layout.of_type(kind)
    if None in layout.batch:
        raise BridgeError("a register's batch size is dynamic", fix="export this stage with a fixed batch size")
    if layout.index_bits > MAX_SIMULATED:
        layout.require_memory()
    return cast(Simulator, DensitySimulator(layout, make)) if layout.is_mixed else make(layout, _halves(kind))


def cast_result(value: hlo.Tensor, kind: ir.Type) -> hlo.Tensor:
    """A result in the op's own dtype, and without the number of copies if there is no batch."""
    return hlo.reshape(hlo.convert(value, ext.torch_dtype(kind.element_type)), kind.shape)


class _Walk:
    def __init__(self, make: SimulatorClass) -> None:
        self.make = make
        self.lowered: list[ir.Operation] = []

    def block(self, block: ir.Block, outer: dict[ir.Value, PendingRegister]) -> None:
        held: dict[ir.Value, PendingRegister] = {}

        def find(value: ir.Value) -> PendingRegister:
            if value not in held and value in outer:
                held[value] = outer[value].fork()
            elif value not in held:
                simulator = _simulator(self.make, value.type)
                simulator.storage = hlo.Tensor(ext.cast(value, simulator.storage_type))
                held[value] = PendingRegister(simulator)
            return held[value]

        for op in ext.operations(block):
            waiting = [entry for entry in held.values() if entry.waiting]
            if not (
                op.name in rules
                or len(op.regions)
                or waiting
                or any(value in held or value in outer for value in op.operands)
            ):
                continue
            with ext.before(op):
                for entry in waiting:
                    if any(value in entry.waiting for value in op.operands):
                        entry.build()
                if op.name in rules:
                    self._lower(op, held, find)
                elif not self._flatten(op, held, find):
                    self._pass_through(op, held, outer, find)

    def _lower(
        self, op: ir.Operation, held: dict[ir.Value, PendingRegister], find: Callable[[ir.Value], PendingRegister]
    ) -> None:
        arguments = ext.arguments_of(op)
        sources = {key: value.value for key, value in arguments.items() if isinstance(value, ext.Opaque)}
        returned = rules[op.name](
            LoweringContext(op, self.make), **arguments | {key: find(v) for key, v in sources.items()}
        )
        results = returned if isinstance(returned, list | tuple) else [returned]
        for source in sources.values():
            if held[source] is results[0]:
                del held[source]
        for result, value in zip(op.results, results, strict=True):
            if isinstance(value, PendingRegister):
                held[result] = value
            elif isinstance(value, hlo.Tensor):
                result.replace_all_uses_with(cast_result(value, result.type).value)
            else:
                results[0].waiting[result] = lambda found, value=value, kind=result.type: cast_result(
                    value(found), kind
                )
        self.lowered.append(op)

    def _flatten(
        self, op: ir.Operation, held: dict[ir.Value, PendingRegister], find: Callable[[ir.Value], PendingRegister]
    ) -> bool:
        """Turn a branch into steps, if it can be."""
        if op.name != "scf.if" or len(op.results) != 1 or _halves(op.result.type) != 1:
            return False
        simulator = _simulator(self.make, op.result.type)
        if not simulator.supports_conditions or (found := if_conversion.as_steps(op, simulator.max_controls)) is None:
            return False
        source, steps = found
        find(source).steps += steps
        held[op.result] = held.pop(source)
        self.lowered.append(op)
        return True

    def _pass_through(
        self,
        op: ir.Operation,
        held: dict[ir.Value, PendingRegister],
        outer: dict[ir.Value, PendingRegister],
        find: Callable[..., PendingRegister],
    ) -> None:
        """Hand storage to an op of another dialect, such as a loop, and lower what is inside it."""
        for position, value in enumerate(op.operands):
            if value in held or value in outer:
                entry = find(value)
                # A loop's test forwards its arguments as they came, whatever a readout has done since.
                if op.name != "scf.condition":
                    op.operands[position] = ext.cast(entry.build().storage.value, value.type)
                if not len(op.regions):
                    del held[value]
        if len(op.regions):
            used = {value for inner in ext.walk(op) for value in inner.operands}
            visible = {value: find(value) for value in [*held, *outer] if value in used}
            for entry in (*visible.values(), *(entry for entry in held.values() if entry.waiting)):
                entry.build()
            for block in ext.blocks(op):
                self.block(block, visible)


def lower(module: ir.Operation, make: SimulatorClass) -> None:
    walk = _Walk(make)
    walk.block(module.regions[0].blocks[0], {})
    for op in reversed(walk.lowered):
        op.erase()
    for opaque in (REGISTER, PAIR):
        ext.store_as_tensors(module, opaque, lambda kind: _simulator(make, kind).storage_type)
