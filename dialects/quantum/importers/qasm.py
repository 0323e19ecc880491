"""The statements of OpenQASM 2 and 3. Gates, subroutines and loops with a known count are written out."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from openqasm3 import ast
from openqasm3.visitor import QASMVisitor

from bridge import BridgeError, ext
from dialects.quantum.importers import limits, qasm_syntax, qasm_types, standard_gates
from dialects.quantum.importers.builder import controlled, inverted
from dialects.quantum.importers.circuit import ImportedCircuit
from dialects.quantum.importers.expressions import Expression, apply, is_known
from dialects.quantum.importers.qasm_types import FLOAT, INT, Value, as_bits, as_bool, as_float, as_int
from dialects.quantum.importers.qasm_values import Evaluator, Qubits, Variable, shown, unsupported
from dialects.quantum.importers.standard_gates import StandardGate
from dialects.quantum.importers.statements import Operation

_KEYWORDS = {
    ast.ExternDeclaration: "extern",
    ast.CalibrationGrammarDeclaration: "defcalgrammar",
    ast.CalibrationStatement: "cal",
    ast.CalibrationDefinition: "defcal",
    ast.EndStatement: "end",
    ast.BreakStatement: "break",
    ast.ContinueStatement: "continue",
    ast.ReturnStatement: "return",
}
_PHASE = StandardGate(1, 0, lambda angle: [Operation("gphase", (), (angle,))])


@dataclasses.dataclass
class _Definition:
    node: Any
    size: int
    """How many calls of gates it stands for, with a loop's body counted once."""


class _Jump(Exception):
    """A `break`, a `continue` or a `return` on its way out."""

    def __init__(self, node: Any, value: Value | None = None) -> None:
        self.node, self.value = node, value


class _Sizer(QASMVisitor[None]):
    def __init__(self, names: Any) -> None:
        self.names, self.size = names, 1

    def visit_Identifier(self, node: ast.Identifier) -> None:
        self.size += getattr(self.names.get(node.name), "size", 0)

    def visit_QuantumGate(self, node: ast.QuantumGate) -> None:
        self.size += getattr(self.names.get(f"gate {node.name.name}"), "size", 1)


