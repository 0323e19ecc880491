"""`vmap` on a graph: each op becomes one on the whole batch, and what has no such form runs in a loop over it."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import Any, cast

import torch
from torch import fx

from bridge.adapters.torch import OpOverload, is_custom, pytree
from bridge.adapters.torch_functorch import without_vmap_fallback
from bridge.autodiff.activity import Activities, Activity, activity_of, analyze_activity, region_activities
from bridge.autodiff.randomness import GET_STATE, SET_STATE, draws
from bridge.autodiff.rules import gradient_of_opaque
from bridge.autodiff.scopes import Scope, traced
from bridge.errors import BridgeError, bridge_error_like
from bridge.graph.nodes import all_nodes, bound_inputs, example, interpret, outputs, placeholders, run_graph, subgraph
from bridge.graph.regions import RegionCall, region_call, region_ops
from bridge.graph.transforms import HOOK, UNBATCH
from bridge.ops.definition import bind
from bridge.ops.registry import overload

aten = torch.ops.aten
batching_rules: dict[OpOverload, Callable[..., Any]] = {}


def register_batching(op: object, rule: Callable[..., Any]) -> None:
    """Let `vmap` turn an op on opaque values into one call: `rule(size, shapes, result_shapes, **arguments)`.

    The shapes are those for one member: of the tensor arguments by name, and of the flat results. Every opaque value
    holds the whole batch, in the dialect's own way. A plain argument may have `size` in front, and every plain result
    must. Without a rule, the mapped function runs in a loop.
    """
    batching_rules[overload(op)] = rule


class _NeedsLoopError(Exception):
    """A graph has no form that takes the whole batch at once."""


def _inside(node: fx.Node) -> list[fx.Node]:
    """A node, and those of its regions."""
    regions = filter(None, map(subgraph, node.all_input_nodes))
    return [node, *itertools.chain.from_iterable(map(all_nodes, regions))]


def _mapped(op: Any, are_batched: Sequence[bool], size: int, randomness: str, call: Any) -> Any:
    leaves, spec = pytree.tree_flatten(call)
    structure: list[Any] = []

    def on_member(_: torch.Tensor, *members: torch.Tensor) -> list[torch.Tensor]:
        remaining = iter(members)
        given = [next(remaining) if flag else leaf for leaf, flag in zip(leaves, are_batched, strict=True)]
        args, kwargs = pytree.tree_unflatten(given, spec)
        structure.extend(pytree.tree_flatten(op(*args, **kwargs)))
        return [result for result in structure[0] if result is not None]

    with without_vmap_fallback():
        batches = itertools.compress(leaves, are_batched)
        found = iter(torch.vmap(on_member, randomness=randomness)(torch.empty(size), *batches))
    return pytree.tree_unflatten([None if x is None else next(found) for x in structure[0]], structure[1])


def _by_rule(op: Any, size: int, shapes: Any, result_shapes: Any, arguments: dict[str, Any]) -> Any:
    return batching_rules[op](size, shapes, result_shapes, **arguments)


def _check_all(ok: torch.Tensor, value: torch.Tensor | None, message: str, error: str) -> None:
    if value is not None and value.ndim:
        value = value.index_select(0, ok.expand(value.shape).long().argmin().view(1))[0]
    torch.ops.bridge.check(ok.all(), value, message, error)


def _repeated(x: torch.Tensor, size: int) -> torch.Tensor:
    return x.expand(size, *x.shape).contiguous()


@dataclasses.dataclass(frozen=True)
class _Map:
    size: int
    randomness: str

    def in_loop(self, scope: Scope, graph: fx.Graph, inputs: Sequence[Any], are_batched: Sequence[bool]) -> list[Any]:
        """Append a loop that runs `graph`, checks and all, on each member. Returns its stacked results."""
        fakes = example(outputs(graph))
        repeats_draws = self.randomness == "same" and any(map(draws, all_nodes(graph)))
        captures = [*inputs, *([scope.call(GET_STATE)] if repeats_draws else [])]
        carries = [scope.call(lambda: torch.zeros((), dtype=torch.int64))]
        carries += [
            scope.call(lambda n, shape, dtype: torch.zeros(n, *shape, dtype=dtype), self.size, [*x.shape], x.dtype)
            for x in fakes
        ]
        test, body = Scope(scope.origin), Scope(scope.origin)
        counter = test.inputs(example([*carries, *captures]))[0]
        test.finish(
            [
                test.call(
                    lambda i, n: torch.ops.bridge.counting(i, torch.scalar_tensor(n, dtype=i.dtype)), counter, self.size
                )
            ]
        )
        counter, *rest = body.inputs(example([*carries, *captures]))
        stacks, given = rest[: len(fakes)], rest[len(fakes) :]
        if repeats_draws:
            body.call(SET_STATE, given.pop())
        members = [
            body.call(lambda x, i: x.index_select(0, i.view(1))[0], x, counter) if flag else x
            for x, flag in zip(given, are_batched, strict=True)
        ]
        rows = zip(stacks, body.inline(graph, members), strict=True)
        stacks = [body.call(lambda s, i, x: s.index_put((i.view(1),), x[None]), s, counter, x) for s, x in rows]
        body.finish([body.call(lambda i: i + 1, counter), *stacks])
        call = RegionCall(
            region_ops[torch.ops.higher_order.while_loop], [], [test.graph, body.graph], carries, captures
        )
        return call.add_to(scope, example(carries))[1:]


class _Batcher(Scope):
    """The batched form of one graph. Plain values in `batched` have the batch in front, and all opaque ones hold it."""

    def __init__(self, how: _Map, graph: fx.Graph, fakes: Sequence[Any], flags: Sequence[bool], kinds: Any) -> None:
        super().__init__()
        self._how, self._activities = how, analyze_activity(graph, kinds)
        inputs = self.inputs(fakes)
        self._batched = set(itertools.compress(inputs, flags))
        self._values = bound_inputs(graph, inputs)
        self.results = run_graph(graph, self._values, self._visit)

    def are_batched(self, values: Sequence[Any]) -> list[bool]:
        return [isinstance(value, fx.Node) and value in self._batched for value in values]

    def finished(self, flags: Sequence[bool]) -> fx.Graph:
        """The graph, with the batch in front of each result that `flags` marks."""
        return self.finish(self._widened(self.results, flags))

    def _widened(self, values: Sequence[Any], flags: Sequence[bool]) -> list[Any]:
        lacking = [flag and not has for flag, has in zip(flags, self.are_batched(values), strict=True)]
        if not all(isinstance(x, torch.Tensor) for x in example(list(itertools.compress(values, lacking)))):
            raise _NeedsLoopError
        return [self.call(_repeated, x, self._how.size) if flag else x for x, flag in zip(values, lacking, strict=True)]

    def _visit(self, node: fx.Node) -> Any:
        self.origin = node.meta
        is_opaque = any(x.opaque for source in (node, *node.all_input_nodes) for x in self._activities[source])
        has_batch = any(self.are_batched(pytree.tree_leaves([self._values[x] for x in node.all_input_nodes])))
        is_random = any(map(draws, _inside(node)))
        if not (is_opaque or has_batch or (is_random and self._how.randomness == "different")):
            return self.copy(node, self._values.__getitem__)
        try:
            if call := region_call(node):
                return self._region(node, call)
            result = self._on_opaque(node, is_random) if is_opaque else self._on_tensors(node, is_random)
        except _NeedsLoopError:
            result = self._in_loop(node, is_opaque)
        self._batched.update(x for x in pytree.tree_leaves(result) if x is not None)
        return result

    def _on_opaque(self, node: Any, is_random: bool) -> Any:
        args, kwargs = fx.map_arg((node.args, node.kwargs), self._values.__getitem__)
        if not is_custom(node.target):  # A clone or an alias.
            return self.add("call_function", node.target, args, kwargs, val=example(args[0]))
        if node.target not in batching_rules or (is_random and self._how.randomness == "same"):
            raise _NeedsLoopError
        members = bind(node.target, *example((node.args, node.kwargs)))
        shapes = {name: [*x.shape] for name, x in members.items() if isinstance(x, torch.Tensor)}
        results = [[*x.shape] for x in pytree.tree_leaves(example(node))]
        return self.call(_by_rule, node.target, self._how.size, shapes, results, bind(node.target, args, kwargs))

    def _on_tensors(self, node: Any, is_random: bool) -> Any:
        op, call = node.target, fx.map_arg((node.args, dict(node.kwargs)), self._values.__getitem__)
        if op is torch.ops.bridge.check.default:
            return self.call(_check_all, *bind(op, *call).values())
        if op is aten._assert_tensor_metadata.default:
            return None
        is_plain = isinstance(op, OpOverload) and "as_strided" not in op.name() and not node.meta.get("is_unseen_write")
        if not is_plain or (is_random and is_custom(op)):
            raise _NeedsLoopError
        arguments = op, self.are_batched(pytree.tree_leaves(call)), self._how.size, self._how.randomness, call
        try:
            formula = traced(_mapped, *arguments)
        except Exception as error:  # PyTorch has no rule for it.
            raise _NeedsLoopError from error
        return formula.inline(self, arguments, {})

    def _in_loop(self, node: fx.Node, is_opaque: bool) -> Any:
        fake = example(node)
        parts = fake if isinstance(fake, list | tuple) else [] if fake is None else [fake]
        if is_opaque or not all(isinstance(part, torch.Tensor) for part in parts):
            raise _NeedsLoopError
        sources, member = [x for x in node.all_input_nodes if subgraph(x) is None], Scope()
        values = dict(zip(sources, member.inputs(example(sources)), strict=True))
        values |= {x: member.copy(x, values.__getitem__) for x in node.all_input_nodes if x not in values}
        graph = member.finish(pytree.tree_leaves(member.unpack(member.copy(node, values.__getitem__)) or []))
        inputs = [self._values[x] for x in sources]
        results = self._how.in_loop(self, graph, inputs, self.are_batched(inputs))
        return results[0] if isinstance(fake, torch.Tensor) else results

    def _region(self, node: fx.Node, original: RegionCall) -> list[Any]:
        call, count = original.map(self._values.__getitem__), len(original.carries)
        if any(self.are_batched(call.operands)):
            raise _NeedsLoopError
        kinds, flags = region_activities(original, self._activities)[0], self.are_batched(call.inputs)
        while True:
            inputs = self._widened(call.inputs, flags)
            regions = [_Batcher(self._how, graph, example(inputs), flags, kinds) for graph in call.graphs]
            found = [region.are_batched(region.results) for region in regions]
            if any(map(any, found[: call.op.tests])):
                raise _NeedsLoopError
            columns = zip(*found[call.op.tests :], *([flags[:count]] if call.op.has_carries else []), strict=True)
            results = list(map(any, columns))
            results = [any(flags) or any(results)] * count if call.op.is_custom_gradient else results
            if not call.op.has_carries or results == flags[:count]:
                break
            flags[:count] = results
        graphs = [region.finished([False] if k < call.op.tests else results) for k, region in enumerate(regions)]
        fakes = example(inputs[:count] if call.op.has_carries else outputs(graphs[-1]))
        call = call._replace(regions=graphs, carries=inputs[:count])
        built = call.add_to(self, fakes, **{key: node.meta[key] for key in ("attributes",) if key in node.meta})
        self._batched.update(itertools.compress(built, results))
        return built


def _span(end: Any) -> list[fx.Node]:
    """The nodes from the start of a `vmap` to the one before its `end`."""
    start = end.args[1]
    while start.target is not UNBATCH:
        start = start.args[0]
    return list(
        itertools.takewhile(lambda x: x is not end, itertools.dropwhile(lambda x: x is not start, end.graph.nodes))
    )


def refuse_draws(end: fx.Node) -> None:
    """Raise, as eager does, if the `vmap` that has this `end` draws random numbers and does not say how."""
    nodes = itertools.chain.from_iterable(map(_inside, _span(end))) if end.args[3] == "error" else ()
    if culprit := next((node for node in nodes if draws(node, if_unknown=False)), None):
        cause, fix = "a function under vmap draws random numbers", 'pass randomness="different" or "same" to vmap'
        raise bridge_error_like(RuntimeError)(cause, fix=fix).at(culprit.meta.get("line"))


def _mapped_nodes(span: Sequence[fx.Node], activities: Activities) -> list[fx.Node]:
    """Those that run for each member. All others have one value."""
    found = dict.fromkeys(span[:1])
    for node in span[1:]:
        is_opaque = any(x.opaque for source in (node, *node.all_input_nodes) for x in activities[source])
        has_state = any(draws(x) or x.target in (GET_STATE, SET_STATE) for x in _inside(node))
        if is_opaque or has_state or any(source in found for source in node.all_input_nodes):
            found[node] = None
    return list(found)


def expand_vmap(end: Any) -> fx.Graph:
    """The graph of the `REBATCH` node `end`, with that `vmap` built. Opaque values enter and leave it as plain ones."""
    graph, (members, _, size, randomness), span = end.graph, end.args, _span(end)
    activities = analyze_activity(graph, [Activity()] * len(placeholders(graph)))
    start, *mapped = _mapped_nodes(span, activities)
    inside = {start, *mapped}
    if any(user not in inside and user is not end for node in inside for user in node.users):
        raise BridgeError("a tensor escapes from a vmap, or is changed in place in it", fix="return it instead")
    if any(part.target is HOOK.target for node in mapped for part in _inside(node)):
        raise BridgeError("a tensor under vmap cannot have a hook", fix="register it on a result of the vmap")
    scope, values = Scope(), dict[fx.Node, Any]()

    def saved(builder: Scope, value: Any, node: fx.Node) -> Any:
        opaque = activity_of(activities, node).opaque
        return builder.call(gradient_of_opaque(opaque).save, value) if opaque else value

    def restored(builder: Scope, value: Any, node: fx.Node) -> Any:
        opaque = activity_of(activities, node).opaque
        return builder.call(gradient_of_opaque(opaque).restore, value) if opaque else value

    def visit(node: fx.Node) -> Any:
        if node is not end:
            return None if node in inside else scope.copy(node, values.__getitem__)
        scope.origin, body = {"line": end.meta.get("line")}, Scope({"line": end.meta.get("line")})
        used = dict.fromkeys(x for user in mapped for x in user.all_input_nodes) | dict.fromkeys(members)
        shared, batches = (
            [x for x in used if x not in inside and subgraph(x) is None],
            cast(list[fx.Node], start.args[0]),
        )
        inputs = [saved(scope, values[x], x) for x in (*batches, *shared)]
        flags = [k < len(batches) for k in range(len(inputs))]
        fakes = [x.new_empty(x.shape[1:]) if flag else x for x, flag in zip(example(inputs), flags, strict=True)]
        given = [restored(body, *pair) for pair in zip(body.inputs(fakes), (*batches, *shared), strict=True)]
        own: dict[fx.Node, Any] = {
            start: given[: len(batches)],
            **dict(zip(shared, given[len(batches) :], strict=True)),
        }
        interpret([*filter(subgraph, used), *mapped], own, lambda x: body.copy(x, own.__getitem__))
        body.finish([saved(body, own[x], x) for x in members])
        results = _batched(scope, _Map(size, randomness), body.graph, inputs, flags)
        return [restored(scope, *pair) for pair in zip(results, members, strict=True)]

    return scope.finish(run_graph(graph, values, visit))


def _batched(scope: Scope, how: _Map, graph: fx.Graph, inputs: Sequence[Any], flags: Sequence[bool]) -> list[Any]:
    try:
        if any(node.target is SET_STATE for node in all_nodes(graph)):  # It repeats one member's draws.
            raise _NeedsLoopError
        batcher = _Batcher(how, graph, example(inputs), flags, [Activity()] * len(inputs))
        return scope.inline(batcher.finished([True] * len(batcher.results)), inputs)
    except _NeedsLoopError:
        return how.in_loop(scope, graph, inputs, flags)
