"""Named passes on FX graphs, the rewriter that most are built on, and running a list of them."""

from __future__ import annotations

import contextlib
import contextvars
import dataclasses
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from torch import fx

from bridge.graph.nodes import Rewriter, all_nodes, subgraph
from bridge.support.timing import stage

GraphObserver = Callable[[str, fx.Graph], None]
_observer: contextvars.ContextVar[GraphObserver | None] = contextvars.ContextVar("observer", default=None)


class GraphPass(NamedTuple):
    """A named rewrite. `apply(graph)` returns the new graph, or None if it has edited `graph` in place."""

    name: str
    apply: Callable[[fx.Graph], fx.Graph | None]


@dataclasses.dataclass(eq=False)
class PatternRewriter(Rewriter):
    """Replaces the nodes that `matches` picks, in a graph and in all its regions.

    A subclass is a dataclass whose fields are its options. With a `name` it serves as a `GraphPass`.
    """

    def __post_init__(self) -> None:
        super().__init__()

    def matches(self, node: fx.Node) -> bool:
        """Whether to replace this node. If it has regions, they are then left to `replace`."""
        raise NotImplementedError

    def replace(self, node: fx.Node) -> Any:
        """Append what stands for a node that matches, and return its value."""
        raise NotImplementedError

    def apply(self, graph: fx.Graph, **options: Any) -> fx.Graph:
        """The rewritten graph, or `graph` itself if nothing in it matches. `options` override fields for this call."""
        fresh = dataclasses.replace(self, **options)
        return fresh.finish(fresh.run(graph)) if any(map(fresh.matches, all_nodes(graph))) else graph

    def rewrite(self, node: fx.Node) -> Any:
        if (inner := subgraph(node)) is not None:
            return (
                None if all(map(self.matches, node.users)) else self.copy(node, self.read, attribute=self.apply(inner))
            )
        return self.replace(node) if self.matches(node) else self.copy(node, self.read)


@contextlib.contextmanager
def observing_graphs(observer: GraphObserver | None) -> Iterator[None]:
    """Call `observer(name, graph)` after each pass that the enclosed code runs on this thread."""
    token = _observer.set(observer)
    try:
        yield
    finally:
        _observer.reset(token)


def current_observer() -> GraphObserver:
    """What `observing_graphs` has set, or else a function that does nothing."""
    return _observer.get() or _ignore


def is_observed() -> bool:
    """Whether someone is shown the graph after each pass."""
    return _observer.get() is not None


def _ignore(name: str, graph: fx.Graph) -> None:
    """The observer when there is none."""


def observed(name: str, graph: fx.Graph) -> fx.Graph:
    """Show `graph` to the current observer under `name`, and return it."""
    current_observer()(name, graph)
    return graph


def run_graph_passes(graph: fx.Graph, passes: Iterable[Any]) -> fx.Graph:
    """Apply each `GraphPass` in turn, timed and observed under its name. Passes inside a pass are not observed."""
    for step in passes:
        with stage(step.name), observing_graphs(None):
            result = step.apply(graph)
        graph = observed(step.name, result if isinstance(result, fx.Graph) else graph)
    return graph
