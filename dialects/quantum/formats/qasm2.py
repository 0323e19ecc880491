"""The `qasm2` stage. OpenQASM 2 has no inputs, variables or loops, and its `if` compares one register with a number."""

from __future__ import annotations

import dataclasses
import itertools
import operator
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from bridge.ext import ir
from dialects.quantum.formats import qasm
from dialects.quantum.formats.qasm_builder import QasmBuilder
from dialects.quantum.formats.qasm_expressions import BIND, Expression, NotExpressibleError, to_text
from dialects.quantum.ir.calls import aliases
from dialects.quantum.ir.records import Call
from dialects.quantum.transforms.decompose import decomposed

MAX_TESTED_BITS = 10
_NAMES = {name: name for name in ("h", "x", "y", "z", "s", "t", "rx", "ry", "rz", "cz")}
_NAMES |= {"phase": "u1", "cnot": "cx", "toffoli": "ccx", "cphase": "cu1"}
_LOGIC: dict[str, Any] = {"and": operator.and_, "or": operator.or_, "xor": operator.xor, "not": operator.not_}


@dataclasses.dataclass(frozen=True)
class _Statement:
    text: str
    bit: str | None = None
    """Where a measurement goes."""
    tests: tuple[tuple[Expression, bool], ...] = ()


def _bits(test: Any) -> Iterator[str]:
    if isinstance(test, Expression):
        yield from itertools.chain(*map(_bits, test.logic[1:])) if test.logic else [test.text]


def _value(test: Any, bits: Mapping[str, int]) -> bool:
    if not isinstance(test, Expression):
        return bool(test)
    return _LOGIC[test.logic[0]](*(_value(x, bits) for x in test.logic[1:])) if test.logic else bool(bits[test.text])


def _number(angle: Any) -> str:
    if isinstance(angle, Expression):
        raise NotExpressibleError("an angle that depends on a measurement", "apply the gate inside a branch")
    text = to_text(float(angle)).strip("()")
    return text if "." in text else text.replace("e", ".0e")


class _Builder(QasmBuilder):
    """Its lines are statements. Bits that one condition reads share a register, so their names come last."""

    def __init__(self) -> None:
        super().__init__()
        self._measured: list[str] = []

    def declare(self, kind: str, wanted: str) -> Expression:
        if kind != "bit":
            raise NotExpressibleError("an input" if kind.startswith("input") else "a variable", BIND)
        self._measured.append(name := self.name(wanted))
        return Expression(name)

    def variable(self, kind: str) -> Expression:
        return self.declare(kind, f"m{len(self._measured)}")

    def assign(self, variable: Expression, value: Any) -> None:
        raise NotExpressibleError("a value that a branch or a loop computes", "let them change the register alone")

    def loop(self, heading: str, body: list[Any]) -> None:
        raise NotExpressibleError("a loop whose count is known only at run time", "use the qasm stage")

    def statement(self, text: str) -> None:
        self.lines.append(_Statement(text))

    def allocate(self, qubits: int) -> None:
        self.declarations.append(f"qreg {self.register}[{qubits}];")

    def readout_bits(self, count: int) -> str:
        self.declarations.append(f"creg {(name := self.name('readout'))}[{count}];")
        return name

    def qubit(self, wire: Any) -> str:
        if isinstance(wire, Expression):
            raise NotExpressibleError("a wire that is known only at run time", BIND)
        return super().qubit(wire)

    def measure(self, wire: Any, bit: str) -> None:
        self.lines.append(_Statement(f"measure {self.qubit(wire)} ->", bit))

    def gates(self, calls: Sequence[Call]) -> None:
        for whole in calls:
            plain = aliases(whole)[0]
            is_named = plain.name in ("s", "t") and not plain.controls
            for call in [plain] if is_named else decomposed(whole, frozenset(_NAMES)):
                angles = "".join(f"({_number(angle)})" for angle in call.angles)
                qubits = ", ".join(map(self.qubit, call.wires))
                self.statement(f"{_NAMES[call.name]}{'dg' * call.adjoint}{angles} {qubits};")

    def branch(self, condition: Any, yes: list[Any], no: list[Any]) -> None:
        if not set(_bits(condition)) <= set(self._measured):
            raise NotExpressibleError("a condition that is more than logic on measured bits", "write it with & | ^ ~")
        for lines, wanted in ((yes, True), (no, False)):
            self.lines += [dataclasses.replace(line, tests=(*line.tests, (condition, wanted))) for line in lines]

    def _registers(self) -> dict[str, list[str]]:
        """For each measured bit, all that share its register, in order."""
        order = {line.bit: k for k, line in enumerate(self.lines) if line.bit in self._measured}
        groups = {bit: [bit] for bit in order}
        for tests in {line.tests for line in self.lines}:
            joined = sorted({x for test, _ in tests for bit in _bits(test) for x in groups[bit]}, key=order.__getitem__)
            if len(joined) > MAX_TESTED_BITS:
                raise NotExpressibleError(
                    f"conditions that join more than {MAX_TESTED_BITS} bits", "use the qasm stage"
                )
            groups |= dict.fromkeys(joined, joined)
        return groups

    def finish(self, comments: Sequence[str]) -> str:
        groups, written = self._registers(), set[str]()
        places = {bit: f"{group[0]}[{group.index(bit)}]" for bit, group in groups.items()}
        lines = ["OPENQASM 2.0;", 'include "qelib1.inc";', "", *self.declarations]
        lines += [*(f"creg {bit}[{len(group)}];" for bit, group in groups.items() if bit == group[0]), ""]
        for line in self.lines:
            text = f"{line.text} {places.get(line.bit, line.bit)};" if line.bit else line.text
            if group := next((groups[bit] for test, _ in line.tests for bit in _bits(test)), None):
                # A bit is 0 until it is measured, so a measurement cannot make a later comparison hold.
                for number in range(2 ** sum(bit in written for bit in group)):
                    values = {bit: number >> k & 1 for k, bit in enumerate(group)}
                    if all(_value(test, values) == wanted for test, wanted in line.tests):
                        lines += [text if text.startswith("barrier") else f"if ({group[0]} == {number}) {text}"]
            else:
                lines.append(text)
            written.add(line.bit)
        named = (" ".join(places.get(word.rstrip(","), word) for word in comment.split(" ")) for comment in comments)
        return "".join(f"{line}\n" for line in (*lines, *(f"// {comment}" for comment in named)))


def write(module: ir.Operation) -> str:
    try:
        return qasm.write(module, _Builder())
    except NotExpressibleError as error:
        error.cause = error.cause.replace("OpenQASM 3", "OpenQASM 2", 1)
        raise
