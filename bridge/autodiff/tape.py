"""Reverse mode for one graph: a tape builds the graph forward in a scope, and then its gradient in the same scope."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import operator
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import fx

from bridge import hlo
from bridge.adapters.torch import OpOverload, pytree
from bridge.autodiff import rules
from bridge.autodiff.activity import Activity, activity_of, analyze_activity, region_activities
from bridge.autodiff.cotangents import Cotangent
from bridge.autodiff.randomness import GET_STATE, SET_STATE, has_draws
from bridge.autodiff.rules import OpaqueOperand, gradient_of_opaque, gradient_rules, is_creating_graph
from bridge.autodiff.scopes import Scope, traced
from bridge.errors import BridgeError, summary
from bridge.graph.nodes import bound_inputs, example, outputs, placeholders, run_graph
from bridge.graph.regions import RegionCall, region_call
from bridge.graph.transforms import FUSED, HOOK
from bridge.lowering.sizes import known_number
from bridge.ops.definition import bind
from bridge.ops.registry import declaration_of

aten = torch.ops.aten


def zero_cotangent(scope: Scope, saved: Any, activity: Activity) -> fx.Node:
    """The cotangent zero for a value in its saved form."""
    if activity.opaque:
        return scope.call(gradient_of_opaque(activity.opaque).zero, saved)
    fake = example(saved)
    return scope.call(lambda shape, dtype: torch.zeros(shape, dtype=dtype), [*fake.shape], fake.dtype)


@dataclasses.dataclass(frozen=True)
class Reversal:
    """What `RegionOp.reverse` gets: one call of a region op, at the point of the backward pass that reverses it."""

    scope: Scope
    """Where to build the gradients."""
    call: RegionCall
    """The call in nodes of `scope`. An opaque input is in its saved form."""
    activities: list[Activity]
    """That of each of `call.inputs`, as the regions see it."""
    cotangents: list[Any]
    """That of each result, or None. An active carry always has one."""
    residuals: Any
    """What `RegionOp.forward` kept."""
    random_state: fx.Node | None
    """The state before the call, if its regions may draw random numbers."""

    @property
    def creates_graph(self) -> bool:
        """Whether the gradient will be differentiated."""
        return is_creating_graph()

    def replay(self, scope: Scope, graph: fx.Graph, inputs: Sequence[Any]) -> tuple[Tape, list[Any]]:
        """Build a region forward in `scope`, from inputs in their saved form. Returns its tape and its results."""
        restored = [
            scope.call(gradient_of_opaque(activity.opaque).restore, value) if activity.opaque else value
            for value, activity in zip(inputs, self.activities, strict=True)
        ]
        tape = Tape(scope, graph, restored, self.activities)
        tape.saves.update((restored[k], inputs[k]) for k, activity in enumerate(self.activities) if activity.opaque)
        return tape, tape.forward()

    def pullback(self, scope: Scope, graph: fx.Graph, inputs: Sequence[Any], cotangents: Sequence[Any]) -> list[Any]:
        """Build in `scope` the gradient of each input of a region, from its results' cotangents; None if inactive.

        Raises `BridgeError` if the region draws random numbers and they cannot be drawn again: that takes an op
        without carries, and a `scope` that becomes a region.
        """
        if self.random_state is not None:
            if self.call.op.has_carries or scope is self.scope:
                cause = f"the gradient of {self.call.op.name} cannot repeat the random draws in its regions"
                raise BridgeError(cause, fix="draw outside it, and use the result inside")
            scope.call(SET_STATE, self.random_state)
        tape, _ = self.replay(scope, graph, inputs)
        return tape.with_zeros(tape.read(placeholders(graph)), self.activities, tape.backward(cotangents))


def reverse_branches(reversal: Reversal) -> list[Any]:
    """A `RegionOp.reverse` for an op without carries: the same op, with the gradient of each region in its place."""
    call = reversal.call

    def reverse(graph: fx.Graph, scope: Scope) -> list[Any]:
        return list(filter(None, reversal.pullback(scope, graph, call.inputs, reversal.cotangents)))

    branches = [functools.partial(reverse, graph) for graph in call.graphs]
    return spread(reversal.activities, reversal.scope.region_op(call.op, call.operands, branches))


def spread(activities: Sequence[Activity], cotangents: Sequence[Any]) -> list[Any]:
    """From a cotangent for each active value, a list with None at the place of each inactive one."""
    remaining = iter(cotangents)
    return [next(remaining) if activity.is_active else None for activity in activities]


def _shape(node: fx.Node) -> list[int]:
    """The shape in plain ints. A slice at a run-time place has a size that is symbolic, but of known value."""
    return [size if (known := known_number(size)) is None else known for size in example(node).shape]


class Tape:
    """Differentiates `graph`, building into `scope`: first `forward`, then `backward` for each set of cotangents.

    Unless they say otherwise, methods take nodes of `graph` and return nodes of `scope`.
    """

    def __init__(self, scope: Scope, graph: fx.Graph, inputs: Sequence[Any], activities: Sequence[Activity]) -> None:
        self.scope, self.graph = scope, graph
        self.activities = analyze_activity(graph, activities)
        self.values = bound_inputs(graph, inputs)
        self.saves: dict[fx.Node, fx.Node] = {}
        """For each opaque node of the scope, its form as a plain tensor."""
        self._kept: dict[fx.Node, tuple[Any, fx.Node | None]] = {}
        """For each active region op, its residuals and the random state before it."""
        self._cotangents: dict[fx.Node, Any] = {}
        self._hooks: dict[fx.Node, list[RegionCall]] = {}
        for call in (HOOK.parse(node.args) for node in graph.nodes if node.target is HOOK.target):
            self._hooks.setdefault(call.operands[0], []).append(call)

    def activity(self, value: Any) -> Activity:
        """The activity of a node with one result."""
        return activity_of(self.activities, value)

    def read(self, value: Any) -> Any:
        """`value` with each node replaced by what `forward` built for it."""
        return fx.map_arg(value, self.values.__getitem__)

    @contextlib.contextmanager
    def _at(self, node: fx.Node) -> Iterator[None]:
        outer, self.scope.origin = self.scope.origin, {key: node.meta.get(key) for key in ("line", "modules")}
        try:
            yield
        except BridgeError as error:
            raise error.at(node.meta.get("line")) from error.__cause__
        finally:
            self.scope.origin = outer

    def forward(self) -> list[Any]:
        """Build the graph, and return its results."""

        def visit(node: fx.Node) -> Any:
            with self._at(node):
                return self._record(node)

        return run_graph(self.graph, self.values, visit)

    def _record(self, node: fx.Node) -> Any:
        if (call := region_call(node)) and any(activity.is_active for activity in self.activities[node]):
            state = self.scope.call(GET_STATE) if has_draws(*call.graphs[call.op is FUSED :]) else None
            results, residuals = call.op.forward(self.scope, call.map(self.read)) if call.op.forward else (None, None)
            self._kept[node] = residuals, state
            if results is not None:
                return results
        copied = self.scope.copy(node, self.values.__getitem__)
        return self.scope.unpack(copied) if isinstance(example(node), list | tuple) else copied

    def plain(self, value: Any, activity: Activity) -> Any:
        """A node of the scope as a plain tensor or a number. An opaque one is saved as soon as it exists."""
        if activity.opaque is None:
            return value
        if value not in self.saves:
            following = value.next
            while following.op == "placeholder":
                following = following.next
            with self.scope.graph.inserting_before(following):
                self.saves[value] = self.scope.call(gradient_of_opaque(activity.opaque).save, value)
        return self.saves[value]

    def zero(self, value: Any, activity: Activity) -> fx.Node:
        """The cotangent zero for a node of the scope."""
        return zero_cotangent(self.scope, self.plain(value, activity), activity)

    def with_zeros(self, values: Sequence[Any], activities: Sequence[Activity], cotangents: Sequence[Any]) -> list[Any]:
        """The cotangents of nodes of the scope, with zero for an active one that has none."""
        return [
            (given or self.zero(value, activity)) if activity.is_active else None
            for value, activity, given in zip(values, activities, cotangents, strict=True)
        ]

    def accumulate(self, value: Any, cotangent: fx.Node | None) -> None:
        """Add to a node's cotangent."""
        activity = self.activity(value)
        if cotangent is None or not activity.is_active:
            return
        if activity.opaque is None:
            self._cotangents.setdefault(value, Cotangent()).pieces.append(((), cotangent))
        elif value in self._cotangents:
            self._cotangents[value] = self.scope.call(
                gradient_of_opaque(activity.opaque).add, self._cotangents[value], cotangent
            )
        else:
            self._cotangents[value] = cotangent

    def take(self, node: fx.Node) -> Any:
        """Remove and return a node's cotangent: None if it has none, and a list if it has several results."""
        found = self._cotangents.pop(node, None)
        return found.total(self.scope, _shape(node)) if isinstance(found, Cotangent) else found

    def backward(self, cotangents: Sequence[fx.Node | None]) -> list[fx.Node | None]:
        """Build the gradient: from a cotangent or None for each output, the same for each input."""
        self._cotangents = {}
        for value, cotangent in zip(outputs(self.graph), cotangents, strict=True):
            self.accumulate(value, cotangent)
        for node in reversed(self._order()):
            if node in self._cotangents:
                with self._at(node):
                    for hook in self._hooks.get(node, ()):
                        self._run_hook(node, hook)
                    self._reverse(node)
        return [self.take(node) for node in placeholders(self.graph)]

    def _run_hook(self, node: fx.Node, hook: RegionCall) -> None:
        if is_creating_graph():
            raise BridgeError("a tensor with a hook has first derivatives only", fix="use an autograd.Function")
        self.accumulate(node, *self.scope.inline(hook.graphs[0], [self.take(node), *self.read(hook.captures)]))

    def _touches_opaque(self, node: fx.Node) -> bool:
        return any(activity.opaque for source in (node, *node.all_input_nodes) for activity in self.activities[source])

    def _order(self) -> list[fx.Node]:
        """The calls in an order that keeps ops on opaque values together, so that their gradients form long runs."""
        keys: dict[fx.Node, tuple[int, bool]] = {}
        latest = 0
        for node in self.graph.nodes:
            if node.op == "call_function":
                is_opaque = self._touches_opaque(node)
                earlier = [keys[source] for source in node.all_input_nodes if source in keys]
                level = max((at + (was_opaque and not is_opaque) for at, was_opaque in earlier), default=0)
                latest = max(latest, level) if is_opaque else latest
                keys[node] = (latest if is_opaque else level, is_opaque)
        return sorted(keys, key=keys.__getitem__)

    def _reverse(self, node: fx.Node) -> None:
        args: Any = node.args
        if name := node.meta.get("autograd_function"):
            cause = f"the backward method of {name} cannot be captured, so its gradient would be wrong"
            raise BridgeError(
                cause, fix="write it in torch ops, or as a torch.library.custom_op with register_autograd"
            )
        if node.target is aten.select.int and isinstance(args[2], int) and hlo.is_static(shape := _shape(args[0])):
            pieces = self._cotangents.pop(node).selected_from(args[1] % len(shape), args[2] % shape[args[1]])
            self._cotangents.setdefault(args[0], Cotangent()).pieces.extend(pieces)
        elif node.target is operator.getitem:
            self._add_to_part(args[0], args[1], self.take(node))
        elif call := region_call(node):
            self._reverse_region_op(node, call)
        elif node.meta.get("is_unseen_write") or (self.activity(node).opaque and node.target.namespace == "aten"):  # type: ignore[union-attr]
            self.accumulate(args[0], self.take(node))
        elif not isinstance(node.target, OpOverload):
            cause = f"{getattr(node.target, '__name__', node.target)} has no gradient"
            raise BridgeError(cause, fix="detach its inputs, or use an op that returns new tensors")
        else:
            try:
                (self._by_rule if node.target in gradient_rules else self._by_autograd)(node, node.target)
            except BridgeError:
                raise
            except Exception as error:
                cause = f"the gradient of {node.target} cannot be built: {summary(error)}"
                raise BridgeError(
                    cause, fix="detach its inputs, or give it a gradient with register_autograd"
                ) from error

    def _reverse_region_op(self, node: fx.Node, call: RegionCall) -> None:
        if call.op.reverse is None:
            raise BridgeError(f"{call.op.name} has no gradient", fix="detach its inputs, or give its record a reverse")
        cotangents, built = self.take(node), call.map(self.read)
        activities, carried = region_activities(call, self.activities)[0], len(call.carries)
        saved = [self.plain(*pair) for pair in zip(built.inputs, activities, strict=True)]
        if call.op.has_carries and not call.op.is_custom_gradient:
            cotangents = self.with_zeros(self.values[node], activities[:carried], cotangents)
        built = built._replace(carries=saved[:carried], captures=saved[carried:])
        reversal = Reversal(self.scope, built, activities, cotangents, *self._kept[node])
        for source, gradient in zip(call.inputs, call.op.reverse(reversal), strict=True):
            self.accumulate(source, gradient)

    def _add_to_part(self, source: fx.Node, position: int, cotangent: Any) -> None:
        parts = self._cotangents.setdefault(source, [None] * len(example(source)))
        parts[position] = (
            cotangent if parts[position] is None else self.scope.call(torch.add, parts[position], cotangent)
        )

    def _flat_cotangents(self, node: fx.Node) -> list[Any]:
        def flat(fake: Any, cotangent: Any) -> list[Any]:
            if not isinstance(fake, list | tuple):
                return [cotangent]
            return [leaf for pair in zip(fake, cotangent or [None] * len(fake), strict=True) for leaf in flat(*pair)]

        return flat(example(node), self.take(node))

    def _by_rule(self, node: fx.Node, op: OpOverload) -> None:
        arguments, cotangents = bind(op, node.args, node.kwargs), self._flat_cotangents(node)
        given = self.read(arguments)
        opaque = {name: arguments[name] for name in declaration_of(op).operands}
        models = dict(given)
        for name, source in opaque.items():
            activity = self.activity(source)
            so_far: Any = None
            if not declaration_of(op).consumes:
                so_far = self.take(source) or self.zero(given[name], activity)
            saved = outputs(traced(gradient_of_opaque(activity.opaque).save, given[name]).graph)[0]  # type: ignore[arg-type]
            models[name] = OpaqueOperand(saved, so_far)
        results = pytree.tree_leaves(self.values[node])
        formula = traced(rules.by_rule, op, cotangents, results, models)
        # Only now is it known which saved values the rule reads.
        leaves = [leaf for leaf in pytree.tree_leaves((cotangents, results, models)) if isinstance(leaf, fx.Node)]
        read = {leaf for leaf, slot in zip(leaves, placeholders(formula.graph), strict=True) if slot.users}
        for name, source in opaque.items():
            if models[name].saved in read:
                models[name] = models[name]._replace(saved=self.plain(given[name], self.activity(source)))
        for name, gradient in formula.inline(self.scope, (op, cotangents, results, models), {}).items():
            self.accumulate(arguments[name], gradient)

    def _by_autograd(self, node: fx.Node, op: OpOverload) -> None:
        arguments = bind(op, node.args, node.kwargs)
        sources = pytree.tree_leaves(arguments)
        wanted = [self.activity(source).is_active for source in sources]
        call = (op, wanted, self._flat_cotangents(node), self.read(arguments))
        formula = traced(rules.by_autograd, *call)
        inputs = [leaf for leaf in pytree.tree_leaves(call) if isinstance(leaf, fx.Node)]
        values = bound_inputs(formula.graph, inputs)
        # The formula's own call of the op stands for the one that has run.
        again: Any = next(
            (step for step in formula.graph.nodes if step.op == "call_function" and step.target is op), None
        )
        if again and all(source.op == "placeholder" for source in again.all_input_nodes):
            values[again] = self.values[node]
        gradients = run_graph(formula.graph, values, lambda step: self.scope.copy(step, values.__getitem__))
        for source, gradient in zip(
            [s for s, is_wanted in zip(sources, wanted, strict=True) if is_wanted], gradients, strict=True
        ):
            self.accumulate(source, gradient)
