"""Replacing the dialect's ops by calls to a device, one for each run of gates."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch

from bridge import BridgeError, ext, hlo
from bridge.ext import ir
from dialects.quantum.devices import driver
from dialects.quantum.ir.arrays import known_value
from dialects.quantum.ir.channels import CHANNELS, NOISE_OPS, groups_of
from dialects.quantum.ir.checks import check_wires
from dialects.quantum.ir.draws import drawn_term, misread, pauli_mixture, term_weights
from dialects.quantum.ir.gates import GATES
from dialects.quantum.ir.grouping import turns_to_z
from dialects.quantum.ir.records import Call, on
from dialects.quantum.ir.register import REGISTER, Layout
from dialects.quantum.ir.runs import GateOp, gate_runs
from dialects.quantum.transforms.decompose import decompose_into, decomposed
from dialects.quantum.transforms.elide_clones import elide_clones

_INSTEAD = {
    "state": 'read expval, probs or sample; for gradients, compile with gradient="parameter-shift"',
    "clone": "use one register, as hardware does",
    "var": "compute it from expval",
    "alloc_mixed": "use a pure register, on which Pauli channels are drawn for each run",
    **dict.fromkeys(NOISE_OPS, "use Pauli channels, such as depolarize, or the cpu target"),
}


def _handle_type() -> ir.Type:
    return hlo.tensor_type((), torch.int64)


def _vector(values: Sequence[Any], dtype: torch.dtype) -> hlo.Tensor:
    if not any(isinstance(value, hlo.Tensor) for value in values):
        return hlo.constant(list(values), dtype)
    return hlo.stack([hlo.as_tensor(value, dtype) for value in values])


class _Lowering:
    def __init__(self, device: Any) -> None:
        self.device, self.key = device, driver.link(device)

    def refusal(self, what: str, fix: str) -> BridgeError:
        return BridgeError(f"the device {type(self.device).__name__} cannot run {what}", fix=fix)

    def _require(self, method: str, name: str) -> None:
        if not self.device.offers(method):
            raise self.refusal(name, f"use another readout, or give the device a method {method}")

    def run(self, gates: Sequence[GateOp]) -> None:
        """Replace a run of gates by one call."""
        first, last = gates[0].op, gates[-1].op
        with ext.before(last):
            (handle,) = ext.build_op(
                driver.apply,
                [_handle_type()],
                hlo.Tensor(ext.cast(first.operands[0], _handle_type())),
                _vector([wire for gate in gates for wire in gate.wires], torch.int64),
                _vector([gate.arguments[key] for gate in gates for key in GATES[gate.name].angles], torch.float64),
                self.key,
                " ".join(gate.name for gate in gates),
            )
            last.result.replace_all_uses_with(ext.cast(handle.value, last.result.type))
        for gate in reversed(gates):
            gate.op.erase()

    def other(self, op: ir.Operation, name: str) -> list[ir.Value]:
        arguments = ext.arguments_of(op)
        if name == "alloc":
            layout = Layout.of_type(op.result.type)
            (handle,) = ext.build_op(driver.allocate, [_handle_type()], ext.random_bits(()), self.key, layout.qubits)
            return [ext.cast(handle.value, op.result.type)]
        if name == "misread":
            return [misread(**arguments, uniform=ext.random_uniform(arguments["bits"].shape)).value]
        if name == "barrier":
            return [op.operands[0]]
        if name in NOISE_OPS and (mixture := self._mixture(name, arguments)):
            return self._errors(name, arguments, *mixture)
        if name not in ("measure", "expval", "estimate", "expval_z", "probs", "sample", "counts"):
            raise self.refusal(name, _INSTEAD.get(name, _INSTEAD["state"]))
        q, layout = arguments["q"], Layout.of_type(arguments["q"].type)
        handle = hlo.Tensor(ext.cast(q.value, _handle_type()))
        wires = [arguments["wire"]] if name == "measure" else arguments.get("wires") or range(layout.qubits)
        check_wires(layout, wires)
        if name == "measure":
            handle, bit = self._measure(handle, arguments)
            return [ext.cast(handle.value, q.type), bit.value]
        if "words" in arguments:
            found = self._expval(handle, arguments)
        else:
            found = self._over_wires(name, handle, _vector(wires, torch.int64), arguments["shots"])
        return [hlo.convert(found, ext.torch_dtype(op.result.type.element_type)).value]

    def _mixture(self, name: str, arguments: dict[str, Any]) -> tuple[Sequence[str], hlo.Tensor] | None:
        if name in CHANNELS:
            words = CHANNELS[name].words
            return (words, term_weights(name, arguments["probability"])) if words else None
        found = pauli_mixture(known_value(arguments["matrices"].value))
        return found and (found[0], hlo.constant(found[1][None]))

    def _require_gates(self, calls: Iterable[Call], title: str) -> None:
        for call in calls:
            decomposed(call, frozenset(self.device.gates), title)

    def _errors(self, name: str, arguments: dict[str, Any], words: Sequence[str], chances: Any) -> list[ir.Value]:
        q, terms = arguments["q"], []
        handle = hlo.Tensor(ext.cast(q.value, _handle_type()))
        self._require_gates((on(letter.lower(), 0) for letter in set("".join(words)) - {"I"}), f"an error of {name}")
        for group in groups_of(name, arguments["wires"]):
            check_wires(Layout.of_type(q.type), group)
            terms.append(drawn_term(chances, ext.random_uniform([1])))
            given = handle, _vector(group, torch.int64), terms[-1], self.key, " ".join(words)
            (handle,) = ext.build_op(driver.error, [_handle_type()], *given)
        return [ext.cast(handle.value, q.type), hlo.concatenate(terms).value]

    def _measure(self, handle: hlo.Tensor, arguments: dict[str, Any]) -> list[hlo.Tensor]:
        if arguments["postselect"] is not None:
            raise self.refusal("postselect", "return the outcome, and discard the runs that you do not want")
        if arguments["reset"]:
            self._require_gates([on("x", 0)], "the X of a reset")
        types, wire = [handle.type, hlo.tensor_type((), torch.bool)], hlo.as_tensor(arguments["wire"], torch.int64)
        return ext.build_op(driver.measure, types, handle, wire, self.key, arguments["reset"])

    def _expval(self, handle: hlo.Tensor, arguments: dict[str, Any]) -> hlo.Tensor:
        words, weights, shots = arguments["words"], arguments["coefficients"], arguments["shots"]
        given = [hlo.tensor_type([len(words)], torch.float64)], handle, self.key, " ".join(words)
        if shots is None:
            self._require("expval", "expval")
            (terms,) = ext.build_op(driver.expval, *given)
        else:
            self._require("sample", "expval with shots")
            self._require_gates((call for x in set("".join(words)) for call in turns_to_z(x, 0)), "a change of basis")
            (terms,) = ext.build_op(driver.estimate, *given, shots)
        return hlo.reduce("add", terms if weights is None else terms * hlo.convert(weights, torch.float64), [0])

    def _over_wires(self, name: str, handle: hlo.Tensor, wires: hlo.Tensor, shots: int | None) -> hlo.Tensor:
        count = wires.type.shape[0]
        if shots is None:
            self._require(name.removesuffix("_z"), name)
            kind = hlo.tensor_type([2**count if name == "probs" else count], torch.float64)
            return ext.build_op(getattr(driver, name), [kind], handle, wires, self.key)[0]
        self._require("sample", name)
        (bits,) = ext.build_op(
            driver.sample, [hlo.tensor_type([shots, count], torch.int64)], handle, wires, self.key, shots
        )
        if name == "sample":
            return bits
        if name == "expval_z":
            return 1 - 2 * hlo.reduce("add", hlo.convert(bits, torch.float64), [0]) / shots
        outcomes = hlo.reduce("add", bits << (count - 1 - hlo.iota([shots, count], 1)), [1])
        counts = hlo.scatter(hlo.full([2**count], 0, torch.int64), [outcomes], hlo.constant(1), lambda a, b: a + b)
        return counts if name == "counts" else hlo.convert(counts, torch.float64) / shots


def refuse_forced_method() -> None:
    if (method := ext.method_request().method) != "auto":
        raise BridgeError(f"a device has no method {method}", fix="leave the method out, or use the cpu target")


def lower(module: ir.Operation, device: Any, obstacles: Mapping[ir.Operation, str] | None = None) -> None:
    """Replace the dialect's ops by calls to `device`, a `Device`. `obstacles` kept registers from a quicker way."""
    refuse_forced_method()
    lowering = _Lowering(device)
    for op in ext.walk(module):
        if op.name == "quantum.alloc":
            layout, where = Layout.of_type(op.result.type), ext.source_line(op.location)
            if layout.batch:
                raise lowering.refusal("a batch of registers", "loop over the batch").at(where)
            reason = f"{type(device).__name__} gets it gate by gate"
            reason += f", since {obstacles[op]}" if obstacles and op in obstacles else ""
            ext.method_request().choices.append(ext.MethodChoice(str(layout), "device", reason, where))
    elide_clones.rewrite(module)
    decompose_into(getattr(device, "gates", "no attribute gates")).rewrite(module)
    for run in gate_runs(ext.walk(module)):
        lowering.run(run)
    for op in ext.walk(module):
        if op.name.startswith("quantum."):
            with ext.before(op):
                results = lowering.other(op, op.name.removeprefix("quantum."))
            ext.replace(op, results)
    ext.store_as_tensors(module, REGISTER, lambda _: _handle_type())
