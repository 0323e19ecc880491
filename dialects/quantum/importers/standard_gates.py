"""The gates of `qelib1.inc`, `stdgates.inc` and Qiskit, in the dialect's own."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from dialects.quantum.importers.builder import controlled, inverted
from dialects.quantum.importers.expressions import apply
from dialects.quantum.importers.statements import Operation
from dialects.quantum.ir.gates import GATES


class StandardGate(NamedTuple):
    parameters: int
    qubits: int
    expand: Callable[..., Sequence[Operation]]
    """From its parameters and then its qubits."""


def _own(name: str) -> StandardGate:
    count = len(GATES[name].angles)
    return StandardGate(count, GATES[name].wire_count, lambda *given: [Operation(name, given[count:], given[:count])])


def _inverse(gate: StandardGate) -> StandardGate:
    return gate._replace(expand=lambda *given: inverted(gate.expand(*given)))


def _under(count: int, gate: StandardGate) -> StandardGate:
    def expand(*given: Any) -> list[Operation]:
        parameters, qubits = given[: gate.parameters], given[gate.parameters :]
        return controlled(gate.expand(*parameters, *qubits[count:]), qubits[:count], [True] * count)

    return StandardGate(gate.parameters, gate.qubits + count, expand)


def _euler(phase: Callable[..., Any]) -> StandardGate:
    """RZ(φ) RY(θ) RZ(λ), times a global phase."""

    def expand(theta: Any, phi: Any, lam: Any, wire: Any) -> list[Operation]:
        angle = apply("*", phase(theta, apply("+", phi, lam)), 0.5)
        return [
            Operation("rot", (wire,), (lam, theta, phi)),
            *([] if angle == 0 else [Operation("gphase", (), (angle,))]),
        ]

    return StandardGate(3, 1, expand)


def _quarter_turn(gate: StandardGate) -> StandardGate:
    return StandardGate(2, 1, lambda *given: gate.expand(math.pi / 2, *given))


def _sequence(qubits: int, text: str) -> StandardGate:
    """Gates without parameters, each followed by the positions of its qubits."""
    steps = [(step.rstrip("0123"), step.lstrip("cdghtx")) for step in text.split()]
    return StandardGate(
        0, qubits, lambda *given: [x for name, own in steps for x in QISKIT[name].expand(*(given[int(k)] for k in own))]
    )


_U, _IDLE = _euler(lambda theta, both: both), StandardGate(0, 1, lambda wire: [])
_ALIASES = {"cx": "cnot", "CX": "cnot", "ccx": "toffoli", "p": "phase", "u1": "phase", "cp": "cphase", "cu1": "cphase"}
_SAME = ("h", "x", "y", "z", "s", "t", "sx", "cz", "swap", "cswap", "rx", "ry", "rz", "crx", "cry", "crz", "rxx", "rzz")
QISKIT: dict[str, StandardGate] = {
    **{name: _own(name) for name in (*_SAME, "phase", "cphase")},
    **{alias: _own(name) for alias, name in _ALIASES.items()},
    **{f"{name}dg": _inverse(_own(name)) for name in ("s", "t", "sx")},
    **{f"c{name}": _under(1, _own(name)) for name in ("y", "h", "sx")},
    **dict.fromkeys(("U", "u", "u3"), _U),
    "u2": _quarter_turn(_U),
    "id": _IDLE,
    "u0": StandardGate(1, 1, lambda length, wire: []),
    "cu3": _under(1, _U),
    "cu": StandardGate(4, 2, lambda *x: [Operation("phase", x[4:5], x[3:4]), *_under(1, _U).expand(*x[:3], *x[4:])]),
    "c3x": _under(3, _own("x")),
    "c4x": _under(4, _own("x")),
    "c3sqrtx": _under(3, _own("sx")),
    "rccx": _sequence(3, "h2 t2 cx12 tdg2 cx02 t2 cx12 tdg2 h2"),
    "rc3x": _sequence(4, "h3 t3 cx23 tdg3 h3 cx03 t3 cx13 tdg3 cx03 t3 cx13 tdg3 h3 t3 cx23 tdg3 h3"),
}
"""With Qiskit's global phases, which OpenQASM 2 leaves open."""
OPENQASM_3 = QISKIT | {
    "U": _euler(lambda theta, both: apply("+", theta, both)),
    "u3": _euler(lambda theta, both: 0),
    "u2": _quarter_turn(_euler(lambda theta, both: 0)),
}
"""With the specification's."""
