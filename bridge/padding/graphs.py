"""The pass that turns a graph with symbolic sizes into one with fixed sizes and counts."""

from __future__ import annotations

import dataclasses
import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import sympy
import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from bridge.adapters.torch import OpOverload, pytree
from bridge.adapters.torch_sizes import known_range, largest_value, unknown_number
from bridge.autodiff.scopes import Scope
from bridge.capture.captured import Captured
from bridge.errors import BridgeError
from bridge.graph.nodes import SYMBOLIC, all_nodes, example, extract, placeholders, run_graph, subgraph
from bridge.graph.passes.decompose import UnsupportedOpsError, decompose
from bridge.graph.passes.manager import observed
from bridge.graph.regions import RegionCall, region_call
from bridge.lowering.rules.common import require
from bridge.lowering.sizes import KEEP_SHAPES_FIXED, known_number
from bridge.lowering.table import rules
from bridge.ops.definition import bind
from bridge.padding.rules import pointwise, rule_for, with_operands
from bridge.padding.selection import SELECTING, selects
from bridge.padding.tensors import Extent, Padded, fitted
from bridge.support.timing import stage

aten = torch.ops.aten
_MAX_DEPTH = 8
_SETTLED = (aten._assert_tensor_metadata.default, aten.sym_constrain_range_for_size.default)
_MEASURES = (aten.sym_size.int, aten.sym_numel.default)
_ARITHMETIC: dict[str, Callable[[Any, Any], Any]] = {
    "Add": torch.add,
    "Mul": torch.mul,
    "Max": torch.maximum,
    "Min": torch.minimum,
    **dict.fromkeys(("Pow", "PowByNatural"), torch.pow),
    **dict.fromkeys(("FloorDiv", "CleanDiv"), torch.floor_divide),
    **dict.fromkeys(("Mod", "PythonMod"), torch.remainder),
}


class _Declined(BaseException):
    """A rule returned NotImplemented."""


def _numbers(value: Any) -> list[Any]:
    """The symbolic numbers among fake values and their sizes."""
    found = (n for x in pytree.tree_leaves(value) for n in (x.shape if isinstance(x, torch.Tensor) else [x]))
    return [number for number in found if isinstance(number, SYMBOLIC) and known_number(number) is None]


def _shapes(value: Any) -> list[Any]:
    return _numbers([x for x in pytree.tree_leaves(value) if isinstance(x, torch.Tensor)])


def has_data_dependent_sizes(graph: fx.Graph) -> bool:
    """Whether a graph needs padding even with fixed inputs."""
    nodes = list(all_nodes(graph))
    return any(map(selects, nodes)) or any(map(free_unbacked_symbols, _shapes([x.meta.get("val") for x in nodes])))


def _is_inexact(x: Padded) -> bool:
    return x.data.dtype.is_floating_point or x.data.dtype.is_complex


def _apply(op: OpOverload, out: Any, arguments: dict[str, Any], is_differentiated: bool) -> Any:
    """What a rule makes of one call. A gradient would sum over padding wherever a value is broadcast or is used."""
    rule: Any = rule_for(op)
    if is_differentiated and rule is pointwise and isinstance(out, Padded):

        def spread(x: Padded) -> Padded:
            whole = Padded(x.broadcastable_to(out).data.expand(out.bounds), out.extents)
            keeps_type = x.extents or x.data.dtype is out.data  # A 0-d tensor promotes otherwise.
            return whole._replace(data=whole.masked(1)) if _is_inexact(x) and keeps_type else x

        arguments = with_operands(arguments, spread)
    if (results := rule(op, out, arguments)) is NotImplemented:
        raise _Declined
    if op in SELECTING:
        return results

    def finished(data: torch.Tensor, like: Padded) -> torch.Tensor:
        result = Padded(fitted(data, like.bounds), like.extents)
        return result.masked(0) if is_differentiated and _is_inexact(result) else result.data

    return finished(results, out) if isinstance(out, Padded) else list(map(finished, results, out))


def _conformed(x: Padded, like: Padded, is_differentiated: bool) -> torch.Tensor:
    """A selection's result in the extents that the graph has for it. The program may have assumed a count."""
    for own, theirs in zip(x.extents, like.extents, strict=True):
        if (own.name, own.count is None) != (theirs.name, theirs.count is None):
            message = "a size that depends on the data is not what the program assumes it to be"
            require(torch.as_tensor(own.size == theirs.size), message)
    result = Padded(fitted(x.data, like.bounds), like.extents)
    return result.masked(0) if is_differentiated and _is_inexact(result) else result.data


