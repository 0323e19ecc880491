"""Building the derivatives and the `vmap`s that a graph marks. Each sees through those before it."""

from __future__ import annotations

import dataclasses
import itertools
import operator
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import fx

from bridge.adapters.torch import OpOverload, is_custom
from bridge.autodiff.activity import Activity
from bridge.autodiff.batching import expand_vmap, refuse_draws
from bridge.autodiff.caveats import find_caveats
from bridge.autodiff.randomness import DETERMINISTIC, GET_STATE, SET_STATE, draws
from bridge.autodiff.rules import creating_graph
from bridge.autodiff.scopes import Scope, live_nodes
from bridge.autodiff.tape import Tape
from bridge.errors import BridgeError, GradientWarning, warn
from bridge.graph.nodes import (
    GraphBuilder,
    Rewriter,
    all_nodes,
    example,
    outputs,
    placeholders,
    run_graph,
    subgraph,
)
from bridge.graph.passes.decompose import decompose
from bridge.graph.passes.manager import PatternRewriter
from bridge.graph.regions import region_call
from bridge.graph.tracing import call_traced
from bridge.graph.transforms import CUSTOM_GRADIENT, FUSED, HOOK, JVP, MARKS, REBATCH, VJP
from bridge.ops.dialects import DEFAULT_GRADIENT, fused, gradient_rewrites
from bridge.ops.registry import declaration_of

aten = torch.ops.aten
_CUSTOM = (CUSTOM_GRADIENT.target, HOOK.target)


def has_marks(graph: fx.Graph) -> bool:
    """Whether a graph has derivatives or `vmap`s that are still to be built."""
    return any(node.target in MARKS for node in all_nodes(graph))


@dataclasses.dataclass(eq=False)
class DropCustomGradients(PatternRewriter):
    """Removes the nodes that only say how to differentiate a graph."""

    name = "drop-custom-gradients"

    def matches(self, node: fx.Node) -> bool:
        return node.target in (*_CUSTOM, FUSED.target)

    def replace(self, node: fx.Node) -> Any:
        call: Any = region_call(node)
        if call.op is FUSED:
            return self.inline(self.apply(call.graphs[0]), list(map(self.read, call.captures)))
        return list(map(self.read, call.carries))


def _is_cut(node: fx.Node) -> bool:
    return bool(node.target is aten.detach.default or node.meta.get("no_grad"))


def _ancestors(graph: fx.Graph, results: Iterable[Any], *, past_cuts: bool = False) -> set[fx.Node]:
    found = {value for value in results if isinstance(value, fx.Node)}
    for node in reversed(graph.nodes):
        if node in found and (past_cuts or not _is_cut(node)):
            found.update(node.all_input_nodes)
    return found


def _differentiated_by(mark: Any) -> set[fx.Node]:
    """The nodes between a mark's inputs and its outputs."""
    later = set(mark.args[1])
    for node in mark.graph.nodes:
        if not later.isdisjoint(node.all_input_nodes):
            later.add(node)
    return (later - set(mark.args[1])) & _ancestors(mark.graph, mark.args[0])


def _is_own_gradient(jvp: Any) -> bool:
    """Whether a `jvp` is that of a gradient in the same inputs. Its Jacobian is then symmetric, so a `vjp` is equal."""
    results, inputs, _ = jvp.args
    vjp = results[0].args[0] if results[0].target is operator.getitem else None
    if vjp is None or vjp.target is not VJP or [x.args for x in results] != [(vjp, k) for k in range(len(inputs))]:
        return False
    pairs = zip(inputs, vjp.args[1], strict=False)
    are_copies = all(copy.target is aten.clone.default and set(x.users) == {copy, jvp} for x, copy in pairs)
    return are_copies and len(inputs) == len(vjp.args[1])


class _ForwardByReverse(Rewriter):
    """A `vjp` is linear in its cotangents, and its own `vjp` in those is the `jvp`."""

    def rewrite(self, node: fx.Node) -> Any:
        if node.target is not JVP:
            return super().rewrite(node)
        results, inputs, tangents = fx.map_arg(node.args, self.read)
        if _is_own_gradient(node):
            return call_traced(self, VJP, results, inputs, tangents, False, True)
        zeros = call_traced(self, lambda ys: list(map(torch.zeros_like, ys)), results)
        gradients = call_traced(self, VJP, results, inputs, zeros, False, True)
        return call_traced(self, VJP, gradients, zeros, tangents, False, False)


