"""Refusing a change in place that Python would see under two names, and a program under one.

After `y = a if c else b`, Python's `y` is `a` or `b` itself, but the result of a region is a new tensor.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor, fx

from bridge.adapters.torch import pytree, storage_key
from bridge.adapters.torch_tracer import without_function_modes
from bridge.capture.context import context
from bridge.errors import BridgeError, SourceLine, user_line
from bridge.graph.nodes import all_nodes, example, placeholders
from bridge.graph.passes.functionalize import written_storages
from bridge.graph.regions import region_call


class Alias(NamedTuple):
    """A tensor that a region made, where Python would have one of the `sources`. It holds them for their keys."""

    tensor: Tensor
    sources: Sequence[Tensor]
    name: str
    where: SourceLine | None


def note_aliases(made: Sequence[Sequence[Tensor]], sources: Sequence[Mapping[Any, Tensor]]) -> None:
    """Each row of `made` stands for one of the rows of `sources`, whose keys start with the names."""
    if context.rehearsal is None:
        where = user_line()
        with without_function_modes():
            for row in made:
                for tensor, key in zip(row, sources[0], strict=True):
                    context.notes.aliases[storage_key(tensor)] = Alias(tensor, [x[key] for x in sources], key[0], where)


def _storages(nodes: Any) -> list[int]:
    return [storage_key(x) for x in pytree.tree_leaves(example(nodes)) if isinstance(x, Tensor)]


def refuse_shared_changes(graph: fx.Graph, aliases: Mapping[int, Alias]) -> None:
    """Raise if the graph changes a tensor in place while another, which may be the same in Python, is still in use."""

    @functools.cache
    def origins(key: int) -> set[int]:
        found = [key]
        for known in found:
            found += {*map(storage_key, aliases[known].sources)}.difference(found) if known in aliases else ()
        return set(found)

    nodes = list(all_nodes(graph)) if aliases else []
    shared = set[int]().union(*map(origins, aliases))
    writes = [(k, key) for k, node in enumerate(nodes) for key in written_storages([node]) & shared]
    made: dict[int, int] = {}
    used: dict[int, float] = {}
    for position, node in enumerate(nodes if writes else ()):
        call = region_call(node)  # A loop reads its first carries before its body runs.
        made |= {key: position for key in _storages(node) if key not in made}
        used |= dict.fromkeys(_storages(call.captures if call else node.all_input_nodes), position)
    used |= dict.fromkeys(_storages(placeholders(graph)), math.inf)
    for position, key in writes:
        for other in shared - {key}:
            if made.get(other, position) < position < used.get(other, 0) and origins(key) & origins(other):
                alias = aliases.get(key) or aliases[other]
                raise BridgeError(
                    f"a tensor is changed in place, and whether {alias.name} is that same tensor as another depends on "
                    f"the run-time control flow{f' on line {alias.where.line}' if alias.where else ''}",
                    fix="write `x = x + y` for `x += y`, or assign a .clone() there",
                ).at(nodes[position].meta.get("line"))
