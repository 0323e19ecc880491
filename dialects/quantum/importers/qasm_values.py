"""The names of an OpenQASM program, and the values of its expressions."""

from __future__ import annotations

import abc
import collections
import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

from openqasm3 import ast

from bridge import BridgeError
from dialects.quantum.importers import limits, qasm_types
from dialects.quantum.importers.builder import Builder, Cell
from dialects.quantum.importers.expressions import FUNCTIONS, Expression, apply, is_known, number_of
from dialects.quantum.importers.qasm_syntax import RENAMED
from dialects.quantum.importers.qasm_types import BOOL, FLOAT, INT, Type, Value, as_bits, as_float, as_int, bits_value

_CONSTANTS = {"pi": math.pi, "π": math.pi, "tau": math.tau, "τ": math.tau, "euler": math.e, "\u2107": math.e}
_KINDS = {ast.BoolType: "bool", ast.BitType: "bit", ast.IntType: "int", ast.UintType: "uint"}
_KINDS |= {ast.FloatType: "float", ast.AngleType: "angle"}
_MAX_ANGLE_BITS = 62


@dataclasses.dataclass
class Variable:
    type: Type
    cells: list[Cell]
    """One for each bit of a bit register, and else one."""
    is_constant: bool = False
    is_measured: bool = False

    @property
    def value(self) -> Value:
        values = [cell.value for cell in self.cells]
        return bits_value(values) if self.type.kind == "bit" else Value(self.type, values[0])


@dataclasses.dataclass
class Qubits:
    wires: Sequence[Expression]
    is_register: bool


def shown(name: str) -> str:
    return name.removesuffix(RENAMED)


def unsupported(what: str, fix: str = "write the circuit without it") -> BridgeError:
    return BridgeError(f"{what} is not supported", fix=fix)