class _Reader(Evaluator):
    def __init__(self, version: int, file: str) -> None:
        super().__init__(version)
        self.file, self.standard = file, standard_gates.QISKIT if version == 2 else standard_gates.OPENQASM_3
        self.exits: dict[type, int] = {}
        """For each kind of jump, the depth of run-time regions at which it would land."""

    @contextlib.contextmanager
    def _scope(self, *outer: Any) -> Iterator[None]:
        before, self.names = self.names, collections.ChainMap({}, *(outer or self.names.maps))
        try:
            yield
        finally:
            self.names = before

    @contextlib.contextmanager
    def _landing(self, kind: type) -> Iterator[list[_Jump]]:
        before, self.exits, caught = self.exits, self.exits | {kind: self.out.depth}, list[_Jump]()
        try:
            yield caught
        except _Jump as jump:
            if not isinstance(jump.node, kind):
                raise
            caught.append(jump)
        finally:
            self.exits = before

    def statements(self, nodes: Sequence[Any]) -> None:
        for node in nodes:
            try:
                self._statement(node)
            except BridgeError as error:
                raise error.at(ext.SourceLine(self.file, node.span.start_line)) from None

    def _block(self, nodes: Sequence[Any]) -> None:
        with self._scope():
            self.statements(nodes)

    def _statement(self, node: Any) -> None:
        match node:
            case ast.QuantumGate() | ast.QuantumPhase():
                self._gate(node)
            case ast.QuantumMeasurementStatement(measure=measure, target=target):
                bits = self.value(measure)
                if target is not None:
                    self.assign(target, bits).is_measured = True
            case ast.QuantumReset(qubits=qubits):
                self.out.emit(*(Operation("reset", (wire,)) for wire in self.qubits(qubits).wires))
            case ast.QuantumBarrier(qubits=qubits):
                wires = dict.fromkeys(wire for each in qubits for wire in self.qubits(each).wires)
                self.out.emit(Operation("barrier", tuple(wires or range(self.qubit_count))))
            case ast.QubitDeclaration(qubit=name, size=size):
                first, count = self.qubit_count, self.size(size)
                self.qubit_count += 1 if count is None else count
                limits.require_bits(self.qubit_count)
                self.define(name.name, Qubits(range(first, self.qubit_count), count is not None))
            case ast.ClassicalDeclaration() | ast.ConstantDeclaration():
                start = self.value(node.init_expression) if node.init_expression else None
                is_constant = isinstance(node, ast.ConstantDeclaration)
                self.declare(node.identifier.name, self.type(node.type), start, is_constant=is_constant)
            case ast.IODeclaration():
                self._input_or_output(node)
            case ast.ClassicalAssignment(lvalue=target, op=op, rvalue=source):
                value = self.value(source)
                self.assign(
                    target, value if op.name == "=" else qasm_types.binary(op.name[:-1], self.value(target), value)
                )
            case ast.AliasStatement(target=name, value=qubits):
                self.define(name.name, self.qubits(qubits))
            case ast.QuantumGateDefinition() | ast.SubroutineDefinition():
                (sizer := _Sizer(self.names)).visit(ast.Program([*node.body]))
                prefix = "gate " * isinstance(node, ast.QuantumGateDefinition)
                self.define(prefix + node.name.name, _Definition(node, sizer.size))
            case ast.ExpressionStatement(expression=ast.FunctionCall() as call) if call.name.name in self.names:
                self.call(call)
            case ast.BranchingStatement(condition=test, if_block=yes, else_block=no):
                self.out.branch(as_bool(self.value(test)), lambda: self._block(yes), lambda: self._block(no))
            case ast.SwitchStatement():
                self._switch(self.value(node.target), node.cases, node.default)
            case ast.WhileLoop(while_condition=test, block=body):
                with self._landing(ast.BreakStatement):
                    self.out.repeat(lambda: as_bool(self.value(test)), lambda: self._trip(body))
            case ast.ForInLoop():
                with self._landing(ast.BreakStatement):
                    self._for(node)
            case ast.BreakStatement() | ast.ContinueStatement() | ast.ReturnStatement():
                if self.exits.get(type(node)) != self.out.depth:
                    what = f"{_KEYWORDS[type(node)]} under a condition that is known only at run time"
                    raise unsupported(what, "put the rest under the opposite condition, or into the loop's test")
                raise _Jump(node, (given := getattr(node, "expression", None)) and self.value(given))
            case ast.Box(body=body) | ast.CompoundStatement(statements=body):
                self._block(body)
            case ast.Include(filename=name):
                if name not in ("qelib1.inc", "stdgates.inc"):
                    raise unsupported(f"the include of {name}", "paste its text in")
            case ast.ExpressionStatement(expression=expression):
                self.value(expression)
            case ast.QuantumNop() if self.version == 2:
                raise unsupported("an opaque gate", "give it a definition")
            case ast.Pragma() | ast.DelayInstruction() | ast.QuantumNop():
                pass
            case _:
                raise unsupported(_KEYWORDS.get(type(node), type(node).__name__))

    def _input_or_output(self, node: ast.IODeclaration) -> None:
        name, kind, value = node.identifier.name, self.type(node.type), None
        if node.io_identifier is ast.IOKeyword.input:
            if kind.kind == "bit" and node.type.size is not None:  # type: ignore[attr-defined]
                slot = self.out.input(name, torch.bool, (kind.width or 0,))
                value = qasm_types.bits_value([apply("item", slot, k) for k in range(kind.width or 0)])
            else:
                given = {"angle": FLOAT, "bit": qasm_types.BOOL}.get(kind.kind, kind)
                value = Value(given, self.out.input(name, given.dtype))
                kind = FLOAT if kind.kind == "angle" else kind  # Rounding it would lose its gradient.
        self.declare(name, kind, value)

    def _switch(self, target: Value, cases: Sequence[Any], default: Any) -> None:
        if not cases:
            return self._block(default.statements if default else ())
        (labels, body), *rest = cases
        tests = [qasm_types.binary("==", target, self.value(label)) for label in labels]
        test = as_bool(functools.reduce(functools.partial(qasm_types.binary, "||"), tests))
        return self.out.branch(test, lambda: self._block(body.statements), lambda: self._switch(target, rest, default))

    def _trip(self, body: Sequence[Any], *counter: Any) -> None:
        with self._landing(ast.ContinueStatement), self._scope():
            if counter:
                self.declare(*counter)
            self._block(body)

    def _for(self, node: ast.ForInLoop) -> None:
        span, trip = (
            node.set_declaration,
            functools.partial(self._trip, node.block, node.identifier.name, self.type(node.type)),
        )
        if isinstance(span, ast.DiscreteSet):
            values = [self.value(each) for each in span.values]
        elif not isinstance(span, ast.RangeDefinition):
            values = [qasm_types.bits_value([bit]) for bit in as_bits(self.value(span))]
        elif span.start is None or span.end is None:
            raise BridgeError("the range of a loop needs both ends", fix="write [first:last]")
        else:
            first, last, step = as_int(self.value(span.start)), as_int(self.value(span.end)), self.step(span)
            if not (is_known(first) and is_known(last)):
                return self._count(trip, first, self.out.let(last), step)
            for number in self.out.each(range(first, last + (1 if step > 0 else -1), step)):
                trip(Value(INT, number))
            return None
        for value in self.out.each(values):
            trip(value)
        return None

    def _count(self, trip: Any, first: Expression, last: Expression, step: int) -> None:
        counter = self.out.cell(first, torch.int64)

        def body() -> None:
            trip(Value(INT, counter.value))
            self.out.assign(counter, apply("+", counter.value, step))

        self.out.repeat(lambda: apply("<=" if step > 0 else ">=", counter.value, last), body)

    def call(self, node: ast.FunctionCall) -> Value | None:
        definition = self.find(node.name.name, _Definition, "a subroutine")
        limits.require_operations(self.out.spent + definition.size)
        if len(parameters := definition.node.arguments) != len(node.arguments):
            raise BridgeError(f"{node.name.name} takes {len(parameters)} arguments", fix="pass that many")
        given = [
            self.qubits(x) if isinstance(parameter, ast.QuantumArgument) else self.value(x)
            for parameter, x in zip(parameters, node.arguments, strict=True)
        ]
        self.out.spend()
        with self.out.nested(), self._scope(self.names.maps[-1]), self._landing(ast.ReturnStatement) as returned:
            for parameter, x in zip(parameters, given, strict=True):
                if isinstance(x, Value):
                    self.declare(parameter.name.name, self.type(parameter.type), x)
                elif len(x.wires) != (count := self.size(parameter.size) or 1):
                    raise BridgeError(f"{parameter.name.name} takes {count} qubits", fix="pass that many")
                else:
                    self.define(parameter.name.name, x)
            self.statements(definition.node.body)
        value, kind = returned[0].value if returned else None, definition.node.return_type
        return qasm_types.cast(value, self.type(kind)) if value and kind else None

    def _defined(self, node: ast.QuantumGateDefinition, *given: Expression) -> list[Operation]:
        def body() -> None:
            with self._scope(self.names.maps[-1]):
                for name, value in zip(node.arguments, given, strict=False):
                    self.declare(name.name, FLOAT, Value(FLOAT, value), is_constant=True)
                for name, wire in zip(node.qubits, given[len(node.arguments) :], strict=True):
                    self.define(name.name, Qubits([wire], False))
                self.statements(node.body)

        gates = self.out.gates_of(body)
        self.out.spent -= len(gates) - 1  # They are counted when they are emitted.
        return gates

    def _named(self, name: str) -> StandardGate:
        if definition := self.names.get(f"gate {name}"):
            limits.require_operations(self.out.spent + definition.size)
            node = definition.node
            return StandardGate(len(node.arguments), len(node.qubits), functools.partial(self._defined, node))
        if name not in self.standard:
            raise BridgeError(f"the gate {shown(name)} is not defined", fix="define it before this line")
        return self.standard[name]

    def _gate(self, node: Any) -> None:
        is_phase = isinstance(node, ast.QuantumPhase)
        name, gate = ("gphase", _PHASE) if is_phase else (node.name.name, self._named(node.name.name))
        angles = [self.out.let(as_float(self.value(x))) for x in ([node.argument] if is_phase else node.arguments)]
        modifiers = [(x.modifier.name, self._argument(x)) for x in node.modifiers]
        count = sum(argument for kind, argument in modifiers if kind.endswith("ctrl"))
        operands = [self.qubits(each) for each in node.qubits]
        if len(angles) != gate.parameters or (
            len(operands) < count if is_phase else len(operands) != gate.qubits + count
        ):
            cause = f"{shown(name)} takes {gate.parameters} parameters and {gate.qubits + count} qubits here"
            raise BridgeError(f"{cause}, not {len(angles)} and {len(operands)}", fix="pass that many")
        operands = operands[: count + gate.qubits]
        if len(sizes := {len(x.wires) for x in operands if x.is_register}) > 1:
            raise BridgeError(f"{shown(name)} is applied to registers of different sizes", fix="make them as long")
        for k in self.out.each(range(max(sizes))) if sizes else [0]:
            wires = [x.wires[k * x.is_register] for x in operands]
            if len(set(wires)) < len(wires):
                raise BridgeError(f"{shown(name)} gets one qubit twice", fix="give it distinct ones")
            gates, free = list(gate.expand(*angles, *wires[count:])), count
            for kind, argument in reversed(modifiers):
                if kind.endswith("ctrl"):
                    gates = controlled(gates, wires[free - argument : free], [kind == "ctrl"] * argument)
                    free -= argument
                else:
                    gates = inverted(gates) if kind == "inv" else self.out.powered(gates, argument)
            self.out.emit(*gates)

    def _argument(self, modifier: ast.QuantumGateModifier) -> Any:
        if modifier.argument is None:
            return 1
        if modifier.modifier is not ast.GateModifierName.pow:
            return self.size(modifier.argument)
        value = self.value(modifier.argument)
        if value.type == FLOAT and not is_known(value.content):
            raise unsupported("pow with a real exponent that is known only at run time", "scale the gate's angle")
        return value.content if value.type == FLOAT else self.out.let(as_int(value))


def read(text: str, file: str) -> ImportedCircuit:
    try:
        nodes, version = qasm_syntax.parse(text, file)
        (reader := _Reader(version, file)).statements(nodes)
    except RecursionError:  # From a long chain without brackets, such as a sum of a thousand terms.
        raise limits.too_deep().at(ext.SourceLine(file, 1)) from None
    variables = {shown(name): x for name, x in reader.names.items() if isinstance(x, Variable)}
    registers = {name: as_bits(x.value) for name, x in variables.items() if x.type.kind == "bit" or x.is_measured}
    return reader.out.finish(reader.qubit_count, registers)
