"""The gradient of a loop: a loop over the trips in reverse, each of which runs its body again from a checkpoint."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from bridge.autodiff.randomness import GET_STATE, SET_STATE
from bridge.autodiff.rules import gradient_of_opaque
from bridge.autodiff.running_sums import added, with_rows_added_in_place
from bridge.autodiff.scopes import Scope, pruned, used_inputs
from bridge.autodiff.tape import Reversal, spread, zero_cotangent
from bridge.graph.nodes import example, outputs, placeholders
from bridge.graph.regions import RegionCall, trip_count
from bridge.lowering.sizes import known_number
from bridge.ops.verifier import number_dtype

aten = torch.ops.aten

_MAX_CHECKPOINTS = 256
_DYNAMIC_CHECKPOINTS = 16  # For a carry whose size is not known.
_CHECKPOINT_BYTES = 16 << 20
_OPAQUE_CHECKPOINT_BYTES = 256 << 10


def count_trips(scope: Scope, call: RegionCall) -> tuple[list[Any] | None, fx.Node]:
    """A loop's `RegionOp.forward`. It keeps the number of trips, which takes a further carry unless it counts."""
    if (counting := trip_count(call.graphs[0])) is not None:
        return None, scope.inline(counting, call.inputs)[0]
    zero, regions = scope.call(lambda: torch.zeros((), dtype=torch.int64)), []
    for is_body, graph in enumerate(call.graphs):
        inner = Scope(scope.origin)
        trips, *inputs = inner.inputs(example([zero, *placeholders(graph)]))
        results = inner.inline(graph, inputs)
        regions.append(inner.finish([inner.call(lambda k: k + 1, trips), *results] if is_body else results))
    carries = [zero, *call.carries]
    fakes = example([zero, *placeholders(call.graphs[1])[: len(call.carries)]])
    count, *results = call._replace(regions=regions, carries=carries).add_to(scope, fakes)
    return results, count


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
    def of(reversal: Reversal, start: list[Any], cotangents: list[Any]) -> _Trip:
        (test, body), captured, activities = reversal.call.graphs, reversal.call.captures, reversal.activities
        count, scope = len(reversal.call.carries), Scope(reversal.scope.origin)
        inputs = scope.inputs(example([*start, *captured, *cotangents]))
        given, following = inputs[: len(start) + len(captured)], inputs[len(start) + len(captured) :]
        values = [*given[:count], *given[len(start) :]]
        for position, slot in enumerate(placeholders(body)[:count]):
            if not isinstance(example(slot), torch.Tensor):
                values[position] = scope.add("call_function", aten.item.default, (values[position],), val=example(slot))
        if len(start) > count:
            scope.call(SET_STATE, given[count])
            reversal.replay(scope, test, values)
        tape, results = reversal.replay(scope, body, values)
        after = [_as_tensor(scope, tape.plain(*pair)) for pair in zip(results, activities, strict=False)]
        after += [scope.call(GET_STATE)] if len(start) > count else []
        gradients = tape.backward(spread(activities[:count], following))
        gradients = list(filter(None, tape.with_zeros(tape.read(placeholders(body)), activities, gradients)))
        return _Trip(pruned(scope.graph, after, given), pruned(scope.graph, gradients, inputs), len(start))

    def needed(self, is_counted: bool) -> list[int]:
        """The carries that `backward` reads, with those that it takes to compute them. A counter needs no keeping."""
        found = {position for position in used_inputs(self.backward) if position < self.carried}
        while more := {p for p in used_inputs(self.forward, found) if p < self.carried} - found:
            found |= more
        return sorted(found - {0} if is_counted else found)


class _Checkpoints:
    """Gives the carry of any trip: from a stack that has every trip's, or else by running on from the one before."""

    def __init__(self, reversal: Reversal, trip: _Trip, start: list[Any], count: fx.Node) -> None:
        scope, activities = reversal.scope, reversal.activities
        self.captured, self.carried = reversal.call.captures, trip.carried
        self.is_counted = trip_count(reversal.call.graphs[0]) is not None
        self.needed = trip.needed(self.is_counted)
        self.stride: fx.Node | None = None
        self.stacks: list[fx.Node] = []
        if not self.needed:
            return
        self.step = pruned(trip.forward, [outputs(trip.forward)[p] for p in self.needed], placeholders(trip.forward))
        first = [start[position] for position in self.needed]
        sizes = [known_number(example(value).numel() * example(value).itemsize) for value in first]
        size = _CHECKPOINT_BYTES // _DYNAMIC_CHECKPOINTS if None in sizes else max(sum(sizes), 1)
        has_opaque = any(activities[position].opaque for position in self.needed if position < len(activities))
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


def reverse_loop(reversal: Reversal) -> list[Any]:
    """A loop's `RegionOp.reverse`. The gradients of the captures are summed over the trips in further carries."""
    scope, call, count = reversal.scope, reversal.call, reversal.residuals
    start = [*(_as_tensor(scope, value) for value in call.carries), *filter(None, [reversal.random_state])]
    last = list(filter(None, reversal.cotangents))
    trip = _Trip.of(reversal, start, last)
    count = count if _constant(count) is not None else scope.call(lambda n: n.long(), count)
    checkpoints = _Checkpoints(reversal, trip, start, count)
    captured = zip(call.captures, reversal.activities[len(call.carries) :], strict=True)
    summed = [(value, activity) for value, activity in captured if activity.is_active]

    def reverse(inner: Scope, done: fx.Node, *carry: Any) -> list[Any]:
        inputs = checkpoints.at(inner, inner.call(lambda n, k: n - 1 - k, count, done))
        gradients = inner.inline(trip.backward, [*inputs, *carry[: len(last)]])
        terms = zip(summed, carry[len(last) :], gradients[len(last) :], strict=True)
        sums = [
            inner.call(gradient_of_opaque(activity.opaque).add, a, b) if activity.opaque else added(inner, a, b)
            for (_, activity), a, b in terms
        ]
        return [*(with_rows_added_in_place(inner, gradient) for gradient in gradients[: len(last)]), *sums]

    zeros = [zero_cotangent(scope, *pair) for pair in summed]
    return spread(reversal.activities, scope.for_loop(count, reverse, [*last, *zeros]))
