"""Rewriting in-place ops, on views too, as ops that return new values.

PyTorch's own functionalization retraces the whole graph, drops custom ops that return nothing and fails on several
kinds of branch. This touches only graphs that mutate, and only the nodes that do.
"""

from __future__ import annotations

import dataclasses
import functools
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from bridge.adapters.torch import FakeTensor, OpOverload, is_custom, pytree, schema, storage_key
from bridge.capture.graphs import Rewriter, all_nodes, example, placeholders, subgraph
from bridge.capture.tracing import call_traced
from bridge.errors import BridgeError
from bridge.ops.definition import bind, unbind, written_arguments

aten = torch.ops.aten
_SCATTERS = {aten.slice.Tensor: aten.slice_scatter.default, aten.select.int: aten.select_scatter.default}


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


def _mutates(node: fx.Node) -> bool:
    return isinstance(node.target, OpOverload) and schema(node.target).is_mutable


@functools.cache
def _functional_twin(op: OpOverload) -> OpOverload | None:
    """`add` for `add_`, `__iadd__` and `add.out`."""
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


@dataclasses.dataclass(frozen=True)
class _View:
    """How a tensor derives from the one whose memory it shares: `op(...)`, or `op(...)[item]`, or the very same."""

    parent: fx.Node
    call: fx.Node | None = None
    op: Any = None
    item: int | None = None