def _refuse_in_forward_mode(graph: fx.Graph, activities: Any, results: Iterable[Any]) -> None:
    """Forward mode ignores `no_grad`, hooks and `backward` methods, so the reverse of reverse mode would differ."""
    reached = _ancestors(graph, results, past_cuts=True)
    for node in graph.nodes:
        is_active = any(activity.is_active for source in node.all_input_nodes for activity in activities[source])
        if is_active and (node in reached or node.target is HOOK.target) and node.target is not aten.detach.default:
            regions = filter(None, map(subgraph, node.all_input_nodes))
            for part in (node, *itertools.chain.from_iterable(map(all_nodes, regions))):
                if part.meta.get("no_grad") or part.target in _CUSTOM:
                    cause = "forward mode cannot pass through no_grad, a tensor's hook or an autograd.Function"
                    fix = "use reverse mode, as jacrev does, or .detach() in place of no_grad"
                    raise BridgeError(cause, fix=fix).at(part.meta.get("line"))


def _require_whole_history(mark: Any, is_region: bool) -> None:
    """A region's inputs and results are new values, so what was computed from them on the other side is not linked."""
    for source in mark.args[1]:
        is_result = source.target is operator.getitem and region_call(source.args[0])
        others = [x for x in source.args[0].users if x not in mark.args[1]] if is_result else []
        others = [x for x in others if example(x).is_floating_point() or example(x).is_complex()] if is_result else []
        if (is_region and source.op == "placeholder") or not _ancestors(mark.graph, mark.args[0]).isdisjoint(others):
            cause = "a gradient is asked for a tensor that comes from the other side of a branch or a loop"
            raise BridgeError(cause, fix="start from x = x.clone().requires_grad_() here, or use torch.func.grad")


@dataclasses.dataclass(frozen=True)
class _Expander:
    method: str

    def run(self, graph: fx.Graph, is_differentiated: bool, *, is_region: bool = False) -> fx.Graph:
        rewriter = _ForwardByReverse()
        for node in graph.nodes:
            if node.target is REBATCH:
                refuse_draws(node)
        graph = rewriter.finish(rewriter.run(graph))
        again = _ancestors(graph, outputs(graph)) if is_differentiated else set()
        again = again.union(*(_differentiated_by(node) for node in graph.nodes if node.target is VJP))
        for node in graph.nodes:
            is_dropped = all(user.target is CUSTOM_GRADIENT.target and user not in again for user in node.users)
            if (inner := subgraph(node)) is not None and has_marks(inner) and not is_dropped:
                node.meta["attribute"] = self.run(inner, not again.isdisjoint(node.users), is_region=True)
        for creates_graph in [node in again for node in graph.nodes if node.target in (VJP, REBATCH)]:
            mark = next(node for node in graph.nodes if node.target in (VJP, REBATCH))
            try:
                if mark.target is VJP:
                    _require_whole_history(mark, is_region)
                graph = self._vjp(mark, creates_graph) if mark.target is VJP else expand_vmap(mark)
            except BridgeError as error:
                raise error.at(mark.meta.get("line")) from error.__cause__
        for node in reversed(graph.nodes):
            if not node.users and _is_pure(node):  # Such as a first derivative that only leads to the second.
                graph.erase_node(node)
        return graph

    def _vjp(self, mark: Any, creates_graph: bool) -> fx.Graph:
        """The graph with a tape in place of all that comes before the mark, and its gradient in place of the mark."""
        graph, (results, sources, cotangents, must_depend, for_jvp) = mark.graph, mark.args
        earlier = list(itertools.takewhile(lambda node: node is not mark, graph.nodes))
        before = set(earlier)
        live = [node for node in earlier if not before.issuperset(node.users) and node.op != "get_attr"]
        live += [node for node in {*results, *sources, *cotangents} if node.op == "get_attr"]
        distinct = list(dict.fromkeys(sources))
        wanted = [False] * len(placeholders(graph)) + [True] * len(distinct)
        part = self._prepared(_perturbed(earlier, distinct, live), wanted, creates_graph)

        scope = Scope(mark.meta | {"no_grad": None})
        inputs = scope.inputs(example(placeholders(graph)))
        zeros = [scope.call(_zeros, [*example(x).shape], example(x).dtype) for x in distinct]
        with creating_graph(creates_graph):
            tape = Tape(scope, part, [*inputs, *zeros], list(map(Activity, wanted)))
            ends = dict(zip(live, outputs(part), strict=True))
            if any(tape.activity(ends[node]).opaque for node in (*results, *sources)):
                raise BridgeError("only tensors have derivatives, and not the values of a dialect's own types")
            if for_jvp:
                _refuse_in_forward_mode(part, tape.activities, map(ends.get, results))
            values = dict(zip(live, tape.forward(), strict=True))
            kept, state = list(scope.graph.nodes), scope.call(GET_STATE)
            given: dict[fx.Node, Any] = {}
            for result, cotangent in zip(results, map(values.get, cotangents), strict=True):
                given[result] = scope.call(torch.add, given[result], cotangent) if result in given else cotangent
            found = dict(zip(distinct, tape.backward(list(map(given.get, live)))[len(inputs) :], strict=True))
        if must_depend and None in found.values():
            cause = "one of the tensors whose gradient is asked for has no part in the result"
            raise BridgeError(cause, fix="pass allow_unused=True if that is meant, and change it only afterwards")
        for message, where in dict(find_caveats(part, tape.activities, map(ends.get, results))).items():
            warn(message, GradientWarning, where)
        values[mark] = [scope.call(torch.neg, found[x]) if found[x] else zeros[distinct.index(x)] for x in sources]
        if any(node.target is SET_STATE for node in all_nodes(scope.graph)):  # Later draws must be new ones.
            kept.append(scope.add("call_function", SET_STATE, (state,), val=None))
        _drop_all_but(scope, [*kept, *values[mark]])
        values |= {node: None for node in earlier if node not in values and before.issuperset(node.users)}
        return scope.finish(run_graph(graph, values, lambda node: scope.copy(node, values.__getitem__)))

    def _prepared(self, graph: fx.Graph, wanted: Sequence[bool], creates_graph: bool) -> fx.Graph:
        if self.method != DEFAULT_GRADIENT and creates_graph and any(map(_makes_opaque, all_nodes(graph))):
            cause = f"the gradient method {self.method!r} gives first derivatives only, and in reverse mode"
            raise BridgeError(cause, fix=f"use gradient={DEFAULT_GRADIENT!r}")
        for rewrite in gradient_rewrites(self.method):
            graph = rewrite(graph, wanted)
        return decompose(graph if creates_graph else fused(graph), DETERMINISTIC)


