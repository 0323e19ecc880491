"""How channels are lowered: exactly on a mixed register, and as one random trajectory on a pure one."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from bridge import BridgeError, ext, hlo
from dialects.quantum.ir import validation
from dialects.quantum.ir.channels import CHANNELS, groups_of
from dialects.quantum.ir.checks import Wire, check_isometry
from dialects.quantum.ir.draws import drawn_term, misread, term_weights
from dialects.quantum.ir.matrices import PAULIS, pauli_basis
from dialects.quantum.simulators.lowering import LoweringContext, PendingRegister, rule
from dialects.quantum.simulators.simulator import Pauli, Tensor
from dialects.quantum.simulators.steps import Step


def _exactly(q: PendingRegister, superoperator: Tensor, wires: Sequence[Wire]) -> Tensor:
    density: Any = q.simulator
    if step := density.channel_step(superoperator, wires):
        q.steps.append(step)
    else:
        q.flushed()
        density.apply_channel(superoperator, wires)
    return hlo.full([q.layout.copies], 0, torch.int64)


def _drawn(q: PendingRegister, chances: Tensor) -> Tensor:
    return drawn_term(chances, ext.random_uniform([q.layout.copies]))


def _jump(q: PendingRegister, operators: Tensor, norms: Tensor, term: Tensor, wires: Sequence[Wire]) -> None:
    """Apply each copy's term of `operators`, under which its squared norm would become that of `norms`."""
    chosen = [hlo.iota(term.shape), term]
    scale = hlo.convert(1 / hlo.unary("sqrt", hlo.gather(norms, chosen)), torch.complex128)
    matrix = hlo.gather(operators, chosen) * hlo.reshape(scale, (*term.shape, 1, 1))
    if len(wires) == 1:
        q.steps.append(Step(wires[0], (), None, matrix))
    else:
        q.flushed().apply_isometry(matrix, wires, [])


@rule(*CHANNELS)
def _channel(ctx: LoweringContext, q: PendingRegister, probability: Tensor, wires: Sequence[Wire]) -> list[Any]:
    record, weights, terms = CHANNELS[ctx.name], term_weights(ctx.name, probability), []
    p = hlo.reshape(hlo.convert(probability, torch.float64), (hlo.numel(probability.shape), 1, 1))
    root = hlo.convert(hlo.unary("sqrt", 1 - p), torch.complex128)
    for group in map(q.checked, groups_of(ctx.name, wires)):
        if q.layout.is_mixed:
            constant, linear, damped = map(hlo.constant, record.superoperators)
            terms.append(_exactly(q, constant + hlo.convert(p, torch.complex128) * linear + root * damped, group))
            continue
        if record.words:
            terms.append(term := _drawn(q, weights))
            for place, wire in enumerate(group):
                errors = hlo.constant(np.stack([PAULIS[word[place]] for word in record.words]))
                q.steps.append(Step(wire, (), None, hlo.gather(errors, [term])))
            continue
        operators = hlo.constant(record.fixed) + hlo.unsqueeze(root, 1) * hlo.constant(record.damped)
        operators = q.per_copy(operators, 3, torch.complex128)
        # K†K is diagonal for each term of a damping.
        effects = hlo.reduce("add", hlo.unary("real", hlo.conjugate(operators) * operators), [2])
        norms = hlo.reduce("add", effects * hlo.unsqueeze(q.flushed().probabilities(group), 1), [2])
        terms.append(_drawn(q, weights * norms))
        _jump(q, operators, norms, terms[-1], group)
    return [q, hlo.stack(terms, 1)]


@rule("kraus")
def _kraus(ctx: LoweringContext, q: PendingRegister, matrices: Tensor, wires: Sequence[Wire]) -> list[Any]:
    *batch, count, size, _ = matrices.type.shape
    check_isometry(q.layout, hlo.reshape(matrices, (*batch, count * size, size)), validation.NOT_A_CHANNEL)
    operators = hlo.reshape(hlo.convert(matrices, torch.complex128), (hlo.numel(batch), count, size, size))
    if q.layout.is_mixed:
        products = hlo.dot(operators, hlo.conjugate(operators), ([1], [1]), ([0], [0]))
        superoperator = hlo.reshape(hlo.transpose(products, [0, 1, 3, 2, 4]), (hlo.numel(batch), size**2, size**2))
        return [q, _exactly(q, superoperator, q.checked(wires))]
    if not all(isinstance(wire, int) for wire in wires):
        cause = "a trajectory of kraus needs wires that are known while compiling"
        raise BridgeError(cause, fix="use ints, or a mixed register")
    basis, operators = pauli_basis(len(wires)), q.per_copy(operators, 3, torch.complex128)
    means = hlo.convert(q.flushed().paulis([Pauli.of(word, wires) for word in basis]), torch.complex128)
    reduced = hlo.dot(means, hlo.constant(np.stack(list(basis.values())) / size), ([1], [0]))
    products = hlo.dot(operators, reduced, ([3], [1]), ([0], [0])) * hlo.conjugate(operators)
    norms = hlo.reduce("add", hlo.unary("real", products), [2, 3])
    _jump(q, operators, norms, term := _drawn(q, norms), wires)
    return [q, term]


@rule("misread")
def _misread(ctx: LoweringContext, bits: Tensor, probability: Tensor) -> Tensor:
    return misread(bits, probability, ext.random_uniform(bits.shape))
