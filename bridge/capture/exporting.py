"""Capturing a function or a module with torch.export."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import functools
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch

from bridge.adapters.torch import generating_code_lazily, keeping_custom_ops
from bridge.adapters.torch_modes import annotate_vmap_markers, leaving_grad_switches
from bridge.adapters.torch_optim import initialize_state
from bridge.adapters.torch_state import global_hooks_as
from bridge.capture.adopt import adopt_deferred
from bridge.capture.autograd.hooks import verify_hooks
from bridge.capture.autograd.patches import recording_autograd
from bridge.capture.autograd.training import counting_in_double, refuse_scheduler, warn_of_branches
from bridge.capture.captured import Captured
from bridge.capture.context import Asks, AutogradQuestion, MarksNeeded, Notes, Prepare, context
from bridge.capture.control_flow.associative import looping_tree_scans
from bridge.capture.convention import Convention, Template, named_leaves, signature_of
from bridge.capture.dynamic_shapes.specs import DynamicSizes, size_rules
from bridge.capture.failures import InferenceOnlyError, explaining_failures, failing_frames
from bridge.capture.floats import standing_in
from bridge.capture.guards.assumptions import Trace, VaryingFloat
from bridge.capture.guards.holders import FLOATS, DictHolder, float_tensor
from bridge.capture.guards.monitor import Monitor
from bridge.capture.guards.snapshot import Reads, Snapshot, unique_name
from bridge.capture.guards.stores import Replay, write_in_place
from bridge.capture.guards.unseen import UnseenState
from bridge.capture.guards.writes import Write, find_writes, undo
from bridge.capture.modes.numbers import Number, ValueNeededError
from bridge.capture.modes.recording import recording, stand_in
from bridge.capture.objects import opening_arguments, opening_results
from bridge.capture.observers import observing_in_tensors
from bridge.capture.python.aliases import refuse_shared_changes
from bridge.capture.python.forms import refuse_changed_copies
from bridge.capture.python.functions import Definition, Rewriting, innermost_function
from bridge.capture.shared_memory import Sharing
from bridge.capture.weights import Weights, in_signature_order
from bridge.errors import BridgeError, SourceLine, StateWarning, warn
from bridge.graph.deferred.records import Block
from bridge.graph.nodes import SYMBOLIC, all_nodes, from_module
from bridge.graph.passes.functionalize import reshaped_input_error
from bridge.graph.regions import region_ops
from bridge.graph.running_statistics import cumulative_averages
from bridge.support.timing import stage


class _Root(torch.nn.ModuleList):
    """What torch.export sees: flat tensors in and out. The program's modules are its children while it runs."""

    def __init__(self, run: Callable[..., Any]) -> None:
        super().__init__()
        self.run = run
        self.register_buffer("anchor", torch.empty(0, device="cpu"))

    def forward(self, *tensors: torch.Tensor) -> Any:
        try:
            return self.run(self, tensors)
        finally:
            del self[:]


