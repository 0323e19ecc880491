"""If-conversion: a branch that only applies gates becomes steps under a condition.

It then joins the run of gates around it, where XLA would copy the register into and out of the branch.
"""

from __future__ import annotations

import dataclasses

from bridge import ext, hlo
from bridge.ext import ir
from dialects.quantum.ir.runs import GateOp, gate_runs
from dialects.quantum.simulators.steps import Step, steps_of

_CHEAP = {f"stablehlo.{name}" for name in ("constant", "slice", "reshape", "convert", "negate", "add", "multiply")}


@dataclasses.dataclass
class _Arm:
    """One arm of a branch: `gates` are a run from `source`, and `angles` are ops that are safe to run in any case."""

    source: ir.Value
    gates: list[GateOp]
    angles: list[ir.Operation]
    consumes: bool
    """Whether it takes `source` itself, and not a clone."""


def _arm(block: ir.Block) -> _Arm | None:
    *ops, end = ext.operations(block)
    angles = [op for op in ops if op.name in _CHEAP and op.result.type.rank < 2]
    clones, gates = [op for op in ops if op.name == "quantum.clone"], next(iter(gate_runs(ops)), [])
    chain = [op for op in ops if op.name not in _CHEAP]
    values = [*(op.operands[0] for op in chain if len(op.operands)), end.operands[0]]
    is_plain = len(angles) + len(clones) + len(gates) == len(ops) and values[1:] == [op.result for op in chain]
    if not is_plain or not all(gate.has_fixed_wires and "matrix" not in gate.arguments for gate in gates):
        return None
    return _Arm(values[0], gates, angles, consumes=not chain or chain[0] not in clones)


def as_steps(branch: ir.Operation, max_controls: float) -> tuple[ir.Value, list[Step]] | None:
    """For an `scf.if` that gives one register: the register that it consumes and its steps, if that is all it does."""
    test = ext.producer(branch.operands[0])
    if test is None or test.name != "tensor.extract" or len(test.operands) > 1:
        return None
    yes, no = map(_arm, ext.blocks(branch))
    if not yes or not no or yes.source != no.source or not (yes.consumes or no.consumes):
        return None
    sides = [[step for gate in arm.gates for step in steps_of(gate.name, gate.arguments)] for arm in (yes, no)]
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
