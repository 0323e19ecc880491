"""Runs OpenQASM 3 from the reference parser's tree. The matrices follow the language's specification."""

import math
import operator

import numpy as np
import openqasm3
from openqasm3 import ast
from scipy.linalg import block_diag, expm

X, Y, Z = np.array([[0, 1], [1, 0]]), np.array([[0, -1j], [1j, 0]]), np.diag([1, -1])
MATRICES = {
    "x": lambda: X,
    "y": lambda: Y,
    "z": lambda: Z,
    "h": lambda: (X + Z) / 2**0.5,
    "s": lambda: np.diag([1, 1j]),
    "t": lambda: np.diag([1, 1j**0.5]),
    "sx": lambda: 1j**0.5 * expm(-0.25j * np.pi * X),
    "swap": lambda: np.eye(4)[[0, 2, 1, 3]],
    "p": lambda a: np.diag([1, np.exp(1j * a)]),
    "rx": lambda a: expm(-0.5j * a * X),
    "ry": lambda a: expm(-0.5j * a * Y),
    "rz": lambda a: expm(-0.5j * a * Z),
}
OPERATORS = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": lambda a, b: a // b if isinstance(a, int) and isinstance(b, int) else a / b,
    "&&": operator.and_,
    "||": operator.or_,
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    ">": operator.gt,
}


class Run:
    """`state` is the one just before the measurements into `readout`."""

    def __init__(self, text, seed=0, **inputs):
        self.names, self.rng, self.inputs = {}, np.random.default_rng(seed), inputs
        self.run(openqasm3.parse(text).statements)

    def value(self, node):
        match node:
            case ast.Identifier(name=name):
                return self.names[name]
            case ast.UnaryExpression(op=op, expression=x):
                return -self.value(x) if op.name == "-" else not self.value(x)
            case ast.BinaryExpression(op=op, lhs=a, rhs=b):
                return OPERATORS[op.name](self.value(a), self.value(b))
            case ast.FunctionCall(name=name, arguments=[x]):
                return getattr(math, name.name)(self.value(x))
            case ast.Cast(type=ast.IntType(), argument=x):
                return int(self.value(x))
        return node.value

    def apply(self, matrix, qubits):
        wires = [self.value(qubit.indices[0][0]) for qubit in qubits]
        front = np.moveaxis(self.state, wires, range(len(wires)))
        product = (matrix @ front.reshape(len(matrix), -1)).reshape(front.shape)
        self.state = np.moveaxis(product, range(len(wires)), wires)

    def measure(self, qubit):
        ones = self.state.take(1, self.value(qubit.indices[0][0]))
        bit = bool(self.rng.random() < np.sum(abs(ones) ** 2))
        self.apply(np.diag([1 - bit, bit]), [qubit])
        self.state /= np.linalg.norm(self.state)
        return bit

    def run(self, statements):
        for node in statements:
            match node:
                case ast.IODeclaration(identifier=name):
                    self.names[name.name] = self.inputs[name.name]
                case ast.QubitDeclaration(size=size):
                    self.state = np.eye(1, 2**size.value, dtype=complex).reshape([2] * size.value)
                case ast.QuantumGate():
                    name = node.name.name.lstrip("c")
                    matrix = MATRICES[name](*map(self.value, node.arguments))
                    controls = len(node.name.name) - len(name)
                    for modifier in node.modifiers:
                        if modifier.modifier.name == "inv":
                            matrix = matrix.conj().T
                        else:
                            controls += self.value(modifier.argument) if modifier.argument else 1
                    self.apply(block_diag(np.eye(len(matrix) * (2**controls - 1)), matrix), node.qubits)
                case ast.QuantumMeasurementStatement(target=ast.Identifier(name=name)):
                    self.names[name] = self.measure(node.measure.qubit)
                case ast.QuantumReset(qubits=ast.IndexedIdentifier() as qubit):
                    self.apply(X if self.measure(qubit) else np.eye(2), [qubit])
                case ast.ClassicalAssignment():
                    self.names[node.lvalue.name] = self.value(node.rvalue)
                case ast.BranchingStatement():
                    self.run(node.if_block if self.value(node.condition) else node.else_block)
                case ast.WhileLoop():
                    while self.value(node.while_condition):
                        self.run(node.block)
                case ast.ForInLoop(set_declaration=span):
                    for i in range(self.value(span.start), self.value(span.end) + 1):
                        self.names[node.identifier.name] = i
                        self.run(node.block)
                case _:
                    passive = ast.Include, ast.ClassicalDeclaration, ast.QuantumReset, ast.QuantumMeasurementStatement
                    assert isinstance(node, passive), node

    @property
    def probs(self):
        return abs(self.state.ravel()) ** 2
