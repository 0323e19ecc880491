"""The `catalyst` stage: StableHLO and `scf` as they are, with Catalyst's quantum dialect in place of ours."""

from __future__ import annotations

import re
import textwrap
from collections.abc import Sequence
from typing import Any

import torch

from bridge import BridgeError, ext, hlo
from bridge.ext import ir
from dialects.quantum.formats.foreign import ForeignOps
from dialects.quantum.ir import validation
from dialects.quantum.ir.calls import angle_names, calls_of, expand
from dialects.quantum.ir.channels import NOISE_OPS
from dialects.quantum.ir.checks import Wire, check_isometry, check_wires
from dialects.quantum.ir.gates import GATES, UNITARY_OPS
from dialects.quantum.ir.records import Call
from dialects.quantum.ir.register import Layout
from dialects.quantum.transforms.elide_clones import elide_clones

DEVICE = (
    '["liblightning_qubit_catalyst.so", "LightningSimulator", '
    "\"{'mcmc': False, 'num_burnin': 0, 'kernel_name': None}\"]"
)
_READOUTS = ("expval", "estimate", "var", "expval_z", "probs", "state", "sample", "counts")
_OBSERVABLES = {"I": "Identity", "X": "PauliX", "Y": "PauliY", "Z": "PauliZ"}
_STRING_OR_REGISTER = re.compile(r'("(?:[^"\\\n]|\\.)*")|!quantum\.register<[^<>]*<f\d+>>')
_BIT = "!quantum.bit"
_MODULE = """\
module @main {{
  func.func public @jit_main({parameters}) -> ({results}) attributes {{llvm.emit_c_interface}} {{
    {assignment}call @circuit({arguments}) : ({inputs}) -> ({results})
    return {returned}
  }}
{circuit}
  func.func @setup() {{
    quantum.init
    return
  }}
  func.func @teardown() {{
    quantum.finalize
    return
  }}
}}
"""


def _refusal(what: str, fix: str) -> BridgeError:
    return BridgeError(f"the catalyst stage cannot express {what}", fix=fix)


def _listed(parts: Sequence[object]) -> str:
    return ", ".join(map(str, parts))


def _number(x: hlo.Operand, dtype: torch.dtype) -> ir.Value:
    return hlo.create_op("tensor.extract", [ext.element_type(dtype)], [hlo.as_tensor(x, dtype)]).result


def _boxed(value: ir.Value) -> hlo.Tensor:
    kind = ir.RankedTensorType.get([], value.type)
    return hlo.Tensor(ir.Operation.create("tensor.from_elements", results=[kind], operands=[value]).result)


def _modifiers(adjoint: bool, count: int, controls: Sequence[str], true: Sequence[str]) -> str:
    """What follows a gate's `count` qubits."""
    if not controls:
        return f"{' adj' * adjoint} : {_listed([_BIT] * count)}"
    lists = f"ctrls({_listed(controls)}) ctrlvals({_listed([*true] * len(controls))})"
    return f"{' adj' * adjoint} {lists} : {_listed([_BIT] * count)} ctrls {_listed([_BIT] * len(controls))}"


def _is_in_runtime(call: Call) -> bool:
    """Whether Catalyst's runtime has the gate. A gate of several angles gets no modifiers there."""
    return bool(GATES[call.name].catalyst) and not (len(call.angles) > 1 and (call.adjoint or call.controls))


def _comes_after(op: ir.Operation, other: ir.Operation) -> bool:
    while op.block != other.block:
        op = op.parent.operation
    return other.is_before_in_block(op)


