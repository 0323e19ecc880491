"""`bridge.pattern`: replacing each place in a graph that computes what one function does by another."""

from __future__ import annotations

import contextlib
import dataclasses
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import fx

from bridge.adapters.torch import has_autograd_kernel, is_custom, pytree
from bridge.adapters.torch_sizes import GuardError, noting_guards
from bridge.errors import BridgeError, raising_line, summary
from bridge.graph.nodes import GraphBuilder, all_nodes, copy_graph, example, extract, outputs, subgraph
from bridge.graph.passes.functionalize import functionalize, mutating_op
from bridge.graph.patterns.matching import Matcher, passes_on, same_constant
from bridge.graph.patterns.recording import Parameter, Step, is_constant, parameters_of, record, structures
from bridge.graph.regions import RegionCall
from bridge.graph.tracing import Traced, signature_key, trace
from bridge.graph.transforms import FUSED
from bridge.ir.dtypes import describe
from bridge.ops.registry import declaration_of

_CHECK = torch.ops.aten._assert_tensor_metadata.default


@dataclasses.dataclass
class _Match:
    inputs: list[Any]
    results: list[fx.Node]
    nodes: list[fx.Node]
    """All that the replacement makes needless, in the graph's order."""
    place: fx.Node
    """The replacement goes in front of this."""


def _with_followers(steps: Sequence[fx.Node], results: Sequence[fx.Node]) -> set[fx.Node]:
    """The steps, and the nodes that only pick, pass on or check their values."""
    found, pending = set(steps), list(steps)
    for node in pending:
        for user in node.users if node not in results else ():
            if user not in found and (passes_on(user) or user.target in (operator.getitem, _CHECK)):
                found.add(user)
                pending.append(user)
    return found


def _whole(inputs: list[Any], results: list[fx.Node], steps: Sequence[fx.Node]) -> _Match | None:
    """The match, unless something else needs one of its inner values, or needs a result to compute an input."""
    inside, given = _with_followers(steps, results), [x for x in pytree.tree_leaves(inputs) if isinstance(x, fx.Node)]
    if any(not inside.issuperset(node.users) for node in inside.difference(results)) or not inside.isdisjoint(given):
        return None
    if len({bool(node.meta.get("no_grad")) for node in steps}) > 1 or len(set(results)) < len(results):
        return None
    place = min([max(inside).next, *(user for node in results for user in node.users if user not in inside)])
    sources = {x for node in inside for x in node.all_input_nodes} - inside
    return None if any(x >= place for x in sources) else _Match(inputs, results, sorted(inside), place)


def _has_gradient(graph: fx.Graph) -> bool:
    ops = [mutating_op(node.target) for node in all_nodes(graph)]
    return all(has_autograd_kernel(op) or declaration_of(op).operands for op in ops if is_custom(op))


def _types(values: Sequence[Any]) -> str:
    return ", ".join(describe(x.shape, x.dtype) if isinstance(x, torch.Tensor) else repr(x) for x in values)


@contextlib.contextmanager
def _blaming(role: str, fix: str) -> Iterator[None]:
    try:
        yield
    except (BridgeError, GuardError):
        raise
    except Exception as error:
        cause = f"the pattern's {role} raised {summary(error)}"
        raise BridgeError(cause, fix=fix, where=raising_line(error)) from error


