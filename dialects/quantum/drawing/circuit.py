"""Reading the IR as symbols on rows, and placing those in columns."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

from bridge import ext, hlo
from bridge.ext import ir
from dialects.quantum.ir.calls import aliases, calls_of
from dialects.quantum.ir.channels import CHANNELS, NOISE_OPS, groups_of
from dialects.quantum.ir.gates import GATES, UNITARY_OPS, WORD_GATES
from dialects.quantum.ir.records import CONTROL, CROSS, NOT
from dialects.quantum.ir.register import REGISTER, Layout

_LABELS = {"expval": "⟨H⟩", "estimate": "⟨H⟩", "expval_z": "⟨Z⟩", "barrier": "░", "entries": "density"}


@dataclasses.dataclass(frozen=True)
class Symbol:
    """Labels on rows, joined by a line. With a `title`, it is the edge of a branch or a loop, and spans all rows."""

    marks: dict[int, str]
    gate: str | None = None
    title: str | None = None


@dataclasses.dataclass
class Circuit:
    rows: list[str] = dataclasses.field(default_factory=list)
    symbols: list[Symbol] = dataclasses.field(default_factory=list)

    def columns(self) -> list[list[Symbol]]:
        """Each symbol goes as far left as it can."""
        columns: list[list[Symbol]] = []
        free = [0] * len(self.rows)
        for symbol in self.symbols:
            span = range(len(self.rows)) if symbol.title else range(min(symbol.marks), max(symbol.marks) + 1)
            column = max((free[row] for row in span), default=0)
            columns += [[] for _ in range(column + 1 - len(columns))]
            columns[column].append(symbol)
            for row in span:
                free[row] = column + 1
        return columns


def _number(value: ir.Value) -> Any:
    source = ext.producer(value)
    if source is not None and source.name == "tensor.extract":
        value = source.operands[0]
    known = hlo.constant_value(hlo.Tensor(value)) if isinstance(value.type, ir.RankedTensorType) else None
    return known.item() if known is not None and known.size == 1 else None


def _angle(angle: hlo.Tensor, unknown: str = "θ") -> str:
    return unknown if (known := _number(angle.value)) is None else f"{known:.3g}"


def _gate_labels(name: str, arguments: dict[str, Any]) -> list[str]:
    """One for each of the op's `wires`."""
    dagger, count = "†" * arguments["adjoint"], len(arguments["wires"])
    if name == "unitary":
        return [f"U{dagger}"] * count
    if name in WORD_GATES:
        suffix = f"{dagger}({_angle(arguments['angle'])})"
        return [label + suffix * (label != "Z") for label in WORD_GATES[name].labels(arguments["word"])]
    # X under a control is drawn as CNOT is.
    gate, shown = GATES[name], GATES[aliases(*calls_of(name, arguments))[-1].name]
    label = shown.label or shown.name.upper()
    if label not in (NOT, CROSS):
        label += dagger + (f"({', '.join(_angle(arguments[key]) for key in gate.angles)})" if gate.angles else "")
    return [CONTROL] * gate.controls + [label] * (count - gate.controls)


