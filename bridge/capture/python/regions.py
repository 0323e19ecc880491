"""Recording a Python branch or loop as a region op.

A rehearsal shows which places the code assigns and what they then hold. Those become the results of the branch, or the
carry of the loop.
"""

from __future__ import annotations

import dataclasses
import dis
import functools
import traceback
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from bridge.adapters.torch import unknown_like
from bridge.capture.context import Interrupt, context
from bridge.capture.control_flow.closure_conversion import Rehearsal, nesting
from bridge.capture.modes.numbers import Number
from bridge.capture.python.aliases import note_aliases
from bridge.capture.python.forms import Fixed, Form, Joiner, MismatchError, Unreadable
from bridge.capture.python.places import Outcome, Place, State
from bridge.errors import BridgeError, is_user_file, raising_line, user_line
from bridge.graph.regions import region_ops
from bridge.ops.effects import counting, require

Thunk = Callable[[], Any]
_RESULT: Any = Place(None, None, None, None, "the result", None)  # type: ignore[arg-type]
"""Stands for what a branch returns."""


class RaisedError(Exception):
    """A path that is taken at run time, or not, ends in the program's own `raise` or `assert`."""


def _attempt(state: State, function: Thunk) -> Outcome:
    """Run one path. No other failure may reach an `except` of the program's, which would take it for certain."""
    try:
        outcome = state.run(function)
    except Exception as error:
        *_, (frame, _) = traceback.walk_tb(error.__traceback__)
        is_statement = frame.f_code.co_code[frame.f_lasti] == dis.opmap["RAISE_VARARGS"]
        is_own = is_user_file(frame.f_code.co_filename) or frame.f_code.co_name == "assert_"
        if is_statement and is_own and not isinstance(error, BridgeError):
            raise RaisedError from error
        interrupt = Interrupt(error)
    else:
        return Outcome(None, {_RESULT: outcome.result, **outcome.assigned})
    raise interrupt


def _forbid(path: Tensor, error: Any) -> None:
    """Make the call raise `error` if the program takes this path."""
    with context.using(line=raising_line(error)):
        require(~path, str(error) or type(error).__name__, type(error))


@dataclasses.dataclass
class _Plan:
    """The form of each place that a region assigns."""

    state: State
    noun: str
    forms: dict[Place, Form] = dataclasses.field(default_factory=dict)

    def _form(self, place: Place, values: Sequence[Any]) -> Form:
        name, where = "the result" if place.name.startswith("<result") else place.name, user_line()
        late = f"{name} is assigned in a run-time {self.noun}"
        if place.is_live is False:
            return Fixed(Unreadable(f"{late}, and read by a closure from before it", "pass it as an argument", where))
        unbound = Unreadable(f"{late}, and may have no value", "give it one before that", where)
        try:
            return Joiner(name, self.state.is_old, unbound if place.is_live else None).join(values)
        except MismatchError as mismatch:
            paths = ("on one path", "on the other") if self.noun == "branch" else ("before a trip", "after it")
            cause = (
                f"{name} is {mismatch.args[0]} {paths[0]} of a run-time {self.noun}, and {mismatch.args[1]} {paths[1]}"
            )
            refusal = Unreadable(cause, "give it tensors of one shape and dtype, or numbers, on every path", where)
            return Fixed(refusal) if place.is_live else refusal.refuse()

    def join(self, outcomes: Sequence[Outcome]) -> bool:
        """Find the forms that hold these outcomes. Returns whether they are the ones from before."""
        places = dict.fromkeys(place for outcome in outcomes for place in outcome.assigned)
        old, self.forms = self.forms, {p: self._form(p, [outcome.value(p) for outcome in outcomes]) for p in places}
        return old == self.forms

    def flatten(self, outcome: Outcome) -> dict[tuple[str, int, int], Tensor]:
        """Each tensor under its place's name, and its position."""
        columns = enumerate(self.forms.items())
        return {(p.name, j, k): x for j, (p, form) in columns for k, x in enumerate(form.flatten(outcome.value(p)))}

    def build(self, tensors: Sequence[Tensor]) -> Outcome:
        remaining = iter(tensors)
        return Outcome(None, {place: form.build(remaining) for place, form in self.forms.items()})


