"""Summing the cotangents of a tensor.

Those of `x[3]` or `x[l, w]` are kept apart and joined once: a circuit picks thousands of angles from one tensor, and
padding each with zeros would be quadratic.
"""

from __future__ import annotations

import collections
import dataclasses
import itertools
import math

import torch
from torch import fx

from bridge.autodiff.scopes import Scope
from bridge.graph.nodes import example

aten = torch.ops.aten
Path = tuple[tuple[int, int], ...]
"""Successive `select`s, each as a dimension and an index."""

_SPARSEST = 8


def _meta(shape: list[int], like: fx.Node) -> torch.Tensor:
    return torch.empty(shape, dtype=example(like).dtype, device="meta")


def _sum(scope: Scope, terms: list[fx.Node]) -> fx.Node:
    while len(terms) > 1:
        pairs = zip(terms[0::2], terms[1::2], strict=False)
        terms = [*(scope.call(torch.add, a, b) for a, b in pairs), *terms[len(terms) & ~1 :]]
    return terms[0]


def _stack(scope: Scope, parts: list[fx.Node]) -> fx.Node:
    shape = list(example(parts[0]).shape)
    rows = [
        scope.add("call_function", aten.unsqueeze.default, (part, 0), val=_meta([1, *shape], part)) for part in parts
    ]
    return scope.add("call_function", aten.cat.default, (rows,), val=_meta([len(parts), *shape], parts[0]))


@dataclasses.dataclass
class Cotangent:
    pieces: list[tuple[Path, fx.Node]] = dataclasses.field(default_factory=list)

    def selected_from(self, dim: int, index: int) -> list[tuple[Path, fx.Node]]:
        """The pieces as those of the tensor that this one is a `select` of."""
        return [(((dim, index), *path), piece) for path, piece in self.pieces]

    def total(self, scope: Scope, shape: list[int]) -> fx.Node:
        groups: dict[tuple[int, ...], dict[tuple[int, ...], list[fx.Node]]] = {}
        for path, piece in self.pieces:
            left = list(range(len(shape)))
            picked = sorted((left.pop(dim), index) for dim, index in path)
            places = groups.setdefault(tuple(dim for dim, _ in picked), collections.defaultdict(list))
            places[tuple(index for _, index in picked)].append(piece)
        return _sum(scope, [_placed(scope, shape, dims, places) for dims, places in groups.items()])


def _placed(
    scope: Scope, shape: list[int], dims: tuple[int, ...], places: dict[tuple[int, ...], list[fx.Node]]
) -> fx.Node:
    summed = {place: _sum(scope, pieces) for place, pieces in places.items()}
    model, sizes = next(iter(summed.values())), [shape[dim] for dim in dims]
    if not dims:
        return model
    if math.prod(sizes) <= _SPARSEST * len(summed):
        zero = scope.call(torch.zeros_like, model)
        rows = _stack(scope, [summed.get(place, zero) for place in itertools.product(*map(range, sizes))])
    else:
        flat = torch.tensor([sum(i * math.prod(sizes[k + 1 :]) for k, i in enumerate(place)) for place in summed])
        where = scope.add("get_attr", "places", attribute=flat)
        rows = scope.call(_scattered, _stack(scope, list(summed.values())), where, math.prod(sizes))
    return scope.call(
        lambda x, sizes, dims: x.unflatten(0, sizes).movedim(tuple(range(len(dims))), dims), rows, sizes, dims
    )


def _scattered(rows: torch.Tensor, places: torch.Tensor, count: int) -> torch.Tensor:
    return rows.new_zeros(count, *rows.shape[1:]).index_put((places,), rows)
