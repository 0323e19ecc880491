"""Making tables of a captured run of gates."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import fx

from bridge import ext
from dialects.quantum.ir import ops
from dialects.quantum.ir.gates import NAMED_GATES
from dialects.quantum.ir.register import Layout
from dialects.quantum.ir.tables import Placed, Source, Table

_OPS = {name: op for op, name in ops.UNITARY_NAMES.items() if name in NAMED_GATES}
RUN_OPS = (*_OPS.values(), ops.begin_modified, ops.end_modified)
_MIN_GATES = 16

_Entry = tuple[Placed | None, Any]
"""A gate with its call, or None with the call of a marker."""


def _placed(form: Any) -> Placed | None:
    if (name := ops.UNITARY_NAMES.get(form.target)) is None:
        return None
    given = ext.bind(form.target, form.args, {})
    return Placed(name, given.get("word"), tuple(given["wires"]), tuple(given["controls"]), given["adjoint"])


def _entries(calls: Sequence[Any]) -> list[_Entry]:
    """The gates of a run, with `adjoint` and `ctrl` applied wherever both their markers lie in it."""
    placed, modified = functools.cache(_placed), functools.cache(Placed.modified)
    entries: list[Any] = []
    starts: list[int] = []
    for call in calls:
        if call.form.target is ops.end_modified and starts:
            given, start = ext.bind(ops.end_modified, call.form.args, {}), starts.pop()
            controls, adjoint = tuple(given["controls"]), given["adjoint"]
            inner = entries[:start:-1] if adjoint else entries[start + 1 :]
            entries[start:] = [(modified(gate, controls, adjoint), its_call) for gate, its_call in inner]
            continue
        if call.form.target is ops.begin_modified:
            starts.append(len(entries))
        entries.append((placed(call.form), call))
    return entries


def _add_one(run: ext.Run, q: fx.Node, gate: Placed | None, call: Any) -> fx.Node:
    if gate is None:
        return run.add(call.form.target, (q, *call.form.args[1:]), call)
    word = [] if gate.word is None else [gate.word]
    return run.add(
        _OPS[gate.name], (q, *call.operands[1:], *word, list(gate.wires), list(gate.controls), gate.adjoint), call
    )


def _add_table(run: ext.Run, q: fx.Node, layout: Layout, entries: Sequence[Any]) -> fx.Node:
    gates: dict[Placed, int] = {}
    order = [gates.setdefault(gate, len(gates)) for gate, _ in entries]
    angles, first = [angle for _, call in entries for angle in call.operands[1:]], entries[0][1]
    numbers = list(map(run.number, angles))
    sources = np.array(
        [len(angle.type.shape) + (number is None) for angle, number in zip(angles, numbers, strict=True)], np.int64
    )
    positions, operands = np.zeros_like(sources), []
    for source, shape in ((Source.SHARED, ()), (Source.BATCHED, (layout.copies,))):
        is_there = sources == source
        node, positions[is_there] = run.stack(list(itertools.compress(angles, is_there.tolist())), shape, first)
        operands.append(node)
    known = np.array([number for number in numbers if number is not None], np.float64)
    distinct, positions[sources == Source.NUMBERS] = np.unique(known, return_inverse=True)
    table = Table(list(gates), np.array(order), sources, positions, distinct)
    return run.add(ops.gates, (q, *operands, table.text()), first)


def pack_run(run: ext.Run) -> fx.Node:
    """Append a table for each long stretch of gates that fit one, and an op for each other call."""
    q, layout = run.source, Layout.of(ext.example(run.source))
    fits = functools.cache(lambda gate: not layout.is_mixed and gate is not None and gate.fits_table)
    for does_fit, group in itertools.groupby(_entries(run.calls), lambda entry: fits(entry[0])):
        entries = list(group)
        if does_fit and len(entries) >= _MIN_GATES:
            q = _add_table(run, q, layout, entries)
            continue
        for gate, call in entries:
            q = _add_one(run, q, gate, call)
    return q
