"""The form that OpenQASM and Qiskit circuits are brought into, and running it by the dialect's functions."""

from __future__ import annotations

import collections
import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

import bridge
from dialects.quantum import functions, noise
from dialects.quantum.arguments import Register, is_fresh
from dialects.quantum.importers.circuit import Bits
from dialects.quantum.importers.expressions import Expression, Slot, evaluate, is_known
from dialects.quantum.ir.register import Layout


class Operation(NamedTuple):
    """A call of one of the dialect's functions. `gphase` stands for the global phase of its one parameter."""

    name: str
    wires: tuple[Expression, ...]
    parameters: tuple[Any, ...] = ()
    controls: tuple[Expression, ...] = ()
    adjoint: bool = False


class Measure(NamedTuple):
    wire: Expression
    slot: Slot


class Let(NamedTuple):
    slot: Slot
    value: Expression


class Merge(NamedTuple):
    """A slot that a branch or a loop gives a value: from its two arms, or at its start and after each trip."""

    slot: Slot
    dtype: torch.dtype
    values: tuple[Expression, Expression]


class If(NamedTuple):
    test: Expression
    arms: tuple[Sequence[Any], Sequence[Any]]
    merges: Sequence[Merge]


class While(NamedTuple):
    """It goes on while the first of `merges` is true."""

    body: Sequence[Any]
    merges: Sequence[Merge]


_ON_LISTS = {
    "unitary": functions.unitary,
    "prepare": functions.prepare,
    "pauli_rot": functions.pauli_rot,
    "barrier": functions.barrier,
    "kraus": noise.kraus,
}
_ON_WIRES = {**functions.GATE_FUNCTIONS, "reset": functions.reset}


def operate(q: Register, operation: Operation, slots: Mapping[int, Any]) -> Register:
    name, wires, parameters, controls, adjoint = operation
    wires, parameters, controls = (tuple(evaluate(x, slots) for x in part) for part in (wires, parameters, controls))
    if name == "gphase" and controls:
        name, wires, controls = "phase", controls[-1:], controls[:-1]
    elif name == "gphase":
        name, wires, parameters = "pauli_rot", (0,), (-2 * parameters[0], "I")
    function: Any = _ON_LISTS.get(name) or _ON_WIRES[name]
    function = functions.adjoint(function) if adjoint else function
    return (functions.ctrl(function, controls) if controls else function)(
        q, *parameters, *([wires] if name in _ON_LISTS else wires)
    )


def _tensor(value: Any, dtype: torch.dtype) -> torch.Tensor:
    return value.to(dtype) if isinstance(value, torch.Tensor) else torch.scalar_tensor(value, dtype=dtype)


def _side(statements: Sequence[Any], merges: Sequence[Merge], side: int, outer: Any, q: Register) -> tuple[Any, ...]:
    slots = collections.ChainMap({}, outer)
    q = _run(statements, q, slots)
    return q, *(_tensor(evaluate(merge.values[side], slots), merge.dtype) for merge in merges)


def _merged(merges: Sequence[Merge], values: Sequence[Any]) -> dict[int, Any]:
    return {merge.slot.number: value for merge, value in zip(merges, values, strict=True)}


def _trip(loop: While, outer: Any, carry: Sequence[Any]) -> tuple[Any, ...]:
    return _side(loop.body, loop.merges, 1, collections.ChainMap(_merged(loop.merges, carry[1:]), outer), carry[0])


def _run(statements: Sequence[Any], q: Register, slots: Any) -> Register:
    for statement in statements:
        match statement:
            case Operation():
                q = operate(q, statement, slots)
            case Measure(wire, slot):
                q, slots[slot.number] = functions.measure(q, evaluate(wire, slots))
            case Let(slot, value):
                slots[slot.number] = evaluate(value, slots)
            case If(test, arms, merges):
                sides = (functools.partial(_side, arm, merges, k, slots) for k, arm in enumerate(arms))
                q, *values = bridge.cond(evaluate(test, slots), next(sides), next(sides), (q,))
                slots.update(_merged(merges, values))
            case While(_, merges):
                trip = functools.partial(_trip, statement, slots)
                q, *values = bridge.while_loop(lambda carry: carry[1], trip, _side((), merges, 0, slots, q))
                slots.update(_merged(merges, values))
    return q


def _without_first_resets(statements: Sequence[Any]) -> list[Any]:
    """On a new register they change nothing, but would count as random measurements."""
    touched, kept = set[int](), list[Any]()
    for position, statement in enumerate(statements):
        if isinstance(statement, Operation) and all(map(is_known, used := (*statement.wires, *statement.controls))):
            if statement.name == "reset" and used[0] not in touched:
                continue
            touched.update(used)
        elif not isinstance(statement, Let):
            return [*kept, *statements[position:]]
        kept.append(statement)
    return kept


def run(
    statements: Sequence[Any],
    inputs: Mapping[str, Slot],
    registers: Mapping[str, Sequence[Expression]],
    q: Register,
    given: Mapping[str, torch.Tensor],
) -> tuple[Register, Bits]:
    slots, batch = {inputs[name].number: value for name, value in given.items()}, Layout.of(q).batch
    q = _run(_without_first_resets(statements) if is_fresh(q) else statements, q, slots)

    def stacked(bits: Sequence[Expression]) -> torch.Tensor:
        found = [_tensor(evaluate(bit, slots), torch.bool) for bit in bits]
        found = [bit.expand(batch) for bit in found] if batch else found
        return torch.stack(found, -1) if bits else torch.zeros(*batch, 0, dtype=torch.bool)

    return q, {name: stacked(bits) for name, bits in registers.items()}
