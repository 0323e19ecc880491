"""The ops in plain PyTorch: slow, differentiable, and the reference for the compiled ones."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import torch

from dialects.quantum.ir.calls import calls_of
from dialects.quantum.ir.channels import CHANNELS, groups_of
from dialects.quantum.ir.gates import GATES
from dialects.quantum.ir.grouping import commuting_groups, letter_mask, turns_to_z
from dialects.quantum.ir.matrices import PAULIS, GateMatrix
from dialects.quantum.ir.records import Call, Gate
from dialects.quantum.ir.register import Layout

Tensor = torch.Tensor
Wires = Sequence[int]

with torch.inference_mode(False):
    _PARTS = {
        factor: [
            torch.from_numpy(np.array(part)) for part in (factor.constant, factor.cosine, factor.sine, factor.rate)
        ]
        for record in GATES.values()
        for factor in record.factors
    }


def state(q: Tensor) -> Tensor:
    return torch.complex(q[..., 0], q[..., 1])


def register(amplitudes: Tensor) -> Tensor:
    return torch.stack([amplitudes.real, amplitudes.imag], -1)


def is_mixed(q: Tensor) -> bool:
    return q.shape[-1] > 2


def density(q: Tensor) -> Tensor:
    """The matrix of a mixed register."""
    return state(q.unflatten(-1, (-1, 2)))


def _mixed(entries: Tensor, like: Tensor) -> Tensor:
    return register(entries).reshape(like.shape)


def _two_sided(formula: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Extend a formula that multiplies a state by a matrix M to a density matrix R, which becomes M R M†."""

    @functools.wraps(formula)
    def either(q: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if not is_mixed(q):
            return formula(q, *args, **kwargs)
        left = formula(q.reshape(*q.shape[:-2], -1, 2), *args, **kwargs).reshape(*q.shape[:-1], -1, 2)
        real, imaginary = left.transpose(-3, -2).flatten(-3, -2).unbind(-1)  # vmap has no rule for a lazy conjugate.
        return formula(torch.stack([real, -imaginary], -1), *args, **kwargs).reshape(q.shape)

    return either


@functools.lru_cache(4096)
def _regrouping(batch: tuple[int, ...], size: int, wires: tuple[int, ...]) -> tuple[list[int], ...]:
    """A shape with a dimension for each of `wires` and each stretch of others, the order that puts `wires` first, the
    shape in that order, and the order that undoes it."""
    shape, places, done = list(batch), {}, 0
    for wire in sorted(wires):
        shape += [2 ** (wire - done), 2]
        places[wire], done = len(shape) - 1, wire + 1
    shape.append(size >> done)
    order = [*range(len(batch)), *map(places.__getitem__, wires), *range(len(batch), len(shape), 2)]
    return shape, order, [shape[dim] for dim in order], list(map(order.index, range(len(order))))


def _places(size: int, wires: Wires) -> Tensor:
    """Where each amplitude goes if `wires` come first. Some are symbolic: a compiled gradient is being traced."""
    rest, outcome, removed = torch.arange(size), torch.zeros((), dtype=torch.int64), list[Tensor]()
    for wire in wires:
        bit = size.bit_length() - 2 - torch.scalar_tensor(wire, dtype=torch.int64)
        shift = bit - sum((other < bit).long() for other in removed)
        outcome, rest = 2 * outcome + (rest >> shift & 1), rest - ((rest >> shift) - (rest >> (shift + 1)) << shift)
        removed.append(bit)
    return outcome * (size >> len(wires)) + rest


def _are_fixed(wires: Wires) -> bool:
    return torch.SymInt not in map(type, wires)


def grouped(state: Tensor, wires: Wires) -> Tensor:
    """Shape (*batch, outcome of `wires`, outcome of the others)."""
    *batch, size = state.shape
    if not _are_fixed(wires):
        return torch.zeros_like(state).index_add(-1, _places(size, wires), state).unflatten(-1, (2 ** len(wires), -1))
    shape, order, _, _ = _regrouping(tuple(batch), size, tuple(wires))
    return state.reshape(*shape).permute(*order).reshape(*batch, 2 ** len(wires), size >> len(wires))


def _ungrouped(groups: Tensor, wires: Wires) -> Tensor:
    *batch, rows, columns = groups.shape
    if not _are_fixed(wires):
        return groups.flatten(-2).index_select(-1, _places(rows * columns, wires))
    _, _, shape, order = _regrouping(tuple(batch), rows * columns, tuple(wires))
    return groups.reshape(*shape).permute(*order).reshape(*batch, rows * columns)


def _times(state: Tensor, matrix: Tensor, wires: Wires, controls: Wires = ()) -> Tensor:
    matrix = matrix if matrix.dtype is state.dtype else matrix.to(state.dtype)
    # The usual gate needs no regrouping, which copies twice.
    if state.ndim == len(wires) == 1 and not controls and _are_fixed(wires):
        pairs = state.reshape(before := 2 ** wires[0], 2, -1)
        return matrix.expand(before, 2, 2).bmm(pairs).view(-1)
    groups, size = grouped(state, [*controls, *wires]), 2 ** len(wires)
    changed = torch.cat([groups[..., :-size, :], matrix @ groups[..., -size:, :]], -2) if controls else matrix @ groups
    return _ungrouped(changed, [*controls, *wires])


def _pauli_times(state: Tensor, word: str, wires: Wires) -> Tensor:
    for letter, wire in zip(word, wires, strict=True):
        state = state if letter == "I" else _times(state, torch.tensor(PAULIS[letter].tolist()), [wire])
    return state


def _matrix(factor: GateMatrix, angle: Tensor | None) -> Tensor:
    constant, cosine, sine, rate = _PARTS[factor]
    if angle is None:
        return constant
    scaled = (angle[..., None, None].double() if angle.ndim else angle) * rate
    return constant.addcmul(scaled.cos(), cosine).addcmul(scaled.sin(), sine)


@_two_sided
def unitary(q: Tensor, matrix: Tensor, wires: Wires, controls: Wires, adjoint: bool) -> Tensor:
    amplitudes = torch.view_as_complex(q.contiguous())
    return torch.view_as_real(_times(amplitudes, matrix.mH if adjoint else matrix, wires, controls))


def gate(record: Gate, q: Tensor, wires: Wires, controls: Wires, adjoint: bool, **angles: Tensor) -> Tensor:
    given: list[Tensor | None] = [angles[name] for name in record.angles] or [None]
    product, *later = (_matrix(factor, angle) for factor, angle in zip(record.factors, given, strict=True))
    for factor in later:
        product = factor @ product
    return unitary(q, product, wires[record.controls :], [*controls, *wires[: record.controls]], adjoint)


@_two_sided
def pauli_rot(q: Tensor, angle: Tensor, word: str, wires: Wires, controls: Wires, adjoint: bool) -> Tensor:
    psi = state(q)
    half = angle.to(torch.float64)[..., None] / (-2 if adjoint else 2)
    rotated = (half.cos() * psi - 1j * half.sin() * _pauli_times(psi, word, wires)).to(psi.dtype)
    if controls:
        parts = grouped(psi, controls)[..., :-1, :], grouped(rotated, controls)[..., -1:, :]
        rotated = _ungrouped(torch.cat(parts, -2), controls)
    return register(rotated)


def _apply(q: Tensor, calls: Iterable[Call]) -> Tensor:
    for name, wires, angles, controls, adjoint, _ in calls:
        q = gate(GATES[name], q, wires, controls, adjoint, **dict(zip(GATES[name].angles, angles, strict=True)))
    return q


def fermionic_excitation(q: Tensor, **arguments: Any) -> Tensor:
    return _apply(q, calls_of("fermionic_excitation", arguments))


def barrier(q: Tensor, **_: Any) -> Tensor:
    return q.clone()


def _superoperator(name: str, given: Tensor) -> Tensor:
    if name not in CHANNELS:
        products = given[..., :, None, :, None] * given.conj()[..., None, :, None, :]
        return products.sum(-5).flatten(-4, -3).flatten(-2)
    constant, linear, root = torch.tensor(CHANNELS[name].superoperators.tolist(), dtype=torch.complex128)
    p = given.double()[..., None, None]
    return constant + p * linear if CHANNELS[name].words else constant + p * linear + (1 - p).sqrt() * root


def channel_terms(name: str, given: Tensor) -> tuple[Tensor, Tensor]:
    """The weights and the operators of a channel at a probability, or of `kraus` with its matrices."""
    if name not in CHANNELS:
        return torch.ones(given.shape[-3], dtype=torch.float64), given.to(torch.complex128)
    record, p = CHANNELS[name], given.double()[..., None]
    base, slope = (torch.tensor(x.tolist(), dtype=torch.float64) for x in (record.base, record.slope))
    fixed, damped = (torch.tensor(x.tolist(), dtype=torch.complex128) for x in (record.fixed, record.damped))
    return base + p * slope, fixed if record.words else fixed + (1 - p).sqrt()[..., None, None] * damped


def jump(q: Tensor, operators: Tensor, term: Tensor, wires: Wires) -> Tensor:
    """A pure register after one of a channel's operators."""
    is_chosen = torch.arange(operators.shape[-3]) == term[..., None]
    psi = _times(state(q), (operators * is_chosen[..., None, None]).sum(-3), wires)
    return register(psi / torch.linalg.vector_norm(psi, dim=-1, keepdim=True))


def jump_chances(q: Tensor, weights: Tensor, operators: Tensor, wires: Wires) -> Tensor:
    groups = grouped(state(q), wires).to(operators.dtype)
    return weights * ((operators.mH @ operators) * (groups @ groups.mH).mT[..., None, :, :]).real.sum((-2, -1))


def channel(name: str, terms: Tensor, q: Tensor, wires: Wires, **parameter: Tensor) -> Tensor:
    """A mixed register after the channel, or a pure one after the `terms` that were drawn."""
    (given,), qubits = parameter.values(), Layout.of(q).qubits
    for k, group in enumerate(groups_of(name, wires)):
        if is_mixed(q):
            sides = [*group, *(wire + qubits for wire in group)]
            q = _mixed(_times(density(q).flatten(-2), _superoperator(name, given), sides), q)
        else:
            q = jump(q, channel_terms(name, given)[1], terms[..., k], group)
    return q


@_two_sided
def prepare(q: Tensor, amplitudes: Tensor, wires: Wires) -> Tensor:
    rest = grouped(state(q), wires)[..., :1, :]
    return register(_ungrouped(amplitudes.to(rest.dtype)[..., None] * rest, wires))


def _diagonal(matrix: Tensor) -> Tensor:
    return matrix.real.diagonal(0, -2, -1)


def probs(q: Tensor, wires: Wires | None) -> Tensor:
    weights = _diagonal(density(q)) if is_mixed(q) else q.square().sum(-1)
    if is_mixed(q):  # Rounding may leave a chance below 0.
        weights = weights - weights.detach().clamp(max=0)
    return weights if wires is None else grouped(weights, wires).sum(-1)


@_two_sided
def _project(q: Tensor, bit: Tensor, wire: int, reset: bool) -> Tensor:
    groups, one = grouped(state(q), [wire]), bit[..., None]
    kept, stays_one = torch.where(one, groups[..., 1, :], groups[..., 0, :]), one & (not reset)
    return register(_ungrouped(torch.stack([kept * ~stays_one, kept * stays_one], -2), [wire]))


def collapse(q: Tensor, bit: Tensor, wire: int, reset: bool) -> Tensor:
    """The register once `bit` has been measured."""
    kept = _project(q, bit, wire, reset)
    chance = probs(kept, None).sum(-1)[..., None, None]
    return kept / (chance if is_mixed(q) else chance.sqrt())


def _overlap(a: Tensor, b: Tensor) -> Tensor:
    return (a.conj() * b).real.sum(-1)


def _traces(matrix: Tensor, words: Sequence[str]) -> Tensor:
    """Re Tr(P matrix) for each word P."""
    rows = torch.arange(matrix.shape[-1])
    flips, signs = (torch.tensor([[letter_mask(word[::-1], kind)] for word in words]) for kind in ("XY", "YZ"))
    odd = sum((rows & signs) >> bit for bit in range(len(words[0]))) & 1
    turns = torch.tensor([1j ** word.count("Y") for word in words], dtype=matrix.dtype)
    return (turns * (matrix[..., rows, rows ^ flips] * (1 - 2 * odd)).sum(-1)).real


def paulis(q: Tensor, words: Sequence[str]) -> Tensor:
    if is_mixed(q):
        return _traces(density(q), words)
    psi = state(q)
    return torch.stack([_overlap(psi, _pauli_times(psi, word, range(len(word)))) for word in words], -1)


def weighted(terms: Tensor, coefficients: Tensor | None) -> Tensor:
    return (terms if coefficients is None else terms * coefficients.to(terms.dtype)).sum(-1)


def expval(q: Tensor, coefficients: Tensor | None, words: Sequence[str]) -> Tensor:
    return weighted(paulis(q, words), coefficients)


def expval_z(q: Tensor, wires: Wires) -> Tensor:
    return torch.stack([-probs(q, [wire]).diff()[..., 0] for wire in wires], -1)


def var(q: Tensor, coefficients: Tensor | None, words: Sequence[str]) -> Tensor:
    psi = density(q).flatten(-2) if is_mixed(q) else state(q)
    applied = torch.zeros_like(psi)
    for k, word in enumerate(words):
        weight = 1 if coefficients is None else coefficients[..., k, None].to(q.dtype)
        applied = applied + weight * _pauli_times(psi, word, range(len(word)))
    if is_mixed(q):
        return expval(_mixed(applied, q), coefficients, words) - expval(q, coefficients, words) ** 2
    return _overlap(applied, applied) - _overlap(psi, applied) ** 2


def draw_outcomes(q: Tensor, shots: int, wires: Wires | None) -> Tensor:
    """Shape (*batch, shots): each outcome as a number."""
    return draw(probs(q, wires), shots)


def draw(chances: Tensor, shots: int) -> Tensor:
    totals = chances.double().cumsum(-1)
    draws = torch.rand(*totals.shape[:-1], shots, dtype=torch.float64) * totals[..., -1:]
    return torch.searchsorted(totals, draws, right=True).clamp(max=totals.shape[-1] - 1)


def sample(q: Tensor, shots: int, wires: Wires | None) -> Tensor:
    count = Layout.of(q).qubits if wires is None else len(wires)
    return draw_outcomes(q, shots, wires)[..., None] >> torch.arange(count - 1, -1, -1) & 1


def counts(q: Tensor, shots: int, wires: Wires | None) -> Tensor:
    outcomes = draw_outcomes(q, shots, wires)
    return torch.zeros_like(probs(q, wires), dtype=torch.int64).scatter_add(-1, outcomes, torch.ones_like(outcomes))


def _unless_nan(estimate: Tensor, q: Tensor) -> Tensor:
    """An estimate of shape (*batch, size), or NaN where the state has any."""
    return estimate + 0 * q.sum((-2, -1))[..., None]


def estimated_expval(q: Tensor, coefficients: Tensor | None, words: Sequence[str], shots: int) -> Tensor:
    """From the mean of `shots` results of ±1 for each word."""
    exact = paulis(q, words)
    ones = torch.rand(*exact.shape, shots, dtype=torch.float64) < (1 + exact[..., None]) / 2
    return weighted(_unless_nan((2 * ones.sum(-1).to(exact.dtype) - shots) / shots, q), coefficients)


def estimate(q: Tensor, coefficients: Tensor | None, words: Sequence[str], shots: int) -> Tensor:
    means: dict[int, Tensor] = {}
    for basis, members in commuting_groups(tuple(words)):
        turned = _apply(q, (call for wire, letter in enumerate(basis) for call in turns_to_z(letter, wire)))
        signs = 1 - 2 * sample(turned, shots, None).to(q.dtype)
        means |= {k: signs[..., [letter != "I" for letter in words[k]]].prod(-1).mean(-1) for k in members}
    return weighted(_unless_nan(torch.stack([means[k] for k in range(len(words))], -1), q), coefficients)


def estimated_expval_z(q: Tensor, wires: Wires, shots: int) -> Tensor:
    return _unless_nan((1 - 2 * sample(q, shots, wires).to(q.dtype)).mean(-2), q)


def estimated_probs(q: Tensor, wires: Wires | None, shots: int) -> Tensor:
    return _unless_nan(counts(q, shots, wires).to(q.dtype) / shots, q)
