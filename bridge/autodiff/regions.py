"""Gradients of branches and loops. A backward region runs its forward region again, as far as it needs to."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from bridge.autodiff.activity import Activity, carry_roles
from bridge.autodiff.randomness import GET_STATE, SET_STATE, has_draws
from bridge.autodiff.rules import gradient_of_opaque
from bridge.autodiff.running_sums import added, with_rows_added_in_place
from bridge.autodiff.scopes import Scope, pruned, used_inputs
from bridge.autodiff.sweep import Caveats, RegionRule, Sweep, region_rules
from bridge.capture.control_flow.primitives import trip_count
from bridge.graph.nodes import example, outputs, placeholders
from bridge.lowering.sizes import known_number
from bridge.ops.verifier import number_dtype

aten = torch.ops.aten
higher_order = torch.ops.higher_order

_MAX_CHECKPOINTS = 256
_CHECKPOINT_BYTES = 16 << 20
_OPAQUE_CHECKPOINT_BYTES = 256 << 10


def _replay(
    scope: Scope, graph: fx.Graph, inputs: Sequence[Any], roles: Sequence[Activity], caveats: Caveats
) -> tuple[Sweep, list[Any]]:
    """Build `graph` from its inputs in their plain form."""
    restored = [
        scope.call(gradient_of_opaque(role.opaque).restore, value) if role.opaque else value
        for value, role in zip(inputs, roles, strict=True)
    ]
    sweep = Sweep(scope, graph, restored, roles, caveats)
    sweep.saves.update((new, old) for new, old, role in zip(restored, inputs, roles, strict=True) if role.opaque)
    return sweep, sweep.forward()


def _dense(sweep: Sweep, values: Sequence[Any], roles: Sequence[Activity], cotangents: Sequence[Any]) -> list[fx.Node]:
    """A cotangent for each active value, zero where it has none."""
    return [
        given or sweep.zero(value, role)
        for value, role, given in zip(values, roles, cotangents, strict=True)
        if role.is_active
    ]


def _spread(roles: Sequence[Activity], cotangents: Sequence[Any]) -> list[Any]:
    """The inverse of `_dense`."""
    remaining = iter(cotangents)
    return [next(remaining) if role.is_active else None for role in roles]


def _random_state(scope: Scope, *graphs: fx.Graph) -> fx.Node | None:
    return scope.call(GET_STATE) if has_draws(*graphs) else None


def _cond_forward(sweep: Sweep, node: fx.Node) -> tuple[list[Any], Any]:
    state = _random_state(sweep.scope, *example(node.args[1:3]))
    return sweep.scope.unpack(sweep.scope.copy(node, sweep.values.__getitem__)), state


def _cond_backward(sweep: Sweep, node: fx.Node, state: fx.Node | None, cotangents: Sequence[Any]) -> None:
    args: Any = node.args
    roles = [sweep.role(operand) for operand in args[3]]
    inputs = [sweep.plain(value, role) for value, role in zip(sweep.read(args[3]), roles, strict=True)]

    def reverse(graph: fx.Graph) -> Any:
        def build(scope: Scope) -> list[fx.Node]:
            if state is not None:
                scope.call(SET_STATE, state)
            inner, _ = _replay(scope, graph, inputs, roles, sweep.caveats)
            return _dense(inner, inner.read(placeholders(graph)), roles, inner.backward(cotangents))

        return build

    gradients = sweep.scope.cond(sweep.read(args[0]), *map(reverse, example(args[1:3])))
    for operand, gradient in zip(args[3], _spread(roles, gradients), strict=True):
        sweep.accumulate(operand, gradient)


def _loop_forward(sweep: Sweep, node: fx.Node) -> tuple[list[Any], Any]:
    """Also keeps the number of trips."""
    scope, (test, body) = sweep.scope, example(node.args[:2])
    start, captured = sweep.read(node.args[2:4])
    state = _random_state(scope, test, body)
    if (counting := trip_count(test)) is not None:
        (count,) = scope.inline(counting, [*start, *captured])
        return scope.unpack(scope.copy(node, sweep.values.__getitem__)), (state, count)
    regions = []
    for graph in (test, body):
        inner = Scope(scope.origin)
        trips, *inputs = inner.inputs(
            [torch.empty((), dtype=torch.int64, device="meta"), *example(placeholders(graph))]
        )
        results = inner.inline(graph, inputs)
        inner.finish([inner.call(lambda k: k + 1, trips), *results] if graph is body else results)
        regions.append(scope.add("get_attr", "region", attribute=inner.graph))
    zero = scope.call(lambda: torch.zeros((), dtype=torch.int64))
    fakes = [example(zero), *example(node)]
    count, *results = scope.unpack(
        scope.add("call_function", node.target, (*regions, [zero, *start], captured), val=fakes)
    )
    return results, (state, count)


def _as_tensor(scope: Scope, value: Any) -> Any:
    """A loop may carry Python ints, but checkpoints hold tensors."""
    if isinstance(example(value), torch.Tensor):
        return value
    return scope.call(
        lambda number, dtype: torch.scalar_tensor(number, dtype=dtype), value, number_dtype(example(value))
    )


@dataclasses.dataclass
class _Trip:
    """One trip as two graphs. Both take the carry, the random state if any, and the captured values, all plain.

    `forward` returns the next carry and state. `backward` also takes the cotangents of the next carry, and returns
    those of the carry and of the captured values.
    """

    forward: fx.Graph
    backward: fx.Graph
    carried: int

    @staticmethod
    def of(
        sweep: Sweep, node: fx.Node, start: list[Any], captured: list[Any], roles: list[Activity], cotangents: list[Any]
    ) -> _Trip:
        test, body = example(node.args[:2])
        count, scope = len(roles) - len(captured), Scope(sweep.scope.origin)
        inputs = scope.inputs(example([*start, *captured, *cotangents]))
        given, following = inputs[: len(start) + len(captured)], inputs[len(start) + len(captured) :]
        values = [*given[:count], *given[len(start) :]]
        for position, slot in enumerate(placeholders(body)[:count]):
            if not isinstance(example(slot), torch.Tensor):
                values[position] = scope.add("call_function", aten.item.default, (values[position],), val=example(slot))
        if len(start) > count:
            scope.call(SET_STATE, given[count])
            _replay(scope, test, values, [Activity(False, role.opaque) for role in roles], sweep.caveats)
        inner, results = _replay(scope, body, values, roles, sweep.caveats)
        after = [_as_tensor(scope, inner.plain(value, role)) for value, role in zip(results, roles, strict=False)]
        after += [scope.call(GET_STATE)] if len(start) > count else []
        gradients = _dense(
            inner, inner.read(placeholders(body)), roles, inner.backward(_spread(roles[:count], following))
        )
        return _Trip(pruned(scope.graph, after, given), pruned(scope.graph, gradients, inputs), len(start))

    def needed(self, is_counted: bool) -> list[int]:
        """The carries that `backward` reads, with those that it takes to compute them. A counter needs no keeping."""
        found = {position for position in used_inputs(self.backward) if position < self.carried}
        while more := {p for p in used_inputs(self.forward, found) if p < self.carried} - found:
            found |= more
        return sorted(found - {0} if is_counted else found)


class _Checkpoints:
    """Gives the carry of any trip: from a stack that has every trip's, or else by running on from the one before."""

    def __init__(
        self,
        scope: Scope,
        trip: _Trip,
        start: list[Any],
        captured: list[Any],
        count: fx.Node,
        roles: list[Activity],
        is_counted: bool,
    ) -> None:
        self.captured, self.carried, self.is_counted = captured, trip.carried, is_counted
        self.needed = trip.needed(is_counted)
        self.stride: fx.Node | None = None
        self.stacks: list[fx.Node] = []
        if not self.needed:
            return
        self.step = pruned(trip.forward, [outputs(trip.forward)[p] for p in self.needed], placeholders(trip.forward))
        first = [start[position] for position in self.needed]
        size = max(sum(example(value).numel() * example(value).itemsize for value in first), 1)
        has_opaque = any(roles[position].opaque for position in self.needed if position < len(roles))
        slots = min(max((_OPAQUE_CHECKPOINT_BYTES if has_opaque else _CHECKPOINT_BYTES) // size, 1), _MAX_CHECKPOINTS)
        known = _constant(count)
        if known is not None and (known <= slots or not has_opaque):
            slots, rows = max(known, 1), count
        else:
            self.stride = scope.call(lambda n, slots: (n.clamp(min=1) + slots - 1) // slots, count, slots)
            rows = scope.call(lambda n, stride: (n + stride - 1) // stride, count, self.stride)

        def fill(inner: Scope, row: fx.Node, *values: Any) -> list[Any]:
            stacks, carry = list(values[: len(first)]), list(values[len(first) :])
            stacks = [
                inner.call(lambda s, k, x: s.index_put((k.view(1),), x[None]), s, row, x)
                for s, x in zip(stacks, carry, strict=True)
            ]
            if self.stride is None:
                return [*stacks, *self._stepped(inner, row, carry)]
            # After the last checkpoint there is nowhere to run to.
            trip, steps = inner.call(
                lambda k, stride, rows: (k * stride, stride * (k + 1 < rows)), row, self.stride, rows
            )
            return [*stacks, *self._advanced(inner, trip, steps, carry)]

        empty = [scope.call(lambda x, slots: x.new_zeros(slots, *x.shape), value, slots) for value in first]
        self.stacks = scope.for_loop(rows, fill, [*empty, *first])[: len(first)]

    def inputs(self, trip: fx.Node, carry: Sequence[Any]) -> list[Any]:
        """The inputs of a `_Trip`'s graphs. Those that they do not read are None."""
        given = dict(zip(self.needed, carry, strict=True)) | ({0: trip} if self.is_counted else {})
        return [*map(given.get, range(self.carried)), *self.captured]

    def _stepped(self, scope: Scope, trip: fx.Node, carry: Sequence[Any]) -> list[Any]:
        return scope.inline(self.step, self.inputs(trip, carry))

    def _advanced(self, scope: Scope, trip: fx.Node, steps: fx.Node, carry: Sequence[Any]) -> list[Any]:
        return scope.for_loop(
            steps, lambda inner, i, *values: self._stepped(inner, inner.call(torch.add, trip, i), values), carry
        )

    def at(self, scope: Scope, trip: fx.Node) -> list[Any]:
        row, first, steps = trip, None, None
        if self.stride is not None:
            row, first, steps = scope.call(
                lambda t, stride: (t // stride, t - t % stride, t % stride), trip, self.stride
            )
        carry = [scope.call(lambda s, k: s.index_select(0, k.view(1))[0], stack, row) for stack in self.stacks]
        return self.inputs(
            trip, carry if first is None or steps is None else self._advanced(scope, first, steps, carry)
        )


def _constant(count: fx.Node) -> int | None:
    return known_number(count.args[0]) if count.target is aten.scalar_tensor.default else None


def _loop_backward(sweep: Sweep, node: fx.Node, kept: tuple[Any, fx.Node], cotangents: Sequence[Any]) -> None:
    scope, (state, count), args = sweep.scope, kept, node.args
    sources: list[Any] = [*args[2], *args[3]]  # type: ignore[misc]
    carried = len(cotangents)
    outer = [sweep.role(source) for source in sources]
    roles = [*carry_roles(example(args[1]), outer[:carried], outer[carried:]), *outer[carried:]]
    values = [sweep.plain(value, role) for value, role in zip(sweep.read(sources), roles, strict=True)]
    start = [*(_as_tensor(scope, value) for value in values[:carried]), *([] if state is None else [state])]
    last = _dense(sweep, sweep.values[node], roles[:carried], cotangents)
    trip = _Trip.of(sweep, node, start, values[carried:], roles, last)
    count = count if _constant(count) is not None else scope.call(lambda n: n.long(), count)
    checkpoints = _Checkpoints(
        scope, trip, start, values[carried:], count, roles, trip_count(example(args[0])) is not None
    )
    summed = [role for role in roles[carried:] if role.is_active]

    def reverse(inner: Scope, done: fx.Node, *carry: Any) -> list[Any]:
        inputs = checkpoints.at(inner, inner.call(lambda n, k: n - 1 - k, count, done))
        gradients = inner.inline(trip.backward, [*inputs, *carry[: len(last)]])
        terms = zip(summed, carry[len(last) :], gradients[len(last) :], strict=True)
        sums = [
            inner.call(gradient_of_opaque(role.opaque).add, a, b) if role.opaque else added(inner, a, b)
            for role, a, b in terms
        ]
        return [*(with_rows_added_in_place(inner, gradient) for gradient in gradients[: len(last)]), *sums]

    zeros = _dense(sweep, sweep.read(sources[carried:]), roles[carried:], [None] * len(sources[carried:]))
    for source, gradient in zip(sources, _spread(roles, scope.for_loop(count, reverse, [*last, *zeros])), strict=True):
        sweep.accumulate(source, gradient)


region_rules[higher_order.cond] = RegionRule(_cond_forward, _cond_backward)
region_rules[higher_order.while_loop] = RegionRule(_loop_forward, _loop_backward)
