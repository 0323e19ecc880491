"""The `qasm` stage. It runs the program with symbols for what is unknown, and writes down what reaches the qubits."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from bridge import BridgeError, ext, hlo
from bridge.ext import ir
from dialects.quantum.formats import qasm_expressions as expressions
from dialects.quantum.formats.qasm_builder import QasmBuilder
from dialects.quantum.formats.qasm_expressions import (
    Expression,
    NotExpressibleError,
    is_known,
    kind_of,
    mapped,
    scalar,
    to_text,
)
from dialects.quantum.ir import arrays, validation
from dialects.quantum.ir.calls import calls_of
from dialects.quantum.ir.channels import NOISE_OPS
from dialects.quantum.ir.gates import NAMED_GATES, UNITARY_OPS
from dialects.quantum.ir.grouping import turns_to_z
from dialects.quantum.ir.records import Call
from dialects.quantum.ir.register import Layout
from dialects.quantum.transforms.elide_clones import elide_clones
from dialects.quantum.transforms.synthesis import require_zero_state, synthesize

MAX_STEPS, MAX_INPUTS = 2_000_000, 100_000
_MAX_EXPRESSION_LENGTH = 4000  # Text doubles wherever a value is used twice, so longer ones go into variables.
_READOUTS = ("expval", "estimate", "var", "expval_z", "probs", "sample", "counts")
_INSTEAD = {
    "state": "return probs, sample, counts or expval",
    "clone": "use one register, as hardware does",
    "alloc_mixed": "export the circuit on a pure register",
    **dict.fromkeys((*NOISE_OPS, "misread"), "export the circuit without its noise"),
}


@dataclasses.dataclass(frozen=True)
class _Readout:
    """Not a value of the QASM program: whoever runs it estimates this from the final measurements."""

    name: str
    description: str


def _is_register(value: ir.Value) -> bool:
    return ext.opaque_kind(value.type) is not None


def _body(op: ir.Operation, region: int = 0) -> ir.Block:
    return op.regions[region].blocks[0]


def _only_fed_by_measuring(value: ir.Value, block: ir.Block) -> bool:
    """Whether `value` is an outcome in `block` that the end of the block takes once."""
    source = ext.producer(value)
    is_outcome = source is not None and source.name == "quantum.measure" and source.block == block
    return is_outcome and list(ext.operations(block)[-1].operands).count(value) == 1


class _Writer:
    def __init__(self, out: QasmBuilder, is_bound: bool) -> None:
        self.out = out
        self.values: dict[ir.Value, Any] = {}
        self.layout: Layout | None = None
        self.bases: dict[int, str] = {}
        """The Pauli letter that the readouts want on each wire."""
        self.has_readout = False
        self.is_bound = is_bound
        self.bits: dict[ir.Value, Expression] = {}
        """Outcomes that go straight into a loop's variable."""
        self.depth = self.steps = 0
        self.is_checked = False
        """Whether every trip of the enclosing loop has been seen to pass its checks."""

    def block(self, block: ir.Block, arguments: Sequence[Any] = ()) -> list[Any]:
        """Write a block's statements, and return what its last op takes."""
        self.values.update(zip(block.arguments, arguments, strict=True))
        *ops, end = ext.operations(block)
        self.steps += len(ops) + 1
        if self.steps > MAX_STEPS:
            raise BridgeError(f"unrolling the program takes over {MAX_STEPS} steps", fix="use shorter loops")
        for op in ops:
            with ext.before(op):
                self.values.update(zip(op.results, self._op(op), strict=True))
        return [self.values[value] for value in end.operands]

    def _region(self, block: ir.Block, arguments: Sequence[Any] = ()) -> list[Any]:
        self.depth += 1
        try:
            return self.block(block, arguments)
        finally:
            self.depth -= 1

    def _op(self, op: ir.Operation) -> Sequence[Any]:
        operands = [self.values[value] for value in op.operands]
        if readout := next((x for x in operands if isinstance(x, _Readout)), None):
            raise NotExpressibleError(f"a computation on the result of {readout.name}", "return that result as it is")
        if op.name.startswith("quantum."):
            return self._quantum(op, op.name.removeprefix("quantum."))
        if op.name in _CONTROL:
            return _CONTROL[op.name](self, op, *operands)
        if not all(
            inner.name.startswith(("stablehlo.", "tensor.", "arith.index_cast")) for inner in (op, *ext.walk(op))
        ):
            what = "random numbers other than measurements" if op.name == "bridge.draw" else op.name
            raise NotExpressibleError(what, "compute that outside, and pass it in")
        if (result := expressions.moved(op, operands)) is not None:
            return [result]
        used = {v: self.values[v] for inner in (op, *ext.walk(op)) for v in inner.operands if v in self.values}
        if all(isinstance(x, np.ndarray) and is_known(x) for x in used.values()):
            return arrays.folded(op, used)
        if op.name == "stablehlo.select":
            return [mapped(lambda *xs: self._select(kind_of(op.result.type), *xs), *operands)]
        return [mapped(lambda x: self._short(x, op.result.type), expressions.computed(op, operands))]

    def _short(self, element: Any, kind: ir.Type) -> Any:
        if len(to_text(element)) <= _MAX_EXPRESSION_LENGTH:
            return element
        self.out.assign(variable := self.out.variable(kind_of(kind)), element)
        return variable

    def _select(self, kind: str, condition: Any, yes: Any, no: Any) -> Expression:
        variable = self.out.variable(kind)
        self.out.branch(condition, *([f"{variable.text} = {to_text(value)};"] for value in (yes, no)))
        return variable

    def _check(self, op: ir.Operation, ok: np.ndarray, value: np.ndarray | None = None) -> Sequence[Any]:
        message = ext.arguments_of(op)["message"]
        if not is_known(ok) and not self.is_checked:
            raise NotExpressibleError(f"the run-time check {message!r}")
        if is_known(ok) and not ok:
            raise BridgeError(message.replace("{}", "" if value is None else to_text(value[()]).strip("()"), 1))
        return []

    def _quantum(self, op: ir.Operation, name: str) -> Sequence[Any]:
        if name == "alloc":
            return self._alloc(op)
        if name not in (*UNITARY_OPS, "prepare", "barrier", "measure", *_READOUTS):
            raise NotExpressibleError(name, _INSTEAD.get(name, "export the forward program"))
        assert self.layout is not None
        arguments = ext.pytree.tree_map_only(hlo.Tensor, self._element, ext.arguments_of(op))
        if name == "measure" or arguments.get("wires") is not None:
            wires = [arguments["wire"]] if name == "measure" else list(arguments["wires"])
            wires += arguments.get("controls", ()) if name != "barrier" else ()
            validation.wires(self.layout, wires)
        if name in _READOUTS:
            return [self._readout(name, arguments)]
        if self.has_readout:
            raise NotExpressibleError(f"{name} after a readout, which would collapse the register", "read out last")
        if name == "measure":
            return [None, self._measure(op, arguments["wire"], arguments["reset"], arguments["postselect"])]
        if name == "barrier":
            self.out.statement(f"barrier {', '.join(map(self.out.qubit, arguments['wires']))};")
        else:
            self.out.gates(calls_of(name, arguments) if name in NAMED_GATES else self._synthesized(op, name, arguments))
        return [None]

    def _synthesized(self, op: ir.Operation, name: str, arguments: dict[str, Any]) -> list[Call]:
        if not is_known(given := self.values[op.operands[1]]):
            raise NotExpressibleError(f"{name} with numbers that are known only at run time")
        if name == "prepare":
            require_zero_state(op)
        return synthesize(name, given.astype(complex) if given.dtype == object else given, arguments, is_exact=True)

    def _element(self, x: hlo.Tensor) -> Any:
        values = self.values[x.value]
        return (
            expressions.cast(values, expressions.BOOL, expressions.FLOAT) if x.dtype is torch.bool else values
        ).tolist()

    def _alloc(self, op: ir.Operation) -> Sequence[Any]:
        if self.layout is not None or self.depth:
            raise NotExpressibleError(
                "a second register, or an alloc in a loop or a branch", "export one shot on one register"
            )
        self.layout = Layout.of_type(op.result.type)
        if self.layout.batch:
            raise NotExpressibleError("a batch of registers", "export one member of the batch")
        self.out.allocate(self.layout.qubits)
        return [None]

    def _measure(self, op: ir.Operation, wire: Any, reset: bool, postselect: int | None) -> np.ndarray:
        if postselect is not None:
            raise NotExpressibleError("postselect", "return the outcome, and discard the shots that you do not want")
        bit = self.bits.get(op.results[1]) or self.out.variable("bit")
        self.out.measure(wire, bit.text)
        if reset:
            self.out.statement(f"reset {self.out.qubit(wire)};")
        return scalar(bit)

    def _readout(self, name: str, arguments: dict[str, Any]) -> _Readout:
        assert self.layout is not None
        if words := arguments.get("words"):
            wanted = [(wire, letter) for word in words for wire, letter in enumerate(word) if letter != "I"]
            weights = [f"{to_text(c)} * " for c in arguments["coefficients"] or ()] or [""] * len(words)
            subject = " + ".join(map(str.__add__, weights, words))
        else:
            wires = arguments["wires"] or range(self.layout.qubits)
            wanted, subject = [(wire, "Z") for wire in wires], f"wires {', '.join(map(to_text, wires))}"
        if self.depth or any(isinstance(wire, Expression) for wire, _ in wanted):
            raise NotExpressibleError(
                f"{name} inside a loop or a branch, or on a run-time wire", "read fixed wires at the end"
            )
        for wire, letter in wanted:
            if self.bases.setdefault(wire, letter) != letter:
                cause = f"{name} that reads wire {wire} as both {self.bases[wire]} and {letter}"
                raise NotExpressibleError(
                    cause, "export one program for each group of words, as qu.group_terms gives them"
                )
        self.has_readout = True
        shots = f", {arguments['shots']} shots" if arguments.get("shots") else ""
        return _Readout(name, f"{name.replace('estimate', 'expval')} of {subject}{shots}")

    def finish(self, results: Sequence[Any]) -> str:
        if self.bases:
            assert self.layout is not None
            bits = self.out.readout_bits(self.layout.qubits)
            for wire, letter in sorted(self.bases.items()):
                self.out.gates(turns_to_z(letter, wire))
                self.out.measure(wire, f"{bits}[{wire}]")
        comments = []
        for position, result in enumerate(results):
            if not isinstance(result, _Readout):
                shown = (x.text if isinstance(x, Expression) else str(x) for x in result.flat)
                result = _Readout("", ", ".join(shown))
            comments.append(f"result {position}: {result.description}")
        return self.out.finish(comments)

    def _variables(self, value: ir.Value) -> Any:
        """An array of new variables; None for a register."""
        if _is_register(value):
            return None
        kind = "bit" if kind_of(value.type) == expressions.BOOL else kind_of(value.type)
        return mapped(lambda _: self.out.variable(kind), np.empty(value.type.shape))

    def _assign(self, variables: Sequence[Any], values: Sequence[Any], types: Sequence[ir.Type]) -> None:
        """All at once: a value may mention a variable that comes before it."""
        pairs = [
            (variable, value, kind)
            for group, given, kind in zip(variables, values, types, strict=True)
            if group is not None
            for variable, value in zip(group.flat, given.flat, strict=True)
            if variable != value
        ]
        for position, (variable, value, kind) in enumerate(pairs):
            if any(earlier.text in to_text(value) for earlier, _, _ in pairs[:position]):
                self.out.assign(spare := self.out.variable(kind_of(kind)), value)
                pairs[position] = variable, spare, kind
        for variable, value, _ in pairs:
            self.out.assign(variable, value)

    def _if(self, op: ir.Operation, condition: np.ndarray) -> Sequence[Any]:
        sides = [region.blocks[0] if len(region.blocks) else None for region in op.regions]
        if is_known(condition):
            taken = sides[0 if condition else 1]
            return [] if taken is None else self.block(taken)
        results, texts = [self._variables(result) for result in op.results], []
        for side in sides:
            with self.out.nested() as lines:
                if side is not None:
                    self._assign(results, self._carried(self._region(side)), op.results.types)
            texts.append(lines)
        self.out.branch(condition[()], *texts)
        return results

    def _switch(self, op: ir.Operation, index: np.ndarray) -> Sequence[Any]:
        if not is_known(index):
            raise NotExpressibleError("a switch on an index that is known only at run time", "use bridge.cond")
        cases = list(op.attributes["cases"])
        return self.block(_body(op, 1 + cases.index(index) if index in cases else 0))

    @staticmethod
    def _carried(values: list[Any]) -> list[Any]:
        if any(isinstance(value, _Readout) for value in values):
            raise NotExpressibleError(
                "the result of a readout inside a loop or a branch", "return that result as it is"
            )
        return values

    def _unrolled(self, op: ir.Operation, trips: range, carry: Sequence[Any]) -> Sequence[Any]:
        for i in trips:
            carry = self.block(_body(op), [scalar(i), *carry])
        return carry

    def _for(self, op: ir.Operation, *operands: Any) -> Sequence[Any]:
        bounds, carry = operands[:3], operands[3:]
        if not all(map(is_known, bounds)):
            return self._rolled(op, bounds, carry)
        trips, counts = range(*map(int, bounds)), bool(ext.users(_body(op).arguments[0]))
        if len(trips) < 2 or not all(map(_is_register, op.results)) or (counts and self.is_bound):
            return self._unrolled(op, trips, carry)
        mark, was_checked, readouts = self.out.mark(), self.is_checked, (self.layout, self.has_readout)
        if counts:  # QASM has no checks, so make them here, for every trip.
            unrolled = self._unrolled(op, trips, carry)
            if readouts != (self.layout, self.has_readout):
                return unrolled
            self.out.rewind(mark)
            self.is_checked = True
        try:
            return self._rolled(op, bounds, carry)
        except NotExpressibleError:
            self.out.rewind(mark)
        finally:
            self.is_checked = was_checked
        return self._unrolled(op, trips, carry)

    def _rolled(self, op: ir.Operation, bounds: Sequence[np.ndarray], carry: Sequence[Any]) -> Sequence[Any]:
        start, stop, step = (bound[()] for bound in bounds)
        last = f"{stop.text} - 1" if isinstance(stop, Expression) else to_text(stop - 1)
        span = f"{to_text(start)}:{'' if step == 1 else to_text(step) + ':'}{last}"
        variables, counter = [self._variables(result) for result in op.results], self.out.name(f"i{self.depth or ''}")
        self._assign(variables, carry, op.results.types)
        with self.out.nested() as lines:
            following = self._region(_body(op), [scalar(Expression(counter)), *variables])
            self._assign(variables, self._carried(following), op.results.types)
        self.out.release(counter)
        self.out.loop(f"for int {counter} in [{span}]", lines)
        return variables

    def _while(self, op: ir.Operation, *carry: Any) -> Sequence[Any]:
        test, body = _body(op), _body(op, 1)
        ends = list(ext.operations(body)[-1].operands)
        # The loop may overwrite an outcome that nothing outside it can see.
        is_own = [len(ext.users(v)) == 1 and _only_measured_here(v, op) for v in op.operands]
        while True:
            going, *passed = self.block(test, carry)
            if not is_known(going):
                break
            if not going:
                return passed
            carry, is_own = tuple(self.block(body, passed)), [_only_fed_by_measuring(v, body) for v in ends]
        # Qiskit reads no assignments, so where it can the body measures straight into the loop's own bit.
        is_forwarding = list(ext.operations(test)[-1].operands)[1:] == list(test.arguments)
        direct = [
            is_forwarding and is_own[k] and _only_fed_by_measuring(end, body) and not ext.users(body.arguments[k])
            for k, end in enumerate(ends)
        ]
        types = [value.type for value in ends]
        variables = [x if keep else self._variables(v) for x, v, keep in zip(carry, ends, direct, strict=True)]
        self._assign(variables, carry, types)
        with self.out.nested() as in_test:
            going, *passed = self._region(test, variables)
        if in_test:
            raise NotExpressibleError(
                "a loop whose test measures or branches", "do that in the body, and carry the outcome"
            )
        outer = self.bits
        self.bits = outer | {end: x[()] for end, x, keep in zip(ends, variables, direct, strict=True) if keep}
        try:
            with self.out.nested() as lines:
                self._assign(variables, self._carried(self._region(body, passed)), types)
        finally:
            self.bits = outer
        self.out.loop(f"while ({to_text(going[()])})", lines)
        return passed


