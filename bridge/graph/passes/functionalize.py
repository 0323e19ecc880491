"""Rewriting in-place ops, on views too, as ops that return new values.

PyTorch's own functionalization retraces the whole graph, drops custom ops that return nothing and fails on several
kinds of branch. This touches only graphs that mutate, and only the nodes that do.
"""

from __future__ import annotations

import dataclasses
import functools
import operator
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import guard_or_false, statically_known_true, sym_eq

from bridge.adapters.torch import FakeTensor, OpOverload, is_custom, is_surely_contiguous, pytree, schema, storage_key
from bridge.errors import BridgeError
from bridge.graph import running_statistics
from bridge.graph.aliasing import overlap
from bridge.graph.nodes import GraphBuilder, Rewriter, all_nodes, example, outputs, placeholders
from bridge.graph.passes.expand_inplace import ExpandInplace
from bridge.graph.regions import RegionCall, region_call
from bridge.graph.tracing import call_traced
from bridge.ops.definition import bind, unbind, written_arguments

aten = torch.ops.aten
_SHARED_IN_REGION = "a branch or a loop body changes a tensor, and also uses another view of it made outside"
_REVISITS_MEMORY = re.compile("expand|broadcast|meshgrid|unfold|as_strided")
"""The views that may show an element twice, or one that lies outside their parent."""
_PARENT = "the parent of the view"
_SCATTERS = {aten.slice.Tensor: aten.slice_scatter.default, aten.select.int: aten.select_scatter.default}
_WITH_NEW_PARTS: dict[Any, Callable[..., torch.Tensor]] = {
    aten.real.default: lambda old, new: torch.complex(new, old.imag),
    aten.imag.default: lambda old, new: torch.complex(old.real, new),
    aten.view_as_real.default: lambda old, new: torch.complex(new[..., 0], new[..., 1]),
}


def _narrow_scatter(whole: torch.Tensor, part: torch.Tensor, dim: int, start: int, length: int) -> torch.Tensor:
    return aten.index_put(whole, [*[None] * (dim % whole.ndim), torch.arange(length) + start], part)


@dataclasses.dataclass(frozen=True)
class WithoutMutation:
    """A node's target: the custom op `op`, returning its own results and then the new values of what it mutates."""

    op: OpOverload

    @property
    def __name__(self) -> str:
        return self.op.__name__

    def __call__(self, *args: Any, **kwargs: Any) -> list[Any]:
        arguments = bind(self.op, args, kwargs)
        written = written_arguments(self.op)
        arguments.update({name: pytree.tree_map_only(torch.Tensor, torch.clone, arguments[name]) for name in written})
        positional, keywords = unbind(self.op, arguments)
        return [self.op(*positional, **keywords), [arguments[name] for name in written]]


def reshaped_input_error() -> BridgeError:
    cause = "the shape or the strides of an input or a weight are changed in place, which its owner would not see"
    return BridgeError(cause, fix="use a new view, such as x.t() for x.t_(), or x.unsqueeze(0) for x.unsqueeze_(0)")


def mutates(node: fx.Node) -> bool:
    """Whether a node changes one of its operands."""
    op = node.target
    return isinstance(op, OpOverload) and (schema(op).is_mutable or running_statistics.updates_statistics(node))


def written_storages(nodes: Iterable[fx.Node]) -> set[int]:
    """The `storage_key` of each tensor that these nodes change."""
    written = []
    for node in filter(mutates, nodes):
        op: Any = node.target
        arguments = bind(op, *example((node.args, node.kwargs)))
        written += [arguments[name] for name in written_arguments(op) or running_statistics.STATISTICS]
    return {storage_key(leaf) for leaf in pytree.tree_leaves(written) if isinstance(leaf, torch.Tensor)}


def has_mutation(graph: fx.Graph) -> bool:
    return any(map(mutates, all_nodes(graph)))


