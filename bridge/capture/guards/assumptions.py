"""What one capture assumes of the Python state and does to it, in terms of paths that every later call can follow."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import fx

from bridge.capture.captured import Captured
from bridge.capture.guards.holders import Holder, Path, is_within
from bridge.capture.guards.monitor import Monitor
from bridge.capture.guards.snapshot import Snapshot
from bridge.capture.guards.stores import Replay, Store
from bridge.graph.nodes import all_nodes, example, placeholders, print_graph, subgraph


class VaryingFloat(NamedTuple):
    """The float under `key` in a `holder` of the state; with no holder, at that position among the call's leaves."""

    name: str
    holder: Holder | None
    key: Any
    tensor: torch.Tensor
    item: int | None = None
    """Its position, if a tuple of floats lies there, such as Adam's `betas`."""


@dataclasses.dataclass(frozen=True)
class Assumptions:
    """A graph is right for any state with the facts of `snapshot`, if each call then makes the `stores`."""

    snapshot: Snapshot
    weights: list[Path | int | torch.Tensor]
    """Where each of the graph's weights lies in the state or among the call's leaves; else the tensor itself."""
    stores: list[Store]

    def count_unnamed(self) -> int:
        """How many of the objects that a call uses are held by identity, since no guard follows them."""
        references = sum(kind == "same" for store in self.stores for kind, _ in store.references)
        return references + sum(isinstance(weight, torch.Tensor) for weight in self.weights)


@dataclasses.dataclass
class Trace:
    """A captured call, and what was seen of the Python state meanwhile."""

    program: Callable[..., Any]
    captured: Captured
    snapshot: Snapshot
    """Of the state that the call started from, with every name that the program turned out to mention."""
    monitor: Monitor
    replay: Replay
    used: Collection[int]
    """The ids of the real tensors that the program looked at."""
    floats: Sequence[VaryingFloat] = ()

    def _places_of_floats(self, snapshot: Snapshot) -> dict[int, Path | int]:
        """By the id of each one's tensor, for those that the program can name."""
        places = {id(x.tensor): x.key for x in self.floats if x.holder is None}
        for x in self.floats:
            if x.holder and (holder := snapshot.holders.get(x.holder.identity())) and x.key in holder.now():
                path = holder.path_to(x.key, list(holder.contents).index(x.key))
                places[id(x.tensor)] = path if x.item is None else (*path, x.item)
        return places

    def assumptions(self, unguarded: Iterable[Path] = ()) -> Assumptions:
        """What a call must check and do. Besides `unguarded`, it need not check what is written and never read."""
        snapshot, stores = self.snapshot, self.replay.stores(self.snapshot)
        dead = (write.path(snapshot.holders.get(write.holder.identity())) for write in self.replay.dead)
        if unguarded := frozenset((*unguarded, *dead)):
            snapshot = Snapshot(self.program, dataclasses.replace(snapshot.reads, unguarded=unguarded))
        if valued := frozenset(snapshot.paths[key] for key in self.monitor.valued if key in snapshot.paths):
            snapshot = Snapshot(self.program, dataclasses.replace(snapshot.reads, valued=valued))
        floats = self._places_of_floats(snapshot)
        if varying := frozenset(place for place in floats.values() if isinstance(place, tuple)):
            snapshot = Snapshot(self.program, dataclasses.replace(snapshot.reads, varying=varying))
        stores = stores if snapshot is self.snapshot else self.replay.stores(snapshot)
        unused = (path for path, tensor in snapshot.tensors.items() if id(tensor) not in self.used)
        snapshot.reads.overwritten = frozenset(p for p in unused if any(p == store.path for store in stores))
        paths = {id(tensor): path for path, tensor in snapshot.tensors.items()} | floats
        return Assumptions(snapshot, [paths.get(id(x), x) for x in self.captured.weights.values()], stores)

    def fingerprint(self) -> Hashable:
        """Equal for captures whose graphs compute the same from the same weights."""
        captured, nodes = self.captured, list(all_nodes(self.captured.graph))
        meta = tuple((node.meta.get("no_grad"), node.meta.get("autograd_function"), _constant(node)) for node in nodes)
        known = self.snapshot.paths.keys() | self._places_of_floats(self.snapshot)
        weights = tuple((name, id(x) in known or id(x)) for name, x in captured.weights.items())
        modes = captured.is_inference_only, captured.depends_on_strides, tuple(captured.written)
        inputs = tuple((x.shape, x.dtype) for x in example(placeholders(captured.graph))), *captured.convention.tensors
        return (
            print_graph(captured.graph),
            inputs,
            meta,
            weights,
            modes,
            captured.convention.results.key(),
            len(self.replay.results),
        )


def _constant(node: fx.Node) -> Hashable:
    held = None if subgraph(node) else node.meta.get("attribute")
    return repr(held.tolist()) if isinstance(held, torch.Tensor) else None


def changed_paths(old: Iterable[tuple[Path, Hashable]], new: Iterable[tuple[Path, Hashable]]) -> dict[Path, Any]:
    """The old and the new fact at each outermost path where two snapshots differ; None where one has nothing."""
    before, after = dict(old), dict(new)
    changed = {p: (before.get(p), after.get(p)) for p in before | after if before.get(p) != after.get(p)}
    return {p: facts for p, facts in changed.items() if not any(p[:end] in changed for end in range(len(p)))}


def unsteady_stores(earlier: Collection[Store], now: Assumptions, changed: Iterable[Path]) -> list[Store]:
    """The stores that would keep causing captures, if the writes of the `earlier` call explain all that `changed`.

    A flag is left alone, since it has only two states to capture, and so is a varying float.
    """
    if not all(any(is_within(path, store.path) for store in earlier) for path in changed):
        return []
    again = (store for store in now.stores if any(store.path == other.path for other in earlier))
    unsteady = (store for store in again if not (store.is_steady and store in earlier))
    return [
        store for store in unsteady if not (_is_flag(now.snapshot, store.path) or store.path in now.snapshot.floats)
    ]


def _is_flag(snapshot: Snapshot, path: Path) -> bool:
    return any((path, (bool, repr(value))) in snapshot.facts for value in (False, True))
