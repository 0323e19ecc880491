"""Rewriting gates into a given set. The result equals the original up to a global phase."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import torch

from bridge import BridgeError, ext, hlo
from bridge.ext import ir
from dialects.quantum.ir import validation
from dialects.quantum.ir.arrays import known_value
from dialects.quantum.ir.calls import accepted, aliases, calls_of, substitute
from dialects.quantum.ir.checks import check_isometry, check_wires
from dialects.quantum.ir.gates import GATES, NAMED_GATES, UNITARY_OPS
from dialects.quantum.ir.records import Call, conjugated, on
from dialects.quantum.ir.register import Layout
from dialects.quantum.transforms.synthesis import require_zero_state, synthesize

MAX_CONTROLS = 64
_WIDE_GATE_COST = 10
_MAX_DOUBLED_CONTROLS = 6
"""The records' decompositions double with each control, so they win only for few."""
_Key = tuple[str, int, bool]
"""What the choice of a decomposition depends on: a gate's name, its number of controls, and whether it is inverted."""


def _canonical(call: Call) -> Call:
    """The call with no controls in its name, and no `adjoint` that its angles can take up."""
    call = aliases(call)[0]
    if call.adjoint and GATES[call.name].inverse == "negated":
        return call._replace(angles=tuple(-angle for angle in reversed(call.angles)), adjoint=False)
    return call


def _roots(name: str, angle: Any, controls: Sequence[Any], target: Any) -> tuple[list[Call], list[Call]]:
    """The rotations before and after an increment of `controls`, which are a number with its lowest bit first.

    The number falls only if all its bits were 1, so its change gives `angle` then, and otherwise nothing.
    """
    shares = [2.0 ** (max(k, 1) - len(controls)) for k in range(len(controls))]
    before = [Call(name, (target,), (angle * share,), (wire,)) for wire, share in zip(controls, shares, strict=True)]
    return before, [call.inverse() for call in before[1:]]


def _increment(wires: Sequence[Any]) -> list[Call]:
    """Add 1, up to a phase for each basis state. The lowest bit is left as it was."""
    calls = [on("cnot", *wires[:2])]
    for k in range(2, len(wires)):
        before, after = _roots("rx", math.pi, wires[:k], wires[k])
        calls = [*before, *calls, *after]
    return calls


def _by_counting(call: Call) -> list[Call]:
    """A rotation under n controls in 4n² - 4n CNOTs, with no spare qubit (da Silva and Park, 2022)."""
    before, after = _roots(call.name, call.angles[0], call.controls, call.wires[0])
    return [*before, *conjugated(_increment(call.controls), *after)]


def _candidates(call: Call) -> list[list[Call]]:
    """Each decomposition that applies to the call, under any of its names."""
    found = []
    for alias in aliases(call):
        gate = GATES[alias.name]
        found += [
            substitute(alias, way) for way in (*gate.decompositions, *(() if alias.controls else gate.up_to_phase))
        ]
        if alias.adjoint and callable(gate.inverse):
            found.append(substitute(alias.inverse(), gate.inverse))
    if len(call.controls) > 1 and call.angles and GATES[call.name].is_elementary:
        found = [_by_counting(call), *(found if len(call.controls) <= _MAX_DOUBLED_CONTROLS else ())]
    return [list(map(_canonical, parts)) for parts in found]


def _key(call: Call) -> _Key:
    return call.name, len(call.controls), call.adjoint


def _example(key: _Key) -> Call:
    gate, count = GATES[key[0]], GATES[key[0]].wire_count
    return Call(gate.name, tuple(range(count)), (1.0,) * len(gate.angles), tuple(range(count, count + key[1])), key[2])


def _native(call: Call, gates: frozenset[str]) -> Call | None:
    """The call as one of `gates` with no modifiers, if it is one."""
    return accepted(call, lambda alias: alias.name in gates and not alias.controls and not alias.adjoint)


