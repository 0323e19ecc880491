"""Rewriting one use of a gate in other gates, by the records' decompositions."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from bridge import BridgeError
from dialects.quantum.ir.gates import GATES, WORD_GATES
from dialects.quantum.ir.records import Call, Decomposition

Accepts = Callable[[Call], object]
"""Says whether a simulator, a format or a device takes a call as it is."""


def aliases(call: Call) -> list[Call]:
    """The call under each of its names, the one with the fewest controls first: `cnot` is also a controlled `x`."""
    gate = GATES[call.name]
    controls, targets = (*call.controls, *call.wires[: gate.controls]), call.wires[gate.controls :]
    adjoint = call.adjoint and not gate.is_own_inverse
    return [
        Call(other.name, (*controls[rest:], *targets), call.angles, controls[:rest], adjoint)
        for other in GATES.values()
        if other.factors == gate.factors and (rest := len(controls) - other.controls) >= 0
    ]


def accepted(call: Call, accepts: Accepts) -> Call | None:
    """An alias of the call that is accepted: one whose name takes up all the controls, or else the first."""
    return min(filter(accepts, aliases(call)), key=lambda alias: bool(alias.controls), default=None)


def substitute(call: Call, decomposition: Decomposition) -> list[Call]:
    """`decomposition` at the call's angles and wires, with the call's modifiers."""
    parts = [
        part if part.is_undone else part._replace(controls=(*call.controls, *part.controls))
        for part in decomposition(*call.angles, *call.wires)
    ]
    return [part.inverse() for part in reversed(parts)] if call.adjoint else parts


def expand(calls: Iterable[Call], accepts: Accepts) -> Iterator[Call]:
    """Decompose the calls until each is accepted. The result is exact, global phase included."""
    for call in calls:
        if found := accepted(call, accepts):
            yield found
        elif alias := next((alias for alias in aliases(call) if GATES[alias.name].decompositions), None):
            yield from expand(substitute(alias, GATES[alias.name].decompositions[0]), accepts)
        else:
            raise BridgeError(f"{call.name} has no exact decomposition", fix="write it in other gates")


def angle_names(name: str) -> tuple[str, ...]:
    """The parameters of a gate that are angles."""
    return GATES[name].angles if name in GATES else ("angle",)


def calls_of(name: str, arguments: Mapping[str, Any], *, cnots_are_free: bool = False) -> list[Call]:
    """The op of a gate as one call, or that of a word gate as several."""
    angles = tuple(arguments[key] for key in angle_names(name))
    call = Call(name, tuple(arguments["wires"]), angles, tuple(arguments["controls"]), arguments["adjoint"])
    if name in GATES:
        return [call]
    return substitute(call, WORD_GATES[name].decomposition(arguments["word"], cnots_are_free=cnots_are_free))
