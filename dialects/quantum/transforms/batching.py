"""`vmap` over a circuit: the members become the register's batch, times the one that it has of its own."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

from bridge import ext
from dialects.quantum.ir import ops
from dialects.quantum.ir.definition import DEFINED

_RANKS = {"q": 2, "pair": 3, "other": 3, "matrix": 2, "amplitudes": 1, "coefficients": 1, "weights": 1, "before": 1}
_RANKS |= {"entries": 2, "matrices": 3}
"""How many dimensions an argument has besides a batch. A readout's cotangent always has one, and the rest none."""
_OPAQUE = ("q", "pair", "other")


def _batched(op: Any, size: int, shapes: Mapping[str, Sequence[int]], results: Sequence[Any], **arguments: Any) -> Any:
    if op in (ops.alloc, ops.alloc_mixed):
        return op(**arguments | {"batch": size * (arguments["batch"] or 1)})
    first = next(iter(shapes))
    own = shapes[first][first == "pair" :][: len(shapes[first]) - _RANKS[first]]
    copies, is_backward = math.prod(own), first == "pair"
    for name, shape in shapes.items():
        tensor = arguments[name]
        # A backward op sums the gradient of an argument that the copies share.
        if name not in _OPAQUE and (is_backward or name == first or tensor.ndim > _RANKS.get(name, 0)):
            rest = shape[len(own) :] if name == "cotangent" else shape[len(shape) - _RANKS.get(name, 0) :]
            rows = tensor.reshape(
                size if tensor.ndim > len(shape) else 1, copies if len(rest) < len(shape) else 1, *rest
            )
            arguments[name] = rows.expand(size, copies, *rest).flatten(0, 1)
    returned = op(**arguments)
    parts = list(returned) if isinstance(returned, tuple) else [returned]
    for k in range(DEFINED[op] is not None, len(parts)):
        rows = parts[k].unflatten(0, (size, copies))
        parts[k] = rows if rows.ndim == 1 + len(results[k]) else rows.sum(1, dtype=rows.dtype) if own else rows[:, 0]
    return parts if isinstance(returned, tuple) else parts[0]


def register_rules() -> None:
    """Give each op that has been defined its rule. A table has none, since it fixes which angles have a batch."""
    for op in DEFINED:
        if {"table", "description"}.isdisjoint(ext.bind(op, (), {})) and op not in (ops.shot_count, ops.misread):
            ext.register_batching(op, functools.partial(_batched, op))