@functools.cache
def _plan(start: _Key, gates: frozenset[str]) -> dict[_Key, int | None]:
    """For each gate that can be written in `gates`, the number of its cheapest candidate; None if it is one of them."""
    candidates: dict[_Key, list[list[_Key]]] = {}
    costs: dict[_Key, float] = {}
    plan: dict[_Key, int | None] = {}
    pending = [start]
    while pending:
        if (key := pending.pop()) not in candidates:
            if native := _native(_example(key), gates):
                candidates[key], costs[key], plan[key] = [], _WIDE_GATE_COST if len(native.wires) > 1 else 1, None
            else:
                candidates[key] = [list(map(_key, parts)) for parts in _candidates(_example(key))]
                pending += itertools.chain(*candidates[key])
    is_improving = True
    while is_improving:  # Only a strictly cheaper candidate replaces another, so none leads back to its own gate.
        is_improving = False
        for key, options in candidates.items():
            for number, parts in enumerate(options):
                if (cost := sum(costs.get(part, math.inf) for part in parts)) < costs.get(key, math.inf):
                    costs[key], plan[key], is_improving = cost, number, True
    return plan


def decomposed(call: Call, gates: frozenset[str], title: str | None = None) -> list[Call]:
    """Calls of `gates`, with no modifiers. Angles must be numbers or real tensors; `title` is for messages."""
    start = _canonical(call)
    subject = (title or call.name) + (f" under {len(call.controls)} more controls" if call.controls else "")
    if len(start.controls) > MAX_CONTROLS:
        raise BridgeError(f"cannot decompose {subject}", fix=f"use spare qubits to stay within {MAX_CONTROLS} controls")
    plan = _plan(_key(start), gates)
    if _key(start) not in plan:
        cause = f"{subject} cannot be written in the gates {', '.join(sorted(gates))}"
        raise BridgeError(cause, fix="use those gates, or a device that has rotations and a two-qubit gate")

    def expand(part: Call) -> Iterator[Call]:
        if (number := plan[_key(part)]) is None:
            yield _native(part, gates) or part
        else:
            for inner in _candidates(part)[number]:
                yield from expand(inner)

    return list(expand(start))


def _in_float64(angle: Any) -> Any:
    return hlo.convert(angle, torch.float64) if isinstance(angle, hlo.Tensor) else angle


def _synthesized(op: ir.Operation, name: str, arguments: dict[str, Any]) -> list[Call]:
    layout, given = Layout.of_type(op.result.type), arguments["amplitudes" if name == "prepare" else "matrix"]
    if name == "prepare":
        require_zero_state(op)
        check_isometry(layout, hlo.unsqueeze(given, given.ndim), validation.NOT_NORMALISED)
    else:
        check_isometry(layout, given, validation.NOT_UNITARY)
    known = known_value(given.value)
    return synthesize(name, given if known is None else known, arguments, is_exact=False)


def _rewrite(op: ir.Operation, name: str, gates: frozenset[str]) -> ir.Value:
    arguments = ext.arguments_of(op)
    q = arguments["q"]
    check_wires(Layout.of_type(q.type), [*arguments.get("controls", ()), *arguments["wires"]])
    for call in calls_of(name, arguments) if name in NAMED_GATES else _synthesized(op, name, arguments):
        exact = call._replace(angles=tuple(_in_float64(angle) for angle in call.angles))
        for part in decomposed(exact, gates, name):
            angles = (hlo.as_tensor(angle, torch.float64) for angle in part.angles)
            (q,) = ext.build_op(getattr(torch.ops.quantum, part.name), [q.type], q, *angles, list(part.wires))
    return q.value


def decompose_into(gates: Collection[str]) -> ext.Pass:
    """Return a pass that leaves no gate but `gates`, with no modifiers. It may change the global phase.

    `gates` are names, as in `dialects.quantum`; any other raises a `BridgeError`. So does the pass, at a gate that
    cannot be written exactly in those, and at a `unitary` or a `prepare` that is too large.
    """
    is_list = isinstance(gates, Collection) and not isinstance(gates, str)
    if not is_list or not all(isinstance(name, str) and name in GATES for name in gates):
        raise BridgeError(f"{gates!r} is not a set of gates", fix=f"list some of {', '.join(GATES)}")
    wanted = frozenset(gates)

    def rewrite(module: ir.Operation) -> None:
        for op in reversed(ext.walk(module)):  # So `prepare` sees the gates before it as they were written.
            dialect, _, name = op.name.partition(".")
            if dialect == "quantum" and name in (*UNITARY_OPS, "prepare"):
                with ext.before(op):
                    result = _rewrite(op, name, wanted)
                ext.replace(op, [result])

    return ext.Pass("quantum-decompose", rewrite)
