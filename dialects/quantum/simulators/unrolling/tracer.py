"""Running IR while it is compiled, to list the events of one register. It changes nothing in the IR.

A classical value is an array if it is known, and else `Elements`.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from bridge import BridgeError, ext, hlo
from bridge.ext import ir
from dialects.quantum.ir import arrays, validation
from dialects.quantum.ir.calls import angle_names
from dialects.quantum.ir.channels import CHANNELS, NOISE_OPS, groups_of
from dialects.quantum.ir.circuits import kraus_word
from dialects.quantum.ir.draws import pauli_mixture
from dialects.quantum.ir.gates import NAMED_GATES
from dialects.quantum.ir.register import Layout
from dialects.quantum.ir.tables import Placed, Source, Table
from dialects.quantum.simulators.plans import Obstacle
from dialects.quantum.simulators.unrolling.elements import Computation, Elements, Pool, Varies, is_vectorized
from dialects.quantum.transforms.synthesis import synthesize

MAX_FOLLOWED_ELEMENTS = 1 << 16
"""An element is followed back through the ops that moved it as far as their tensors are no larger."""
MAX_SYNTHESIZED_WIRES = 2
Tests = tuple[tuple[int, bool], ...]
"""The branches around an event: each one's element, and the value that it has there."""
_HANDLERS = {"scf.for": "_for", "scf.if": "_if", "bridge.check": "check", "bridge.draw": "_draw"}
WHOLE_STATE = "its whole state is read, or saved for a gradient"


class Gate(NamedTuple):
    """Or a channel on a mixed register. Each angle is a float, an array, `Elements` or a value of the IR."""

    placed: Placed
    angles: Sequence[Any]
    tests: Tests = ()


class Measurement(NamedTuple):
    wire: int
    reset: bool
    draw: int
    """Which of a shot's draws it takes."""


class PauliError(NamedTuple):
    """One of `words` on a pure register. `chances` has one for each, or is the probability of the channel `name`."""

    name: str
    words: Sequence[str]
    chances: Any
    wires: Sequence[int]
    draw: int


class Readout(NamedTuple):
    op: ir.Operation
    arguments: dict[str, Any]


class Misread(NamedTuple):
    bits: Elements
    probability: Elements
    draw: int


class Draw(NamedTuple):
    draw: int


class Check(NamedTuple):
    op: ir.Operation
    operands: Sequence[Elements]
    tests: Tests


class Token:
    """A register's value. Only the latest may be used."""


def synthesized(matrix: np.ndarray | None, given: dict[str, Any]) -> list[Gate]:
    """A `unitary` as gates."""
    if matrix is None or len(given["wires"]) > MAX_SYNTHESIZED_WIRES:
        raise Obstacle(f"a unitary is no constant on at most {MAX_SYNTHESIZED_WIRES} wires")
    try:
        calls = synthesize("unitary", matrix, given, is_exact=False)
    except BridgeError as error:
        raise Obstacle(error.cause) from None
    return [Gate(Placed(x.name, None, x.wires, x.controls, x.adjoint), x.angles) for x in calls]


def channel_gates(name: str, parameter: Any, wires: Sequence[int]) -> list[Gate]:
    """A channel on a mixed register. Kraus matrices must be an array."""
    if name in CHANNELS:
        return [Gate(Placed(name, None, tuple(group), (), False), [parameter]) for group in groups_of(name, wires)]
    if not isinstance(parameter, np.ndarray) or parameter.ndim != 3:
        raise Obstacle("the matrices of kraus are no constants")
    exact = parameter.astype(complex)
    if not abs(np.einsum("kij,kil->jl", exact.conj(), exact) - np.eye(exact.shape[-1])).max() <= validation.tolerance():
        raise Obstacle(validation.NOT_A_CHANNEL)
    return [Gate(Placed(name, kraus_word(exact), tuple(wires), (), False), [])]


def table_gates(given: dict[str, Any], shared: Any, batched: Any) -> list[Gate]:
    """The gates of a `quantum.gates`. `shared` and `batched` give the angle at a position of those operands."""
    table = Table.parse(given["table"])
    placed = [gate.modified(given["controls"], given["adjoint"]) for gate in table.gates]
    readers = {Source.NUMBERS: table.numbers.tolist().__getitem__, Source.SHARED: shared, Source.BATCHED: batched}
    angles = (readers[source](k) for source, k in zip(table.sources.tolist(), table.positions.tolist(), strict=True))
    counts = zip(table.order.tolist(), table.angle_counts.tolist(), strict=True)
    gates = [Gate(placed[k], list(itertools.islice(angles, count))) for k, count in counts]
    return gates[::-1] if given["adjoint"] else gates