class _Reader:
    def __init__(self) -> None:
        self.circuit = Circuit()
        self.registers: dict[ir.Value, range] = {}
        self.bits: dict[ir.Value, str] = {}
        self.allocated = 0

    def block(self, block: ir.Block) -> None:
        for op in ext.operations(block):
            if op.name.startswith("quantum."):
                self._quantum(op, op.name.removeprefix("quantum."), ext.arguments_of(op))
            elif op.name == "func.func":
                for inner in ext.blocks(op):
                    self.block(inner)
            elif op.name.startswith("scf.") and any(inner.name.startswith("quantum.") for inner in ext.walk(op)):
                self._region(op)
            elif op.name == "tensor.extract" and op.operands[0] in self.bits:
                self.bits[op.result] = self.bits[op.operands[0]]
            elif op.name.startswith("scf."):
                self._alias(op.results, list(op.operands)[len(op.operands) - len(op.results) :])

    def _alias(self, new: Sequence[ir.Value], old: Sequence[ir.Value]) -> None:
        self.registers.update((a, self.registers[b]) for a, b in zip(new, old, strict=False) if b in self.registers)

    def _edge(self, title: str) -> None:
        self.circuit.symbols.append(Symbol({}, title=title))

    def _region(self, op: ir.Operation) -> None:
        blocks = list(ext.blocks(op))
        if ext.is_branch(op):
            titles = [f"if {self.bits.get(op.operands[0], '…')}", "else"]
            if op.name != "scf.if":  # A switch has its default first.
                titles, blocks = [f"case {k}" for k in range(len(blocks))], [*blocks[1:], blocks[0]]
            for title, block in zip(titles, blocks, strict=False):
                before = len(self.circuit.symbols)
                self.block(block)
                if block == blocks[0] or len(self.circuit.symbols) > before:
                    self.circuit.symbols.insert(before, Symbol({}, title=title))
            self._alias(op.results, list(ext.operations(blocks[0])[-1].operands))
        else:
            carry = list(op.operands)[len(op.operands) - len(op.results) :]
            trips = _number(op.operands[1]) if op.name == "scf.for" and _number(op.operands[0]) == 0 else None
            self._edge("while …" if op.name == "scf.while" else f"for {'…' if trips is None else trips}")
            for block in blocks:
                self._alias(list(block.arguments)[len(block.arguments) - len(carry) :], carry)
                self.block(block)
            self._alias(op.results, carry)
        self._edge("end")

    def _new_rows(self, register: ir.Value) -> None:
        rows, qubits = self.circuit.rows, Layout.of_type(register.type).qubits
        self.registers[register] = range(len(rows), len(rows) + qubits)
        rows += [f"{'qrstuvw'[self.allocated % 7]}{chr(39) * (self.allocated // 7)}{wire}" for wire in range(qubits)]
        self.allocated += 1

    def _add(self, rows: range, wires: Sequence[Any], labels: Sequence[str], gate: str | None = None) -> None:
        """An op with a wire that is known only at run time is drawn on every wire, with a question mark."""
        if all(isinstance(wire, int) for wire in wires):
            marks = {rows[wire]: label for wire, label in zip(wires, labels, strict=True)}
        else:
            marks = dict.fromkeys(rows, f"{gate.upper() if labels[-1] in (NOT, CROSS) and gate else labels[-1]}?")
        self.circuit.symbols += [Symbol(marks, gate)] if marks else []

    def _quantum(self, op: ir.Operation, name: str, arguments: dict[str, Any]) -> None:
        if name == "misread" and op.operands[0] in self.bits:
            self.bits[op.result] = f"{self.bits[op.operands[0]]}~"
        if "q" not in arguments or arguments["q"].value not in self.registers:
            if len(op.results) and ext.opaque_kind(op.results[0].type) is REGISTER:
                self._new_rows(op.results[0])
            return
        rows = self.registers[arguments["q"].value]
        if ext.opaque_kind(op.results[0].type) is REGISTER:
            self.registers[op.results[0]] = rows
        if name in UNITARY_OPS:
            labels = [CONTROL] * len(arguments["controls"]) + _gate_labels(name, arguments)
            self._add(rows, [*arguments["controls"], *arguments["wires"]], labels, name)
        elif name in NOISE_OPS:
            label = f"{CHANNELS[name].label}({_angle(arguments['probability'], 'p')})" if name in CHANNELS else "Kraus"
            for group in groups_of(name, arguments["wires"]):
                self._add(rows, group, [label] * len(group))
        elif name == "measure":
            self.bits[op.results[1]] = bit = f"m{len({bit.rstrip('~') for bit in self.bits.values()})}"
            chosen = "" if arguments["postselect"] is None else f"={arguments['postselect']}"
            self._add(rows, [arguments["wire"]], [f"M→{bit}{chosen}" + " |0⟩" * arguments["reset"]])
        elif len(words := arguments.get("words", ())) == 1:
            letters = {wire: letter for wire, letter in enumerate(words[0]) if letter != "I"}
            self._add(rows, list(letters), [f"⟨{x}⟩" if name != "var" else f"var {x}" for x in letters.values()])
        elif name != "clone":
            wires = arguments.get("wires") or range(len(rows))
            self._add(rows, wires, [_LABELS.get(name, name)] * len(wires))


def read_circuit(module: ir.Operation) -> Circuit:
    reader = _Reader()
    reader.block(module.regions[0].blocks[0])
    return reader.circuit
