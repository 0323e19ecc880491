"""Finding the program for a call, and capturing and compiling a new one if there is none."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch

from bridge.adapters.torch_functorch import outside_transforms
from bridge.api.cache import Cache, Call, Entry, Found, Key, State, odd_strides, with_strides
from bridge.api.floats import VaryingFloats
from bridge.api.options import Options
from bridge.api.program import DynamicProgram, Program
from bridge.api.recompiles import CompileLog, changes, describe_call
from bridge.api.sources import export_checked
from bridge.backends.placement import capturing_on_host, for_capture
from bridge.capture.adopt import require_dense_cpu
from bridge.capture.convention import signature_of
from bridge.capture.dynamic_shapes.size_rules import AssumptionError
from bridge.capture.dynamic_shapes.specs import DynamicSizes
from bridge.capture.exporting import trace
from bridge.capture.guards.assumptions import Assumptions, Trace, VaryingFloat, changed_paths, unsteady_stores
from bridge.capture.shared_memory import Sharing, require_apart
from bridge.errors import SourceLine, StateWarning, warn
from bridge.ir.context import mlir_context


class _Compiled(NamedTuple):
    """What the next capture is compared with."""

    fingerprint: Hashable
    key: Key
    entry: Entry
    left: State | None = None
    """The state after its stores were first made."""


class Specializer:
    """The programs of one callable, and the `log` of why each was compiled."""

    def __init__(self, function: Callable[..., Any], target: Any, options: Options) -> None:
        self._function, self._target, self._options = function, target, options
        self._cache, self.log, self.floats = Cache(function), CompileLog(), VaryingFloats(function)
        self._latest: Found | None = None
        self._previous: _Compiled | None = None
        self._warned: set[Hashable] = set()

    def warn(self, message: str, category: type[Warning], where: SourceLine | None = None) -> None:
        """Issue a warning, once for this callable."""
        if (message, where) not in self._warned:
            warn(message, category, where)
            self._warned.add((message, where))

    def find(self, call: Call, sharing: Sharing | None = None) -> Found:
        """The entry for a call in the present state. With `sharing`, the one for tensors that overlap in that way."""
        found = self._cache.find(call, self._latest and self._latest.key.state.watch, sharing)
        self._latest = found = found or self._compile(call, sharing)
        return found

    def note_stores(self, entry: Entry) -> None:
        """Take note that an entry's stores have been made, to tell them from the user's own changes."""
        if (previous := self._previous) and previous.entry is entry and previous.left is None:
            self._previous = previous._replace(left=previous.key.state.watch.current()[1])

    def _compile(self, call: Call, sharing: Sharing | None) -> Found:
        with mlir_context(), outside_transforms(), self._options.dumping_graphs():
            if found := self._cache.find(call, sharing=sharing):  # Another thread was first.
                return found
            for position, tensor in enumerate(call.tensors):
                require_dense_cpu(f"input {position}", for_capture(tensor))
            changed, reason, guards = [], "the first call", None
            if latest := self._latest:
                guards, _ = current = latest.key.state.watch.current()
                key = self._cache.key(current, call)
                changed = changes(latest.key, latest.entry.texts, key, describe_call(self._function, call, key, guards))
                reason = "the inputs share memory" if sharing else "the strides of a tensor changed"
            previous, is_dynamic = self._previous, self._options.dynamic_shapes is not None and not sharing
            if self._options.dynamic_shapes is None:
                self.floats.changed.update(change.name for change in changed)
            found = (is_dynamic and self._find_dynamic(call)) or self.floats.capture(
                call, guards, lambda call, floats: self._capture(call, floats=floats, sharing=sharing)
            )
            self.log.add(changed, reason, is_expected=self._previous is previous)
            return found

    def _find_dynamic(self, call: Call) -> Found | None:
        """The entry with dynamic sizes, now under this call's own sizes too. None if it does not hold for them."""
        shapes = self._options.dynamic_shapes
        pattern = DynamicSizes(shapes, signature_of(self._function), call.args, call.kwargs).pattern()

        def vary(key: Key) -> Key:
            return key._replace(inputs=("dynamic", pattern, *(facts[2:] for facts in key.inputs)))

        found = self._cache.find(call, vary=vary) or self._capture(call, vary, dynamic_shapes=shapes)
        has_odd_strides = found.key.strides is not None and odd_strides(call.tensors)
        if has_odd_strides or not _serves(found.entry.program, found.operands(call)):
            return None
        key = self._cache.key((found.guards, found.key.state), call)._replace(strides=found.key.strides)
        entry = dataclasses.replace(found.entry, texts=describe_call(self._function, call, key, found.guards))
        self._cache.add_sizes(key, entry)
        return found._replace(entry=entry, key=key)

    def _trace(self, call: Call, floats: Sequence[VaryingFloat] = (), **how: Any) -> Trace:
        with capturing_on_host(call.tensors), self._options.capturing(self._function):
            traced = trace(self._function, call.args, call.kwargs, floats=floats, **how)
            if traced.captured.depends_on_strides and odd_strides(call.tensors) and not any(how.values()):
                traced = trace(self._function, call.args, call.kwargs, floats=floats, keep_strides=True)
        if how.get("sharing") and self._latest:
            # It works on copies of the shared inputs, so only the first capture saw which results are views of them.
            first = self._latest.entry.program.exported
            if list(first.weights) == list(traced.captured.weights):
                convention = dataclasses.replace(traced.captured.convention, views=first.convention.views)
                traced.captured = dataclasses.replace(traced.captured, convention=convention)
        return traced

    def _capture(self, call: Call, vary: Callable[[Key], Key] = lambda key: key, **how: Any) -> Found:
        traced, sharing, previous = self._trace(call, **how), how.get("sharing"), self._previous
        for message, where in traced.monitor.warnings.items():
            self.warn(message, StateWarning, where)
        captured, assumptions = traced.captured, traced.assumptions()
        # Only a program that writes is likely to give the same graph again.
        fingerprint = traced.fingerprint() if assumptions.stores and not captured.sizes else None
        if previous and fingerprint and fingerprint == previous.fingerprint:
            program, assumptions = previous.entry.program, self._settled(traced, assumptions, previous)
        else:
            program = export_checked(captured, self._options, self._target).compile_for_call(call.tensors, self._target)
        guards, _ = current = self._cache.watch(assumptions.snapshot)
        key = self._cache.key(current, call, sharing)
        has_further_results = bool(traced.replay.results or sharing)
        texts = describe_call(self._function, call, key, guards)
        entry = Entry(program, assumptions.weights, assumptions.stores, has_further_results, captured.written, texts)
        key = with_strides(vary(key), call, guards) if captured.depends_on_strides else vary(key)
        found = Found(entry, guards, guards.tensors, key)
        operands = found.operands(call)
        require_apart(traced.monitor.valued.values(), [operands[position] for position in captured.written])
        self._cache.add(key, entry)
        self._previous = _Compiled(fingerprint, key, entry)
        return found

    def _settled(self, traced: Trace, assumptions: Assumptions, previous: _Compiled) -> Assumptions:
        """Stop guarding a count or a log, if its own change was the only reason to capture the same graph again."""
        changed = changed_paths(previous.key.state.facts, assumptions.snapshot.facts)
        unsteady = unsteady_stores(previous.entry.stores, assumptions, changed)
        if not changed or not unsteady or previous.key.state.watch.current()[1] is not previous.left:
            return assumptions
        settled = traced.assumptions(store.path for store in unsteady)
        if settled.count_unnamed() != assumptions.count_unnamed():  # The graph reads a tensor that lies there.
            return assumptions
        dropped = [store.path for store in unsteady if store not in previous.entry.stores]
        for store in unsteady:
            effect = "no longer updates it" if store.path in dropped else "goes on updating it"
            message = (
                f"{store.name} changes at every call. The compiled program {effect}, and keeps the graph that it has "
                "whatever the value becomes; if the results depend on it, make it a tensor"
            )
            self.warn(message, StateWarning, store.where)
        self._cache.discard(previous.key.state)
        return dataclasses.replace(settled, stores=[store for store in settled.stores if store.path not in dropped])


def _serves(program: Program, tensors: Sequence[torch.Tensor]) -> bool:
    """False where the captured code would have gone another way. Sizes outside the declared ranges are an error."""
    if not all(p.fits(tensor.shape) for p, tensor in zip(program.exported.parameters, tensors, strict=True)):
        return False
    if isinstance(program, DynamicProgram):
        try:
            program.for_inputs(tensors)
        except AssumptionError:
            return False
    return True
