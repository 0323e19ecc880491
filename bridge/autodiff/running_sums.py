"""Adding one trip's gradient to a loop's running sum.

The gradient of `xs[i]` is zero but for one row. Built in full on each trip, it would make the backward loop quadratic
in the length of `xs`, so the row goes straight into the sum.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import fx

from bridge.autodiff.scopes import Scope
from bridge.graph.nodes import example
from bridge.ops.definition import bind

aten = torch.ops.aten
_ZEROS = (aten.zeros.default, aten.zeros_like.default, aten.new_zeros.default)
_ADDING = (aten.index_add.default, aten.scatter_add.default)
_PUTTING = (aten.index_put.default, aten._index_put_impl.default)


def _adds_into_first(node: fx.Node) -> bool:
    op: Any = node.target
    return op in _ADDING or (op in _PUTTING and bind(op, node.args, node.kwargs)["accumulate"])


def _is_plain_sum(node: fx.Node) -> bool:
    def kind(term: Any) -> Any:
        fake = example(term)
        return (fake.shape, fake.dtype) if isinstance(fake, torch.Tensor) else None

    return node.target is aten.add.Tensor and not node.kwargs and all(kind(term) == kind(node) for term in node.args)


def _sparsely_added(scope: Scope, total: fx.Node, gradient: fx.Node) -> fx.Node | None:
    """None if no part of the gradient is known to be zero."""
    args: Any = gradient.args
    if gradient.target in _ZEROS:
        return total
    if _adds_into_first(gradient):
        start = added(scope, total, args[0])
        return scope.add("call_function", gradient.target, (start, *args[1:]), gradient.kwargs, val=example(total))
    if gradient.target in (aten.select_backward.default, aten.slice_backward.default):
        is_row = gradient.target is aten.select_backward.default
        read, write = (aten.select.int, aten.select_scatter) if is_row else (aten.slice.Tensor, aten.slice_scatter)
        part = scope.add("call_function", read, (total, *args[2:]), val=example(args[0]))
        arguments = (total, added(scope, part, args[0]), *args[2:])
        return scope.add("call_function", write.default, arguments, val=example(total))
    if len(gradient.users) < 2 and _is_plain_sum(gradient):
        for sparse, other in (args, args[::-1]):
            if (partial := _sparsely_added(scope, total, sparse)) is not None:
                return added(scope, partial, other)
    return None


def added(scope: Scope, total: fx.Node, gradient: fx.Node) -> fx.Node:
    """`total + gradient`, for nodes of one shape and dtype."""
    return _sparsely_added(scope, total, gradient) or scope.call(torch.add, total, gradient)


def with_rows_added_in_place(scope: Scope, gradient: fx.Node) -> fx.Node:
    """The gradient of a carry that the body both reads and writes by row."""
    terms: Any = gradient.args
    if not _is_plain_sum(gradient):
        return gradient
    return _sparsely_added(scope, *terms) or _sparsely_added(scope, *terms[::-1]) or gradient