class _Paddable:
    """For `decompose`: it stops at what has a rule here, and at the primitives."""

    def __init__(self, declined: Any) -> None:
        self.declined = declined

    def __contains__(self, op: object) -> bool:
        return op in rules or (op is not self.declined and rule_for(op) is not None)


_paddable = functools.cache(_Paddable)  # Expansions are cached by the identity of this.


class _Padder:
    """Builds one graph. `counts` has the value of each size's symbol and expression, as a 0-d tensor."""

    def __init__(self, ranges: dict[Any, tuple[int, int]], *, is_differentiated: bool, may_draw: bool) -> None:
        self.scope, self.ranges = Scope(), ranges
        self.is_differentiated, self.may_draw = is_differentiated, may_draw
        self.counts: dict[Any, fx.Node] = {}
        self.numbers: dict[Any, fx.Node] = {}
        """The run-time ints that might yet turn out to be sizes."""

    def count(self, expression: Any) -> fx.Node:
        if expression not in self.counts:
            if expression.is_Integer or expression in self.numbers:
                given = int(expression) if expression.is_Integer else self.numbers[expression]
                made = self.scope.call(lambda n: torch.scalar_tensor(n, dtype=torch.int64), given)
            elif operation := _ARITHMETIC.get(type(expression).__name__):
                made = functools.reduce(functools.partial(self.scope.call, operation), map(self.count, expression.args))
            else:
                raise BridgeError("a size that depends on the data cannot be computed here", fix=KEEP_SHAPES_FIXED)
            self.counts[expression] = made
        return self.counts[expression]

    def bound(self, size: Any) -> int:
        if (known := known_number(size)) is not None:
            return known
        symbols = size.node.expr.free_symbols
        found = largest_value(size.node.expr, {s: self.ranges.get(s) or known_range(size, s) for s in symbols})
        if found is None:
            fix = "state one, as in torch._check(n <= 100), or pass output_size"
            raise BridgeError("the shape of this result depends on the data, and has no bound", fix=fix)
        return max(found, 0)

    def extents(self, fake: torch.Tensor) -> tuple[Extent, ...]:
        return tuple(
            Extent(self.bound(size), *((self.count(size.node.expr), str(size.node.expr)) if _numbers(size) else ()))  # type: ignore[attr-defined]
            for size in fake.shape
        )

    def fixed(self, fake: Any) -> Any:
        """The fake value of what stands for this one."""
        if isinstance(fake, torch.Tensor) and _shapes(fake):
            return torch.empty(list(map(self.bound, fake.shape)), dtype=fake.dtype, device="meta")
        # Tracing must not see the example's value of a dynamic size.
        return unknown_number(fake) if self._is_size(fake) else fake

    def _is_size(self, fake: Any) -> bool:
        return isinstance(fake, SYMBOLIC) and not self.ranges.keys().isdisjoint(fake.node.expr.free_symbols)

    def run(self, graph: fx.Graph, inputs: Sequence[Any], depth: int = 0) -> list[Any]:
        values = dict(zip(placeholders(graph), inputs, strict=True))

        def visit(node: fx.Node) -> Any:
            self.scope.origin = node.meta if node.meta.get("line") or not depth else self.scope.origin
            try:
                value = self._visit(node, values.__getitem__, depth)
            except BridgeError as error:
                raise error.at(node.meta.get("line")) from error.__cause__
            if isinstance(fake := node.meta.get("val"), torch.SymInt) and isinstance(value, fx.Node):
                self.numbers.setdefault(fake.node.expr, value)
            return value

        return run_graph(graph, values, visit)

    def _visit(self, node: fx.Node, read: Callable[[fx.Node], Any], depth: int) -> Any:
        op, fake, given = node.target, node.meta.get("val"), example(node.all_input_nodes)
        if subgraph(node) is not None:
            return subgraph(node)
        if call := region_call(node):
            return self._region_op(node, call, read)
        if isinstance(fake, SYMBOLIC) and known_number(fake) is not None:
            return known_number(fake)
        if op in _MEASURES:
            count = self.count(fake.node.expr)  # type: ignore[union-attr]
            return self.scope.add("call_function", aten._local_scalar_dense.default, (count,), val=self.fixed(fake))
        if op in _SETTLED and _numbers(given):
            return None
        if not (_shapes([fake, given]) or selects(node) or (any(map(self._is_size, given)) and rule_for(op))):
            return self.scope.copy(node, read, **({"val": self.fixed(fake)} if self._is_size(fake) else {}))
        if rule_for(op) and (self.may_draw or not _draws(node)):
            try:
                return self._by_rule(node, read)
            except _Declined:
                pass
        return self._decomposed(node, read, depth)

    def _by_rule(self, node: fx.Node, read: Callable[[fx.Node], Any]) -> Any:
        def operand(source: fx.Node) -> Any:
            fake = example(source)
            return Padded(read(source), self.extents(fake)) if isinstance(fake, torch.Tensor) else read(source)

        def result(fake: torch.Tensor) -> Padded:
            return Padded(fake.dtype, self.extents(fake))

        op: Any = node.target
        fake, arguments = node.meta["val"], bind(op, *fx.map_arg((node.args, node.kwargs), operand))
        arguments = {name: list(x) if isinstance(x, list) else x for name, x in arguments.items()}
        if op not in SELECTING:
            if op in (aten.slice.Tensor, aten.narrow.default):
                self._note_slice(fake.shape[arguments["dim"]], arguments)
            out = result(fake) if isinstance(fake, torch.Tensor) else list(map(result, fake))
            return self.scope.call(_apply, op, out, arguments, self.is_differentiated)
        found = self.scope.call(_apply, op, None, arguments, self.is_differentiated)
        made: list[Any] = []
        is_single = isinstance(fake, torch.Tensor)
        for x, like in [(Padded(*found), fake)] if is_single else zip(found, fake, strict=True):
            is_dropped = bool(made) and x.extents == (Extent(0),)  # A result that was not asked for.
            extents = list(x.extents)
            for dim, size in enumerate(() if is_dropped else like.shape):
                if (
                    _numbers(size)
                    and (symbol := size.node.expr).is_Symbol
                    and symbol not in {*self.counts, *self.numbers}
                ):
                    self.ranges[symbol] = 0, extents[dim].bound
                    own = extents[dim].count or self.count(sympy.Integer(extents[dim].bound))
                    self.counts[symbol], extents[dim] = own, extents[dim]._replace(count=own, name=str(symbol))
            x = x._replace(extents=tuple(extents))
            made.append(x.data if is_dropped else self.scope.call(_conformed, x, result(like), self.is_differentiated))
        return made[0] if is_single else made

    def _note_slice(self, size: Any, arguments: Mapping[str, Any]) -> None:
        """A slice is no longer than what it is taken from. PyTorch may give its length a symbol of its own."""
        if not _numbers(size) or not (symbol := size.node.expr).is_Symbol or symbol in self.ranges:
            return
        extent = arguments["self"].extents[arguments["dim"]]
        self.ranges[symbol] = 0, extent.bound
        if symbol not in self.numbers:
            self.counts[symbol] = self.scope.call(
                _slice_length, extent, *(arguments[k] for k in ("start", "end", "step"))
            )

    def _decomposed(self, node: fx.Node, read: Callable[[fx.Node], Any], depth: int) -> Any:
        sources = [source for source in node.all_input_nodes if subgraph(source) is None]
        parts = [user for user in node.users if user.target is operator.getitem]
        graph = extract([node, *parts], sources, parts or [node])
        try:
            expanded = decompose(graph, _paddable(node.target))
        except UnsupportedOpsError:
            expanded = graph
        symbols = {symbol for size in _shapes(node.meta["val"]) for symbol in size.node.expr.free_symbols}
        if expanded is graph or depth > _MAX_DEPTH or not symbols <= {*self.counts, *self.numbers}:
            cause = f"{node.target} cannot take or give a size that depends on the data"
            raise BridgeError(cause, fix=KEEP_SHAPES_FIXED)
        inside = dict(zip(placeholders(expanded), map(read, sources), strict=True))
        results = self.run(expanded, list(inside.values()), depth + 1)
        found = {part.args[1]: result for part, result in zip(parts, results, strict=False)}
        return [found.get(k) for k in range(len(node.meta["val"]))] if parts else results[0]

    def _region_op(self, node: fx.Node, call: RegionCall, read: Callable[[fx.Node], Any]) -> Any:
        built = call.map(read)
        inner = [part.meta.get("val") for graph in call.graphs for part in all_nodes(graph)]
        if not (_shapes(inner) or any(map(self._is_size, inner)) or any(map(has_data_dependent_sizes, call.graphs))):
            return built.add_to(self.scope, node.meta["val"], attributes=node.meta.get("attributes"))
        used = {symbol for number in _numbers(inner) for symbol in number.node.expr.free_symbols}
        symbols = sorted(used & {*self.counts, *self.numbers}, key=str)
        counts, graphs = list(map(self.count, symbols)), []
        for graph in call.graphs:
            padder = _Padder(self.ranges, is_differentiated=self.is_differentiated, may_draw=self.may_draw)
            inputs = padder.scope.inputs([*map(self.fixed, example(placeholders(graph))), *example(counts)])
            own = len(inputs) - len(counts)
            padder.counts.update(zip(symbols, inputs[own:], strict=True))
            graphs.append(padder.scope.finish(padder.run(graph, inputs[:own])))
        if not all(size.node.expr.free_symbols <= set(symbols) for size in _shapes(node.meta["val"])):
            raise BridgeError("a size that depends on the data cannot leave a branch or a loop", fix=KEEP_SHAPES_FIXED)
        built = built._replace(regions=graphs, captures=[*built.captures, *counts])
        return built.add_to(self.scope, list(map(self.fixed, node.meta["val"])))