@dataclasses.dataclass
class _Capture:
    """One call to capture. `trace` exports it, as often as it takes to find the modes that the program needs."""

    program: Callable[..., Any]
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    dynamic_shapes: Any = None
    keep_strides: bool = False
    sharing: Sharing | None = None
    floats: Sequence[VaryingFloat] = ()
    replays: bool = False
    """Whether each call will make the program's writes to Python objects again."""

    def __post_init__(self) -> None:
        self._signature = signature_of(self.program)
        self._leaves = named_leaves(self._signature, self.args, self.kwargs)
        opened, self._objects = opening_arguments(self.args, self.kwargs)
        self._tensors, self._call = Template.split(opened)
        self._call.require_plain("an argument")
        self._dynamic = DynamicSizes(self.dynamic_shapes, self._signature, self.args, self.kwargs)
        self._is_in_inference = self.replays and torch.is_inference_mode_enabled()
        self._rewritten: dict[Definition, SourceLine | None] = {}
        self._refused: dict[type, str] = {}
        """Why the backward method of an `autograd.Function` cannot be captured."""
        self._optimizers: list[torch.optim.Optimizer] = []
        self._rates: set[str] = set()
        """The names of those `floats` that vary only because they are learning rates."""
        self._start = self._notes = Notes()
        """The notes that each run starts with."""

    @stage("capture")
    def trace(self) -> Trace:
        """Capture with gradients on and no tensor requiring one, unless the program asks or PyTorch cannot."""
        asks_autograd, is_inference_only = Asks.NOTHING, False
        with self._dynamic.naming_arguments():
            while True:
                has_grad = torch.is_grad_enabled() if asks_autograd and self.replays else True
                try:
                    exported = self._export(asks_autograd, has_grad and not is_inference_only)
                    break
                except AutogradQuestion as question:
                    asks_autograd = question.asks
                    self._start.marks_transforms |= question.needs_marks
                except Prepare as preparation:
                    preparation.action()
                    if self._optimizers:
                        asks_autograd, self._start.marks_transforms = Asks.HISTORY, True
                except MarksNeeded:
                    self._start.marks_transforms = True
                except InferenceOnlyError:
                    if is_inference_only:
                        raise
                    is_inference_only = True
                except BridgeError as error:
                    if not self._try_otherwise(error):
                        raise
        if self.floats and self._monitor.may_ask_for_float_type():
            if not self._fix_rates({x.name for x in self.floats}):
                raise ValueNeededError
            return self.trace()
        snapshot = Snapshot(self.program, self._monitor.reads)
        captured = dataclasses.replace(self._adopt(exported, snapshot), is_inference_only=is_inference_only)
        captured.depends_on_strides |= not snapshot.reads.attributes.isdisjoint(("stride", "is_contiguous"))
        return Trace(
            self.program, captured, snapshot, self._monitor, self._replay, self._weights.fakes.keys(), self.floats
        )

    def _require_prepared(self, reached: Iterable[Any], reads: Reads) -> None:
        """Start again if the program may step an optimizer that is new to this capture."""
        for value in reached if "step" in reads.attributes else ():
            if issubclass(type(value), torch.optim.Optimizer) and value not in self._optimizers:
                raise Prepare(functools.partial(self._prepare, value))

    def _prepare(self, optimizer: torch.optim.Optimizer) -> None:
        """Make the optimizer's state, and let its learning rates vary, so that later steps need no compile."""
        self._optimizers.append(optimizer)
        initialize_state(optimizer)
        varying = {id(x.holder.place) for x in self.floats if x.holder and x.key == "lr"}
        for group in optimizer.param_groups if self.replays and self.dynamic_shapes is None else ():
            if type(group.get("lr")) in FLOATS and id(group) not in varying:
                self._rates.add(name := unique_name("lr", {x.name for x in self.floats}))
                self.floats = [*self.floats, VaryingFloat(name, DictHolder(group), "lr", float_tensor(group["lr"]))]

    def _fix_rates(self, names: Collection[Any]) -> bool:
        """Make constants of the learning rates among these floats. False if there are none."""
        fixed, self._rates = self._rates.intersection(names), self._rates.difference(names)
        self.floats = [x for x in self.floats if x.name not in fixed]
        return bool(fixed)

    def _try_otherwise(self, error: BridgeError) -> bool:
        """Change how the next capture treats the code that failed. False if no other way is left."""
        notes, needs_value = self._notes, isinstance(error, ValueNeededError)
        if needs_value and error.floats:  # type: ignore[attr-defined]
            return self._fix_rates(error.floats)  # type: ignore[attr-defined]
        definition = innermost_function(failing_frames(error)) if needs_value else None
        if definition is not None and definition not in self._rewritten:
            self._rewritten[definition] = error.where
        elif notes.functions:
            self._refused[notes.functions[-1]] = error.cause.partition("\n")[0]
        elif notes.is_in_hook:
            self._start.calls_hooks_back = True
        elif notes.has_vmap and not notes.marks_transforms:
            self._start.marks_transforms = True
        else:
            return False
        return True

    def _export(self, asks_autograd: Asks, has_grad: bool) -> torch.export.ExportedProgram:
        named = {**self._leaves, **{str(type(x)): type(x) for x in self._objects}}
        classes = {(("class", name), x.__name__): x for name, x in named.items() if isinstance(x, type)}
        reads = Reads(classes, asks_autograd=asks_autograd)  # type: ignore[arg-type]
        with (
            explaining_failures(),
            keeping_custom_ops(region_ops),
            looping_tree_scans(),
            generating_code_lazily(),
            leaving_grad_switches(),
            torch.inference_mode(False),
            global_hooks_as({}) as hooks,  # They are for the program's modules, not for those around it.
        ):
            torch.set_grad_enabled(has_grad)  # Leaving the inference mode restores it.
            root = _Root(lambda root, inputs: self._run(root, inputs, reads, hooks))
            examples = tuple(self._examples(asks_autograd is Asks.HISTORY))
            return torch.export.export(root, examples, dynamic_shapes=self._dynamic.for_export(), strict=False)

    def _examples(self, with_gradients: bool) -> Iterator[torch.Tensor]:
        """Fresh tensors, since torch.export would take one that is passed twice for one input."""
        for tensor, shape in zip(self._tensors, self._dynamic.example_shapes(), strict=True):
            example = torch.empty(shape, dtype=tensor.dtype, device="cpu")
            if self.keep_strides:
                example = torch.empty_strided(shape, tensor.stride(), dtype=tensor.dtype, device="cpu")
            if with_gradients and tensor.requires_grad:
                with torch.enable_grad():
                    example = example.requires_grad_() if tensor.is_leaf else example.requires_grad_().clone()
            yield example

    def _run(self, root: _Root, inputs: Sequence[torch.Tensor], reads: Reads, hooks: Any) -> tuple[Any, ...]:
        """Run the program on export's fake inputs. Its writes to Python objects are undone, even if it fails."""
        weights = self._weights = Weights(root, root.anchor, with_gradients=reads.asks_autograd is Asks.HISTORY)
        unseen, rewriting, self._notes = UnseenState(), Rewriting(self._rewritten), copy.deepcopy(self._start)
        with global_hooks_as(hooks), contextlib.ExitStack() as overrides:
            overrides.callback(rewriting.restore, reads)

            def on_reach(value: Any) -> None:
                rewriting.reached(value)
                weights.reached(value)
                unseen.note(value)
                if issubclass(type(value), torch.nn.Module):
                    overrides.enter_context(cumulative_averages([value]))
                    overrides.enter_context(observing_in_tensors(value))
                self._require_prepared([value], reads)

            overrides.enter_context(context.using(notes=self._notes))
            overrides.enter_context(explaining_failures()) if self.floats else None
            template = overrides.enter_context(standing_in(self.floats, weights, self._call))
            monitor = self._monitor = Monitor(self.program, reads, on_reach)
            self._blocks: list[Block] | None = [] if self.dynamic_shapes is None else None
            marks = self._notes.marks_transforms
            overrides.enter_context(recording_autograd(self._refused, marks_transforms=marks))
            overrides.enter_context(counting_in_double()) if self._optimizers else None
            with context.using(monitor=monitor, blocks=self._blocks), recording(weights):
                seen, changed = self.sharing.views(inputs, weights) if self.sharing else (inputs, [])
                call = template.fill(seen)
                monitor.reach_arguments(call)
                objects = opening_arguments(*call)[1] if self._objects else []
                try:
                    returned = self._call_program(inputs, *call)
                    self._require_prepared(monitor.snapshot.objects.values(), reads)
                    refuse_changed_copies()
                    monitor.read_whole(returned)
                    whole = opening_results(returned, [])
                    returned = opening_results(returned, objects) if objects else whole
                finally:
                    undo(writes := find_writes(monitor.snapshot))
                    unseen.forget_fakes()
                for message, path in unseen.warnings(monitor.snapshot, monitor.has_started):
                    monitor.warnings.setdefault(message, monitor.line_of(path))
                if shared := next((x for x in self._objects if id(x) in monitor.snapshot.paths), None):
                    cause = f"the program gets a {type(shared).__name__} as an argument, and also reaches it by a name"
                    raise BridgeError(cause, fix="use only one of the two")
                # An exported program cannot bring an object up to date, so it returns a new one.
                is_stale = not self.replays and any(w.is_to_argument and not w.keeps_type for w in writes)
                return self._results(whole if is_stale else returned, writes, changed)

    def _call_program(self, inputs: Sequence[torch.Tensor], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        is_in_inference = self._is_in_inference and self._monitor.reads.asks_autograd
        with (
            explaining_failures(),
            self._dynamic.watching(inputs),
            torch.inference_mode() if is_in_inference else contextlib.nullcontext(),
            self._monitor.watching(),
        ):
            returned = self.program(*args, **kwargs)
        annotate_vmap_markers()
        if any(seen.ndim != given.ndim for seen, given in zip(inputs, self._tensors, strict=True)):
            raise reshaped_input_error()  # torch.export would fail on it first, and obscurely.
        return returned

    def _results(self, returned: Any, writes: Sequence[Write], changed: Sequence[torch.Tensor]) -> tuple[Any, ...]:
        """The graph's flat results. If a call needs further ones, they and `returned` are a pair."""
        self._replay = Replay(writes if self.replays else [], self._monitor)
        if further := [*self._replay.results, *changed]:
            returned = returned, further
        flat, self._returned = Template.split(returned, (torch.Tensor, Number, *SYMBOLIC))
        flat = [x.symbolic() if type(x) is Number else x for x in flat]
        self._returned.require_plain("a result")
        flat = flat if self.replays else write_in_place(writes, self._monitor, flat)
        return tuple(map(stand_in, flat))

    def _explain_refusal(self, node: torch.fx.Node) -> None:
        for function, reason in self._refused.items():
            if node.meta.get("autograd_function") in [base.__name__ for base in function.__mro__]:
                node.meta["autograd_function"] = f"{function.__name__} ({reason})"

    def _adopt(self, exported: torch.export.ExportedProgram, snapshot: Snapshot) -> Captured:
        names = snapshot.tensor_names()
        known = {names[path]: snapshot.tensors[path] for path in in_signature_order(snapshot.tensors)}
        by_id = {id(tensor): name for name, tensor in known.items()}
        floats: dict[str, VaryingFloat] = {}
        for varying in self.floats:
            floats[unique_name(varying.name, {*known, *floats})] = varying
        self._weights.make_inputs(exported, by_id, {id(x.tensor): name for name, x in floats.items()})
        modules = self._weights.modules(by_id)
        graph = from_module(exported.graph_module, modules)
        self._weights.refuse_frozen(graph, by_id)
        refuse_shared_changes(graph, self._notes.aliases)
        for node in all_nodes(graph) if self._refused else ():
            self._explain_refusal(node)
        convention = Convention.of_call(self._signature, self._leaves, self._returned)
        convention = dataclasses.replace(convention, is_step=self._notes.has_backward)
        autocast = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else None
        how = {"convention": convention, "known": known, "autocast": autocast}
        # Packing would merge a value that a mark names with others.
        captured = adopt_deferred(exported, graph, self._blocks or [], modules, not self._notes.marks_transforms, **how)
        if self._notes.marks_transforms:
            verify_hooks(captured.graph)
        if self._notes.has_backward:
            warn_of_branches(captured.graph)
            for value in snapshot.objects.values():
                if issubclass(type(value), torch.optim.lr_scheduler.LRScheduler):
                    refuse_scheduler(value, self._monitor)
        sizes = size_rules(exported, captured.graph, convention.tensors, self._dynamic)
        read = {name: None if x.holder else x.name for name, x in floats.items() if name in captured.weights}
        return dataclasses.replace(captured, sizes=sizes, floats=read)


def trace(program: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any], **how: Any) -> Trace:
    """Capture a call for `bridge.compile`, with the Python state that it read and wrote. That state is left as it was.

    `how` has `dynamic_shapes`, `keep_strides` for the inputs' own strides, the `sharing` of their memory, or the
    `floats` that vary.
    """
    return _Capture(program, args, kwargs, replays=True, **how).trace()


def capture(
    program: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any], *, dynamic_shapes: Any = None
) -> Captured:
    """Capture a call as a program that stands alone. A write to Python state that it lacks gives a `StateWarning`."""
    traced = _Capture(program, args, kwargs, dynamic_shapes).trace()
    for message, where in traced.monitor.warnings.items():
        warn(message, StateWarning, where)
    return traced.captured
