"""Rewrites that shorten circuits. Each is exact, global phase included, so it holds under any control."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from bridge import ext, hlo
from bridge.ext import ir
from dialects.quantum.ir.calls import angle_names
from dialects.quantum.ir.gates import GATES
from dialects.quantum.ir.runs import GateOp, gate_runs
from dialects.quantum.ir.tables import Source, Table

Combine = Callable[[GateOp, GateOp], "list[GateOp] | None"]


def _placement(gate: GateOp) -> tuple[Any, ...]:
    """What two gates have in common if they differ at most in their angles and their direction."""
    is_symmetric = gate.name in GATES and GATES[gate.name].is_symmetric
    wires = sorted(gate.arguments["wires"]) if is_symmetric else gate.arguments["wires"]
    return gate.name, wires, sorted(gate.arguments["controls"]), gate.arguments.get("word")


def _remove(gate: GateOp) -> None:
    ext.replace(gate.op, [gate.op.operands[0]])


def _combine_neighbours(module: ir.Operation, combine: Combine) -> None:
    """Offer `combine` each gate with the last one before it on the same wires. It returns what is left of the two."""
    for run in gate_runs(ext.walk(module)):
        # A wire that is known only at run time may be any wire, so nothing moves across its gate.
        for is_fixed, gates in itertools.groupby(run, lambda gate: gate.has_fixed_wires):
            history: dict[int, list[GateOp]] = collections.defaultdict(list)
            for gate in gates if is_fixed else ():
                last = {history[wire][-1] if history[wire] else None for wire in gate.wires}
                neighbour = last.pop() if len(last) == 1 else None
                left = combine(neighbour, gate) if neighbour and _placement(neighbour) == _placement(gate) else None
                for wire in gate.wires:
                    history[wire][-1:] = [*history[wire][-1:], gate] if left is None else left


def _cancel(first: GateOp, second: GateOp) -> list[GateOp] | None:
    if "matrix" in first.arguments:
        return None  # Its check must still run.
    same_angles = list(first.op.operands)[1:] == list(second.op.operands)[1:]
    opposite = first.arguments["adjoint"] != second.arguments["adjoint"]
    if not ((same_angles and opposite) or (first.name in GATES and GATES[first.name].is_own_inverse)):
        return None
    _remove(second)
    _remove(first)
    return []


def _surviving(table: Table) -> np.ndarray:
    """Which gates of a table are left once each has been cancelled with an inverse before it on the same wires."""
    keys: dict[Any, int] = {}
    facts = []
    for name, word, wires, controls, adjoint in table.gates:
        record = GATES.get(name)
        place = name, word, frozenset(wires) if record and record.is_symmetric else wires, frozenset(controls)
        directions = (None, None) if record and record.is_own_inverse else (adjoint, not adjoint)
        own, inverse = (keys.setdefault((place, direction), len(keys)) for direction in directions)
        facts.append((own, inverse, (*wires, *controls), len(angle_names(name))))
    is_kept, order = np.ones(len(table.order), bool), table.order.tolist()
    angles, starts = (table.positions * len(Source) + table.sources).tolist(), table.first_angles.tolist()
    history: dict[int, list[int]] = collections.defaultdict(lambda: [-1])
    for position, gate in enumerate(order):
        _, inverse, wires, count = facts[gate]
        last = history[wires[0]][-1]
        if (
            last >= 0
            and facts[order[last]][0] == inverse
            and all(history[wire][-1] == last for wire in wires)
            and angles[starts[last] : starts[last] + count] == angles[starts[position] : starts[position] + count]
        ):
            is_kept[[last, position]] = False
            for wire in wires:
                history[wire].pop()
        else:
            for wire in wires:
                history[wire].append(position)
    return is_kept


def _signed_angle(gate: GateOp) -> hlo.Tensor:
    angle = hlo.convert(gate.arguments["angle"], torch.float64)
    return -angle if gate.arguments["adjoint"] else angle


def _merge(first: GateOp, second: GateOp) -> list[GateOp] | None:
    if "angle" not in first.arguments:
        return None
    with ext.before(second.op):
        total = _signed_angle(first) + _signed_angle(second)
        arguments = ext.arguments_of(second.op) | {"angle": total, "adjoint": False}
        (q,) = ext.build_op(getattr(torch.ops.quantum, second.name), [second.op.result.type], **arguments)
    ext.replace(second.op, [q.value])
    _remove(first)
    return [GateOp(q.value.owner.operation)]


@ext.register_pass("quantum-cancel-inverses")
def cancel_inverses(module: ir.Operation) -> None:
    """Remove a gate and its inverse when no other gate touches their wires in between."""
    _combine_neighbours(module, _cancel)
    for op in (op for op in ext.walk(module) if op.name == "quantum.gates"):
        table = Table.parse(op.attributes["table"].value)
        if not (is_kept := _surviving(table)).all():
            op.attributes["table"] = ir.StringAttr.get(table.only(is_kept).text())


@ext.register_pass("quantum-merge-rotations")
def merge_rotations(module: ir.Operation) -> None:
    """Replace two rotations about one axis by one with the sum of their angles."""
    _combine_neighbours(module, _merge)
