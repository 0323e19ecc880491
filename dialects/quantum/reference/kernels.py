"""Each op's eager kernel: the checks that need values, the random draws, and then its formula from `eager`."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch

from bridge import BridgeError, ext
from dialects.quantum.ir import ops, validation
from dialects.quantum.ir.channels import CHANNELS, groups_of
from dialects.quantum.ir.definition import EAGER_KERNELS, FORMULAS, Kernel
from dialects.quantum.ir.gates import GATES
from dialects.quantum.ir.register import MAX_SIMULATED, Layout
from dialects.quantum.reference import eager, tape
from dialects.quantum.reference.derivatives import register_derivatives

Tensor = torch.Tensor
_EAGER_STATES = 4  # An eager gate holds this many copies of the state at once.


def _implement(op: Any, kernel: Kernel, formula: Kernel | None = None) -> None:
    """Give `op` its eager kernel, and the derivatives of `formula` if it has any."""
    EAGER_KERNELS[op] = kernel
    if formula:
        FORMULAS[op] = formula
        register_derivatives(op, formula)


def _require(holds: Tensor, cause: str, fix: str) -> None:
    if not torch.func.debug_unwrap(holds).all():  # Under vmap, for every member.
        raise ext.bridge_error_like(ValueError)(cause, fix=fix)


def _alloc(**arguments: Any) -> Tensor:
    tape.refuse("alloc")
    layout = ops.allocated(**arguments)
    layout.require_memory(_EAGER_STATES if layout.index_bits <= MAX_SIMULATED else 1)
    q = torch.zeros(layout.shape, dtype=layout.real)
    q[..., 0, 0] = 1
    return q


def _unitary(name: str, formula: Kernel, /, **arguments: Any) -> Tensor:
    if (matrix := arguments.get("matrix")) is not None:
        exact, slack = matrix.to(torch.complex128), validation.tolerance(arguments["q"].dtype, matrix.dtype)
        error = (exact.mH @ exact - torch.eye(exact.shape[-1])).abs()
        _require(error <= slack, validation.NOT_UNITARY, "make its columns orthonormal")
    return arguments["q"].clone() if tape.record(name, arguments) else formula(**arguments)


def _prepare(q: Tensor, amplitudes: Tensor, wires: Sequence[int]) -> Tensor:
    tape.refuse("prepare")
    slack = validation.tolerance(q.dtype, amplitudes.dtype)
    norm = amplitudes.to(torch.complex128).abs().square().sum(-1)
    _require((norm - 1).abs() <= slack, validation.NOT_NORMALISED, "divide them by their norm")
    others = eager.probs(q, wires)[..., 1:].sum(-1)
    _require(
        others <= validation.min_probability(Layout.of(q)), validation.NOT_ZERO, "prepare them first, or reset them"
    )
    return eager.prepare(q, amplitudes, wires)


def _require_state(q: Tensor) -> None:
    _require(~q.isnan(), validation.NOT_A_STATE, "check the angles")


def _measure(q: Tensor, wire: int, reset: bool, postselect: int | None) -> tuple[Tensor, Tensor]:
    tape.refuse("measure")
    if postselect is None:
        _require_state(q)
        bit = eager.draw_outcomes(q, 1, [wire])[..., 0].bool()
    else:
        chance = eager.probs(q, [wire])[..., postselect]
        _require(
            chance > validation.min_probability(Layout.of(q)), validation.IMPOSSIBLE, "postselect on the other one"
        )
        bit = torch.full_like(chance, postselect, dtype=torch.bool)
    return eager.collapse(q, bit, wire, reset), bit


def _require_probability(p: Tensor) -> None:
    _require((p >= 0) & (p <= 1), validation.NOT_A_PROBABILITY, "clamp it, or pass it through a sigmoid")


def _channel(name: str, q: Tensor, wires: Sequence[int], **parameter: Tensor) -> tuple[Tensor, Tensor]:
    tape.refuse(name)
    (given,), groups = parameter.values(), groups_of(name, wires)
    weights, operators = eager.channel_terms(name, given)
    if name in CHANNELS:
        _require_probability(given)
    else:
        error = ((operators.mH @ operators).sum(-3) - torch.eye(operators.shape[-1])).abs()
        _require(error <= validation.tolerance(q.dtype, given.dtype), validation.NOT_A_CHANNEL, "add the missing ones")
    terms = torch.zeros(*q.shape[:-2], len(groups), dtype=torch.int64)
    if eager.is_mixed(q):
        return eager.channel(name, terms, q, wires, **parameter), terms
    drawn = []
    for group in groups:
        drawn.append(eager.draw(eager.jump_chances(q, weights, operators, group), 1)[..., 0])
        q = eager.jump(q, operators, drawn[-1], group)
    return q, torch.stack(drawn, -1)


def _misread(bits: Tensor, probability: Tensor) -> Tensor:
    _require_probability(probability)
    return bits ^ (torch.rand(bits.shape, dtype=torch.float64) < probability)


def _implement_readout(name: str, exact: Kernel | None, sampled: Kernel | None = None) -> None:
    """`sampled` serves when the op is given a number of shots, and `exact` otherwise."""

    def formula(shots: int | None = None, **arguments: Any) -> Tensor:
        validation.no_shots(shots)
        return exact(**arguments)  # type: ignore[misc]

    def kernel(**arguments: Any) -> Tensor:
        tape.refuse(name)
        if not exact:  # An integer cannot be NaN.
            _require_state(arguments["q"])
        return sampled(**arguments) if sampled and arguments["shots"] else formula(**arguments)

    _implement(getattr(ops, name), kernel, formula if exact else None)


def _no_gradient(**_: Any) -> Tensor:
    raise BridgeError(tape.NO_GRADIENT, fix=tape.NO_GRADIENT_FIX)


for _op, _name in ops.UNITARY_NAMES.items():
    _formula = functools.partial(eager.gate, GATES[_name]) if _name in GATES else getattr(eager, _name)
    _implement(_op, functools.partial(_unitary, _name, _formula), _formula)
for _name, _op in ops.NOISE.items():
    _implement(_op, functools.partial(_channel, _name), functools.partial(eager.channel, _name))
_implement(ops.misread, _misread)
_implement(ops.alloc, _alloc)
_implement(ops.alloc_mixed, functools.partial(_alloc, is_mixed=True))
_implement(ops.entries, lambda q: q.clone(), lambda q: q * 1)
_implement(ops.load_entries, lambda entries: entries.clone(), lambda entries: entries * 1)
_implement(ops.begin_noise, lambda q: q.clone(), lambda q: q * 1)
_implement(ops.end_noise, lambda q: q.clone(), lambda q: q * 1)
_implement(ops.shot_count, lambda count: torch.tensor(count))
_implement(ops.clone, lambda q: q.clone(), lambda q: q * 1)
_implement(ops.load, eager.register, eager.register)
_implement(ops.prepare, _prepare, eager.prepare)
_implement(ops.measure, _measure, lambda bit, q, wire, reset, postselect: eager.collapse(q, bit, wire, reset))
_implement(ops.begin_modified, tape.begin, _no_gradient)
_implement(ops.end_modified, tape.end, _no_gradient)
_implement_readout("expval", eager.expval, eager.estimated_expval)
_implement_readout("estimate", eager.expval, eager.estimate)
_implement_readout("expval_z", eager.expval_z, eager.estimated_expval_z)
_implement_readout("probs", eager.probs, eager.estimated_probs)
_implement_readout("var", eager.var)
_implement_readout("state", eager.state)
_implement_readout("sample", None, eager.sample)
_implement_readout("counts", None, eager.counts)
