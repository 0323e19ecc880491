"""Rewrites that shorten circuits. Each is exact, global phase included, so it holds under any control."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Callable
from typing import Any

import torch

from bridge import ext, hlo
from bridge.ext import ir
from dialects.quantum.ir.gates import GATES, UNITARY_OPS

_UNITARY_NAMES = {f"quantum.{name}": name for name in UNITARY_OPS}


@dataclasses.dataclass(eq=False)
class _Applied:
    op: ir.Operation
    name: str
    arguments: dict[str, Any]

    @property
    def wires(self) -> list[Any]:
        return [*self.arguments["controls"], *self.arguments["wires"]]

    def acts_like(self, other: _Applied) -> bool:
        """Whether the two differ at most in their angles and their direction."""

        def key(gate: _Applied) -> tuple[Any, ...]:
            is_symmetric = gate.name in GATES and GATES[gate.name].is_symmetric
            wires = sorted(gate.arguments["wires"]) if is_symmetric else gate.arguments["wires"]
            return gate.name, wires, sorted(gate.arguments["controls"]), gate.arguments.get("word")

        return key(self) == key(other)

    def remove(self) -> None:
        ext.replace(self.op, [self.op.operands[0]])


Combine = Callable[[_Applied, _Applied], "list[_Applied] | None"]


def _runs(module: ir.Operation) -> list[list[_Applied]]:
    """Chains of gates on fixed wires, in one block, with nothing else looking at the register in between."""
    runs: list[list[_Applied]] = []
    ending_in: dict[ir.Value, list[_Applied]] = {}
    for op in ext.walk(module):
        if op.name in _UNITARY_NAMES:
            gate, source = _Applied(op, _UNITARY_NAMES[op.name], ext.arguments_of(op)), op.operands[0]
            if not all(isinstance(wire, int) for wire in gate.wires):
                continue  # It may be any wire.
            run = ending_in.pop(source, None)
            if run is None or len(ext.users(source)) > 1 or run[-1].op.block != op.block:
                runs.append(run := [])
            run.append(gate)
            ending_in[op.result] = run
    return runs


def _combine_neighbours(module: ir.Operation, combine: Combine) -> None:
    """Offer `combine` each gate with the last one before it on the same wires. It returns what is left of the two."""
    for run in _runs(module):
        history: dict[int, list[_Applied]] = collections.defaultdict(list)
        for gate in run:
            last = {history[wire][-1] if history[wire] else None for wire in gate.wires}
            neighbour = last.pop() if len(last) == 1 else None
            left = combine(neighbour, gate) if neighbour and neighbour.acts_like(gate) else None
            for wire in gate.wires:
                if left is None:
                    history[wire].append(gate)
                else:
                    history[wire][-1:] = left


def _cancel(first: _Applied, second: _Applied) -> list[_Applied] | None:
    if first.name == "unitary":
        return None  # Its check must still run.
    same_angles = list(first.op.operands)[1:] == list(second.op.operands)[1:]
    opposite = first.arguments["adjoint"] != second.arguments["adjoint"]
    if not ((same_angles and opposite) or (first.name in GATES and GATES[first.name].is_own_inverse)):
        return None
    second.remove()
    first.remove()
    return []


def _signed_angle(gate: _Applied) -> hlo.Tensor:
    angle = hlo.convert(gate.arguments["angle"], torch.float64)
    return -angle if gate.arguments["adjoint"] else angle


def _merge(first: _Applied, second: _Applied) -> list[_Applied] | None:
    if "angle" not in first.arguments:
        return None
    with ext.before(second.op):
        total = _signed_angle(first) + _signed_angle(second)
        arguments = ext.arguments_of(second.op) | {"angle": total, "adjoint": False}
        (q,) = ext.build_op(getattr(torch.ops.quantum, second.name), [second.op.result.type], **arguments)
    ext.replace(second.op, [q.value])
    first.remove()
    return [_Applied(q.value.owner.operation, second.name, arguments)]


@ext.register_pass("quantum-cancel-inverses")
def cancel_inverses(module: ir.Operation) -> None:
    """Remove a gate and its inverse when no other gate touches their wires in between."""
    _combine_neighbours(module, _cancel)


@ext.register_pass("quantum-merge-rotations")
def merge_rotations(module: ir.Operation) -> None:
    """Replace two rotations about one axis by one with the sum of their angles."""
    _combine_neighbours(module, _merge)


@ext.register_pass("quantum-remove-clones")
def remove_clones(module: ir.Operation) -> None:
    """A clone of a register that nothing else uses is a move."""
    for op in ext.walk(module):
        if op.name == "quantum.clone" and len(ext.users(source := op.operands[0])) == 1:
            owner = ext.producer(source)
            if (source.owner if owner is None else owner.block) == op.block:
                ext.replace(op, [source])
