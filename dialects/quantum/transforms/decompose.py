"""Rewriting gates into a given set. The result equals the original up to a global phase."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
from collections.abc import Collection, Iterator
from typing import Any

import torch

from bridge import BridgeError, ext, hlo
from bridge.ext import ir
from dialects.quantum.ir.calls import Call, calls_of, conjugated, unfolded
from dialects.quantum.ir.checks import check_wires
from dialects.quantum.ir.gates import GATES
from dialects.quantum.ir.register import Layout

MAX_CONTROLS = 12  # With no spare qubits, each control doubles the number of gates.
_WIDE_GATE_COST = 10
_Key = tuple[str, int, bool]
_PHASES = {"z": math.pi, "s": math.pi / 2, "t": math.pi / 4}
_ROOTS = {"z": "s", "s": "t", "x": "sx"}
# A gate is the second of its pair, between the first on each of its wires and the inverse of that.
_CONJUGATES = {
    "x": [("h", "z")],
    "z": [("h", "x")],
    "s": [("h", "sx")],
    "sx": [("h", "s")],
    "rx": [("h", "rz"), ("s", "ry")],
    "rz": [("h", "rx")],
    "rzz": [("h", "rxx")],
    "rxx": [("h", "rzz"), ("s", "ryy")],
}


def _normal(call: Call) -> Call:
    """No controls in its name, and no `adjoint` that a sign can replace."""
    call = call.bare()
    if call.adjoint and len(call.angles) == 1:
        return dataclasses.replace(call, angles=(-call.angles[0],), adjoint=False)
    return call


def _exact_ways(call: Call) -> Iterator[list[Call]]:
    name, wires, sign = call.name, call.wires, -1 if call.adjoint else 1

    def like(other: str, *angles: Any, **changes: Any) -> Call:
        return dataclasses.replace(call, name=other, angles=angles or call.angles, **changes)

    for outer, core in _CONJUGATES.get(name, ()):
        yield conjugated([Call(outer, (wire,)) for wire in wires], like(core))
    if name in ("rot", "rxx", "ryy", "rzz"):
        yield unfolded(call)
    if name in ("y", "ry"):
        yield conjugated([Call("s", wires, adjoint=True)], like(name.replace("y", "x")))
    if name == "h":
        yield conjugated([Call("ry", wires, (-math.pi / 4,))], like("z"))
    if name == "rz":
        yield conjugated([Call("ry", wires, (math.pi / 2,))], like("rx"))
    if name == "swap":
        yield conjugated([Call("cnot", wires[::-1])], Call("x", wires[1:], (), (*call.controls, wires[0])))
    if name in _PHASES:
        yield [like("phase", sign * _PHASES[name], adjoint=False)]
    if name in _ROOTS:
        yield [like(_ROOTS[name])] * 2
    if name in ("s", "t") and call.adjoint:
        yield [like("z", adjoint=False) if name == "s" else like("s"), call.inverse()]
    if call.controls and name in ("rz", "phase"):
        half = like(name, call.angles[0] * 0.5, controls=call.controls[:-1])
        last = call.controls[-1]
        if name == "rz":
            yield [half, *conjugated([Call("cnot", (last, *wires))], half.inverse())]
        else:
            yield [like("rz"), dataclasses.replace(half, wires=(last,))]


def _doubly_controlled_z(wires: tuple[Any, ...]) -> Iterator[Call]:
    """4abc is the sum of the parities of all subsets of {a, b, c}, with a minus for the pairs."""
    for size in (1, 2, 3):
        for *others, last in itertools.combinations(wires, size):
            parity = [Call("cnot", (wire, last)) for wire in others]
            yield from conjugated(parity, Call("t", (last,), adjoint=size == 2))


def _ways_up_to_phase(call: Call) -> Iterator[list[Call]]:
    """Each applies to a whole gate, controls and all, so the phase that it drops is global."""
    wires, angles = (*call.controls, *call.wires), call.angles
    match call.name, len(call.controls):
        case ("phase", 0):
            yield [Call("rz", wires, angles)]
        case ("rz", 0):
            yield [Call("phase", wires, angles)]
            yield [Call("rot", wires, (*angles, 0.0, 0.0))]
        case ("ry", 0):
            yield [Call("rot", wires, (0.0, *angles, 0.0))]
        case ("rot", 0) if call.adjoint:
            yield [Call("rot", wires, tuple(-angle for angle in reversed(angles)))]
        case ("h", 0):
            yield [Call(name, wires) for name in ("s", "sx", "s")]
        case ("x" | "y", 0):
            yield [Call(f"r{call.name}", wires, (math.pi,))]
        case ("sx", 0):
            yield [Call("rx", wires, (math.pi / 2,), adjoint=call.adjoint)]
        case ("z", 1):
            yield [Call("rzz", wires, (-math.pi / 2,)), *(Call("s", (wire,)) for wire in wires)]
        case ("z", 2):
            yield list(_doubly_controlled_z(wires))


def _ways(call: Call) -> list[list[Call]]:
    return [[_normal(part) for part in way] for way in (*_exact_ways(call), *_ways_up_to_phase(call))]


def _key(call: Call) -> _Key:
    return call.name, len(call.controls), call.adjoint


def _example(key: _Key) -> Call:
    gate, count = GATES[key[0]], GATES[key[0]].wire_count
    return Call(gate.name, tuple(range(count)), (1.0,) * len(gate.angles), tuple(range(count, count + key[1])), key[2])


@functools.cache
def _plan(start: _Key, gates: frozenset[str]) -> dict[_Key, int | None]:
    """For each gate that can be written in `gates`, the number of its cheapest way; None if it is one of them."""
    ways: dict[_Key, list[list[_Key]]] = {}
    costs: dict[_Key, float] = {}
    plan: dict[_Key, int | None] = {}
    pending = [start]
    while pending:
        if (key := pending.pop()) not in ways:
            whole = _example(key).absorbing_controls()
            if whole.name in gates and not whole.controls and not whole.adjoint:
                ways[key], costs[key], plan[key] = [], _WIDE_GATE_COST if len(whole.wires) > 1 else 1, None
            else:
                ways[key] = [list(map(_key, way)) for way in _ways(_example(key))]
                pending += itertools.chain(*ways[key])
    is_improving = True
    while is_improving:  # Only a strictly cheaper way replaces another, so none leads back to its own gate.
        is_improving = False
        for key, options in ways.items():
            for number, parts in enumerate(options):
                if (cost := sum(costs.get(part, math.inf) for part in parts)) < costs.get(key, math.inf):
                    costs[key], plan[key], is_improving = cost, number, True
    return plan


def decomposed(call: Call, gates: frozenset[str], title: str | None = None) -> list[Call]:
    """Calls of `gates`, with no modifiers. Angles must be numbers or real tensors; `title` is for messages."""
    start = _normal(call)
    subject = (title or call.name) + (f" under {len(call.controls)} more controls" if call.controls else "")
    if len(start.controls) > MAX_CONTROLS:
        raise BridgeError(f"cannot decompose {subject}", fix=f"use spare qubits to stay within {MAX_CONTROLS} controls")
    plan = _plan(_key(start), gates)
    if _key(start) not in plan:
        cause = f"{subject} cannot be written in the gates {', '.join(sorted(gates))}"
        raise BridgeError(cause, fix="use those gates, or a device that has rotations and a two-qubit gate")

    def expand(part: Call) -> Iterator[Call]:
        if (number := plan[_key(part)]) is None:
            yield part.absorbing_controls()
        else:
            for inner in _ways(part)[number]:
                yield from expand(inner)

    return list(expand(start))


def gate_set(gates: Collection[str]) -> frozenset[str]:
    is_list = isinstance(gates, Collection) and not isinstance(gates, str)
    if not is_list or not all(isinstance(name, str) and name in GATES for name in gates):
        raise BridgeError(f"{gates!r} is not a set of gates", fix=f"list some of {', '.join(GATES)}")
    return frozenset(gates)


def _rewrite(op: ir.Operation, name: str, gates: frozenset[str]) -> ir.Value:
    arguments = ext.arguments_of(op)
    q = arguments["q"]
    check_wires(Layout.of_type(q.type), [*arguments["controls"], *arguments["wires"]])
    for call in calls_of(name, arguments):
        exact = dataclasses.replace(call, angles=tuple(hlo.convert(angle, torch.float64) for angle in call.angles))
        for part in decomposed(exact, gates, name):
            angles = (hlo.as_tensor(angle, torch.float64) for angle in part.angles)
            (q,) = ext.build_op(getattr(torch.ops.quantum, part.name), [q.type], q, *angles, list(part.wires))
    return q.value


def decompose_into(gates: Collection[str]) -> ext.Pass:
    """A pass that leaves no gate but these, with no modifiers. It may change the global phase."""
    wanted = gate_set(gates)

    def rewrite(module: ir.Operation) -> None:
        for op in ext.walk(module):
            dialect, _, name = op.name.partition(".")
            if dialect == "quantum" and name in (*GATES, "pauli_rot", "unitary", "prepare"):
                with ext.before(op):
                    if name in ("unitary", "prepare"):
                        raise BridgeError(f"{name} cannot be decomposed into a set of gates", fix="write it as gates")
                    result = _rewrite(op, name, wanted)
                ext.replace(op, [result])

    return ext.Pass("quantum-decompose", rewrite)