class _Register:
    """Catalyst's gates act on qubits that are taken out of a register and put back."""

    def __init__(self, ops: ForeignOps, value: ir.Value) -> None:
        self.ops, self.value, self.layout = ops, value, Layout.of_type(value.type)
        self._borrowed: list[tuple[Wire, ir.Value]] = []
        self.hidden = ir.NoneType.get()  # For qubits and observables, whose types only their own ops spell.

    @staticmethod
    def _index(wire: Wire) -> list[ir.Value]:
        return [] if isinstance(wire, int) else [_number(wire, torch.int64)]

    def extract(self, wire: Wire) -> ir.Value:
        def printer(q: str, index: object = wire) -> str:
            return f"quantum.extract {q}[{index}] : !quantum.reg -> {_BIT}"

        return self.ops.build([self.hidden], [self.value, *self._index(wire)], printer)[0]

    def insert(self, wires: Sequence[Wire], qubits: Sequence[ir.Value]) -> None:
        for wire, qubit in zip(wires, qubits, strict=True):

            def printer(q: str, bit: str, index: object = wire) -> str:
                return f"quantum.insert {q}[{index}], {bit} : !quantum.reg, {_BIT}"

            (self.value,) = self.ops.build([self.value.type], [self.value, qubit, *self._index(wire)], printer)

    def apply(self, head: str, given: Sequence[ir.Value], call: Call) -> None:
        """`head` has a `{}` for the names of `given`."""
        wires, count, adjoint = [*call.wires, *call.controls], len(call.wires), call.adjoint
        true = [_number(True, torch.bool)] if call.controls else []
        first, end = len(given), len(given) + len(wires)

        def printer(*names: str) -> str:
            targets, controls = names[first : first + count], names[first + count : end]
            rest = _modifiers(adjoint, count, controls, names[end:])
            return f"{head.format(_listed(names[:first]))} {_listed(targets)}{rest}"

        operands = [*given, *map(self.extract, wires), *true]
        self.insert(wires, self.ops.build([self.hidden] * len(wires), operands, printer))

    def gates(self, calls: Sequence[Call]) -> None:
        for call in expand(calls, _is_in_runtime):
            angles = [_number(angle, torch.float64) for angle in call.angles]
            self.apply(f'quantum.custom "{GATES[call.name].catalyst}"({{}})', angles, call)

    def unitary(self, matrix: hlo.Tensor, wires: Sequence[Wire], controls: Sequence[Wire], adjoint: bool) -> None:
        check_isometry(self.layout, matrix, validation.NOT_UNITARY)
        exact = hlo.convert(hlo.conjugate(hlo.transpose(matrix, [1, 0])) if adjoint else matrix, torch.complex128)
        self.apply(f"quantum.unitary({{}} : {exact.type})", [exact.value], Call("", tuple(wires), (), tuple(controls)))

    def prepare(self, amplitudes: hlo.Tensor, wires: Sequence[Wire]) -> None:
        check_isometry(self.layout, hlo.unsqueeze(amplitudes, 1), validation.NOT_NORMALISED)
        exact, bits = hlo.convert(amplitudes, torch.complex128), _listed([_BIT] * len(wires))
        types = f"({exact.type}, {bits}) -> ({bits})"
        qubits = self.ops.build(
            [self.hidden] * len(wires),
            [exact.value, *map(self.extract, wires)],
            lambda state, *names: f"quantum.set_state({state}) {_listed(names)} : {types}",
        )
        self.insert(wires, qubits)

    def measure(self, wire: Wire, reset: bool, postselect: int | None) -> hlo.Tensor:
        chosen = "" if postselect is None else f" postselect {postselect}"
        bit, qubit = self.ops.build(
            [ext.element_type(torch.bool), self.hidden],
            [self.extract(wire)],
            lambda name: f"quantum.measure {name}{chosen} : i1, {_BIT}",
        )
        self.insert([wire], [qubit])
        if reset:
            measured, branch = self.value, ir.Operation.create("scf.if", [self.value.type], [bit], regions=2)
            for region, is_one in zip(branch.regions, (True, False), strict=True):
                with ir.InsertionPoint(region.blocks.append()):
                    self.value = measured
                    if is_one:
                        self.gates([Call("x", (wire,))])
                    ir.Operation.create("scf.yield", operands=[self.value])
            self.value = branch.result
        return _boxed(bit)

    def borrow(self, wire: Wire) -> ir.Value:
        """A qubit for a readout. `give_back` returns it to the register."""
        self._borrowed.append((wire, self.extract(wire)))
        return self._borrowed[-1][1]

    def give_back(self, readout: ir.Operation) -> None:
        """Insert the borrowed qubits, and let the ops after `readout` use that register."""
        before, source = self.value, ext.producer(self.value)
        if (source.block if source else before.owner) != readout.block:  # A region cannot replace what it only reads.
            return
        later = [use for use in before.uses if _comes_after(use.owner.operation, readout)]
        self.insert([wire for wire, _ in self._borrowed], [qubit for _, qubit in self._borrowed])
        for op, position in [(use.owner, use.operand_number) for use in later]:
            op.operands[position] = self.value

    def _observable(self, head: str, operands: Sequence[ir.Value], tail: str = "") -> ir.Value:
        return self.ops.build([self.hidden], operands, lambda *x: f"{head} {_listed(x)}{tail} : !quantum.obs")[0]

    def _pauli(self, letters: Sequence[tuple[str, ir.Value]]) -> ir.Value:
        acting = [pair for pair in letters if pair[0] != "I"] or letters[:1]
        named = [self._observable("quantum.namedobs", [bit], f"[{_OBSERVABLES[letter]}]") for letter, bit in acting]
        return named[0] if len(named) == 1 else self._observable("quantum.tensor", named)

    def _moment(self, name: str, observable: ir.Value) -> hlo.Tensor:
        kind = ext.element_type(torch.float64)
        return _boxed(self.ops.build([kind], [observable], lambda x: f"quantum.{name} {x} : f64")[0])

    def moment(self, name: str, words: Sequence[str], coefficients: hlo.Tensor | None) -> hlo.Tensor:
        qubits = [self.borrow(wire) for wire in range(self.layout.qubits)]
        terms = [self._pauli(list(zip(word, qubits, strict=True))) for word in words]
        if coefficients is None and len(terms) == 1:
            return self._moment(name, terms[0])
        weights = hlo.full([len(terms)], 1 if coefficients is None else coefficients, torch.float64)
        kind = str(weights.type)
        (total,) = self.ops.build(
            [self.hidden],
            [weights.value, *terms],
            lambda c, *names: f"quantum.hamiltonian({c} : {kind}) {_listed(names)} : !quantum.obs",
        )
        return self._moment(name, total)

    def over_wires(self, name: str, wires: Sequence[Wire] | None, shape: Sequence[int]) -> hlo.Tensor:
        qubits = [self.borrow(wire) for wire in wires or ()]
        if name == "expval_z":
            return hlo.stack([self._moment("expval", self._pauli([("Z", qubit)])) for qubit in qubits])
        basis = self._observable(f"quantum.compbasis {'qubits' if wires else 'qreg'}", qubits or [self.value])
        dtypes = {"state": [torch.complex128], "counts": [torch.float64, torch.int64]}.get(name, [torch.float64])
        types = [hlo.tensor_type(shape, dtype) for dtype in dtypes]
        listed = _listed(types)
        return hlo.Tensor(self.ops.build(types, [basis], lambda x: f"quantum.{name} {x} : {listed}")[-1])