@functools.cache
def functional_twin(op: OpOverload) -> OpOverload | None:
    """`add` for `add_`, `__iadd__` and `add.out`."""
    if op is torch.ops.prims.resize.default:
        return aten.resize.default
    name = schema(op).name.partition("::")[2]
    stem = f"__{name[3:]}" if name.startswith("__i") else name.removesuffix("_")
    wanted = [(argument.name, str(argument.type)) for argument in schema(op).arguments if not argument.is_out]
    for candidate_name in (stem, f"{stem}_functional"):
        packet = getattr(getattr(torch.ops, op.namespace), candidate_name, None)
        for candidate in (getattr(packet, overload) for overload in packet.overloads()) if packet else ():
            found = [(argument.name, str(argument.type)) for argument in schema(candidate).arguments]
            if found[1:] == wanted[1:] and found[0][1] == wanted[0][1] and not schema(candidate).is_mutable:
                return candidate
    return None


def _shares_memory(first: object, second: object) -> bool:
    both = isinstance(first, torch.Tensor) and isinstance(second, torch.Tensor)
    return both and storage_key(first) == storage_key(second)  # type: ignore[arg-type]


def _may_overlap(first: torch.Tensor, second: torch.Tensor) -> bool:
    numbers = (n for x in (first, second) for n in (*x.shape, *x.stride(), x.storage_offset()))
    return not _shares_memory(first, second) or not all(type(n) is int for n in numbers) or overlap(first, second)


@dataclasses.dataclass(frozen=True)
class _View:
    """How a tensor derives from the one whose memory it shares: `op(...)`, or `op(...)[item]`, or the very same."""

    parent: fx.Node
    call: fx.Node | None = None
    op: Any = None
    item: int | None = None


def _is_same_layout(first: torch.Tensor, second: torch.Tensor) -> bool:
    layouts = ((*x.shape, *x.stride(), x.storage_offset()) for x in (first, second))
    return statically_known_true(sym_eq(*layouts))


def _write_through(steps: Sequence[_View], old: torch.Tensor, new: torch.Tensor, calls: Any) -> torch.Tensor:
    """`old` with `new` in place of a view of it. The same view of its positions says where each element goes."""
    positions = torch.arange(old.numel()).view(old.shape)
    if not is_surely_contiguous(old):
        positions = torch.zeros_like(old, dtype=torch.int64) + positions  # In the order that `old` has in memory.
    for step, call in zip(steps, calls, strict=True):
        args, kwargs = pytree.tree_map(lambda leaf, x=positions: x if leaf is _PARENT else leaf, call)
        positions = step.op(*args, **kwargs) if step.item is None else step.op(*args, **kwargs)[step.item]
    return old.flatten().index_put((positions.flatten(),), new.flatten()).view(old.shape)


