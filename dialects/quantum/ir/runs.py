"""Finding runs of gates in the IR."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from typing import Any

from bridge import ext
from bridge.ext import ir
from dialects.quantum.ir.gates import UNITARY_OPS

_NAMES = {f"quantum.{name}": name for name in UNITARY_OPS}


class GateOp:
    """The op of a gate or of `unitary`."""

    def __init__(self, op: ir.Operation) -> None:
        self.op, self.name = op, _NAMES[op.name]

    @functools.cached_property
    def arguments(self) -> dict[str, Any]:
        return ext.arguments_of(self.op)

    @property
    def wires(self) -> list[Any]:
        """Its controls and then its own wires."""
        return [*self.arguments["controls"], *self.arguments["wires"]]

    @property
    def has_fixed_wires(self) -> bool:
        return all(isinstance(wire, int) for wire in self.wires)


def gate_runs(ops: Iterable[ir.Operation]) -> list[list[GateOp]]:
    """The gates among `ops` as runs: chains in one block, with nothing else using the register in between."""
    runs: list[list[GateOp]] = []
    ending_in: dict[ir.Value, list[GateOp]] = {}
    for op in ops:
        if op.name in _NAMES:
            run = ending_in.pop(source := op.operands[0], None)
            if run is None or len(ext.users(source)) > 1 or run[-1].op.block != op.block:
                runs.append(run := [])
            run.append(GateOp(op))
            ending_in[op.result] = run
    return runs
