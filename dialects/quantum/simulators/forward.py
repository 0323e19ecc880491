"""How each op of a forward program is lowered, on either simulator."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from bridge import ext, hlo
from dialects.quantum.ir import validation
from dialects.quantum.ir.checks import Wire, check_isometry
from dialects.quantum.ir.gates import NAMED_GATES
from dialects.quantum.ir.grouping import commuting_groups
from dialects.quantum.ir.matrices import PAULIS
from dialects.quantum.simulators.lowering import LoweringContext, PendingRegister, rule
from dialects.quantum.simulators.simulator import COTANGENT, Pauli, Tensor, conjugate_transpose
from dialects.quantum.simulators.steps import Step, steps_of
from dialects.quantum.simulators.variance import Variance


@rule("alloc", "alloc_mixed")
def _alloc(ctx: LoweringContext, **_: Any) -> PendingRegister:
    return ctx.allocate()


@rule("load", "start_pair")
def _load(ctx: LoweringContext, amplitudes: Tensor) -> PendingRegister:
    held = ctx.allocate()
    held.flushed().write(held.per_copy(amplitudes, 1, held.layout.dtype))
    return held


@rule("load_entries")
def _load_entries(ctx: LoweringContext, entries: Tensor) -> PendingRegister:
    held = ctx.allocate()
    parts = hlo.reshape(entries, (held.layout.copies, 2**held.layout.index_bits, 2))
    held.flushed().write(hlo.make_complex(hlo.pick(parts, 2, 0), hlo.pick(parts, 2, 1)))
    return held


@rule("entries")
def _entries(ctx: LoweringContext, q: PendingRegister) -> Tensor:
    entries = q.flushed().read()
    return hlo.stack([hlo.unary("real", entries), hlo.unary("imag", entries)], 2)


@rule("barrier")
def _barrier(ctx: LoweringContext, q: PendingRegister, wires: Sequence[Wire], **_: Any) -> PendingRegister:
    q.checked(wires)
    return q


@rule("clone", "clone_pair")
def _clone(ctx: LoweringContext, **source: PendingRegister) -> PendingRegister:
    return next(iter(source.values())).fork()


def checked_wires(q: PendingRegister, arguments: dict[str, Any]) -> dict[str, Any]:
    count = len(arguments["controls"])
    wires = q.checked([*arguments["controls"], *arguments["wires"]])
    return arguments | {"controls": wires[:count], "wires": wires[count:]}


@rule(*NAMED_GATES)
def _gate(ctx: LoweringContext, q: PendingRegister, **arguments: Any) -> PendingRegister:
    q.steps += steps_of(ctx.name, checked_wires(q, arguments))
    return q


def with_batch_dim(matrix: Tensor) -> Tensor:
    return matrix if matrix.ndim == 3 else hlo.unsqueeze(matrix, 0)


@rule("unitary")
def _unitary(ctx: LoweringContext, q: PendingRegister, matrix: Tensor, adjoint: bool, **places: Any) -> PendingRegister:
    check_isometry(q.layout, matrix, validation.NOT_UNITARY)
    places, matrix = checked_wires(q, places), conjugate_transpose(matrix) if adjoint else matrix
    target, *others = places["wires"]
    if not others or q.simulator.can_defer(with_batch_dim(matrix), **places):
        q.steps.append(Step(target, (*others, *places["controls"]), None, matrix))
    else:
        q.flushed().apply_isometry(with_batch_dim(matrix), **places)
    return q


@rule("prepare")
def _prepare(ctx: LoweringContext, q: PendingRegister, amplitudes: Tensor, wires: Sequence[Wire]) -> PendingRegister:
    column, wires = hlo.unsqueeze(amplitudes, amplitudes.ndim), q.checked(wires)
    check_isometry(q.layout, column, validation.NOT_NORMALISED)
    others = hlo.reduce("add", hlo.narrow(q.flushed().probabilities(wires), 1, 1, 2 ** len(wires) - 1), [1])
    ext.check(others <= validation.min_probability(q.layout), validation.NOT_ZERO, error=ValueError)
    q.flushed().apply_isometry(with_batch_dim(column), wires, [])
    return q


def collapse_step(wire: Wire, bit: Tensor, chance: Tensor, reset: bool) -> Step:
    """The matrix that keeps the outcome `bit`, which had this chance."""
    kept = hlo.constant([[[1.0, 0], [0, 0]], [[0, int(reset)], [0, int(not reset)]]])
    is_one, scale = (hlo.reshape(x, (x.shape[0], 1, 1)) for x in (bit, 1 / hlo.unary("sqrt", chance)))
    matrix = hlo.select(is_one, hlo.pick(kept, 0, 1), hlo.pick(kept, 0, 0)) * scale
    return Step(wire, (), None, matrix, is_diagonal=not reset)


def _require_state(total: Tensor) -> None:
    """An outcome is an integer, which cannot be NaN as the `total` of the chances can."""
    ext.check(total >= 0, validation.NOT_A_STATE, error=ValueError)


def _unless_nan(estimate: Tensor, exact: Tensor) -> Tensor:
    return hlo.select(hlo.compare("EQ", exact, exact), estimate, float("nan"))


@rule("measure")
def _measure(
    ctx: LoweringContext, q: PendingRegister, wire: Wire, reset: bool, postselect: int | None
) -> tuple[PendingRegister, Tensor]:
    (wire,) = q.checked([wire])
    # Gates without angles bring no NaN into a state that a measurement has checked.
    is_checked = q.steps[:1] == [q.collapse] and all(step.parameter is None for step in q.steps[1:])
    chances = q.flushed().probabilities([wire])
    zero, one = hlo.pick(chances, 1, 0), hlo.pick(chances, 1, 1)
    if postselect is None:
        total = zero + one
        if not is_checked:
            _require_state(total)
        bit = ext.random_uniform(zero.shape) * total >= zero
    else:
        bit = hlo.full(zero.shape, postselect, torch.bool)
        possible = (one if postselect else zero) > validation.min_probability(q.layout)
        ext.check(possible, validation.IMPOSSIBLE, error=ValueError)
    q.collapse = collapse_step(wire, bit, hlo.select(bit, one, zero), reset)
    q.steps.append(q.collapse)
    return q, bit


def weights_of(q: PendingRegister, coefficients: Tensor | None, count: int) -> Tensor:
    return hlo.full((q.layout.copies, count), 1 if coefficients is None else coefficients, torch.float64)


@rule("expval")
def _expval(
    ctx: LoweringContext, q: PendingRegister, coefficients: Tensor | None, words: Sequence[str], shots: int | None
) -> Tensor:
    terms = q.flushed().paulis([Pauli.of(word) for word in words])
    if shots is not None:
        is_plus = ext.random_uniform((*terms.shape, shots)) < hlo.unsqueeze((1 + terms) / 2, 2)
        terms = _unless_nan((2 * hlo.reduce("add", hlo.convert(is_plus, torch.float64), [2]) - shots) / shots, terms)
    return hlo.reduce("add", terms if coefficients is None else terms * weights_of(q, coefficients, len(words)), [1])


def z_terms(wires: Sequence[Wire]) -> list[Pauli]:
    return [Pauli(0, 1 << wire, 0) for wire in wires]


@rule("expval_z")
def _expval_z(ctx: LoweringContext, q: PendingRegister, wires: Sequence[Wire], shots: int | None) -> Tensor:
    if shots is None:
        return q.flushed().paulis(z_terms(q.checked(wires)))
    bits, total = _bits(q, shots, wires)
    return _unless_nan(1 - 2 * hlo.reduce("add", hlo.convert(bits, torch.float64), [1]) / shots, total)


def terms_over(q: PendingRegister, words: Sequence[str], wires: Sequence[Wire]) -> list[Pauli]:
    """A failed check may leave one wire twice, which only changes which bits of the index give the sign."""
    safe = [given if isinstance(given, int) else wire for given, wire in zip(wires, q.checked(wires), strict=True)]
    return [Pauli.of(word, safe) for word in words]


@rule("paulis")
def _paulis(ctx: LoweringContext, q: PendingRegister, words: Sequence[str], wires: Sequence[Wire]) -> Tensor:
    return q.flushed().paulis(terms_over(q, words, wires))


@rule("pauli_sum")
def _pauli_sum(ctx: LoweringContext, q: PendingRegister, weights: Tensor, words: Any, wires: Any) -> Tensor:
    pair = ctx.make(q.layout, 2)
    pair.allocate()
    pair.write(q.flushed().read())
    pair.add_paulis(terms_over(q, words, wires), weights_of(q, weights, len(words)))
    return pair.read(COTANGENT)


@rule("var")
def _var(ctx: LoweringContext, q: PendingRegister, coefficients: Tensor | None, words: Sequence[str]) -> Tensor:
    variance = Variance(words, weights_of(q, coefficients, len(words)))
    return variance.of(q.flushed().paulis(variance.terms))


def wires_or_all(q: PendingRegister, wires: Sequence[Wire] | None) -> list[Wire]:
    return q.checked(range(q.layout.qubits) if wires is None else wires)


@rule("probs")
def _probs(ctx: LoweringContext, q: PendingRegister, wires: Sequence[Wire] | None, shots: int | None) -> Tensor:
    if shots is None:
        return q.flushed().probabilities(wires_or_all(q, wires))
    counts, total = _tallies(q, shots, wires)
    return _unless_nan(hlo.convert(counts, torch.float64) / shots, total)


@rule("state")
def _state(ctx: LoweringContext, q: PendingRegister) -> Tensor:
    return q.flushed().read()


def _outcomes(q: PendingRegister, shots: int, wires: list[Wire]) -> tuple[Tensor, Tensor]:
    """The outcomes, of shape (copies, shots), and the total chance. Each draw walks down a tree of sums."""
    copies, levels = q.layout.copies, [q.flushed().probabilities(wires)]
    while len(levels) < len(wires):
        levels.append(hlo.reduce("add", hlo.reshape(levels[-1], (copies, levels[-1].shape[1] // 2, 2)), [2]))
    total = hlo.unsqueeze(hlo.reduce("add", levels[-1], [1]), 1)
    rest = ext.random_uniform((copies, shots)) * total
    copy, outcome = hlo.iota((copies, shots), 0), hlo.full((copies, shots), 0, torch.int64)
    for level in reversed(levels):
        zero, one = hlo.gather(level, [copy, 2 * outcome]), hlo.gather(level, [copy, 2 * outcome + 1])
        is_one = (rest >= zero) & (one > 0)
        rest, outcome = hlo.select(is_one, rest - zero, rest), 2 * outcome + hlo.convert(is_one, torch.int64)
    return outcome, total


def _bits(q: PendingRegister, shots: int, wires: Sequence[Wire] | None) -> tuple[Tensor, Tensor]:
    outcomes, total = _outcomes(q, shots, chosen := wires_or_all(q, wires))
    return (hlo.unsqueeze(outcomes, 2) >> (len(chosen) - 1 - hlo.iota([len(chosen)]))) & 1, total


def _tallies(q: PendingRegister, shots: int, wires: Sequence[Wire] | None) -> tuple[Tensor, Tensor]:
    outcomes, total = _outcomes(q, shots, chosen := wires_or_all(q, wires))
    zeros = hlo.full((q.layout.copies, 2 ** len(chosen)), 0, torch.int64)
    return hlo.scatter(zeros, [hlo.iota(outcomes.shape, 0), outcomes], hlo.constant(1), lambda a, b: a + b), total


_HADAMARD = (PAULIS["X"] + PAULIS["Z"]) / np.sqrt(2)
_TO_Z = {"I": PAULIS["I"], "Z": PAULIS["I"], "X": _HADAMARD, "Y": _HADAMARD @ np.diag([1, -1j])}


@rule("estimate")
def _estimate(
    ctx: LoweringContext, q: PendingRegister, coefficients: Tensor | None, words: Sequence[str], shots: int
) -> Tensor:
    """One loop over the sets, so that the IR does not grow with their number."""
    groups, copies = commuting_groups(tuple(words)), q.layout.copies
    wires: list[Any] = [wire for wire in range(q.layout.qubits) if any(x.basis[wire] != "I" for x in groups)] or [0]
    turns = hlo.constant(np.array([[_TO_Z[group.basis[wire]] for wire in wires] for group in groups]))
    width, places = max(len(group.members) for group in groups), np.zeros(len(words), int)
    masks = np.zeros((len(groups), width), int)
    for row, (_, members) in enumerate(groups):
        masks[row, : len(members)] = [int("".join("01"[words[k][w] != "I"] for w in wires), 2) for k in members]
        places[members] = row * width + np.arange(len(members))
    q.flushed()

    def measure(row: Tensor, means: Tensor) -> list[Tensor]:
        turned, matrices = q.fork(), hlo.pick(turns, 0, row)
        turned.steps += [Step(wire, (), None, hlo.pick(matrices, 0, k)) for k, wire in enumerate(wires)]
        outcomes, total = _outcomes(turned, shots, wires)
        odd = hlo.unary("popcnt", hlo.unsqueeze(outcomes, 2) & hlo.pick(hlo.constant(masks), 0, row)) & 1
        found = _unless_nan(1 - 2 * hlo.convert(hlo.reduce("add", odd, [1]), torch.float64) / shots, total)
        return [hlo.update_slice(means, found, [0, row * width])]

    (means,) = hlo.for_loop(len(groups), measure, [hlo.full((copies, masks.size), 0, torch.float64)])
    return hlo.reduce("add", hlo.take(means, hlo.constant(places), 1) * weights_of(q, coefficients, len(words)), [1])


@rule("sample", "counts")
def _drawn(ctx: LoweringContext, q: PendingRegister, shots: int, wires: Sequence[Wire] | None) -> Tensor:
    result, total = (_bits if ctx.name == "sample" else _tallies)(q, shots, wires)
    _require_state(total)
    return result
