"""What a dialect adds to the pipeline, and finding the dialects that are installed."""

from __future__ import annotations

import dataclasses
import importlib.metadata
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from torch import fx
from torch_mlir import ir

from bridge.errors import BridgeError, summary
from bridge.ir.passes import Pass
from bridge.ir.walk import dialects_in
from bridge.ops.methods import AUTO, method_request

ENTRY_POINTS = "hlo_bridge.dialects"
DEFAULT_GRADIENT = "adjoint"
GradientRewrite = Callable[[fx.Graph, Sequence[bool]], fx.Graph]


@dataclasses.dataclass(frozen=True)
class Dialect:
    name: str
    optimize: Sequence[Pass]
    lower: Sequence[Pass]
    lower_native: Sequence[Pass]
    check_runnable: Callable[[ir.Operation], None] | None
    rewrite_graph: Callable[[fx.Graph], None] | None
    gradient_methods: Mapping[str, GradientRewrite]
    stages: Mapping[str, Callable[[ir.Operation], str]]
    run_ops: Collection[Any] = ()
    methods: Collection[str] = ()
    fuse_graph: Callable[[fx.Graph], fx.Graph] | None = None


_dialects: dict[str, Dialect] = {}
run_packers: dict[Any, Callable[[Any], fx.Node]] = {}
"""For each op that forms runs, its dialect's `pack_run`."""


def register_dialect(
    name: str,
    *,
    optimize: Sequence[Pass] = (),
    lower: Sequence[Pass] = (),
    lower_native: Sequence[Pass] | None = None,
    check_runnable: Callable[[ir.Operation], None] | None = None,
    rewrite_graph: Callable[[fx.Graph], None] | None = None,
    gradient_methods: Mapping[str, GradientRewrite] | None = None,
    stages: Mapping[str, Callable[[ir.Operation], str]] | None = None,
    run_ops: Collection[Any] = (),
    pack_run: Callable[[Any], fx.Node] | None = None,
    methods: Collection[str] = (),
    fuse_graph: Callable[[fx.Graph], fx.Graph] | None = None,
) -> None:
    """Give the passes to run on every program that has an op of this dialect.

    `optimize` yields the `optimized` stage. `lower` goes to StableHLO alone, and `lower_native` takes its place for the
    `cpu` target. `check_runnable(module)` raises if this machine cannot run a program that it may still export.
    `rewrite_graph(graph)` edits every captured FX graph in place. `gradient_methods` names more values of the option
    `gradient`, each with a function from a graph and its inputs' `requires_grad` to the graph to differentiate.
    `stages` names more stages, each with a function from a module to its text. That module is a copy of `optimized`
    with fixed sizes, in which calls are inlined and the other dialects are lowered to StableHLO.

    `run_ops` are overloads that take a tensor first and return the next one, and come in long runs, as gates do.
    Capture only notes their calls. For the `cpu` target, `pack_run(run)` makes a few nodes of each long `Run` and
    returns the last; the dialect's own hook, passes and gradients must take those. All else sees one op for each call.

    `methods` names the values of the option `method`, which the lowerings read from `method_request()`.
    `fuse_graph(graph)` may return another graph to take a first derivative of, where a method needs ops of its own.
    """
    if bool(run_ops) != bool(pack_run):
        raise BridgeError("run_ops and pack_run go together", fix="give both, or neither")
    if name in _dialects:
        raise BridgeError(f"the dialect {name} is registered already", fix="register each dialect once")
    native = lower if lower_native is None else lower_native
    hooks = check_runnable, rewrite_graph, gradient_methods or {}, stages or {}
    _dialects[name] = Dialect(name, optimize, lower, native, *hooks, run_ops, methods, fuse_graph)
    run_packers.update(dict.fromkeys(run_ops, pack_run))


def is_registered(name: str) -> bool:
    return name in _dialects


def dialect_stages() -> dict[str, Dialect]:
    """The stages that the dialects add, each with its dialect. A user's own wins over a later one of ours."""
    import_installed()
    shipped = {x.name for x in importlib.metadata.entry_points(group=ENTRY_POINTS) if x.module.startswith("dialects.")}
    ours_first = sorted(_dialects.values(), key=lambda dialect: dialect.name not in shipped)
    return {stage: dialect for dialect in ours_first for stage in dialect.stages}


def graph_rewrites() -> dict[str, Callable[[fx.Graph], None]]:
    """The `rewrite_graph` of each dialect that has one, by the name of its pass."""
    return {f"{name}-rewrite-graph": found.rewrite_graph for name, found in _dialects.items() if found.rewrite_graph}


def hooks_take_packed_runs() -> bool:
    """Whether every `rewrite_graph` is of a dialect that packs runs. Any other is promised a node for each call."""
    return all(dialect.run_ops for dialect in _dialects.values() if dialect.rewrite_graph)


def gradient_rewrites(method: str) -> list[GradientRewrite]:
    known = {DEFAULT_GRADIENT, *(name for dialect in _dialects.values() for name in dialect.gradient_methods)}
    if method not in known:
        raise BridgeError(f"there is no gradient method {method!r}", fix=f"use one of {', '.join(sorted(known))}")
    return [dialect.gradient_methods[method] for dialect in _dialects.values() if method in dialect.gradient_methods]


def require_method(method: object) -> None:
    if method != AUTO:
        import_installed()
        if method not in (known := [AUTO, *(name for dialect in _dialects.values() for name in dialect.methods)]):
            raise BridgeError(f"there is no method {method!r}", fix=f"use one of {', '.join(known)}")


def fused(graph: fx.Graph) -> fx.Graph:
    """The graph after each dialect's `fuse_graph`, if the request allows that."""
    for dialect in _dialects.values() if method_request().may_fuse else ():
        graph = dialect.fuse_graph(graph) if dialect.fuse_graph else graph
    return graph


def dialects_of(module: ir.Operation) -> list[Dialect]:
    return [_dialects[name] for name in sorted(dialects_in(module)) if name in _dialects]


def import_installed(names: Collection[str] | None = None) -> None:
    """Import the installed dialects with these names, or all of them."""
    for entry in importlib.metadata.entry_points(group=ENTRY_POINTS):
        if names is None or entry.name in names:
            try:
                entry.load()
            except Exception as error:
                cause = f"the installed dialect {entry.name} fails to import: {summary(error)}"
                raise BridgeError(cause, fix=f"repair or uninstall {entry.value}") from error