class _Functionalizer(Rewriter):
    def __init__(self) -> None:
        super().__init__()
        self.views: dict[fx.Node, _View] = {}
        self.bases: dict[fx.Node, fx.Node] = {}
        self.writes: dict[fx.Node, int] = {}  # For each base, how often it has changed.
        self.read_at: dict[fx.Node, int] = {}  # For each view, that count when its value was taken.

    def read(self, node: fx.Node) -> Any:
        stale = []
        source = node
        while source in self.views and self.read_at[source] != self.writes.get(self.bases[source], 0):
            stale.append(source)
            source = self.views[source].parent
        for view in reversed(stale):
            self.values[view] = self._replay(view)
            self.read_at[view] = self.writes[self.bases[view]]
        return self.values[node]

    def _replay(self, node: fx.Node) -> fx.Node:
        view = self.views[node]
        if view.call is None:
            return self.values[view.parent]
        args, kwargs = fx.map_arg((view.call.args, view.call.kwargs), self.values.__getitem__)
        no_grad = bool(view.call.meta.get("no_grad"))
        result = self.add("call_function", view.op, args, kwargs, val=view.call.meta["val"], no_grad=no_grad)
        if view.item is None:
            return result
        return self.add("call_function", operator.getitem, (result, view.item), val=node.meta["val"], no_grad=no_grad)

    def _note_view(self, node: fx.Node, view: _View) -> None:
        # Skipping the steps that change nothing keeps a long run of in-place ops from forming a long chain.
        if view.call is None and view.parent in self.views and self.views[view.parent].call is None:
            view = self.views[view.parent]
        self.views[node] = view
        self.bases[node] = self.bases.get(view.parent, view.parent)
        self.read_at[node] = self.writes.get(self.bases[node], 0)

    def _write(self, target: fx.Node, value: fx.Node) -> None:
        # Autograd does not see a write under no_grad or through detach(): the tensor keeps its history.
        chain, is_unseen = [], bool(self.origin.get("no_grad"))
        while target in self.views:
            value = self.add("call_function", aten.alias.default, (value,), val=target.meta["val"])
            chain += [] if is_unseen else [(target, value)]
            path = self._path(target)
            is_direct = not any(_REVISITS_MEMORY.search(str(self.views[node].op)) for node in path)
            path = path[:1] if is_direct else path
            is_unseen |= any(self.views[node].op is aten.detach.default for node in path)
            value, target = self._updated_parent(path, value), self.views[path[-1]].parent
        op, args = (aten.copy.default, (self.values[target], value)) if is_unseen else (aten.alias.default, (value,))
        chain.append(
            (
                target,
                self.add("call_function", op, args, val=target.meta["val"], no_grad=False, is_unseen_write=is_unseen),
            )
        )
        self.writes[target] = self.writes.get(target, 0) + 1
        for node, new in chain:
            self.values[node], self.read_at[node] = new, self.writes[target]

    def _path(self, node: fx.Node) -> list[fx.Node]:
        """A view, its parent and so on, without their base. It ends below `.real` and the like, where it can."""
        path = [node]
        while (node := self.views[node].parent) in self.views:
            path.append(node)
        end = next((k for k, step in enumerate(path) if self._reinterprets(step)), len(path))
        return path if any("as_strided" in str(self.views[step].op) for step in path) else path[: end or 1]

    def _reinterprets(self, view: fx.Node) -> bool:
        return len({(x.dtype, x.is_conj(), x.is_neg()) for x in example((view, self.views[view].parent))}) > 1

    def _updated_parent(self, path: Sequence[fx.Node], value: fx.Node) -> fx.Node:
        """The parent of the last view on `path`, once the first has the new `value`."""
        view = self.views[path[-1]]
        whole, part = example((view.parent, path[0]))
        if len(path) == 1 and view.op in _WITH_NEW_PARTS and whole.is_complex():
            return call_traced(self, _WITH_NEW_PARTS[view.op], self.read(view.parent), value)
        for op in (self.views[step].op for step in path if self._reinterprets(step)):
            cause = f"a tensor is changed in place through {op}, a view that reinterprets its elements"
            raise BridgeError(cause, fix="build the new tensor out of place").at(self.origin.get("line"))
        moving = (node for node in reversed(path) if not _is_same_layout(*example((node, self.views[node].parent))))
        steps: list[Any] = [self.views[node] for node in moving if self.views[node].call is not None]
        if not steps:
            return value
        parent = self.read(view.parent)

        def arguments(step: Any) -> Any:
            return fx.map_arg(
                (step.call.args, step.call.kwargs), lambda x: _PARENT if x is step.parent else self.read(x)
            )

        calls = [arguments(step) for step in steps]
        if len(path) == 1:
            (_, *rest), kwargs = calls[0]
            if view.op in _SCATTERS:
                return self.add("call_function", _SCATTERS[view.op], (parent, value, *rest), kwargs, val=whole)
            if view.op is aten.narrow.default and not kwargs:
                return call_traced(self, _narrow_scatter, parent, value, *rest)
            if view.op in (aten.t.default, aten.transpose.int):
                return self.add("call_function", view.op, (value, *rest), kwargs, val=whole)
            if whole.is_contiguous() and part.is_contiguous() and whole.numel() == part.numel():
                return call_traced(self, lambda new, old: new.reshape(old.shape), value, parent)
        return call_traced(self, functools.partial(_write_through, steps), parent, value, calls)

    def rewrite(self, node: fx.Node) -> Any:
        if region := region_call(node):
            return self._region_op(node, region)
        if running_statistics.updates_statistics(node):
            return self._norm_in_training(node)
        if mutates(node):
            return self._mutating_custom_op(node) if is_custom(node.target) else self._in_place_op(node)
        result = super().rewrite(node)
        call, item = (node.args[0], node.args[1]) if node.target is operator.getitem else (node, None)
        if isinstance(call, fx.Node) and isinstance(call.target, OpOverload) and not is_custom(call.target):
            value = node.meta.get("val")
            parent = next((source for source in call.all_input_nodes if _shares_memory(example(source), value)), None)
            if parent is not None:
                self._note_view(node, _View(parent, call, call.target, item))  # type: ignore[arg-type]
        return result

    def _require_apart(self, changed: Sequence[fx.Node], operands: Sequence[Any], culprit: str) -> None:
        nodes = [operand for operand in operands if isinstance(operand, fx.Node)]
        for target in changed:
            views = (node for node in nodes if self.bases.get(node, node) is self.bases.get(target, target))
            if sum(_may_overlap(*example((target, view))) for view in views) > 1:
                raise BridgeError(culprit, fix="use a .clone() for one of them").at(self.origin.get("line"))

    def _region_op(self, node: fx.Node, call: RegionCall) -> Any:
        """Each capture that a region changes becomes a further result of the op, and in a loop a further carry.

        A change to a carry stays inside, since the carry is the loop's own copy.
        """
        inputs, carried, tests = call.inputs, len(call.carries), call.op.tests
        functional = [functionalize(graph) for graph in call.graphs]
        if any(changed for _, changed in functional[:tests]):
            cause = "a loop's test changes a tensor in place"
            raise BridgeError(cause, fix="make the change in the loop's body").at(node.meta["line"])
        moved = sorted({position for _, changed in functional for position in changed if position >= carried})
        targets = [inputs[position] for position in moved]
        self._require_apart(targets, call.captures, _SHARED_IN_REGION)
        order = [*range(carried), *moved, *(k for k in range(carried, len(inputs)) if k not in moved)]
        split = carried + len(moved) if call.op.has_carries else 0
        values = [inputs[position] for position in order]
        call = call._replace(carries=values[:split], captures=values[split:]).map(self.read)
        for position, (holder, (graph, changed)) in enumerate(zip(call.regions, functional, strict=True)):
            holder.meta["attribute"] = _returning(graph, changed, [] if position < tests else moved, order)
        own = node.meta.get("val") or []
        results = call.add_to(self, [*own, *example(targets)], attributes=node.meta.get("attributes"))
        for target, value in zip(targets, results[len(own) :], strict=True):
            self._write(target, value)
        return results[: len(own)]

    def _norm_in_training(self, node: fx.Node) -> Any:
        op: Any = node.target
        given = bind(op, node.args, node.kwargs)
        arguments: Any = fx.map_arg(given, self.read)
        args, kwargs = unbind(op, {**arguments, **dict.fromkeys(running_statistics.STATISTICS)})
        result = self.add("call_function", running_statistics.without_statistics(op), args, kwargs, val=example(node))
        self.origin = {**self.origin, "no_grad": True}
        for name in running_statistics.STATISTICS:
            if given[name] is not None:
                update = functools.partial(running_statistics.updated, op, name)
                new = call_traced(self, update, arguments[name], arguments["input"], arguments["momentum"])
                self._write(given[name], new)
        return result

    def _in_place_op(self, node: fx.Node) -> Any:
        op: Any = node.target
        twin, written = functional_twin(op), written_arguments(op)
        arguments = bind(op, node.args, node.kwargs)
        target = arguments[written[0]]
        if twin is None or len(written) > 1 or not isinstance(target, fx.Node):
            return super().rewrite(node)  # It has no rule, and is listed with the others that have none.
        if torch.Tag.inplace_view in op.tags or op is torch.ops.prims.resize.default:
            if twin is aten.resize.default and guard_or_false(example(target).numel() == 0):
                return self._call(twin, *fx.map_arg((node.args, node.kwargs), self.read))  # It gets new memory.
            same = self.views[target].parent if target in self.views and self.views[target].call is None else target
            if same.op == "placeholder" and op is not aten.detach_.default:
                raise reshaped_input_error().at(node.meta["line"])
            self._note_view(node, _View(target, node, twin))
            return self._replay(node)
        kept = [arguments[argument.name] for argument in schema(op).arguments if not argument.is_out]
        args, kwargs = fx.map_arg(unbind(twin, bind(twin, kept, {})), self.read)
        result = self._call(twin, args, kwargs)
        if example(result).dtype != example(target).dtype:
            result = self._call(aten.to.dtype, [result, example(target).dtype], {})
        if example(result).shape != example(target).shape:
            cause = f"{op} resizes the tensor that it writes"
            raise BridgeError(cause, fix="use the op's result, without out=").at(node.meta["line"])
        self._write(target, result)
        value = self.read(target)
        self._note_view(node, _View(target))
        return value

    def _call(self, op: OpOverload, args: Any, kwargs: Any) -> fx.Node:
        fake_args, fake_kwargs = example((args, kwargs))
        with next(leaf for leaf in pytree.tree_leaves(fake_args) if isinstance(leaf, FakeTensor)).fake_mode:
            return self.add("call_function", op, args, kwargs, val=op(*fake_args, **fake_kwargs))

    def _mutating_custom_op(self, node: fx.Node) -> Any:
        op: Any = node.target
        arguments = bind(op, node.args, node.kwargs)
        written = [arguments[name] for name in written_arguments(op)]
        targets = [leaf for leaf in pytree.tree_leaves(written) if leaf is not None]
        cause = f"{op} mutates a tensor that shares memory with another of its arguments"
        self._require_apart(targets, pytree.tree_leaves(arguments), cause)
        args, kwargs = fx.map_arg((node.args, node.kwargs), self.read)
        call = self.add(
            "call_function", WithoutMutation(op), args, kwargs, val=[node.meta.get("val"), example(written)]
        )
        returned, changed = self.unpack(call)
        for target, value in zip(
            targets, [leaf for leaf in pytree.tree_leaves(changed) if leaf is not None], strict=True
        ):
            self._write(target, value)
        for target in targets:
            if _shares_memory(example(target), node.meta.get("val")):
                self._note_view(node, _View(target))
                return self.values[target]
        return returned