def _rewritten(op: ir.Operation, name: str, ops: ForeignOps) -> list[ir.Value]:
    arguments: dict[str, Any] = ext.arguments_of(op)
    q = _Register(ops, arguments.pop("q").value)
    if name == "barrier":
        return [q.value]
    wires = [arguments["wire"]] if name == "measure" else arguments.get("wires") or ()
    check_wires(q.layout, [*arguments.get("controls", ()), *wires])
    if name in _READOUTS:
        kind = op.result.type
        if "words" in arguments:
            found = q.moment("var" if name == "var" else "expval", arguments["words"], arguments["coefficients"])
        else:
            found = q.over_wires(name, arguments.get("wires"), kind.shape)
        q.give_back(op)
        return [hlo.convert(found, ext.torch_dtype(kind.element_type)).value]
    if name == "measure":
        bit = q.measure(**arguments)
        return [q.value, bit.value]
    if name in ("unitary", "prepare"):
        getattr(q, name)(**arguments)
    else:
        q.gates(
            calls_of(name, arguments | {key: hlo.convert(arguments[key], torch.float64) for key in angle_names(name)})
        )
    return [q.value]


def _holds_register(values: Sequence[ir.Value]) -> bool:
    return any(ext.opaque_kind(value.type) for value in values)


def _require_expressible(op: ir.Operation, alloc: ir.Operation, block: ir.Block) -> None:
    name = op.name.removeprefix("quantum.")
    if name == "alloc":
        if op != alloc or op.block != block:
            raise _refusal("a second register, or an alloc in a loop or a branch", "export one shot on one register")
        if Layout.of_type(op.result.type).batch:
            raise _refusal("a batch of registers", "export one member of the batch")
    elif name == "clone":
        raise _refusal("clone", "use one register, as hardware does")
    elif name == "prepare":
        # Catalyst's op would clear the other wires.
        if ext.producer(op.operands[0]) != alloc or op.block != block:
            raise _refusal("prepare after another op", "prepare once, right after alloc")
    elif name in ("alloc_mixed", "misread", *NOISE_OPS):
        raise _refusal(name, "export the circuit without its noise, on a pure register")
    elif op.name == "bridge.draw":
        raise _refusal("random numbers other than measurements", "draw them outside, and pass them in")
    elif op.name.startswith("scf.") and not _holds_register(op.results):
        if any(_holds_register(inner.results) for inner in ext.walk(op)):
            raise _refusal("a branch or a loop that changes the register and drops it", "return the register too")
    elif not op.name.startswith(("stablehlo.", "tensor.", "scf.", "arith.index_cast", "func.return", "bridge.check")):
        if name not in (*UNITARY_OPS, "barrier", "measure", *_READOUTS):
            raise _refusal(op.name, "give it a rule with @bridge.register_lowering, or compute it outside")
    elif op.name == "stablehlo.custom_call":
        raise _refusal("a custom call", "write that op in torch ops")