def checked_wires(layout: Layout, given: dict[str, Any], name: str) -> None:
    """Leave a wire that is wrong to the dense method, whose run raises the error."""
    wires = [given["wire"]] if "wire" in given else [*given.get("controls", ()), *(given.get("wires") or ())]
    if not all(type(wire) is int for wire in wires):
        raise Obstacle(f"a wire of {name} is known only at run time")
    groups = groups_of(name, wires) if name in NOISE_OPS else [wires[:0] if name == "barrier" else wires]
    if not all(0 <= wire < layout.qubits for wire in wires) or any(len(set(x)) < len(x) for x in groups):
        raise Obstacle(f"a wire of {name} is out of range or repeated")


class Tracer:
    def __init__(self, max_steps: float) -> None:
        self.pool, self.events, self.draws = Pool(), list[Any](), 0
        self.values: dict[ir.Value, Any] = {}
        self.start: ir.Operation | None = None
        """The `alloc`, or the `clone` of an outer register."""
        self.token: Token | None = None
        self.tests: Tests = ()
        self._known: dict[ir.Value, Any] = {}
        self._arguments: dict[ir.Operation, dict[str, Any]] = {}
        self._computed: dict[ir.Operation, tuple[list[Any], Sequence[Any]]] = {}
        self._max_steps, self._steps = max_steps, 0

    @property
    def layout(self) -> Layout:
        assert self.start is not None
        return self._layout

    def value(self, value: Any) -> Any:
        """What a value of the IR holds. Anything else comes back as it is."""
        if not isinstance(value, ir.Value):
            return value
        if value not in self.values:
            self.values[value] = self._outer(value)
        return self.values[value]

    def _outer(self, value: ir.Value) -> Any:
        if ext.opaque_kind(value.type):
            return Token()
        if (known := arrays.known_value(value, self._known)) is not None:
            return known
        op = ext.producer(value)
        if op and op.name.partition(".")[2] in arrays.MOVING and all(map(_is_small, op.operands)):
            result = next(iter(self._moved(op, list(map(self.value, op.operands))) or ()), None)
            if result is not None:
                return result
        if not isinstance(value.type, ir.RankedTensorType) or not value.type.has_static_shape:
            raise Obstacle("a count or a condition is known only at run time")
        return self.pool.add(value.type.shape, hlo.Tensor(value).dtype, Varies.NEVER, value)

    def elements(self, given: Any, value: ir.Value) -> Elements:
        """`given`, the content of `value`, as elements even if it is known."""
        if isinstance(given, Elements):
            return given
        if not isinstance(given, np.ndarray):
            raise Obstacle("a shot reads its own number, or the results of other shots")
        return self.pool.add(
            given.shape, ext.torch_dtype(getattr(value.type, "element_type", value.type)), Varies.NEVER, given
        )

    def block(self, block: ir.Block, arguments: Sequence[Any] = ()) -> list[Any]:
        self.values.update(zip(block.arguments, arguments, strict=True))
        *ops, end = ext.operations(block)
        self._spend(len(ops) + 1)
        for op in ops:
            self.run(op)
        return list(map(self.value, end.operands))

    def _spend(self, steps: int, ahead: int = 0) -> None:
        self._steps += steps
        if self._steps + ahead > self._max_steps:
            raise Obstacle(f"its loops unroll to more than {self._max_steps:,} ops")

    def run(self, op: ir.Operation) -> None:
        dialect, _, name = op.name.partition(".")
        handler = self._quantum if dialect == "quantum" else getattr(self, _HANDLERS.get(op.name, "classical"))
        self.values.update(zip(op.results, handler(op, name), strict=True))

    def _moved(self, op: ir.Operation, operands: Sequence[Any]) -> list[Elements] | None:
        steering = arrays.steering(op, range(len(operands)))
        if not all(isinstance(operands[k], np.ndarray) for k in steering):
            return None
        given = [x if k in steering else self.elements(x, op.operands[k]).numbers for k, x in enumerate(operands)]
        numbers = arrays.moved(op, given)
        varies = max((x.varies for x in operands if isinstance(x, Elements)), default=Varies.NEVER)
        return None if numbers is None else [Elements(numbers, varies and self.pool.varies(numbers))]

    def classical(self, op: ir.Operation, name: str) -> Sequence[Any]:
        if not op.name.startswith(("stablehlo.", "chlo.", "tensor.", "arith.index_cast")) or name in arrays.OPAQUE:
            raise Obstacle("a loop goes on until a condition fails" if name == "while" else f"it meets {op.name}")
        used = arrays.free_values(op)
        given = list(map(self.value, used))
        before, results = self._computed.get(op, (None, ()))
        if before is None or not all(a is b for a, b in zip(before, given, strict=True)):
            results = self._compute(op, name, used, given)
            self._computed[op] = given, results
        return results

    def _compute(self, op: ir.Operation, name: str, used: list[ir.Value], given: list[Any]) -> Sequence[Any]:
        if all(isinstance(x, np.ndarray) for x in given) and arrays.is_foldable(op):
            return arrays.folded(op, dict(zip(used, given, strict=True)))
        if name in arrays.MOVING and (moved := self._moved(op, list(map(self.value, op.operands)))):
            return moved
        operands = list(map(self.elements, given, used))
        varies = max((x.varies for x in operands), default=Varies.NEVER)
        if (varies and not is_vectorized(op)) or not all(map(_is_small, op.results)):
            raise Obstacle(f"{op.name} cannot run for all shots at once")
        tensors = map(hlo.Tensor, op.results)
        return [
            self.pool.add(x.type.shape, x.dtype, varies, Computation(op, operands, k)) for k, x in enumerate(tensors)
        ]

    def _for(self, op: ir.Operation, name: str) -> Sequence[Any]:
        bounds, carry = [self.value(x) for x in list(op.operands)[:3]], [self.value(x) for x in list(op.operands)[3:]]
        if not all(isinstance(bound, np.ndarray) for bound in bounds):
            raise Obstacle("the count of a loop is known only at run time")
        for done, i in enumerate(trips := range(*map(int, bounds)), 1):
            before = self._steps
            carry = self.block(op.regions[0].blocks[0], [np.array(i), *carry])
            self._spend(0, (self._steps - before) * (len(trips) - done))
        return carry

    def _if(self, op: ir.Operation, name: str) -> Sequence[Any]:
        test, arms = self.value(op.operands[0]), [next(iter(region.blocks), None) for region in op.regions]
        if isinstance(test, np.ndarray):
            return [] if (taken := arms[not test]) is None else self.block(taken)
        number, outer, start, sides = self.elements(test, op.operands[0]).numbers.item(), self.tests, self.token, []
        for arm, wanted in zip(arms, (True, False), strict=True):
            self.tests, self.token = (*outer, (number, wanted)), start
            sides.append(([] if arm is None else self.block(arm), self.token))
        (yes, after_yes), (no, after_no) = sides
        self.tests, self.token = outer, start if after_yes is after_no else Token()

        def merged(a: Any, b: Any, result: ir.Value) -> Any:
            if isinstance(a, Token):
                return self.token if a is after_yes and b is after_no else Token()
            operands = [test, self.elements(a, result), self.elements(b, result)]
            tensor, varies = hlo.Tensor(result), max(x.varies for x in operands)
            return self.pool.add(tensor.type.shape, tensor.dtype, varies, Computation(None, operands))

        return list(map(merged, yes, no, op.results))

    def check(self, op: ir.Operation, name: str) -> Sequence[Any]:
        given = list(map(self.value, op.operands))
        if not (isinstance(given[0], np.ndarray) and given[0]):
            self.events.append(Check(op, list(map(self.elements, given, op.operands)), self.tests))
        return []

    def _next_draw(self, name: str) -> int:
        if self.tests:
            raise Obstacle(f"{name} is inside a branch")
        self.draws += 1
        return self.draws - 1

    def _draw(self, op: ir.Operation, name: str) -> Sequence[Any]:
        return [self.pool.add((), torch.int64, Varies.FREELY, Draw(self._next_draw("a random draw")))]

    def arguments(self, op: ir.Operation, name: str) -> dict[str, Any]:
        """Its arguments, with ints for wires. Values from outside are looked into only later, if a method applies."""
        if op not in self._arguments:
            self._arguments[op] = ext.arguments_of(op)
        given = {
            key: self.values.get(x.value, x.value) if isinstance(x, hlo.Tensor) else x
            for key, x in self._arguments[op].items()
        }
        for key in given.keys() & {"wires", "controls"}:
            given[key] = given[key] and [self._wire(wire) for wire in given[key]]
        given |= {"wire": self._wire(given["wire"])} if "wire" in given else {}
        checked_wires(self.layout, given, name) if "q" in given else None
        return given

    def _wire(self, wire: Any) -> Any:
        found = self.value(wire.value if isinstance(wire, hlo.Tensor) else wire)
        return int(found) if isinstance(found, np.ndarray) else found

    def _quantum(self, op: ir.Operation, name: str) -> Sequence[Any]:
        if name == "misread":
            bits, probability = (self.elements(self.value(x), x) for x in op.operands)
            origin = Misread(bits, probability, self._next_draw("a readout error"))
            return [self.pool.add(bits.numbers.shape, torch.bool, Varies.FREELY, origin)]
        if self.start is None and name in ("alloc", "alloc_mixed", "clone") and not self.tests:
            self.start, self.token, self._layout = op, Token(), Layout.of_type(op.result.type)
            return [self.token]
        if name in ("state", "entries"):
            raise Obstacle(WHOLE_STATE)
        if not len(op.operands) or self.value(op.operands[0]) is not self.token:
            raise Obstacle("it meets another register, or a clone")
        given = self.arguments(op, name)
        if name in ("clone", "barrier"):
            return [self.token]
        if name in ("expval", "expval_z", "probs") and not (given["shots"] or self.tests):
            self.events.append(readout := Readout(op, given))
            return [self.pool.add(op.result.type.shape, hlo.Tensor(op.result).dtype, Varies.WITH_OUTCOMES, readout)]
        self.token = Token()
        if name == "measure" and given["postselect"] is None:
            self.events.append(
                measurement := Measurement(given["wire"], given["reset"], self._next_draw("a measurement"))
            )
            return [self.token, self.pool.add((), torch.bool, Varies.WITH_OUTCOMES, measurement)]
        if name in NOISE_OPS:
            if any(op.results[1].uses):
                raise Obstacle(f"the terms that {name} draws are saved for a gradient")
            self.events += self._noise(
                name, self.value(given.get("probability", given.get("matrices"))), given["wires"]
            )
            return [self.token, None]
        gates = self._gates(name, given)
        self.events += [gate._replace(tests=self.tests) for gate in gates] if self.tests else gates
        return [self.token]

    def _noise(self, name: str, parameter: Any, wires: Sequence[int]) -> list[Any]:
        if self.layout.is_mixed:
            return [gate._replace(tests=self.tests) for gate in channel_gates(name, parameter, wires)]
        if name in CHANNELS:
            words = CHANNELS[name].words
        else:
            words, parameter = pauli_mixture(parameter if isinstance(parameter, np.ndarray) else None) or ((), None)
        if not words:
            raise Obstacle(f"{name} is no mixture of Pauli errors")
        return [PauliError(name, words, parameter, group, self._next_draw(name)) for group in groups_of(name, wires)]

    def _gates(self, name: str, given: dict[str, Any]) -> list[Gate]:
        if name in NAMED_GATES:
            placed = Placed(name, given.get("word"), tuple(given["wires"]), tuple(given["controls"]), given["adjoint"])
            return [Gate(placed, [given[key] for key in angle_names(name)])]
        if name == "gates":
            return table_gates(given, *(_reader(self.value(given[key])) for key in ("shared", "batched")))
        if name == "unitary":
            matrix = self.value(given["matrix"])
            return synthesized(matrix if isinstance(matrix, np.ndarray) else None, given)
        raise Obstacle(
            f"it has {'a postselection' if name == 'measure' else name}{' with shots' * bool(given.get('shots'))}"
        )


def _reader(operand: Any) -> Any:
    if isinstance(operand, np.ndarray):
        return lambda k: operand[k, ...]
    return lambda k: Elements(operand.numbers[k, ...], operand.varies)


def _is_small(value: ir.Value) -> bool:
    shape = getattr(value.type, "shape", ())
    return min(shape, default=0) >= 0 and math.prod(shape) <= MAX_FOLLOWED_ELEMENTS
