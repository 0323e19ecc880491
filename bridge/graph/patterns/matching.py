"""Matching the recorded steps of a pattern with the nodes of a graph."""

from __future__ import annotations

import dataclasses
import operator
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import fx

from bridge.adapters.torch import OpOverload
from bridge.graph.nodes import SYMBOLIC, example
from bridge.graph.patterns.recording import Parameter, Result, Step, arguments_of, is_same_value

aten = torch.ops.aten
Bindings = Mapping[Parameter | Step, Any]
"""The value of each parameter, and the node of each step."""

_COMMUTATIVE = (aten.add.Tensor, aten.mul.Tensor, aten.maximum.default, aten.minimum.default)
_SAME_OP = {aten.mm.default: aten.matmul.default, aten.bmm.default: aten.matmul.default}
_SAME_OP |= {aten.view.default: aten.reshape.default, aten.t.default: aten.numpy_T.default}
_DIMS = ("dim", "dim0", "dim1")


def passes_on(node: Any) -> bool:
    """Whether a node has the value and the gradient of its first argument."""
    if getattr(node, "target", None) is aten.detach.default:  # As after `torch.tensor`.
        return _source(node.args[0]).op == "get_attr"
    if not isinstance(node, fx.Node) or not is_same_value(node.target, node.args):
        return False
    return not node.meta.get("no_grad") or bool(node.args[0].meta.get("no_grad"))  # type: ignore[union-attr]


def _source(value: Any) -> Any:
    while passes_on(value):
        value = value.args[0]
    return value


def same_constant(ours: Any, theirs: Any) -> bool:
    """Whether two numbers, sizes or other constants are surely equal. Either may be a node."""
    ours, theirs = (x.node.expr if isinstance(x := example(each), SYMBOLIC) else x for each in (ours, theirs))
    if isinstance(ours, torch.Tensor) or isinstance(theirs, torch.Tensor):
        return False
    return bool(ours == theirs) and (ours != 0 or str(ours).startswith("-") == str(theirs).startswith("-"))


def _same_tensor(ours: torch.Tensor, theirs: Any) -> bool:
    held = theirs.meta.get("attribute") if isinstance(theirs, fx.Node) else None
    return isinstance(held, torch.Tensor) and held.dtype == ours.dtype and torch.equal(held, ours)


def _from_front(dims: Any, rank: int) -> Any:
    if isinstance(dims, list | tuple):
        return [_from_front(dim, rank) for dim in dims]
    return dims + rank if type(dims) is int and dims < 0 else dims


@dataclasses.dataclass(frozen=True)
class Matcher:
    """Yields each way in which steps fit nodes. Unless it `is_exact`, constants may differ."""

    is_exact: bool

    def results(self, ours: Sequence[Any], first: fx.Node, found: Bindings) -> Iterator[tuple[Bindings, list[fx.Node]]]:
        """The matches in which `first` is the first result, each with a node for every result."""
        for bound in self._value(ours[0], first, found):
            if len(ours) == 1:
                yield bound, [first]
            for node in first.graph.nodes if len(ours) > 1 else ():
                if not passes_on(node):
                    yield from ((whole, [first, *rest]) for whole, rest in self.results(ours[1:], node, bound))

    def _value(self, ours: Any, theirs: Any, found: Bindings) -> Iterator[Bindings]:
        theirs = _source(theirs)
        if isinstance(ours, Parameter):
            if ours not in found:
                yield from [] if theirs is None else [{**found, ours: theirs}]
            elif found[ours] is theirs or same_constant(found[ours], theirs):
                yield found
        elif isinstance(ours, Result):
            is_part = getattr(theirs, "target", None) is operator.getitem and theirs.args[1] == ours.part
            if isinstance(theirs, fx.Node) and (is_part or ours.part is None):
                yield from self._step(ours.step, theirs.args[0] if is_part else theirs, found)
        elif isinstance(ours, list) and isinstance(theirs, list | tuple) and len(ours) == len(theirs):
            yield from self._all(list(zip(ours, theirs, strict=True)), found)
        elif not self.is_exact or (_same_tensor if isinstance(ours, torch.Tensor) else same_constant)(ours, theirs):
            yield found

    def _all(self, pairs: Sequence[tuple[Any, Any]], found: Bindings) -> Iterator[Bindings]:
        if not pairs:
            yield found
        for bound in self._value(*pairs[0], found) if pairs else ():
            yield from self._all(pairs[1:], bound)

    def _step(self, step: Step, node: Any, found: Bindings) -> Iterator[Bindings]:
        op = node.target
        if step in found:
            yield from [found] if found[step] is node else []
        elif isinstance(op, OpOverload) and _SAME_OP.get(op, op) is _SAME_OP.get(step.op, step.op):
            given = arguments_of(op, node.args, node.kwargs)
            ours, theirs = list(step.arguments.values()), list(given.values())
            for position, name in enumerate(given):
                if name in _DIMS and self.is_exact and isinstance(x := example(theirs[0]), torch.Tensor):
                    rank = max(x.ndim, getattr(example(node), "ndim", 0))
                    ours[position], theirs[position] = (_from_front(side[position], rank) for side in (ours, theirs))
            swapped = [[*theirs[1::-1], *theirs[2:]]] if op in _COMMUTATIVE and given.get("alpha", 1) == 1 else []
            for order in (theirs, *swapped):
                yield from self._all(list(zip(ours, order, strict=True)), {**found, step: node})
