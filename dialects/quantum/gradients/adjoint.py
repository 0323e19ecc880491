"""The adjoint method: each op's backward op, which takes a pair of state and cotangent back over it.

Gates are undone on both halves, so a backward program keeps no state for them, however deep the circuit is.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from bridge import BridgeError, ext
from dialects.quantum.gradients import differentiable as higher_order
from dialects.quantum.gradients import formulas
from dialects.quantum.ir import ops, validation
from dialects.quantum.ir.definition import define, is_random
from dialects.quantum.ir.gates import UNITARY_OPS
from dialects.quantum.ir.register import PAIR, REGISTER

Tensor = torch.Tensor
quantum = torch.ops.quantum

RANDOM_OUTCOME = (
    "the gradient through a random measurement is that of the result given the outcomes that were drawn; "
    "it leaves out how their chances change, so its mean need not be the gradient of the mean. "
    "qu.average gives that"
)
RANDOM_TRAJECTORY = (
    "the gradient through a channel on a pure register is that of the trajectory that was drawn; "
    "it leaves out how its chance changes, so its mean need not be the gradient of the mean. "
    "A register from alloc(n, mixed=True) gives that"
)


def _require_shape(name: str, given: Tensor, model: Tensor) -> None:
    if given.shape != model.shape or given.dtype != model.dtype:
        raise BridgeError(
            f"{name} is {ext.describe(given.shape, given.dtype)}, not {ext.describe(model.shape, model.dtype)}"
        )


def _fake_pair(amplitudes: Tensor) -> Tensor:
    return torch.stack([ops.fake_load(amplitudes)] * 2)


def _fake_sum(pair: Tensor, other: Tensor) -> Tensor:
    _require_shape("the other pair", other, pair)
    return torch.empty_like(pair)


define("start_pair(Tensor amplitudes) -> Tensor", _fake_pair, returns=PAIR)
define("add_pairs(Tensor pair, Tensor other) -> Tensor", _fake_sum, returns=PAIR)
define("clone_pair", lambda pair: torch.empty_like(pair), returns=PAIR, consumes=False)


ext.register_opaque_gradient(REGISTER, ext.OpaqueGradient(formulas.save, formulas.restore, formulas.zero, formulas.add))


def _register(op: Any, rule: Callable[..., Any], **options: Any) -> None:
    """`rule` serves a pure register, unless the gradient is differentiated again and has another rule for that."""

    def either(*args: Any, **kwargs: Any) -> Any:
        if "q" in kwargs and not kwargs["q"].saved.is_complex():
            return formulas.through_mixed(op, *args, **kwargs)
        return (higher_order.RULES.get(op, rule) if ext.is_creating_graph() else rule)(*args, **kwargs)

    ext.register_gradient(op, either, **options)


def _define_backward(name: str, parameters: str, differentiable: Sequence[str], *, is_readout: bool = False) -> None:
    """The backward op takes the pair, then the op's own `parameters`, and a readout's takes its result's cotangent.

    It returns the pair, and the gradient of each of the `differentiable` arguments.
    """
    forward = getattr(quantum, name).default

    def fake(pair: Tensor, cotangent: Tensor | None = None, **arguments: Any) -> Any:
        result = forward(pair[0], **arguments)
        if cotangent is not None:
            _require_shape("the cotangent", cotangent, result)
        gradients = [torch.empty_like(arguments[key]) for key in differentiable]
        return (torch.empty_like(pair), *gradients) if gradients else torch.empty_like(pair)

    signature = ", ".join(filter(None, ["Tensor pair", "Tensor cotangent" if is_readout else "", parameters]))
    backward = define(
        f"{name}_backward({signature}) -> ({', '.join(['Tensor'] * (1 + len(differentiable)))})",
        fake,
        returns=PAIR,
    )

    def rule(cotangents: Sequence[Tensor], results: Any, q: ext.OpaqueOperand, **arguments: Any) -> Mapping[str, Any]:
        validation.no_shots(arguments.pop("shots", None))
        if "coefficients" in arguments and arguments["coefficients"] is None:
            arguments["coefficients"] = torch.ones(len(arguments["words"]), dtype=torch.float64)
        found = (
            backward(q.cotangent, cotangents[0], **arguments) if is_readout else backward(cotangents[0], **arguments)
        )
        return dict(zip(("q", *differentiable), found if differentiable else [found], strict=True))

    _register(forward, rule)


for _name in UNITARY_OPS:
    _parameters = ops.UNITARIES[_name][0]
    _tensors = [part.split()[1] for part in _parameters.split(", ") if part.startswith("Tensor")]
    _define_backward(_name, _parameters + ops.MODIFIED, _tensors)
_define_backward("gates", ops.TABLE_PARAMETERS, ["shared", "batched"])
_define_backward("prepare", "Tensor amplitudes, SymInt[] wires", ["amplitudes"])
_define_backward("expval", "Tensor coefficients, str[] words", ["coefficients"], is_readout=True)
_define_backward("var", "Tensor coefficients, str[] words", ["coefficients"], is_readout=True)
_define_backward("expval_z", "SymInt[] wires", [], is_readout=True)
_define_backward("paulis", "str[] words, SymInt[] wires", [], is_readout=True)
_define_backward("probs", "SymInt[]? wires=None", [], is_readout=True)
_define_backward("state", "", [], is_readout=True)


def _fake_measure_backward(pair: Tensor, before: Tensor, bit: Tensor, wire: int, reset: bool) -> Tensor:
    _require_shape("the state before", before, ops.fake_state(pair[0]))
    _require_shape("the bit", bit, ops.measure(pair[0], wire)[1])
    return torch.empty_like(pair)


define("read_cotangent(Tensor pair) -> Tensor", lambda pair: ops.fake_state(pair[0]))
define(
    "measure_backward(Tensor pair, Tensor before, Tensor bit, SymInt wire, bool reset=False) -> Tensor",
    _fake_measure_backward,
    returns=PAIR,
)


def _through_measure(cotangents: Any, results: Any, q: ext.OpaqueOperand, wire: int, reset: bool, **_: Any) -> Any:
    """A collapse cannot be undone, so this is the one op for which the state is saved."""
    return {"q": quantum.measure_backward.default(cotangents[0], q.saved, results[1], wire, reset)}


def _caveat_of_noise(name: str, **arguments: Any) -> str | None:
    return RANDOM_TRAJECTORY if is_random(name, **arguments) else None


_register(ops.measure, _through_measure, caveat=lambda postselect, **_: RANDOM_OUTCOME if postselect is None else None)
_register(
    ops.load, lambda cotangents, results, amplitudes: {"amplitudes": quantum.read_cotangent.default(cotangents[0])}
)
for _name, _op in ops.NOISE.items():
    _register(_op, functools.partial(formulas.through_jump, _op), caveat=functools.partial(_caveat_of_noise, _name))
_register(ops.estimate, lambda *_, shots, **__: validation.no_shots(shots))
_register(ops.entries, lambda *_, **__: {})  # It takes no pure register.
ext.register_gradient(ops.load_entries, lambda cotangents, results, entries: {"entries": cotangents[0]})
ext.register_gradient(quantum.barrier.default, lambda cotangents, *_, **__: {"q": cotangents[0]})
ext.register_gradient(ops.pauli_sum, higher_order.through_pauli_sum)
for _op in (ops.sample, ops.counts):
    ext.register_gradient(_op, lambda *_, **__: {}, caveat=lambda **_: validation.NO_GRADIENT_OF_DRAWS)
