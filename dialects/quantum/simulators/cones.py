"""The method `light-cone`: each term on the few gates that can change it. Cones of one shape run as a batch."""

from __future__ import annotations

import collections
import functools
import itertools
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from bridge import hlo
from dialects.quantum.ir.circuits import Circuit, Term, parameter_count, wires_in
from dialects.quantum.ir.gates import GATES
from dialects.quantum.ir.records import Conserved
from dialects.quantum.ir.register import Layout
from dialects.quantum.ir.tables import Placed
from dialects.quantum.simulators import plans, sector
from dialects.quantum.simulators.angles import Angles, rows_of, summed_rows
from dialects.quantum.simulators.parts import Part, run_densely
from dialects.quantum.simulators.plans import Limits, Method, Obstacle, Plan
from dialects.quantum.simulators.sparse import engine
from dialects.quantum.simulators.statevector.method import simulator_class

MAX_WIDTH = 34
_MAX_SPARSE_WIDTH = 10
_MAX_MEMBERSHIPS = 20_000_000
_PER_DENSE_PART = 10_000.0
_Word = tuple[int, int]


@functools.lru_cache(1 << 14)
def _roles(gate: Placed) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The wires whose Z the gate commutes with, and the others."""
    if sector.conserved_by(gate) == Conserved.BITS:
        return (*gate.controls, *gate.wires), ()
    letters = gate.word or "Z" * GATES[gate.name].controls + "X" * len(gate.wires)
    moved = tuple(wire for wire, letter in zip(gate.wires, letters, strict=False) if letter not in "IZ")
    return (*gate.controls, *(wire for wire in gate.wires if wire not in moved)), moved


def _memberships(circuit: Circuit, words: Sequence[_Word]) -> tuple[list[int], list[int]]:
    """For each gate and for each wire, a mask with the words in whose cone it is.

    Going back, a word becomes an operator that commutes with Z on some wires of its cone. A gate that acts on the cone
    only through Z on those wires commutes with the operator, and so drops out.
    """
    inside, moved = [0] * circuit.layout.qubits, [0] * circuit.layout.qubits
    for number, (flips, signs) in enumerate(words):
        for masks, wires in ((inside, flips | signs), (moved, flips)):
            for wire in wires_in(wires):
                masks[wire] |= 1 << number
    found = []
    for done, gate in enumerate(reversed(circuit.gates), 1):
        still, moving = _roles(gate)
        members = functools.reduce(operator.or_, [moved[wire] for wire in still] + [inside[wire] for wire in moving])
        found.append(members)
        for wire in (*still, *moving):
            inside[wire] |= members
        for wire in moving:
            moved[wire] |= members
        if done % 64 == 0:
            _require_narrow(inside)
    _require_narrow(inside)
    return found[::-1], inside


def _require_narrow(inside: Sequence[int]) -> None:
    if functools.reduce(operator.and_, inside):
        raise Obstacle("the light cone of a term covers every wire")


def _by_word(masks: Sequence[int], count: int) -> list[tuple[int, ...]]:
    if sum(mask.bit_count() for mask in masks) > _MAX_MEMBERSHIPS:
        raise Obstacle(f"the light cones hold more than {_MAX_MEMBERSHIPS:,} gates")
    found: list[list[int]] = [[] for _ in range(count)]
    for position, mask in enumerate(masks):
        while mask:
            found[(mask & -mask).bit_length() - 1].append(position)
            mask &= mask - 1
    return list(map(tuple, found))


def _parts(circuit: Circuit, words: Sequence[_Word], limits: Limits) -> list[tuple[Part, list[int]]]:
    """Each part, with the number of the word of each of its rows."""
    gate_masks, wire_masks = _memberships(circuit, words)
    widths = _by_word(wire_masks, len(words))
    if (width := max(map(len, widths))) > MAX_WIDTH:
        raise Obstacle(f"the light cone of a term has {width} wires")
    limits.require(sum(plans.amplitudes(len(wires)) for wires in set(widths)) * circuit.layout.copies)
    cones = collections.defaultdict(list)
    for number, cone in enumerate(zip(widths, _by_word(gate_masks, len(words)), strict=True)):
        cones[cone].append(number)
    firsts = list(itertools.accumulate((parameter_count(gate.name) for gate in circuit.gates), initial=0))
    shapes = collections.defaultdict(list)
    for (wires, positions), numbers in cones.items():
        local = {wire: place for place, wire in enumerate(wires)}.__getitem__
        listed = (circuit.gates[position] for position in positions)
        gates = tuple(
            Placed(x.name, x.word, tuple(map(local, x.wires)), tuple(map(local, x.controls)), x.adjoint) for x in listed
        )
        terms = tuple((Term(*(sum(1 << local(w) for w in wires_in(mask)) for mask in words[k])),) for k in numbers)
        uses = [use for position in positions for use in range(firsts[position], firsts[position + 1])]
        shapes[max(len(wires), 1), gates, terms].append((uses, numbers))
    return [
        (
            Part(*shape, np.array([uses for uses, _ in members], np.int64).T),
            list(itertools.chain(*zip(*(numbers for _, numbers in members), strict=True))),
        )
        for shape, members in shapes.items()
    ]


def _is_sparse(part: Part, is_native: bool) -> bool:
    return is_native and part.qubits <= _MAX_SPARSE_WIDTH


def _cost(part: Part, layout: Layout, is_native: bool) -> float:
    count = part.members * layout.copies
    if _is_sparse(part, is_native):
        return sector.full_support_pairs(*part[:3]) * plans.PER_PAIR * -(-count // 4) / 2
    return (
        plans.dense_cost(Circuit(Layout(part.qubits, layout.dtype, (count,)), part.gates, part.outputs))
        + _PER_DENSE_PART
    )


def _build(circuit: Circuit, words: Any, parts: Any, is_native: bool, angles: Angles, cotangent: Any = None) -> Any:
    sparse, dense = ([x for x in parts if _is_sparse(x[0], is_native) == flag] for flag in (True, False))
    rows = {words[number]: row for row, number in enumerate(k for _, numbers in (*sparse, *dense) for k in numbers)}
    terms = [(k, rows[term[:2]], term.weight) for k, output in enumerate(circuit.outputs) for term in output]
    owners, sources, weights = map(np.array, zip(*terms, strict=True))
    factors = hlo.constant(weights[:, None].astype(float))
    given = None if cotangent is None else summed_rows(len(rows), sources, rows_of(cotangent, owners) * factors)
    runs: list[Any] = [(sum(x.rows for x, _ in sparse), functools.partial(engine.run_natively, [x for x, _ in sparse]))]
    make = simulator_class(is_native)
    runs += [(part.rows, functools.partial(run_densely, make, circuit.layout.dtype, part)) for part, _ in dense]
    found, start = [], 0
    for count, run in runs:
        found += [run(angles, None if given is None else hlo.narrow(given, 0, start, count))] if count else []
        start += count
    if cotangent is not None:
        return None
    return summed_rows(len(circuit.outputs), owners, rows_of(hlo.concatenate(found), sources) * factors)


def _analyze(circuit: Circuit, limits: Limits) -> Plan:
    plans.require_pure(circuit)
    layout, words = (
        circuit.layout,
        list(dict.fromkeys((x.flips, x.signs) for output in circuit.outputs for x in output)),
    )
    parts = _parts(circuit, words, limits)
    cost = limits.require(sum(_cost(part, layout, limits.is_native) for part, _ in parts) + plans.OVERHEAD)
    reason = f"each of the {len(words):,} terms depends on at most {max(part.qubits for part, _ in parts)} wires"
    memory = max(3 * layout.dtype.itemsize * part.members * layout.copies << part.qubits for part, _ in parts)
    return Plan(cost, reason, functools.partial(_build, circuit, words, parts, limits.is_native), memory)


LIGHT_CONE = Method("light-cone", _analyze)
