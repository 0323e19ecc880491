"""The method `pauli-basis`: a density matrix as its real Pauli coefficients, on the wires that are live.

The gates and channels on a pair of wires, with those on one wire before them, are one real 16 × 16 matrix: a block.
Blocks run in an order that starts wires late and ends them early, and a term is read once its wires have ended.
"""

from __future__ import annotations

import collections
import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from dialects.quantum.ir.calls import angle_names, calls_of, substitute
from dialects.quantum.ir.channels import CHANNELS, NOISE_OPS
from dialects.quantum.ir.checks import check_probability
from dialects.quantum.ir.circuits import Circuit, kraus_matrices, parameter_count, wires_in
from dialects.quantum.ir.gates import GATES
from dialects.quantum.ir.matrices import pauli_basis
from dialects.quantum.ir.tables import Placed
from dialects.quantum.simulators import plans
from dialects.quantum.simulators.angles import Angles
from dialects.quantum.simulators.plans import Limits, Method, Obstacle, Plan
from dialects.quantum.simulators.sparse.engine import run_in_jax
from dialects.quantum.simulators.steps import Multiple
from dialects.quantum.transforms.decompose import decomposed

MAX_BLOCKS, MAX_WIDTH = 5000, 18
_PER_COEFFICIENT, _PER_BLOCK = 1.0, 3000.0
_MAX_SAVED_COEFFICIENTS = 1 << 26
"""A gradient keeps the state before each block if they are no more together, and else computes most of them again."""
_NARROW = frozenset(name for name, gate in GATES.items() if gate.wire_count <= 2 and len(gate.factors) == 1)
_FEATURES = 5
_ZERO_STATE = np.array([1.0, 0, 0, 1])


class _Factor(NamedTuple):
    """The matrix Σ feature · `parts`, on one wire or two.

    The features of an angle are 1, and the cos and sin of it and of twice it. A probability's are 1, p and √(1 - p).
    """

    parts: np.ndarray
    angle: Multiple | float | None = None
    is_probability: bool = False


@dataclasses.dataclass
class _Block:
    wires: tuple[int, int]
    stages: list[tuple[list[_Factor], list[_Factor], _Factor]]
    """Each is the factors on either wire, and then one on both."""