def _draws(node: fx.Node) -> bool:
    return (
        node.target is not aten.scaled_dot_product_attention.default
        and torch.Tag.nondeterministic_seeded in node.target.tags  # type: ignore[union-attr]
    )


def _slice_length(extent: Extent, start: Any, end: Any, step: Any) -> torch.Tensor:
    size = torch.as_tensor(extent.size)
    ends = [size if n is None else torch.scalar_tensor(n, dtype=torch.int64) for n in (start or 0, end)]
    first, last = (torch.where(n < 0, n + size, n).clamp(min=0).minimum(size) for n in ends)
    return ((last - first).clamp(min=0) + step - 1) // step


@stage("pad")
def padded(captured: Captured, ranges: Mapping[Any, tuple[int, int]] | None = None) -> Captured:
    """The program with fixed sizes. Each padded dimension of a result adds one of `Convention.counts`.

    With `ranges` for the symbols of its dynamic sizes, it takes padded inputs, and after them a vector with the value
    of each symbol; it then has no gradient. Raises `BridgeError` for an op that cannot be padded.
    """
    graph, convention, is_dynamic = captured.graph, captured.convention, bool(ranges)
    padder = _Padder(dict(ranges or {}), is_differentiated=not is_dynamic, may_draw=not is_dynamic)
    fakes, own = list(map(padder.fixed, example(placeholders(graph)))), len(convention.tensors)
    fakes[own:own] = [torch.empty(len(padder.ranges), dtype=torch.int64, device="meta")] * is_dynamic
    inputs = padder.scope.inputs(fakes)
    for position, symbol in enumerate(padder.ranges):
        padder.counts[symbol] = padder.scope.call(torch.select, inputs[own], 0, position)
    results = padder.run(graph, [*inputs[:own], *inputs[own + is_dynamic :]])
    first_written = len(results) - len(captured.written)
    fakes = example(list(graph.output_node().args[0]))  # type: ignore[arg-type]
    if _shapes(fakes[first_written:]):
        raise BridgeError("the program changes an input whose size varies")
    places = [
        (k, dim) for k, x in enumerate(fakes) for dim, size in enumerate(getattr(x, "shape", ())) if _numbers(size)
    ]
    results[first_written:first_written] = [padder.count(fakes[k].shape[dim].node.expr) for k, dim in places]
    tensors = [*convention.tensors, *["bridge_sizes"] * is_dynamic]
    return dataclasses.replace(
        captured,
        graph=observed("pad", padder.scope.finish(results)),
        convention=dataclasses.replace(convention, tensors=tensors, counts=places),
        written=[k + (is_dynamic and k >= own) for k in captured.written],
        sizes=None,
        expand=None,
    )


def with_fixed_sizes(captured: Captured) -> Captured:
    """`padded`, if the program has no dynamic sizes, and some that depend on the data."""
    return padded(captured.expanded()) if not captured.sizes and has_data_dependent_sizes(captured.graph) else captured
