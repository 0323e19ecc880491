"""How each op of a backward program is lowered, on either simulator."""

from __future__ import annotations

import functools
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from bridge import hlo
from dialects.quantum.ir.calls import angle_names
from dialects.quantum.ir.checks import Wire
from dialects.quantum.ir.gates import NAMED_GATES
from dialects.quantum.simulators.forward import (
    checked_wires,
    collapse_step,
    terms_over,
    weights_of,
    wires_or_all,
    with_batch_dim,
    z_terms,
)
from dialects.quantum.simulators.lowering import LoweringContext, PendingRegister, rule
from dialects.quantum.simulators.rounds import PauliSum
from dialects.quantum.simulators.simulator import COTANGENT, Pauli, Tensor, conjugate_transpose
from dialects.quantum.simulators.steps import Step, steps_of
from dialects.quantum.simulators.variance import Variance

_IDENTITY = Pauli(0, 0, 0)


def _like(gradient: Tensor, argument: Tensor) -> Tensor:
    """An argument that the copies share gets the sum of their gradients."""
    return hlo.reduce("add", gradient, [0]) if gradient.ndim > argument.ndim else gradient


@rule("add_pairs")
def _add_pairs(ctx: LoweringContext, pair: PendingRegister, other: PendingRegister) -> PendingRegister:
    pair.build().write(other.build().read(COTANGENT), COTANGENT)
    return pair


@rule("read_cotangent")
def _read_cotangent(ctx: LoweringContext, pair: PendingRegister) -> Tensor:
    return pair.build().read(COTANGENT)


@rule(*(f"{name}_backward" for name in NAMED_GATES))
def _gate(ctx: LoweringContext, pair: PendingRegister, **arguments: Any) -> list[Any]:
    steps = steps_of(name := ctx.name.removesuffix("_backward"), checked_wires(pair, arguments))
    pair.steps += reversed(steps)

    def gradient(angle: Tensor, found: Mapping[Step, Tensor]) -> Tensor:
        return functools.reduce(operator.add, (found[step] for step in steps if step.parameter is angle))

    return [pair, *(functools.partial(gradient, arguments[key]) for key in angle_names(name))]


@rule("unitary_backward")
def _unitary(ctx: LoweringContext, pair: PendingRegister, matrix: Tensor, adjoint: bool, **places: Any) -> list[Any]:
    orient = conjugate_transpose if adjoint else lambda same: same
    places = checked_wires(pair, places)
    if len(places["wires"]) > 1:
        return [pair, orient(_like(pair.build().unapply_isometry(with_batch_dim(orient(matrix)), **places), matrix))]
    step = Step(places["wires"][0], tuple(places["controls"]), None, orient(matrix))
    pair.steps.append(step)
    return [pair, lambda found: orient(found[step])]


@rule("prepare_backward")
def _prepare(ctx: LoweringContext, pair: PendingRegister, amplitudes: Tensor, wires: Sequence[Wire]) -> list[Any]:
    column = hlo.unsqueeze(amplitudes, amplitudes.ndim)
    return [pair, _like(pair.build().unapply_isometry(with_batch_dim(column), pair.checked(wires), []), column)]


@rule("measure_backward")
def _measure(
    ctx: LoweringContext, pair: PendingRegister, before: Tensor, bit: Tensor, wire: Wire, reset: bool
) -> PendingRegister:
    (wire,), simulator = pair.checked([wire]), pair.build()
    # The state was normalised after the collapse, so a change along it has no effect.
    simulator.add_paulis([_IDENTITY], -simulator.paulis([_IDENTITY], COTANGENT))
    before, bit = pair.per_copy(before, 1, pair.layout.dtype), pair.per_copy(bit, 0, torch.bool)
    value = (hlo.iota(before.shape, 1) >> (pair.layout.qubits - 1 - wire)) & 1
    kept = hlo.select(hlo.compare("EQ", value, hlo.unsqueeze(hlo.convert(bit, torch.int64), 1)), before, 0)
    chance = hlo.reduce("add", hlo.convert(hlo.unary("real", hlo.conjugate(kept) * kept), torch.float64), [1])
    pair.steps.append(collapse_step(wire, bit, chance, reset))
    pair.build().write(before)
    return pair


@rule("expval_backward")
def _expval(
    ctx: LoweringContext, pair: PendingRegister, cotangent: Tensor, coefficients: Tensor, words: Sequence[str]
) -> list[Any]:
    terms, scale = [Pauli.of(word) for word in words], hlo.unsqueeze(pair.per_copy(cotangent, 0), 1)
    is_wanted = any(True for _ in ctx.op.results[1].uses)
    values = pair.build().paulis(terms) if is_wanted else weights_of(pair, None, len(words))
    pair.build().add_paulis(terms, 2 * scale * weights_of(pair, coefficients, len(words)))
    return [pair, _like(scale * values, coefficients)]


@rule("expval_z_backward")
def _expval_z(ctx: LoweringContext, pair: PendingRegister, cotangent: Tensor, wires: Sequence[Wire]) -> PendingRegister:
    pair.build().add_paulis(z_terms(pair.checked(wires)), 2 * pair.per_copy(cotangent, 1))
    return pair


@rule("paulis_backward")
def _paulis(ctx: LoweringContext, pair: PendingRegister, cotangent: Tensor, words: Any, wires: Any) -> PendingRegister:
    if all(isinstance(wire, int) for wire in wires):
        pair.steps.append(PauliSum(words, wires, 2 * pair.per_copy(cotangent, 1)))
    else:
        pair.build().add_paulis(terms_over(pair, words, wires), 2 * pair.per_copy(cotangent, 1))
    return pair


@rule("var_backward")
def _var(
    ctx: LoweringContext, pair: PendingRegister, cotangent: Tensor, coefficients: Tensor, words: Sequence[str]
) -> list[Any]:
    variance, scale = (
        Variance(words, weights_of(pair, coefficients, len(words))),
        hlo.unsqueeze(pair.per_copy(cotangent, 0), 1),
    )
    values = pair.build().paulis(variance.terms)
    pair.build().add_paulis(variance.terms, 2 * scale * variance.term_gradients(values))
    return [pair, _like(scale * variance.weight_gradients(values), coefficients)]


@rule("probs_backward")
def _probs(
    ctx: LoweringContext, pair: PendingRegister, cotangent: Tensor, wires: Sequence[Wire] | None
) -> PendingRegister:
    pair.build().add_diagonal(wires_or_all(pair, wires), 2 * pair.per_copy(cotangent, 1))
    return pair


@rule("state_backward")
def _state(ctx: LoweringContext, pair: PendingRegister, cotangent: Tensor) -> PendingRegister:
    pair.build().write(pair.per_copy(cotangent, 1, pair.layout.dtype), COTANGENT)
    return pair