def _assign(outcome: Outcome) -> Any:
    for place, value in outcome.assigned.items():
        if place is not _RESULT:
            place.write(value)
    return outcome.value(_RESULT)


def branch(state: State, predicate: Tensor, then: Thunk, otherwise: Thunk) -> Any:
    """Record a choice between two functions, assign what they do, and return what they return."""
    rehearsal, plan, outcomes = Rehearsal(), _Plan(state, "branch"), []
    for function, other in ((then, otherwise), (otherwise, then)):
        try:
            with nesting(), rehearsal.running():
                outcomes.append(_attempt(state, function))
        except RaisedError as raised:  # A call that raises changes nothing, so only the other path counts.
            _forbid(predicate if function is then else ~predicate, raised.__cause__)
            return other()
    with rehearsal.running():
        plan.join(outcomes)
        models = [list(plan.flatten(outcome).values()) for outcome in outcomes]
    rehearsal.note_used(models)
    sources: list[Any] = []

    def region(function: Thunk) -> tuple[Tensor, ...]:
        sources.append(flat := plan.flatten(_attempt(state, function)))
        return tuple(flat.values())

    regions = [functools.partial(region, function) for function in (then, otherwise)]
    results = rehearsal.record(region_ops[torch.ops.higher_order.cond], [predicate], regions, (), models[0])
    note_aliases([results], sources)
    return _assign(plan.build(results))


def loop(state: State, start: Tensor, trip: Callable[[Any], Any], *, is_counted: bool) -> None:
    """Record a loop, and assign what it does.

    If it `is_counted`, `start` is the number of trips, and `trip` takes the counter. Otherwise `start` says whether the
    first trip runs, and `trip`, which takes the counter too, returns whether the next does.
    """
    rehearsal, plan, before = Rehearsal(), _Plan(state, "loop"), Outcome(None, {})
    zero = torch.zeros((), dtype=torch.int64)

    def run(counter: Tensor, carry: Sequence[Tensor]) -> tuple[Outcome, Outcome, Any]:
        entry, verdict = plan.build(carry), []

        def from_entry() -> None:
            _assign(entry)
            verdict.append(trip(Number(counter)))

        return entry, _attempt(state, from_entry), verdict[0]

    try:
        with nesting(), rehearsal.running():
            while True:
                entry, after, verdict = run(
                    unknown_like(zero), [unknown_like(x) for x in plan.flatten(before).values()]
                )
                if plan.join([before, entry, after]):
                    break
            rehearsal.note_used([verdict, list(plan.flatten(after).values())])
    except RaisedError as raised:
        return _forbid(start > 0 if is_counted else start, raised.__cause__)
    sources, aliases, extra = [plan.flatten(before)], list[Sequence[Tensor]](), 2 - is_counted

    def body(i: Tensor, *carry: Tensor) -> tuple[Tensor, ...]:
        _, after, verdict = run(i, carry[extra - 1 :])
        aliases.append(carry[extra - 1 :])
        sources.append(plan.flatten(after))
        return i + 1, *([] if is_counted else [verdict.clone()]), *sources[-1].values()

    def test(i: Tensor, *carry: Tensor) -> Tensor:
        return counting(i, start) if is_counted else carry[0].clone()

    rehearsal.note_used(start if is_counted else ())
    carries = (zero, *([] if is_counted else [start]), *sources[0].values())
    results = rehearsal.record(region_ops[torch.ops.higher_order.while_loop], (), (test, body), carries, carries)
    note_aliases([*aliases, results[extra:]], sources)
    return _assign(plan.build(results[extra:]))
