"""Running parts on their supports: by the native kernel, or for one part in StableHLO alone."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from bridge import ext, hlo
from bridge import kernels as k
from dialects.quantum.ir.circuits import parameter_count
from dialects.quantum.simulators.angles import Angles, data, rows_of, summed_rows
from dialects.quantum.simulators.parts import Part
from dialects.quantum.simulators.sparse import kernels
from dialects.quantum.simulators.sparse.support import Form, Kind, PairStep, Support
from dialects.quantum.simulators.sparse.sweeps import FIXED, SHARED, VARYING, Tables, Variant

Tensor = hlo.Tensor
LANES = k.vector_bytes() // 8
_TASKS_OF_A_PART = 16
"""They do not depend on the number of threads, so neither does the rounding."""
PARALLEL_PAIRS = 10_000


class _Program(NamedTuple):
    slots: int
    steps: list[PairStep]
    forms: list[list[Form]]

    @property
    def work(self) -> int:
        tables = [step.pairs for step in self.steps] + [form.pairs for form in itertools.chain(*self.forms)]
        return sum(len(pairs) + 8 for pairs in tables)


@functools.lru_cache(2)  # The backward program has the forward one's.
def _programs(*shapes: tuple[Any, Any]) -> list[_Program]:
    def program(gates: Any, outputs: Any) -> _Program:
        support, firsts = Support(), itertools.accumulate((parameter_count(gate.name) for gate in gates), initial=0)
        steps = [step for gate, first in zip(gates, firsts, strict=False) for step in support.apply(gate, first)]
        return _Program(len(support), steps, support.forms(outputs))

    return list(itertools.starmap(program, shapes))


def _programs_of(parts: Sequence[Part]) -> list[_Program]:
    return _programs(*((tuple(part.gates), tuple(part.outputs)) for part in parts))


class _Waves:
    """The distinct multiples of angles that steps take the cos and the sin of."""

    def __init__(self) -> None:
        self._rows: dict[tuple[int, float], int] = {}

    def row(self, position: int, rate: float) -> int:
        return self._rows.setdefault((position, rate), len(self._rows))

    def __len__(self) -> int:
        return len(self._rows)

    @property
    def positions(self) -> np.ndarray:
        return np.array([position for position, _ in self._rows], np.int64)

    @property
    def rates(self) -> Tensor:
        return hlo.constant(np.array([rate for _, rate in self._rows], np.float64)[:, None])


def cos_and_sin(x: Tensor) -> list[Tensor]:
    return [hlo.unary("cosine", x), hlo.unary("sine", x)]


def _padded(count: int, lanes: int) -> int:
    return -(-count // lanes) * lanes


def _flat(x: Tensor) -> Tensor:
    return hlo.reshape(x, [hlo.numel(x.shape)])


def run_natively(parts: Sequence[Part], angles: Angles, cotangent: Tensor | None) -> Any:
    """The parts' outputs one after another; or with their cotangent, nothing but gradients added to `angles`.

    A part's columns are its members times the copies. One of the two is padded to whole vectors.
    """
    programs, is_single = _programs_of(parts), len(parts) == parts[0].members == 1
    lanes = 1 if is_single and angles.copies == 1 else LANES
    copies = _padded(angles.copies, lanes) if angles.copies > 1 else 1
    variant = Variant(lanes, not all(step.is_real for program in programs for step in program.steps))
    tables, shared, varying, tasks, works = Tables(), _Waves(), _Waves(), list[Any](), list[int]()
    wave_rows, output_rows, value_count = list[int](), list[int](), 0
    for part, program in zip(parts, programs, strict=True):
        members = part.members if copies > 1 else _padded(part.members, lanes)
        starts, own = (len(tables.steps), len(tables.bounds) // 3, len(wave_rows)), itertools.count()
        for step in program.steps:
            positions = [] if step.use is None else angles.positions[part.uses[step.use]].tolist()
            if not positions or (is_single and positions[0] >= 0):
                tables.add_step(step, *((SHARED, shared.row(positions[0], step.rate)) if positions else (FIXED, 0)))
            else:
                tables.add_step(step, VARYING, next(own))
                wave_rows += [varying.row(position, step.rate) for position in np.resize(positions, members).tolist()]
        for number, forms in enumerate(program.forms):
            tables.add_output(forms)
            output_rows += range(value_count + number * members, value_count + number * members + part.members)
        width, spans = members * copies, (starts[0], len(tables.steps), starts[1], len(tables.bounds) // 3)
        for start in range(0, width, length := _padded(-(-width // _TASKS_OF_A_PART), lanes)):
            stop = min(start + length, width)
            tasks.append((*spans, program.slots, start, stop, width, starts[2] * copies, value_count * copies))
            works.append(program.work * (stop - start) // lanes)
        value_count += len(part.outputs) * members

    def widened(x: Tensor) -> Tensor:
        return hlo.pad(x, 0.0, [0, 0], [0, copies - angles.copies])

    by_work = np.argsort(works, kind="stable")  # Dealt out in turn, each thread's share is about as long.
    order = np.concatenate([by_work[turn::_TASKS_OF_A_PART] for turn in _dealt()])
    waves = cos_and_sin(widened(angles.rows(varying.positions) * varying.rates))
    operands = [
        *map(data, (np.array(tasks, np.int64)[order], *tables.of_steps(), *tables.of_forms())),
        hlo.stack(cos_and_sin(angles.shared(shared.positions) * _flat(shared.rates))),
        hlo.stack([_flat(rows_of(wave, np.array(wave_rows, np.int64))) for wave in waves]),
        hlo.constant(sum(works) > PARALLEL_PAIRS),
    ]
    target, kind = (
        kernels.target(variant, cotangent is not None),
        functools.partial(hlo.tensor_type, dtype=torch.float64),
    )
    if cotangent is None:
        (values,) = hlo.custom_call(target, [kind((value_count, copies))], operands)
        return rows_of(hlo.narrow(values, 1, 0, angles.copies), np.array(output_rows))
    weights = widened(summed_rows(value_count, np.array(output_rows), cotangent))
    types = [kind((len(tasks), len(shared), lanes)), kind((len(wave_rows), copies))]
    sums, slopes = hlo.custom_call(target, types, [*operands, weights])
    slopes = summed_rows(len(varying), np.array(wave_rows, np.int64), hlo.narrow(slopes, 1, 0, angles.copies))
    angles.add_gradients(shared.positions, hlo.unsqueeze(hlo.reduce("add", sums, [0, 2]), 1) * shared.rates)
    angles.add_gradients(varying.positions, slopes * varying.rates)
    return None


def _dealt() -> list[int]:
    """The numbers below `_TASKS_OF_A_PART` in an order whose halves, quarters and so on have equal sums, or nearly."""
    return functools.reduce(lambda order, _: [x for y in order for x in (y, 2 * len(order) - 1 - y)], range(4), [0])


def run_portably(part: Part, angles: Angles, cotangent: Tensor | None) -> Any:
    """`run_natively` for one part of one member. Each step is a trip of a loop, padded with a slot that stays 0."""
    ((slots, steps, outputs),) = _programs_of([part])
    pairs = np.full((len(steps), max((len(step.pairs) for step in steps), default=0), 2), slots, np.int32)
    for row, step in zip(pairs, steps, strict=True):
        row[: len(step.pairs), : 1 if step.kind is Kind.SCALE else 2] = step.pairs[
            :, : 1 if step.kind is Kind.SCALE else 2
        ]
    turning = np.array([number for number, step in enumerate(steps) if step.use is not None], int)
    positions = angles.positions[np.array([steps[number].use for number in turning], int)]
    matrices, rates = np.array([step.matrix for step in steps], complex), np.array([steps[x].rate for x in turning])
    forms = [(number, form) for number, both in enumerate(outputs) for form in both]
    owners = np.concatenate([np.full(len(form.pairs), number, np.int32) for number, form in forms])
    weights = np.concatenate([form.values * 1j**form.is_imaginary for _, form in forms]).astype(complex)
    tables = pairs, matrices.reshape(-1, 2, 2), np.concatenate([form.pairs for _, form in forms]), weights, owners

    def one_copy(given: Any, pairs: Any, matrices: Any, links: Any, weights: Any, owners: Any) -> Any:
        import jax
        import jax.numpy as jnp

        def step(state: Any, row: Any) -> tuple[Any, None]:
            places, matrix, cos, sin = row
            return state.at[places].set(cos * state[places] + sin * (state[places][:, None] * matrix).sum(2)), None

        cos = jnp.zeros(len(steps)).at[turning].set(jnp.cos(given * rates))
        sin = jnp.ones(len(steps)).at[turning].set(jnp.sin(given * rates))
        state = jax.lax.scan(step, jnp.zeros(slots + 1, complex).at[0].set(1), (pairs, matrices, cos, sin))[0]
        return jnp.zeros(len(outputs)).at[owners].add((state[links[:, 0]].conj() * weights * state[links[:, 1]]).real)

    return run_in_jax(one_copy, angles, positions, cotangent, *map(hlo.constant, tables))


def run_in_jax(one_copy: Any, angles: Angles, positions: np.ndarray, cotangent: Tensor | None, *tables: Tensor) -> Any:
    """Build `one_copy(the angles at positions, *tables)` for each copy, or add its gradients to `angles`."""

    def run(given: Any, cotangent: Any, *tables: Any) -> Any:
        import jax

        def outputs(given: Any) -> Any:
            if angles.copies == 1:
                return one_copy(given[:, 0], *tables)[:, None]
            return jax.vmap(lambda column: one_copy(column, *tables), 1, 1)(given)

        return outputs(given) if cotangent is None else jax.vjp(outputs, given)[1](cotangent)

    (result,) = ext.call_jax(run, angles.rows(positions), cotangent, *tables)
    return result if cotangent is None else angles.add_gradients(positions, result)