class Pattern:
    """What `bridge.pattern` returns, for `passes=`."""

    def __init__(
        self, search: Callable[..., Any], replace: Callable[..., Any], when: Callable[..., Any] | None
    ) -> None:
        self.name = f"pattern-{getattr(search, '__name__', 'search').strip('<>')}"
        self.matches = 0
        """How many places it replaced in the latest program that it was applied to."""
        self._search, self._replace, self._when = search, replace, when
        self._structures: list[list[Any]] = []

    def apply(self, graph: fx.Graph) -> fx.Graph:
        """The graph with every match replaced, in its regions too. It is `graph` itself if there is none."""
        self._structures = self._structures or structures(self._search)
        self.matches = 0
        self._rewrite(copy := copy_graph(graph), {})
        return copy if self.matches else graph

    def _rewrite(self, graph: fx.Graph, traces: dict[Any, Any]) -> None:
        original = set(graph.nodes)
        for node in list(graph.nodes):
            if (inner := subgraph(node)) is not None:
                if not all(user.target is FUSED.target and user.args[1] is node for user in node.users):
                    self._rewrite(inner, traces)
            elif node in original and node.op == "call_function" and not passes_on(node):
                try:
                    original.difference_update(self._rewrite_at(node, original, traces))
                except BridgeError as error:
                    raise error.at(node.meta.get("line")) from error.__cause__

    def _rewrite_at(self, node: fx.Node, original: set[fx.Node], traces: dict[Any, Any]) -> list[fx.Node]:
        parameters = parameters_of(self._search)
        for structure in self._structures:
            for found, _ in Matcher(is_exact=False).results(structure, node, {}):
                inputs = [found.get(Parameter(position)) for position in range(len(parameters))]
                examples = example(inputs)
                if any(
                    is_constant(p) and isinstance(x, torch.Tensor) for p, x in zip(parameters, examples, strict=True)
                ):
                    continue
                with contextlib.suppress(GuardError), noting_guards(pytree.tree_leaves(examples)):
                    match = self._exact(node, inputs, traces)
                    if match and original.issuperset(match.nodes) and self._is_wanted(examples):
                        self._substitute(match, self._replacement(match, traces))
                        self.matches += 1
                        return match.nodes
        return []

    def _exact(self, node: fx.Node, inputs: list[Any], traces: dict[Any, Any]) -> _Match | None:
        examples = example(inputs)
        key = "search", signature_key(examples, {}) or object()
        if key not in traces:
            try:
                traces[key] = record(self._search, examples)
            except Exception:  # It does not take such inputs.
                return None
        given = {Parameter(position): value for position, value in enumerate(inputs)}
        for found, results in Matcher(is_exact=True).results(traces[key], node, given):  # type: ignore[arg-type]
            if match := _whole(inputs, results, [value for step, value in found.items() if isinstance(step, Step)]):
                return match
        return None

    def _is_wanted(self, examples: Sequence[Any]) -> bool:
        with _blaming("condition", "let it take the arguments of search, and look at shapes, dtypes and constants"):
            return self._when is None or bool(self._when(*examples))

    def _replacement(self, match: _Match, traces: dict[Any, Any]) -> Traced:
        examples = example(match.inputs)
        key = "replace", signature_key(examples, {}) or object()
        if key not in traces:
            with _blaming(f"replacement, on {_types(examples)},", "correct it, or leave such inputs out with when="):
                traced = trace(self._replace, examples, {})
            graph, changed = functionalize(traced.graph)
            if changed:
                raise BridgeError("the pattern's replacement changes its input", fix="return a new tensor")
            traces[key] = Traced(graph, traced.structure)
        old, new = example(match.results), example(outputs(traces[key].graph))
        fits = len(old) == len(new) and all(
            isinstance(b, torch.Tensor)
            and (a.dtype, a.ndim) == (b.dtype, b.ndim)
            and all(map(same_constant, a.shape, b.shape))
            for a, b in zip(old, new, strict=True)
        )
        if not fits:
            cause = f"the pattern's replacement gives {_types(new)}, but what it replaces gives {_types(old)}"
            raise BridgeError(cause, fix="make the two agree, or leave such inputs out with when=")
        return traces[key]

    def _substitute(self, match: _Match, replacement: Traced) -> None:
        builder, fakes = GraphBuilder(match.results[0].meta), example(match.results)
        builder.graph = graph = match.place.graph
        with graph.inserting_before(match.place):
            if _has_gradient(replacement.graph):
                results = pytree.tree_leaves(replacement.inline(builder, match.inputs, {}))
            else:
                results = _with_gradient_of_match(builder, match, replacement, fakes)
        inside = set(match.nodes)
        for old, new in zip(match.results, results, strict=True):
            if new not in pytree.tree_leaves(match.inputs):
                new.meta["val"] = old.meta["val"]  # Later views rely on its strides.
            old.replace_all_uses_with(new, delete_user_cb=lambda user: user not in inside)
        for node in reversed(match.nodes):
            graph.erase_node(node)


def _with_gradient_of_match(builder: GraphBuilder, match: _Match, replacement: Traced, fakes: Any) -> list[Any]:
    given = [x for x in pytree.tree_leaves(match.inputs) if isinstance(x, fx.Node)]
    used = [x for node in match.nodes for x in node.all_input_nodes if x not in match.nodes]
    captures = list(dict.fromkeys([*given, *used]))
    inner = GraphBuilder(builder.origin)
    local = dict(zip(captures, inner.inputs(example(captures)), strict=True))
    new = inner.finish(pytree.tree_leaves(replacement.inline(inner, fx.map_arg(match.inputs, local.get), {})))
    return RegionCall(FUSED, [], [new, extract(match.nodes, captures, match.results)], [], captures).add_to(
        builder, fakes
    )


def pattern(
    search: Callable[..., Any], replace: Callable[..., Any], *, when: Callable[..., Any] | None = None
) -> Pattern:
    """An entry for `passes=` that puts `replace` wherever a program computes what `search` does.

    Both are functions in torch ops with the same parameters, and `replace` may be a custom op. A parameter stands for a
    tensor or a constant; one that is annotated as a number, for a constant alone. `when` takes the same arguments,
    with tensors that have shapes and dtypes but no values, and may turn a match down. A match is left alone if
    something else uses one of its inner values. The gradient is that of `replace` if it has one, and else of `search`.
    """
    if not all(map(callable, (search, replace, when or search))):
        raise BridgeError("a pattern's search, replace and when must be functions", fix="pass the function itself")
    return Pattern(search, replace, when)