def _shots(ops: Sequence[ir.Operation]) -> int:
    readouts = [op for op in ops if op.name.removeprefix("quantum.") in _READOUTS]
    numbers = [ext.arguments_of(op).get("shots") or 0 for op in readouts]
    for op, number in zip(readouts, numbers, strict=True):
        if number != numbers[0]:
            fix = "Catalyst sets the shots for the whole device, so export one program for each number"
            error = _refusal("readouts with different numbers of shots, or some with none", fix)
            raise error.at(ext.source_line(op.location))
    return numbers[0] if numbers else 0


def _assert(op: ir.Operation, ops: ForeignOps) -> None:
    arguments = ext.arguments_of(op)
    message = str(ir.StringAttr.get(arguments["message"].replace("{} ", "", 1)))
    ok = _number(arguments["ok"], torch.bool)
    ops.build([], [ok], lambda name: f'"catalyst.assert"({name}) <{{error = {message}}}> : (i1) -> ()')


def _wrapped(main: ir.Operation, ops: ForeignOps) -> str:
    kind = main.attributes["function_type"].value
    for key in ("arg_attrs", "res_attrs"):
        if key in main.attributes:
            del main.attributes[key]
    main.attributes["sym_name"] = ir.StringAttr.get("circuit")
    main.attributes["quantum.node"] = ir.UnitAttr.get()
    text = ops.substitute(main.get_asm(use_local_scope=True, use_name_loc_as_prefix=True, assume_verified=True))
    text = _STRING_OR_REGISTER.sub(lambda match: match[1] or "!quantum.reg", text)
    arguments, results = [f"%arg{k}" for k in range(len(kind.inputs))], [f"%r{k}" for k in range(len(kind.results))]
    return _MODULE.format(
        parameters=_listed([f"{name}: {own}" for name, own in zip(arguments, kind.inputs, strict=True)]),
        arguments=_listed(arguments),
        inputs=_listed(kind.inputs),
        results=_listed(kind.results),
        assignment=f"{_listed(results)} = " if results else "",
        returned=f"{_listed(results)} : {_listed(kind.results)}" if results else "",
        circuit=textwrap.indent(text.rstrip(), "  "),
    )


def write(module: ir.Operation) -> str:
    elide_clones.rewrite(module)
    main, ops = ext.main_function(module), ForeignOps()
    block, original = main.regions[0].blocks[0], ext.walk(main)
    alloc = next((op for op in original if op.name == "quantum.alloc"), None)
    for op in original:
        with ext.before(op):
            _require_expressible(op, alloc, block)
    assert alloc is not None  # Any other source of a register was refused.
    shots, qubits = _shots(original), Layout.of_type(alloc.result.type).qubits
    last = [r for op in ext.operations(block) for r in op.results if ext.opaque_kind(r.type)][-1]
    with ext.before(ext.operations(block)[-1]):
        ops.build([], [last], lambda q: f"quantum.dealloc {q} : !quantum.reg")
        ops.build([], [], lambda: "quantum.device_release")
    for op in original:
        if op.name.startswith("quantum."):
            with ext.before(op):
                if op.name == "quantum.alloc":
                    ops.build([], [_number(shots, torch.int64)], lambda n: f"quantum.device shots({n}) {DEVICE}")
                    results = ops.build([op.result.type], [], lambda: f"quantum.alloc({qubits}) : !quantum.reg")
                else:
                    results = _rewritten(op, op.name.removeprefix("quantum."), ops)
            ext.replace(op, results)
    for op in ext.walk(main):
        if op.name == "bridge.check":
            with ext.before(op):
                _assert(op, ops)
            op.erase()
    return _wrapped(main, ops)