def _is_pure(node: fx.Node) -> bool:
    """Whether it only computes a value: by an op of PyTorch's, or by looking at an opaque one."""
    if node.op != "call_function" or draws(node) or example(node) is None:
        return False
    if is_custom(node.target):
        return not declaration_of(node.target).consumes
    return isinstance(node.target, OpOverload) or node.target is operator.getitem


def _makes_opaque(node: fx.Node) -> bool:
    return is_custom(node.target) and bool(declaration_of(node.target).results)


def _zeros(shape: list[int], dtype: torch.dtype) -> torch.Tensor:
    return torch.zeros(shape, dtype=dtype)


def _perturbed(nodes: Sequence[fx.Node], sources: Sequence[fx.Node], results: Sequence[fx.Node]) -> fx.Graph:
    """A graph of `nodes` with one more input for each source, which it subtracts. Adding zero would change -0.0."""
    builder = GraphBuilder()
    inputs = [node for node in nodes if node.op == "placeholder"]
    values: dict[fx.Node, Any] = dict(zip(inputs, builder.inputs(example(inputs)), strict=True))
    changes = dict(zip(sources, builder.inputs(example(list(sources))), strict=True))
    for node in nodes:
        if node not in values:
            values[node] = builder.copy(node, values.__getitem__)
        if node in changes:
            arguments = values[node], changes[node]
            values[node] = builder.add("call_function", aten.sub.Tensor, arguments, val=example(node))
    return builder.finish([values[node] for node in results])


def _drop_all_but(scope: Scope, needed: Iterable[fx.Node]) -> None:
    live = set(live_nodes(scope.graph, needed))
    for node in reversed(scope.graph.nodes):
        if node not in live:
            scope.graph.erase_node(node)


def expand_marks(graph: fx.Graph, method: str, *, is_differentiated: bool) -> fx.Graph:
    """The graph with each derivative and `vmap` built. If it `is_differentiated` afterwards, those take slower ops."""
    return _Expander(method).run(graph, is_differentiated) if has_marks(graph) else graph


def as_it_runs(graph: fx.Graph, method: str = DEFAULT_GRADIENT) -> fx.Graph:
    """The graph with its own derivatives built, and without what only says how to differentiate it."""
    return DropCustomGradients().apply(expand_marks(graph, method, is_differentiated=False))