def _write_through(
    parent: torch.Tensor, value: torch.Tensor, view: Callable[[torch.Tensor], torch.Tensor]
) -> torch.Tensor:
    """`parent` with `value` in place of `view(parent)`: the view of the positions says where each element goes."""
    positions = view(torch.arange(parent.numel()).view(parent.shape))
    return parent.flatten().index_put((positions.flatten(),), value.flatten()).view(parent.shape)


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
        result = self.add("call_function", view.op, args, kwargs, val=view.call.meta["val"])
        if view.item is None:
            return result
        return self.add("call_function", operator.getitem, (result, view.item), val=node.meta["val"])

    def _note_view(self, node: fx.Node, view: _View) -> None:
        # Skipping the steps that change nothing keeps a long run of in-place ops from forming a long chain.
        if view.call is None and view.parent in self.views and self.views[view.parent].call is None:
            view = self.views[view.parent]
        self.views[node] = view
        self.bases[node] = self.bases.get(view.parent, view.parent)
        self.read_at[node] = self.writes.get(self.bases[node], 0)

    def _write(self, target: fx.Node, value: fx.Node) -> None:
        chain = []
        while True:
            value = self.add("call_function", aten.alias.default, (value,), val=target.meta["val"])
            chain.append((target, value))
            if target not in self.views:
                break
            value = self._updated_parent(target, value)
            target = self.views[target].parent
        self.writes[target] = self.writes.get(target, 0) + 1
        for node, new in chain:
            self.values[node], self.read_at[node] = new, self.writes[target]

    def _updated_parent(self, node: fx.Node, value: fx.Node) -> fx.Node:
        view = self.views[node]
        whole, part = example((view.parent, node))
        if whole.dtype != part.dtype or whole.is_conj() != part.is_conj() or whole.is_neg() != part.is_neg():
            cause = f"a tensor is changed in place through {view.op}, a view that reinterprets its elements"
            raise BridgeError(cause, fix="build the new tensor out of place").at(self.origin.get("line"))
        if view.call is None:
            return value
        parent = self.read(view.parent)
        args, kwargs = fx.map_arg((view.call.args, view.call.kwargs), self.read)
        if view.op in _SCATTERS:
            return self.add("call_function", _SCATTERS[view.op], (parent, value, *args[1:]), kwargs, val=whole)
        if view.op in (aten.t.default, aten.transpose.int):
            return self.add("call_function", view.op, (value, *args[1:]), kwargs, val=whole)
        if whole.is_contiguous() and part.is_contiguous() and whole.numel() == part.numel():
            return call_traced(self, lambda new, old: new.reshape(old.shape), value, parent)

        def update(old: torch.Tensor, new: torch.Tensor, rest: Any, keywords: Any) -> torch.Tensor:
            pick = operator.itemgetter(view.item) if view.item is not None else lambda result: result
            return _write_through(old, new, lambda positions: pick(view.op(positions, *rest, **keywords)))

        return call_traced(self, update, parent, value, args[1:], kwargs)

    def rewrite(self, node: fx.Node) -> Any:
        if (inner := subgraph(node)) is not None:
            return self.copy(node, self.read, attribute=_functionalize_region(inner))
        if _mutates(node):
            return self._mutating_custom_op(node) if is_custom(node.target) else self._in_place_op(node)
        result = super().rewrite(node)
        call, item = (node.args[0], node.args[1]) if node.target is operator.getitem else (node, None)
        if isinstance(call, fx.Node) and isinstance(call.target, OpOverload) and not is_custom(call.target):
            value = node.meta.get("val")
            parent = next((source for source in call.all_input_nodes if _shares_memory(example(source), value)), None)
            if parent is not None:
                self._note_view(node, _View(parent, call, call.target, item))  # type: ignore[arg-type]
        return result

    def _in_place_op(self, node: fx.Node) -> Any:
        op: Any = node.target
        twin, written = _functional_twin(op), written_arguments(op)
        arguments = bind(op, node.args, node.kwargs)
        target = arguments[written[0]]
        if twin is None or len(written) > 1 or not isinstance(target, fx.Node):
            return super().rewrite(node)  # It has no rule, and is listed with the others that have none.
        if torch.Tag.inplace_view in op.tags:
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
        self._note_view(node, _View(target))
        return self.values[target]

    def _call(self, op: OpOverload, args: Any, kwargs: Any) -> fx.Node:
        fake_args, fake_kwargs = example((args, kwargs))
        with next(leaf for leaf in pytree.tree_leaves(fake_args) if isinstance(leaf, FakeTensor)).fake_mode:
            return self.add("call_function", op, args, kwargs, val=op(*fake_args, **fake_kwargs))

    def _mutating_custom_op(self, node: fx.Node) -> Any:
        op: Any = node.target
        arguments = bind(op, node.args, node.kwargs)
        written = [arguments[name] for name in written_arguments(op)]
        targets = [leaf for leaf in pytree.tree_leaves(written) if leaf is not None]
        tensors = [leaf for leaf in pytree.tree_leaves(arguments) if isinstance(leaf, fx.Node)]
        bases = [self.bases.get(tensor, tensor) for tensor in tensors]
        if any(bases.count(self.bases.get(target, target)) > 1 for target in targets):
            cause = f"{op} mutates a tensor that shares memory with another of its arguments"
            raise BridgeError(cause, fix="pass a .clone() for one of them").at(node.meta["line"])
        args, kwargs = fx.map_arg((node.args, node.kwargs), self.read)
        call = self.add(
            "call_function", WithoutMutation(op), args, kwargs, val=[node.meta.get("val"), example(written)]
        )
        returned, changed = self._unpack(call, call.meta["val"])
        for target, value in zip(
            targets, [leaf for leaf in pytree.tree_leaves(changed) if leaf is not None], strict=True
        ):
            self._write(target, value)
        for target in targets:
            if _shares_memory(example(target), node.meta.get("val")):
                self._note_view(node, _View(target))
                return self.values[target]
        return returned

    def _unpack(self, node: fx.Node, value: Any) -> Any:
        if not isinstance(value, list | tuple):
            return None if value is None else node
        parts = (self.add("call_function", operator.getitem, (node, k), val=part) for k, part in enumerate(value))
        return [self._unpack(part, part.meta["val"]) for part in parts]


def functionalize(graph: fx.Graph) -> tuple[fx.Graph, list[int]]:
    """The graph without mutation, and the positions of the inputs it changed, whose new values follow its outputs."""
    if not any(map(_mutates, all_nodes(graph))):
        return graph, []
    rewriter = _Functionalizer()
    results = rewriter.run(graph)
    changed = {position: node for position, node in enumerate(placeholders(graph)) if node in rewriter.writes}
    return rewriter.finish([*results, *map(rewriter.read, changed.values())]), list(changed)


def _functionalize_region(graph: fx.Graph) -> fx.Graph:
    functional, changed = functionalize(graph)
    if changed:
        raise BridgeError(
            "a branch or a loop body changes a tensor from outside it in place",
            fix="change a .clone() and return it",
        ).at(next(node.meta["line"] for node in all_nodes(graph) if _mutates(node)))
    return functional