def functionalize(graph: fx.Graph) -> tuple[fx.Graph, list[int]]:
    """The graph without mutation, and the positions of the inputs it changed, whose new values follow its outputs."""
    graph = ExpandInplace().apply(graph)
    if not has_mutation(graph):
        return graph, []
    rewriter = _Functionalizer()
    results = rewriter.run(graph)
    changed = {position: node for position, node in enumerate(placeholders(graph)) if node in rewriter.writes}
    return rewriter.finish([*results, *map(rewriter.read, changed.values())]), list(changed)


def _returning(graph: fx.Graph, changed: Sequence[int], wanted: Sequence[int], order: Sequence[int]) -> fx.Graph:
    """A functional region with its inputs in `order`, returning the final values of `wanted` in place of `changed`."""
    builder, fakes = GraphBuilder(), example(placeholders(graph))
    inputs = dict(zip(order, builder.inputs([fakes[position] for position in order]), strict=True))
    results = builder.inline(graph, [inputs[position] for position in range(len(order))])
    count = len(outputs(graph)) - len(changed)
    final = inputs | dict(zip(changed, results[count:], strict=True))
    return builder.finish([*results[:count], *(final[position] for position in wanted)])


def mutating_op(target: Any) -> Any:
    """The op behind a `WithoutMutation`; any other target as it is."""
    return target.op if isinstance(target, WithoutMutation) else target
