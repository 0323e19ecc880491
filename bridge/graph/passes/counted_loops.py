"""`scan`, `map` and `associative_scan` as the counted loop that `bridge.for_loop` gives."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from bridge.graph.nodes import GraphBuilder, example
from bridge.graph.passes.manager import PatternRewriter
from bridge.graph.regions import RegionCall, region_ops
from bridge.graph.tracing import call_traced

_LOOPS = ("scan", "map_impl", "associative_scan")

Step = Callable[[GraphBuilder, fx.Node, list[Any], list[Any]], list[Any]]
"""Builds one trip from the counter, the carry and the captured values, and returns the next carry."""


def _row(builder: GraphBuilder, rows: fx.Node, i: fx.Node, offset: int = 0) -> fx.Node:
    return call_traced(builder, lambda x, k: x.index_select(0, (k + offset if offset else k).view(1))[0], rows, i)


def _with_row(builder: GraphBuilder, rows: fx.Node, i: fx.Node, row: fx.Node, offset: int = 0) -> fx.Node:
    def put(x: torch.Tensor, k: torch.Tensor, new: torch.Tensor) -> torch.Tensor:
        return x.index_put(((k + offset if offset else k).view(1),), new.unsqueeze(0))

    return call_traced(builder, put, rows, i, row)


class CountedLoops(PatternRewriter):
    """The pass. Each result that PyTorch stacks becomes a carry, which each trip writes one row of."""

    name = "counted-loops"

    def matches(self, node: fx.Node) -> bool:
        return getattr(node.target, "namespace", None) == "higher_order" and node.target.name() in _LOOPS  # type: ignore[union-attr]

    def replace(self, node: fx.Node) -> Any:
        body = self.apply(example(node.args[0]))
        arguments: Any = fx.map_arg(node.args[1:], self.read)
        kind = node.target.name()  # type: ignore[union-attr]
        if kind == "associative_scan":
            return self._prefixes(body, *arguments)
        return self._scan(node.meta["val"], body, *([()] if kind == "map_impl" else []), *arguments)

    def _scan(
        self, results: Sequence[Any], body: fx.Graph, start: Sequence[Any], xs: Sequence[Any], shared: Sequence[Any]
    ) -> list[Any]:
        stacked = results[len(start) :]
        blanks = [self._zeros(fake, [*xs, *start, *shared]) for fake in stacked if fake is not None]

        def step(inner: GraphBuilder, i: fx.Node, carry: list[Any], captured: list[Any]) -> list[Any]:
            rows = [_row(inner, x, i) for x in captured[: len(xs)]]
            given = inner.inline(body, [*carry[: len(start)], *rows, *captured[len(xs) :]])
            pairs = zip(carry[len(start) :], [row for row in given[len(start) :] if row is not None], strict=True)
            return [*given[: len(start)], *(_with_row(inner, stack, i, row) for stack, row in pairs)]

        final = iter(self._counted(xs[0], 0, step, [*start, *blanks], [*xs, *shared]))
        return [None if fake is None else next(final) for fake in results]

    def _zeros(self, fake: torch.Tensor, operands: Sequence[Any]) -> fx.Node:
        """Zeros like `fake`. Its dynamic sizes are computed from those of the loop's operands."""
        return call_traced(self, lambda *_: torch.zeros(fake.shape, dtype=fake.dtype), *operands)

    def _prefixes(self, combine: fx.Graph, xs: Sequence[Any], shared: Sequence[Any]) -> list[Any]:
        """An associative scan. The totals are carried apart from their stacks, or a gradient would save the stacks."""
        count = len(xs)

        def step(inner: GraphBuilder, i: fx.Node, carry: list[Any], captured: list[Any]) -> list[Any]:
            rows = [_row(inner, x, i, 1) for x in captured[:count]]
            totals = inner.inline(combine, [*carry[:count], *rows, *captured[count:]])
            return [*totals, *(_with_row(inner, x, i, row, 1) for x, row in zip(carry[count:], totals, strict=True))]

        firsts = [call_traced(self, lambda x: x[0].clone(), x) for x in xs]
        return self._counted(xs[0], 1, step, [*firsts, *xs], [*xs, *shared])[count:]

    def _counted(self, rows: fx.Node, skipped: int, step: Step, carry: list[Any], captured: list[Any]) -> list[Any]:
        limit = call_traced(self, lambda x: torch.scalar_tensor(x.shape[0] - skipped, dtype=torch.int64), rows)
        carry = [call_traced(self, lambda like: torch.zeros_like(like), limit), *carry]
        captured = [limit, *captured]
        test, body = GraphBuilder(self.origin), GraphBuilder(self.origin)
        seen = test.inputs(example([*carry, *captured]))
        test.finish([call_traced(test, torch.ops.bridge.counting.default, seen[0], seen[len(carry)])])
        i, *given = body.inputs(example([*carry, *captured]))
        following = step(body, i, given[: len(carry) - 1], given[len(carry) :])
        body.finish([call_traced(body, lambda k: k + 1, i), *following])
        loop = RegionCall(region_ops[torch.ops.higher_order.while_loop], (), [test.graph, body.graph], carry, captured)
        return loop.add_to(self, example(carry))[1:]
