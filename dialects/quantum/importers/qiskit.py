"""The instructions of a Qiskit circuit."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import sympy
import torch
from qiskit import circuit as qc
from qiskit.circuit import library
from qiskit.circuit.classical import expr

from bridge import BridgeError
from dialects.quantum.importers import limits, qasm_types
from dialects.quantum.importers.builder import Builder, controlled, inverted
from dialects.quantum.importers.circuit import ImportedCircuit
from dialects.quantum.importers.expressions import Expression, apply
from dialects.quantum.importers.qasm_types import BOOL, FLOAT, INT, Type, Value, as_bool, bits_value
from dialects.quantum.importers.standard_gates import QISKIT
from dialects.quantum.importers.statements import Operation
from dialects.quantum.ir.channels import MAX_KRAUS_WIRES

_STANDARD = {gate.base_class: name for name, gate in library.get_standard_gate_name_mapping().items() if name in QISKIT}
_FUNCTIONS = {name: name for name in ("sin", "cos", "tan", "exp", "log")}
_FUNCTIONS |= {"asin": "arcsin", "acos": "arccos", "atan": "arctan", "Abs": "abs", "Add": "+", "Mul": "*", "Pow": "**"}
_OPERATORS = dict(
    zip(
        "BIT_AND BIT_OR BIT_XOR LOGIC_AND LOGIC_OR EQUAL NOT_EQUAL LESS LESS_EQUAL GREATER GREATER_EQUAL SHIFT_LEFT "  # noqa: SIM905
        "SHIFT_RIGHT ADD SUB MUL DIV BIT_NOT LOGIC_NOT NEGATE".split(),
        "& | ^ && || == != < <= > >= << >> + - * / ~ ! -".split(),  # noqa: SIM905
        strict=True,
    )
)
Places = Mapping[Any, Any]
"""For each qubit its wire, and for each classical bit its cell."""


def _refusal(what: str) -> BridgeError:
    return BridgeError(f"{what} of the Qiskit circuit is not supported", fix="transpile it to standard gates first")


def _type(kind: Any) -> Type:
    return {"Bool": BOOL, "Float": FLOAT}.get(type(kind).__name__) or Type("uint", getattr(kind, "width", None))


class _Reader:
    def __init__(self, circuit: Any) -> None:
        self.out, self.symbols, self.variables = Builder(), dict[str, Expression](), dict[Any, Any]()
        for parameter in circuit.parameters:
            if (vector := getattr(parameter, "vector", None)) is None:
                self.symbols[parameter.name] = self.out.input(parameter.name, torch.float64)
            elif vector.name not in self.out.inputs:
                slot = self.out.input(vector.name, torch.float64, (len(vector),))
                self.symbols |= {element.name: apply("item", slot, k) for k, element in enumerate(vector)}
        for variable in circuit.iter_input_vars():
            dtype = _type(variable.type).dtype
            self.variables[variable] = self.out.cell(self.out.input(variable.name, dtype), dtype)

    def _formula(self, node: Any) -> Expression:
        if node.is_Symbol:
            return self.symbols[node.name]
        if node.is_number and node.is_real:
            return float(node)
        if (name := _FUNCTIONS.get(type(node).__name__)) is None:
            raise _refusal(f"the parameter {node}")
        first, *rest = map(self._formula, node.args)
        return functools.reduce(functools.partial(apply, name), rest, first) if rest else apply(name, first)

    def _angle(self, parameter: Any) -> Expression:
        if not getattr(parameter, "parameters", None):
            return float(parameter)
        is_plain = isinstance(parameter, qc.Parameter)
        return self.symbols[parameter.name] if is_plain else self._formula(sympy.sympify(parameter.sympify()))

    def _value(self, node: Any, places: Places) -> Value:
        read = functools.partial(self._value, places=places)
        match node:
            case qc.Clbit() | qc.ClassicalRegister():
                return bits_value([places[bit].value for bit in ([node] if isinstance(node, qc.Clbit) else node)])
            case (target, number):
                return qasm_types.binary("==", read(target), Value(INT, int(number)))
            case expr.Var():
                return Value(_type(node.type), self.variables[node].value) if node.standalone else read(node.var)
            case expr.Value():
                return Value(_type(node.type), node.value)
            case expr.Cast():
                return qasm_types.cast(read(node.operand), _type(node.type))
            case expr.Unary():
                return qasm_types.unary(_OPERATORS[node.op.name], read(node.operand))
            case expr.Binary():
                result = qasm_types.binary(_OPERATORS[node.op.name], read(node.left), read(node.right))
                return qasm_types.cast(result, _type(node.type))
            case expr.Index():
                shifted = apply(">>", qasm_types.as_int(read(node.target)), qasm_types.as_int(read(node.index)))
                return Value(BOOL, apply("bool", apply("&", shifted, 1)))
        raise _refusal(f"the expression {node}")

    def _store(self, operation: Any, places: Places) -> None:
        target, value = operation.lvalue, self._value(operation.rvalue, places)
        if not isinstance(target, expr.Var):
            raise _refusal("a store into an element")
        if target.standalone:
            return self.out.assign(self.variables[target], qasm_types.cast(value, _type(target.type)).content)
        bits = [target.var] if isinstance(target.var, qc.Clbit) else list(target.var)
        for bit, part in zip(bits, qasm_types.as_bits(value, len(bits)), strict=True):
            self.out.assign(places[bit], part)
        return None

    def circuit(self, circuit: Any, wires: Sequence[int], cells: Sequence[Any]) -> None:
        places = dict(zip([*circuit.qubits, *circuit.clbits], [*wires, *cells], strict=True))
        self.variables |= {x: self.out.cell(0, _type(x.type).dtype) for x in circuit.iter_declared_vars()}
        if (phase := self._angle(circuit.global_phase)) != 0:
            self.out.emit(Operation("gphase", (), (phase,)))
        with self.out.nested():
            for each in circuit.data:
                self._instruction(
                    each.operation, places, *([places[x] for x in bits] for bits in (each.qubits, each.clbits))
                )

    def _switch(self, target: Value, cases: Sequence[Any], run: Any) -> None:
        if cases:
            (labels, body), *rest = cases
            tests = [
                Value(BOOL, True) if x is qc.CASE_DEFAULT else qasm_types.binary("==", target, Value(INT, int(x)))
                for x in labels
            ]
            test = as_bool(functools.reduce(functools.partial(qasm_types.binary, "||"), tests))
            self.out.branch(test, lambda: run(body), lambda: self._switch(target, rest, run))

    def _control_flow(self, operation: Any, places: Places, wires: list[int], cells: list[Any]) -> None:
        def run(*blocks: Any) -> None:
            for block in blocks:
                self.circuit(block, wires, cells)

        def test() -> Expression:
            return as_bool(self._value(operation.condition, places))

        if isinstance(operation, qc.IfElseOp):
            self.out.branch(test(), lambda: run(operation.blocks[0]), lambda: run(*operation.blocks[1:]))
        elif isinstance(operation, qc.WhileLoopOp):
            self.out.repeat(test, lambda: run(*operation.blocks))
        elif isinstance(operation, qc.SwitchCaseOp):
            self._switch(self._value(operation.target, places), list(operation.cases_specifier()), run)
        elif isinstance(operation, qc.ForLoopOp):
            values, counter, body = operation.params
            for value in self.out.each(values):
                self.symbols |= {} if counter is None else {counter.name: float(value)}
                run(body)
        else:
            run(*operation.blocks)

    def _gates(self, operation: Any, wires: list[int]) -> list[Operation]:
        return self.out.gates_of(lambda: self._instruction(operation, {}, wires, []))

    def _annotated(self, operation: Any, wires: list[int]) -> list[Operation]:
        free = operation.num_qubits - operation.base_op.num_qubits
        gates = self._gates(operation.base_op, wires[free:])
        for modifier in operation.modifiers:
            if isinstance(modifier, qc.ControlModifier):
                free -= (count := modifier.num_ctrl_qubits)
                gates = controlled(gates, wires[free : free + count], _pattern(modifier))
            else:
                gates = (
                    self.out.powered(gates, modifier.power)
                    if isinstance(modifier, qc.PowerModifier)
                    else inverted(gates)
                )
        return gates

    def _instruction(self, operation: Any, places: Places, wires: list[int], cells: list[Any]) -> None:
        kind, count = getattr(operation, "base_class", None), getattr(operation, "num_ctrl_qubits", 0)
        if kind in _STANDARD and (not count or all(_pattern(operation))):
            self.out.emit(*QISKIT[_STANDARD[kind]].expand(*map(self._angle, operation.params), *wires))
        elif kind is qc.Measure:
            self.out.assign(cells[0], self.out.measure(wires[0]))
        elif kind in (qc.Reset, qc.Barrier):
            self.out.emit(Operation(operation.name, tuple(wires)))
        elif isinstance(operation, qc.ControlFlowOp):
            self._control_flow(operation, places, wires, cells)
        elif kind is qc.Store:
            self._store(operation, places)
        elif isinstance(operation, qc.AnnotatedOperation):
            self.out.emit(*self._annotated(operation, wires))
        elif kind is library.UnitaryGate:  # Qiskit's first qubit is the least significant bit.
            self.out.emit(Operation("unitary", tuple(wires[::-1]), (operation.to_matrix().tolist(),)))
        elif operation.name == "kraus" and len(wires) <= MAX_KRAUS_WIRES:
            self.out.emit(Operation("kraus", tuple(wires[::-1]), (np.array(operation.params).tolist(),)))
        elif kind in (library.RYYGate, library.iSwapGate):
            self.out.emit(Operation(operation.name, tuple(wires), tuple(map(self._angle, operation.params))))
        elif count and kind is not library.CUGate and operation.base_gate.num_qubits + count == len(wires):
            self.out.emit(
                *controlled(self._gates(operation.base_gate, wires[count:]), wires[:count], _pattern(operation))
            )
        elif (definition := getattr(operation, "definition", None)) is not None:
            self.out.spend()
            self.circuit(definition, wires, cells)
        elif hasattr(operation, "to_circuit"):
            self.circuit(operation.to_circuit(), wires, cells)
        elif kind is not qc.Delay:
            raise _refusal(f"the instruction {operation.name}")


def _pattern(gate: Any) -> list[bool]:
    return [bool(gate.ctrl_state >> k & 1) for k in range(gate.num_ctrl_qubits)]


def read(circuit: Any) -> ImportedCircuit:
    if not isinstance(circuit, qc.QuantumCircuit):
        raise BridgeError(f"a {type(circuit).__name__} is not a Qiskit circuit", fix="pass a QuantumCircuit")
    limits.require_bits(max(circuit.num_qubits, circuit.num_clbits))
    reader = _Reader(circuit)
    cells = {bit: reader.out.cell(False, torch.bool) for bit in circuit.clbits}
    reader.circuit(circuit, range(circuit.num_qubits), list(cells.values()))
    registers = {register.name: list(register) for register in circuit.cregs}
    if loose := [bit for bit in circuit.clbits if not circuit.find_bit(bit).registers]:
        registers["clbits"] = loose
    return reader.out.finish(
        circuit.num_qubits, {name: [cells[x].value for x in bits] for name, bits in registers.items()}
    )