class Evaluator(abc.ABC):
    def __init__(self, version: int) -> None:
        self.version, self.out = version, Builder()
        self.names: collections.ChainMap[str, Any] = collections.ChainMap()
        self.qubit_count = 0

    @abc.abstractmethod
    def call(self, node: ast.FunctionCall) -> Value | None:
        """Run a subroutine."""

    def find(self, name: str, kind: Any, noun: str) -> Any:
        if name not in self.names:
            raise BridgeError(f"{shown(name)} is not declared", fix=f"declare it as {noun} before this line")
        if not isinstance(self.names[name], kind):
            raise BridgeError(f"{shown(name)} is not {noun}", fix="check the name")
        return self.names[name]

    def define(self, name: str, meaning: Any) -> None:
        if name in self.names.maps[0]:
            raise BridgeError(f"{shown(name)} is declared twice", fix="give one of them another name")
        self.names[name] = meaning

    def declare(self, name: str, kind: Type, value: Value | None, *, is_constant: bool = False) -> Variable:
        content = qasm_types.cast(value or Value(INT, 0), kind).content
        self.out.spend(len(parts := content if kind.kind == "bit" else [content]))
        self.define(name, variable := Variable(kind, [self.out.cell(x, kind.dtype) for x in parts], is_constant))
        return variable

    def known(self, node: Any, role: str) -> int:
        value = self.value(node)
        if not is_known(number := as_int(value)) or (value.type == FLOAT and value.content != number):
            raise BridgeError(f"{role} must be an integer that is known before the circuit runs", fix="use a constant")
        return number

    def size(self, node: Any) -> int | None:
        limits.require_bits(size := 0 if node is None else self.known(node, "a size"))
        return None if node is None else size

    def type(self, node: Any) -> Type:
        if type(node) not in _KINDS:
            raise unsupported(f"the type {type(node).__name__.removesuffix('Type').lower()}")
        kind, width = _KINDS[type(node)], self.size(getattr(node, "size", None))
        if kind == "angle" and (width is None or width > _MAX_ANGLE_BITS):
            return FLOAT
        if kind != "bit" and width is not None and not 0 < width <= qasm_types.WORD:
            raise unsupported(f"a number of {width} bits", f"use 1 to {qasm_types.WORD}")
        return Type(kind, 1 if kind == "bit" and width is None else width)

    def positions(self, index: Any, count: int) -> tuple[list[Expression], bool]:
        """What an index picks of so many elements, and whether it is a slice."""
        if not isinstance(index, ast.DiscreteSet) and len(index) != 1:
            raise unsupported("an index of several dimensions")
        item = index if isinstance(index, ast.DiscreteSet) else index[0]

        def placed(position: Expression) -> Expression:
            if is_known(position) and not -count <= position < count:
                raise BridgeError(f"the index {position} is out of range for {count} elements", fix="correct it")
            return position % count if is_known(position) else position

        if isinstance(item, ast.DiscreteSet):
            return [placed(self.known(node, "an index")) for node in item.values], True
        if not isinstance(item, ast.RangeDefinition):
            if (value := self.value(item)).type == FLOAT:
                raise BridgeError("an index is not an integer", fix="cast it")
            return [placed(as_int(value))], False
        step = self.step(item)
        first, last = (
            placed(default if node is None else self.known(node, "a bound"))
            for node, default in zip((item.start, item.end), (0, -1)[:: 1 if step > 0 else -1], strict=True)
        )
        return list(range(first, last + (1 if step > 0 else -1), step)), True

    def step(self, span: ast.RangeDefinition) -> int:
        if not (step := 1 if span.step is None else self.known(span.step, "a step")):
            raise BridgeError("a range has the step 0", fix="use another")
        return step

    def pick(self, elements: Sequence[Any], index: Any) -> list[Any]:
        if not all(map(is_known, positions := self.positions(index, len(elements))[0])):
            raise unsupported("an index into bits that is known only at run time", "use a shift and a mask")
        return [elements[position] for position in positions]

    def _indexed(self, qubits: Qubits, index: Any) -> Qubits:
        positions, is_slice = self.positions(index, len(wires := qubits.wires))
        if all(map(is_known, positions)):
            return Qubits([wires[position] for position in positions], is_slice)
        if not isinstance(wires, range):
            raise unsupported("an index into an alias that is known only at run time", "index the register itself")
        # An index out of range becomes the wire -1, which the gate refuses.
        index = self.out.let(apply("+", positions[0], apply("*", apply("<", positions[0], 0), len(wires))))
        is_inside = apply("&", apply(">=", index, 0), apply("<", index, len(wires)))
        return Qubits([self.out.let(apply("-", apply("*", apply("+", index, wires.start + 1), is_inside), 1))], False)

    def qubits(self, node: Any) -> Qubits:
        match node:
            case ast.Identifier(name=name) if name.startswith("$"):
                if any(isinstance(x, Qubits) for x in self.names.maps[-1].values()):
                    raise unsupported("a physical qubit beside declared ones", "use one kind")
                limits.require_bits(int(name[1:]) + 1)
                self.qubit_count = max(self.qubit_count, int(name[1:]) + 1)
                return Qubits([int(name[1:])], False)
            case ast.Identifier(name=name):
                return self.find(name, Qubits, "a qubit or a register of them")
            case ast.IndexedIdentifier(name=name, indices=indices):
                return functools.reduce(self._indexed, indices, self.qubits(name))
            case ast.IndexExpression(collection=collection, index=index):
                return self._indexed(self.qubits(collection), index)
            case ast.Concatenation(lhs=a, rhs=b):
                limits.require_bits(len(wires := [*self.qubits(a).wires, *self.qubits(b).wires]))
                return Qubits(wires, True)
        raise BridgeError("a qubit is expected here", fix="name one")

    def _function(self, node: ast.FunctionCall) -> Value:
        if (name := node.name.name) in self.names:
            if (result := self.call(node)) is None:
                raise BridgeError(f"{name} returns nothing", fix="call it as a statement")
            return result
        match name, [self.value(argument) for argument in node.arguments]:
            case _, [x] if name in FUNCTIONS:
                return Value(FLOAT, apply("float", apply(name, as_float(x))))
            case "mod" | "pow", [a, b]:
                return qasm_types.binary("%" if name == "mod" else "**", a, b)
            case "popcount", [x]:
                return Value(INT, self.sum([apply("int", bit) for bit in as_bits(x)]))
            case "rotl" | "rotr", [x, _]:
                bits = as_bits(x)
                cut = self.known(node.arguments[1], "a distance") * (1 if name == "rotr" else -1) % len(bits)
                return qasm_types.cast(bits_value([*bits[cut:], *bits[:cut]]), x.type)
        raise unsupported(f"the function {shown(name)} with {len(node.arguments)} arguments", "define it with def")

    def sum(self, terms: Sequence[Expression]) -> Expression:
        return functools.reduce(lambda a, b: self.out.let(apply("+", a, b)), terms, 0)

    def value(self, node: Any) -> Value:
        match node:
            case ast.IntegerLiteral(value=number):
                return Value(INT, number)
            case ast.FloatLiteral(value=number):
                return Value(FLOAT, number)
            case ast.BooleanLiteral(value=flag):
                return Value(BOOL, flag)
            case ast.BitstringLiteral(value=number, width=width):
                return bits_value([bool(number >> k & 1) for k in range(width)])
            case ast.Identifier(name=name) if name in _CONSTANTS and name not in self.names:
                return Value(FLOAT, _CONSTANTS[name])
            case ast.Identifier(name=name):
                return self.find(name, Variable, "a classical variable").value
            case ast.UnaryExpression(op=op, expression=operand):
                return qasm_types.unary(op.name, self.value(operand))
            case ast.BinaryExpression(
                op=op, lhs=ast.IntegerLiteral(value=top), rhs=ast.IntegerLiteral(value=bottom)
            ) if op.name == "/" and self.version != 2 and bottom and top % bottom:
                cause = f"{top} / {bottom} is {top // bottom} in OpenQASM 3, but is mostly meant as {top / bottom:.4g}"
                raise BridgeError(cause, fix=f"write {top}.0 / {bottom}, or {top // bottom}")
            case ast.BinaryExpression(op=op, lhs=lhs, rhs=rhs):
                a, b = self.value(lhs), self.value(rhs)
                is_real = self.version == 2 and op.name != "=="
                return qasm_types.binary(op.name, Value(FLOAT, as_float(a)) if is_real else a, b)
            case ast.Cast(type=kind, argument=operand):
                return qasm_types.cast(self.value(operand), self.type(kind))
            case (
                ast.IndexExpression(collection=ast.Identifier(name=name), index=index)
                | ast.IndexedIdentifier(name=ast.Identifier(name=name), indices=[index])
            ) if (variable := self.find(name, Variable, "a classical variable")).type.kind == "bit":
                return bits_value([cell.value for cell in self.pick(variable.cells, index)])
            case (
                ast.IndexExpression(collection=collection, index=index)
                | ast.IndexedIdentifier(name=collection, indices=[index])
            ):
                return bits_value(self.pick(as_bits(self.value(collection)), index))
            case ast.FunctionCall():
                return self._function(node)
            case ast.QuantumMeasurement(qubit=qubits):
                return bits_value([self.out.measure(wire) for wire in self.qubits(qubits).wires])
        raise unsupported(f"an expression of the kind {type(node).__name__}")

    def assign(self, target: Any, value: Value) -> Variable:
        name, indices = (target.name, []) if isinstance(target, ast.Identifier) else (target.name.name, target.indices)
        variable: Variable = self.find(name, Variable, "a classical register or variable")
        if variable.is_constant:
            raise BridgeError(f"{shown(name)} is a constant", fix="assign to a variable")
        if variable.type.kind == "bit":
            cells = functools.reduce(self.pick, indices, variable.cells)
            parts = [self.out.let(bit) for bit in as_bits(value, len(cells))]
        else:
            if indices:
                bits = as_bits(variable.value)
                places: Any = functools.reduce(self.pick, indices, list(range(len(bits))))
                changed = dict(zip(places, as_bits(value, len(places)), strict=True))
                value = Value(variable.type, number_of([changed.get(k, bit) for k, bit in enumerate(bits)]))
            cells, parts = variable.cells, [qasm_types.cast(value, variable.type).content]
        self.out.spend(len(cells))
        for cell, part in zip(cells, parts, strict=True):
            self.out.assign(cell, part)
        return variable