def _only_measured_here(value: ir.Value, loop: ir.Operation) -> bool:
    source = ext.producer(value)
    return source is not None and source.name == "quantum.measure" and source.block == loop.block


_CONTROL: dict[str, Callable[..., Sequence[Any]]] = {
    "scf.if": _Writer._if,
    "scf.index_switch": _Writer._switch,
    "scf.for": _Writer._for,
    "scf.while": _Writer._while,
    "bridge.check": _Writer._check,
}


def _inputs(out: QasmBuilder, argument: ir.Value) -> np.ndarray:
    """One input for each element, since few readers take arrays."""
    name = argument.location.name_str if isinstance(argument.location, ir.NameLoc) else "arg"
    names = np.empty(argument.type.shape, dtype=object)
    for index in np.ndindex(names.shape):
        names[index] = out.declare(f"input {kind_of(argument.type)}", "_".join([name, *map(str, index)]))
    return names


def write(module: ir.Operation, out: QasmBuilder | None = None) -> str:
    elide_clones.rewrite(module)
    block = _body(ext.main_function(module))
    if sum(math.prod(argument.type.shape) for argument in block.arguments) > MAX_INPUTS:
        raise BridgeError(f"the program has over {MAX_INPUTS} numbers as inputs", fix=expressions.BIND)
    writer = _Writer(out or QasmBuilder(), is_bound=not len(block.arguments))
    return writer.finish(writer.block(block, [_inputs(writer.out, argument) for argument in block.arguments]))