def _transfer(superoperator: np.ndarray) -> np.ndarray:
    """From a map of a density matrix's entries to that of its Pauli coefficients."""
    basis = np.stack([x.ravel() for x in pauli_basis((superoperator.shape[-1].bit_length() - 1) // 2).values()])
    return (basis.conj() @ superoperator @ basis.T).real / math.isqrt(len(basis))


def _features(x: Any, xp: Any = np) -> Any:
    return xp.stack([xp.ones_like(x), xp.cos(x), xp.sin(x), xp.cos(2 * x), xp.sin(2 * x)], -1)


def _constant(matrix: np.ndarray) -> _Factor:
    return _Factor(np.concatenate([matrix[None], np.zeros((_FEATURES - 1, *matrix.shape))]))


@functools.cache
def _gate_parts(name: str) -> np.ndarray:
    (factor,), size = GATES[name].factors, 2 ** GATES[name].wire_count

    def at(turn: float) -> np.ndarray:
        matrix, own = np.eye(size, dtype=complex), factor.at(turn / (factor.rate or 1))
        matrix[-len(own) :, -len(own) :] = own
        return _transfer(np.kron(matrix, matrix.conj()))

    if not factor.rate:
        return _constant(at(0.0)).parts
    turns = np.arange(_FEATURES) * math.tau / _FEATURES
    parts = np.tensordot(np.linalg.inv(_features(turns)), np.stack(list(map(at, turns))), 1)
    return np.round(parts * 2**20) / 2**20  # They are multiples of a small power of 1/2.


@functools.lru_cache(4096)
def _factors(gate: Placed) -> list[tuple[tuple[int, ...], _Factor]]:
    if gate.name == "kraus":
        if len(gate.wires) > 2:
            raise Obstacle(f"{plans.title(gate)} acts on more than two")
        return [(gate.wires, _constant(_transfer(np.sum([np.kron(x, x.conj()) for x in kraus_matrices(gate)], 0))))]
    if gate.name in CHANNELS:
        parts = np.pad(_transfer(CHANNELS[gate.name].superoperators), [(0, _FEATURES - 3), (0, 0), (0, 0)])
        return [(gate.wires, _Factor(parts, Multiple(0), True))]
    calls = calls_of(gate.name, gate._asdict() | {key: Multiple(k) for k, key in enumerate(angle_names(gate.name))})
    if len(calls[0].angles) > 1:
        calls = substitute(calls[0], GATES[gate.name].decompositions[0])
    return [
        (x.wires, _Factor(_gate_parts(x.name), x.angles[0] * GATES[x.name].factors[0].rate if x.angles else None))
        for call in calls
        for x in decomposed(call, _NARROW)
    ]


def _swapped(factor: _Factor) -> _Factor:
    return factor._replace(parts=factor.parts.reshape(-1, 4, 4, 4, 4).transpose(0, 2, 1, 4, 3).reshape(-1, 16, 16))


def _blocks(circuit: Circuit, read: set[int]) -> list[_Block]:
    """Those that a wire in `read` depends on, since all others keep the trace."""
    firsts = itertools.accumulate((parameter_count(gate.name) for gate in circuit.gates), initial=0)
    factors = [(first, *x) for gate, first in zip(circuit.gates, firsts, strict=False) for x in _factors(gate)]
    needed, kept = set(read), list[Any]()
    for first, wires, factor in reversed(factors):
        if needed.intersection(wires):
            needed.update(wires)
            angle = Multiple(first + x.key, x.factor) if isinstance(x := factor.angle, Multiple) else x
            kept.append((wires, factor._replace(angle=angle)))
    blocks, latest, waiting = list[_Block](), dict[int, _Block](), collections.defaultdict[int, list[_Factor]](list)

    def add(wires: Any, factor: _Factor) -> None:
        if (block := latest.get(wires[0])) is None or block is not latest.get(wires[1]):
            blocks.append(block := _Block(wires, []))
            latest.update(dict.fromkeys(wires, block))
        first, second = (waiting.pop(wire, []) for wire in block.wires)
        block.stages.append((first, second, factor if wires == block.wires else _swapped(factor)))

    for wires, factor in reversed(kept):
        waiting[wires[0]].append(factor) if len(wires) == 1 else add(wires, factor)
    for wire in sorted(read):
        if wire not in latest:  # It gets a partner that is no wire of the register.
            add((wire, ~wire), _constant(np.eye(16)))
        elif last := waiting.pop(wire, []):
            sides = (last, []) if latest[wire].wires[0] == wire else ([], last)
            latest[wire].stages.append((*sides, _constant(np.eye(16))))
    return blocks


def _order(blocks: Sequence[_Block]) -> Iterator[int]:
    """Again and again, all that the wire which needs the fewest new ones depends on."""
    ancestors, wires, bits = dict[int, int](), dict[int, int](), dict[int, int]()
    for number, block in enumerate(blocks):
        a, b = (bits.setdefault(wire, 1 << len(bits)) for wire in block.wires)
        for table, own in ((ancestors, 1 << number), (wires, a | b)):
            table.update(dict.fromkeys(block.wires, table.get(block.wires[0], 0) | table.get(block.wires[1], 0) | own))
    done = started = 0
    while ancestors:
        wire = min(ancestors, key=lambda w: ((wires[w] & ~started).bit_count(), (ancestors[w] & ~done).bit_count()))
        yield from wires_in(ancestors[wire] & ~done)
        done, started = done | ancestors.pop(wire), started | wires[wire]


class _Move(NamedTuple):
    block: int
    words: list[int]
    """Those that are read after it."""
    ended: list[int]
    """The wires that are traced out then."""
    width: int


def _schedule(blocks: Sequence[_Block], words: Sequence[tuple[int, int]]) -> list[_Move]:
    order = list(_order(blocks))
    last = {wire: time for time, number in enumerate(order) for wire in blocks[number].wires}
    moves, ends = [_Move(number, [], [], 0) for number in order], dict(last)
    for number, (flips, signs) in enumerate(words):
        moves[time := max((last[wire] for wire in wires_in(flips | signs)), default=0)].words.append(number)
        ends |= {wire: max(ends[wire], time) for wire in wires_in(flips | signs)}
    for wire, time in ends.items():
        moves[time].ended.append(wire)
    live = set[int]()
    for time, move in enumerate(moves):
        live.update(blocks[move.block].wires)
        moves[time] = move._replace(width=len(live))
        live.difference_update(move.ended)
    return moves


class _Matrices:
    """Builds the blocks' matrices in a few ops on all of them at once."""

    def __init__(self, angles: Angles) -> None:
        self._angles, self.rows = angles, dict[int, int]()
        """The row of the function's argument for each position of `Angles`."""

    def _folded(self, factor: _Factor) -> _Factor:
        angle: Any = factor.angle
        if isinstance(angle, Multiple):
            position = int(self._angles.positions[angle.key])
            if (number := self._angles.number(position)) is None:
                return factor._replace(angle=Multiple(self.rows.setdefault(position, len(self.rows)), angle.factor))
            angle = number * angle.factor
        if angle is None:
            return factor
        features = (
            [1, angle, math.sqrt(max(1 - angle, 0)), 0, 0] if factor.is_probability else _features(np.array(angle))
        )
        return _constant(np.tensordot(features, factor.parts, 1))

    def chain(self, factors: Sequence[_Factor], size: int) -> list[_Factor]:
        """The factors with each constant one multiplied into a neighbour."""
        chain = [_constant(np.eye(size))]
        for factor in map(self._folded, factors):
            if factor.angle is None:
                chain[-1] = chain[-1]._replace(parts=factor.parts[0] @ chain[-1].parts)
            elif chain[-1].angle is None:
                chain[-1] = factor._replace(parts=factor.parts @ chain[-1].parts[0])
            else:
                chain.append(factor)
        return chain


def _evaluated(factors: Sequence[Any], given: Any) -> Any:
    import jax.numpy as jnp

    parts = np.stack([factor.parts for factor in factors])
    if all(factor.angle is None for factor in factors):
        return jnp.asarray(parts[:, 0])
    rows, scales = map(
        np.array, zip(*((x.angle.key, x.angle.factor) if x.angle else (0, 0.0) for x in factors), strict=True)
    )
    x, is_probability = given[rows] * scales, np.array([factor.is_probability for factor in factors])
    features = _features(x, jnp)
    if is_probability.any():
        root = jnp.sqrt(jnp.where(is_probability & parts[:, 2].any((1, 2)), 1 - x, 1))
        features = jnp.where(is_probability[:, None], jnp.stack([jnp.ones_like(x), x, root, x, x], -1), features)
    return (features[:, :, None, None] * parts).sum(1)


def _times(later: Any, earlier: Any) -> Any:
    return later @ earlier if later.shape[-1] > 4 else (later[..., None] * earlier[:, None]).sum(2)


def _products(matrices: Any, lengths: np.ndarray) -> Any:
    """The product of each stretch of `matrices`, the first on the right. Each round halves the stretches."""
    import jax.numpy as jnp

    while lengths.max() > 1:
        halves, starts = (lengths + 1) // 2, np.cumsum(lengths) - lengths
        earlier = np.repeat(starts - 2 * (np.cumsum(halves) - halves), halves) + 2 * np.arange(halves.sum())
        later = np.where(earlier + 1 < np.repeat(starts + lengths, halves), earlier + 1, len(matrices))
        padded = jnp.concatenate([matrices, np.eye(matrices.shape[-1])[None]])
        matrices, lengths = _times(padded[later], matrices[earlier]), halves
    return matrices


def _advance(state: Any, live: list[int], wires: Sequence[int], matrix: Any) -> tuple[Any, list[int]]:
    import jax

    for side in (1, 0):
        matrix = matrix if wires[side] in live else (jax.numpy.moveaxis(matrix, 2 + side, -1) * _ZERO_STATE).sum(-1)
    axes = [live.index(wire) for wire in wires if wire in live]
    product = jax.lax.dot_general(state, matrix, ((axes, list(range(2, matrix.ndim))), ((), ())))
    return product, [*(wire for wire in live if wire not in wires), *wires]


def _run(blocks: Sequence[_Block], moves: Sequence[_Move], words: Any, matrices: Any) -> tuple[Any, list[int]]:
    """The words' values, and their numbers in that order."""
    import jax
    import jax.numpy as jnp

    live: list[int] = []

    def stretch(moves: Sequence[_Move], state: Any, matrices: Any) -> tuple[Any, list[Any]]:
        found = []
        for move, matrix in zip(moves, jnp.unstack(matrices), strict=True):
            state, live[:] = _advance(state, live, blocks[move.block].wires, matrix)
            if move.words:
                letters = [[_letter(words[number], wire) for wire in live] for number in move.words]
                found.append(state.reshape(-1)[np.ravel_multi_index(np.array(letters).T, state.shape)])
            if move.ended:
                state = state[tuple(0 if wire in move.ended else slice(None) for wire in live)]
                live[:] = [wire for wire in live if wire not in move.ended]
        return state, found

    length, state, values = _stretch_length(moves), jnp.ones(()), list[Any]()
    for start in range(0, len(moves), length):
        own = moves[start : start + length]
        run = functools.partial(stretch, own)
        given = matrices[np.array([move.block for move in own])].reshape(-1, 4, 4, 4, 4)
        state, found = (run if length == len(moves) else jax.checkpoint(run))(state, given)
        values += found
    return jnp.concatenate(values), [number for move in moves for number in move.words]


def _letter(word: tuple[int, int], wire: int) -> int:
    return 0 if wire < 0 else (0, 1, 3, 2)[(word[0] >> wire & 1) + 2 * (word[1] >> wire & 1)]


def _stretch_length(moves: Sequence[_Move]) -> int:
    return len(moves) if sum(4**move.width for move in moves) <= _MAX_SAVED_COEFFICIENTS else math.isqrt(len(moves))


def _check_probabilities(circuit: Circuit, angles: Angles) -> None:
    flags = [gate.name in NOISE_OPS for gate in circuit.gates for _ in range(parameter_count(gate.name))]
    positions = np.unique(angles.positions[np.array(flags, bool)])
    if unproven := [x for x in positions.tolist() if (number := angles.number(x)) is None or not 0 <= number <= 1]:
        check_probability(angles.rows(np.array(unproven)))


def _build(circuit: Circuit, words: Any, blocks: Any, moves: Any, angles: Angles, cotangent: Any = None) -> Any:
    maker, stages = _Matrices(angles), [stage for block in blocks for stage in block.stages]
    chains = [maker.chain(stage[side], 4) for side in (0, 1) for stage in stages]
    joint = [maker.chain([stage[2]], 16)[0] for stage in stages]
    if cotangent is None:
        _check_probabilities(circuit, angles)

    def one_copy(given: Any) -> Any:
        import jax.numpy as jnp

        single = _products(_evaluated(list(itertools.chain(*chains)), given), np.array(list(map(len, chains))))
        both = (single[: len(stages), :, None, :, None] * single[len(stages) :, None, :, None, :]).reshape(-1, 16, 16)
        matrices = _products(_evaluated(joint, given) @ both, np.array([len(block.stages) for block in blocks]))
        values, numbers = _run(blocks, moves, words, matrices)
        rows = {words[number]: row for row, number in enumerate(numbers)}
        terms = [(k, rows[term[:2]], term.weight) for k, output in enumerate(circuit.outputs) for term in output]
        owners, sources, weights = map(np.array, zip(*terms, strict=True))
        return jnp.zeros(len(circuit.outputs)).at[owners].add(values[sources] * weights)

    return run_in_jax(one_copy, angles, np.array(list(maker.rows), np.int64), cotangent)


def _analyze(circuit: Circuit, limits: Limits) -> Plan:
    if not circuit.layout.is_mixed:
        raise Obstacle("the register is pure")
    limits.require(plans.OVERHEAD)
    words = list(dict.fromkeys((term.flips, term.signs) for output in circuit.outputs for term in output))
    blocks = _blocks(circuit, set(wires_in(functools.reduce(int.__or__, itertools.chain(*words)))) or {0})
    if len(blocks) > MAX_BLOCKS:
        raise Obstacle(f"it has more than {MAX_BLOCKS:,} gates on two wires")
    moves = _schedule(blocks, words)
    if (width := max(move.width for move in moves)) > MAX_WIDTH:
        raise Obstacle(f"{width} wires are live at once")
    copies, length = circuit.layout.copies, _stretch_length(moves)
    cost = copies * sum(_PER_BLOCK + _PER_COEFFICIENT * 4**move.width for move in moves) + plans.OVERHEAD
    reason = f"its Pauli coefficients are real, and at most {width} wires are live at once"
    memory = 8 * copies * 4**width * (3 if length == len(moves) else 3 + 2 * length)
    return Plan(limits.require(cost), reason, functools.partial(_build, circuit, words, blocks, moves), memory)


PAULI_BASIS = Method("pauli-basis", _analyze)
