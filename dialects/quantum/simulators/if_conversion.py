"""A branch that only applies a few gates, as steps under a condition.

It then joins the run of gates around it, where XLA would copy the register into and out of the branch.
"""

from __future__ import annotations

import dataclasses

from bridge import ext, hlo
from bridge.ext import ir
from dialects.quantum.ir.gates import GATES
from dialects.quantum.simulators.steps import Step, steps_of

_GATES = {f"quantum.{name}" for name in (*GATES, "pauli_rot")}
_CHEAP = {f"stablehlo.{name}" for name in ("constant", "slice", "reshape", "convert", "negate", "add", "multiply")}


@dataclasses.dataclass
class _Side:
    """The ops of one side: `gates` are a chain from `source`, and `angles` are safe to compute in any case."""

    source: ir.Value
    gates: list[ir.Operation]
    angles: list[ir.Operation]
    consumes: bool


def _side(block: ir.Block) -> _Side | None:
    *ops, end = ext.operations(block)
    angles = [op for op in ops if op.name in _CHEAP and op.result.type.rank < 2]
    chain = [op for op in ops if op.name in _GATES or op.name == "quantum.clone"]
    values = [*(op.operands[0] for op in chain), end.operands[0]]
    if len(angles) + len(chain) < len(ops) or values[1:] != [op.result for op in chain]:
        return None
    gates = [op for op in chain if op.name in _GATES]
    return _Side(values[0], gates, angles, consumes=not chain or chain[0].name in _GATES)


def _has_fixed_wires(gate: ir.Operation) -> bool:
    arguments = ext.arguments_of(gate)
    return all(isinstance(wire, int) for wire in (*arguments["wires"], *arguments["controls"]))


def as_steps(branch: ir.Operation, max_controls: float) -> tuple[ir.Value, list[Step]] | None:
    """For an `scf.if` that gives one register: the register that it consumes and its steps, if that is all it does."""
    test = ext.producer(branch.operands[0])
    if test is None or test.name != "tensor.extract" or len(test.operands) > 1:
        return None
    yes, no = map(_side, ext.blocks(branch))
    if not yes or not no or yes.source != no.source:
        return None
    if not (yes.consumes or no.consumes) or not all(map(_has_fixed_wires, (*yes.gates, *no.gates))):
        return None
    sides = [
        [step for gate in side.gates for step in steps_of(gate.name.removeprefix("quantum."), ext.arguments_of(gate))]
        for side in (yes, no)
    ]
    if any(len(step.controls) > max_controls for steps in sides for step in steps):
        return None
    for op in (*yes.angles, *no.angles):
        op.move_before(branch)
    holds = hlo.Tensor(test.operands[0])
    conditions = holds, ~holds if sides[1] else None
    return yes.source, [
        dataclasses.replace(step, condition=condition)
        for steps, condition in zip(sides, conditions, strict=True)
        for step in steps
    ]
