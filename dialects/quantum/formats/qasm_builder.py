"""The text of an OpenQASM program as it grows: its names, declarations and statements."""

from __future__ import annotations

import contextlib
import itertools
import math
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from dialects.quantum.formats.qasm_expressions import Expression, to_text
from dialects.quantum.ir.calls import aliases, expand
from dialects.quantum.ir.gates import GATES
from dialects.quantum.ir.records import Call, conjugated, on

_RESERVED = frozenset(
    re.findall(
        r"\w+",
        """OPENQASM include defcalgrammar def cal defcal gate extern box let break continue if else end return for while
        in switch case default nop pragma input output const readonly mutable qreg qubit creg bool bit int uint float
        angle complex array void duration stretch gphase inv pow ctrl negctrl durationof delay reset measure barrier
        true false im pi tau euler U p x y z h s sdg t tdg sx rx ry rz cx cy cz cp crx cry crz ch swap ccx cswap cu CX
        phase cphase id u1 u2 u3 arccos arcsin arctan ceiling cos exp floor log mod popcount rotl rotr sin sqrt tan real
        imag sizeof""",
    )
)
_MAX_NESTED_TESTS = 4


def _block(heading: str, body: Sequence[str], otherwise: Sequence[str] = ()) -> list[str]:
    rest = ["} else {", *(f"  {line}" for line in otherwise)] if otherwise else []
    return [f"{heading} {{", *(f"  {line}" for line in body), *rest, "}"]


def _test_count(condition: Any) -> int:
    logic = getattr(condition, "logic", ())
    return sum(map(_test_count, logic[1:])) if logic else 1


def _branching(condition: Any, yes: list[str], no: list[str]) -> list[str]:
    """Qiskit reads only conditions on one bit, so a short formula becomes nested branches."""
    if not isinstance(condition, Expression):
        return yes if condition else no
    match condition.logic if len(condition.text) < 200 and _test_count(condition) <= _MAX_NESTED_TESTS else ():
        case ("not", a):
            return _branching(a, no, yes)
        case ("and", a, b):
            return _branching(a, _branching(b, yes, no), no)
        case ("or", a, b):
            return _branching(a, yes, _branching(b, yes, no))
        case ("xor", a, b):
            return _branching(a, _branching(b, no, yes), _branching(b, yes, no))
    if yes:
        return _block(f"if ({condition.text})", yes, no)
    return _block(f"if (!{condition.text})", no) if no else []


def _survives_wrapping(call: Call) -> bool:
    """Whether a reader may take the angles modulo 2π. That negates a rotation, which a control makes visible."""
    gate = GATES[call.name]
    is_in_range = all(not isinstance(angle, Expression) and 0 <= angle < 2 * math.pi for angle in call.angles)
    return is_in_range or not (gate.controls or call.controls) or gate.factors == GATES["phase"].factors


def _in_standard_gates(calls: Iterable[Call]) -> Iterator[Call]:
    for call in expand(calls, lambda call: GATES[call.name].qasm):
        if _survives_wrapping(call):
            yield call
            continue
        call = aliases(call)[0]
        *others, last = call.controls
        (wire,), angle = call.wires, -call.angles[0] if call.adjoint else call.angles[0]
        halves = [
            Call("phase", (wire,), (angle,), call.controls),
            Call("phase", (last,), (angle * -0.5,), tuple(others)),
        ]
        turn = {"rx": [on("h", wire)], "ry": [on("s", wire).inverse(), on("h", wire)], "rz": []}[call.name]
        yield from _in_standard_gates(conjugated(turn, *halves))


class QasmBuilder:
    def __init__(self) -> None:
        self.declarations: list[str] = []
        """All are global, since Qiskit reads no others."""
        self.lines: list[Any] = []
        self._names: list[str] = []
        self._taken = set(_RESERVED)
        self.register = self.name("q")

    def name(self, wanted: str) -> str:
        """A fresh identifier as like `wanted` as can be."""
        stem = "_".join(re.findall(r"[A-Za-z0-9]+", wanted))
        stem = stem if stem[:1].isalpha() else f"v{stem}"
        name = next(n for n in (stem + "_" * k for k in itertools.count()) if n not in self._taken)
        self._taken.add(name)
        self._names.append(name)
        return name

    def release(self, name: str) -> None:
        self._taken.remove(name)
        self._names.remove(name)

    def declare(self, kind: str, wanted: str) -> Expression:
        name = self.name(wanted)
        self.declarations.append(f"{kind} {name};")
        return Expression(name)

    def variable(self, kind: str) -> Expression:
        return self.declare(kind, f"{'m' if kind == 'bit' else 'v'}{len(self.declarations)}")

    @contextlib.contextmanager
    def nested(self) -> Iterator[list[str]]:
        """Collect the statements of a block."""
        outer, self.lines = self.lines, []
        try:
            yield self.lines
        finally:
            self.lines = outer

    def mark(self) -> tuple[int, int, int]:
        return len(self.declarations), len(self.lines), len(self._names)

    def rewind(self, mark: tuple[int, int, int]) -> None:
        self._taken.difference_update(self._names[mark[2] :])
        del self.declarations[mark[0] :], self.lines[mark[1] :], self._names[mark[2] :]

    def qubit(self, wire: Any) -> str:
        return f"{self.register}[{to_text(wire)}]"

    def statement(self, text: str) -> None:
        self.lines.append(text)

    def allocate(self, qubits: int) -> None:
        self.declarations.append(f"qubit[{qubits}] {self.register};")
        self.statement(f"reset {self.register};")  # The language leaves new qubits undefined.

    def readout_bits(self, count: int) -> str:
        return self.declare(f"bit[{count}]", "readout").text

    def measure(self, wire: Any, bit: str) -> None:
        self.statement(f"{bit} = measure {self.qubit(wire)};")

    def gates(self, calls: Sequence[Call]) -> None:
        for call in _in_standard_gates(calls):
            count, qubits = len(call.controls), ", ".join(map(self.qubit, (*call.controls, *call.wires)))
            modifiers = (f"ctrl({count}) @ " if count > 1 else "ctrl @ " * count) + "inv @ " * call.adjoint
            angles = f"({', '.join(map(to_text, call.angles))})" if call.angles else ""
            self.lines.append(f"{modifiers}{GATES[call.name].qasm}{angles} {qubits};")

    def assign(self, variable: Expression, value: Any) -> None:
        self.lines.append(f"{variable.text} = {to_text(value)};")

    def branch(self, condition: Any, yes: list[str], no: list[str]) -> None:
        self.lines += _branching(condition, yes, no)

    def loop(self, heading: str, body: list[str]) -> None:
        self.lines += _block(heading, body)

    def finish(self, comments: Sequence[str]) -> str:
        """The whole text, with these comments last."""
        lines = [*self.lines, *(f"// {comment}" for comment in comments)]
        parts = (["OPENQASM 3.0;", 'include "stdgates.inc";'], self.declarations, lines)
        return "\n".join("".join(f"{line}\n" for line in part) for part in parts)
