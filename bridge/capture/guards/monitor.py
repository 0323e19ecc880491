"""Watching a capture: each function that starts extends the snapshot, before it can write anything."""

from __future__ import annotations

import contextlib
import functools
import importlib.util
import os
import sys
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import numpy as np
import torch

from bridge.adapters.torch import FakeTensor, hide_from_dynamo, pytree
from bridge.adapters.torch_state import (
    AUTOGRAD_MODULES,
    MODULE_ACCESSORS,
    MODULE_CALL,
    MODULE_STATE,
    dynamo_compile,
    enters_dynamo,
)
from bridge.adapters.torch_tracer import without_function_modes
from bridge.capture.context import Asks, AutogradQuestion, context
from bridge.capture.guards.bytecode import Names, names_in
from bridge.capture.guards.holders import ARGUMENTS, Path, is_constant
from bridge.capture.guards.origins import Origin, origin_of
from bridge.capture.guards.snapshot import Identity, Reads, Snapshot
from bridge.capture.guards.unseen import UNREPEATABLE_CALLS
from bridge.errors import SourceLine, is_user_file, user_line

_AUTOGRAD_QUESTIONS = {
    **dict.fromkeys(("is_grad_enabled", "is_inference_mode_enabled"), Asks.MODE),
    **dict.fromkeys(("requires_grad", "grad_fn", "is_leaf", "grad"), Asks.HISTORY),
}
_IMPORTING = sys.modules["importlib._bootstrap"]._find_and_load.__code__
_RETURNING = compile("vars(result)", "<result>", "eval")
_PLAIN = {FakeTensor, torch.Tensor, torch.nn.Parameter, int, float, bool, str, range, np.float64, np.int64}
Function = TypeVar("Function", bound=Callable[..., Any])
_CONTAINERS = (dict, list, tuple)
_DEFINITIONS = (type, types.ModuleType, types.FunctionType)


class Monitor:
    """Builds the `reads` and the `snapshot` of one run of a program.

    It is a profile function, since only those see a function start in Python 3.11. Inside a torch op it is off.
    """

    def __init__(self, program: object, reads: Reads, on_reach: Callable[[Any], None]) -> None:
        self.reads = reads
        self.warnings: dict[str, SourceLine | None] = {}
        """What the user must be told about state, with the line for each."""
        self.written_in_regions: set[Any] = set()
        self.valued: dict[int, torch.Tensor] = {}
        """The real tensors whose values the program read into Python, by their ids."""
        self.assumes_all_run = False
        """Dynamo interprets functions without starting them. From then on, all that are reached count as started."""
        self._on_reach = on_reach
        self._unassumed: list[Any] = []
        self._started: dict[int, tuple[types.CodeType, dict[str, Any]]] = {}
        self._settled: dict[int, types.CodeType] = {}
        """The code whose later starts tell nothing new."""
        self._reflecting: dict[int, set[int]] = {}
        """For each code that computes names, the objects that it was seen to reach."""
        self._outer: Any = None
        self._hook: Any = None
        self._is_paused, self._import_depth = False, 0
        self._outer_compile = dynamo_compile()
        with without_function_modes():
            self.snapshot = Snapshot(program, reads, self._reached)
            for step in context.passes:
                self._add_root(("import", step.name), step.state)

    def _reached(self, value: Any) -> None:
        self._unassumed.append(value)
        self._on_reach(value)

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Watch the enclosed code. A profiler written in Python still gets its events, and any other is suspended."""
        profiler = sys.getprofile()
        outer = self._outer = profiler if callable(profiler) else None
        settled, reflecting, note = self._settled, self._reflecting, torch.compiler.disable(self._note)
        known = self.snapshot.paths

        def hook(frame: types.FrameType, event: Any, value: Any) -> None:
            if outer is not None:
                outer(frame, event, value)
            if event == "call":
                if id(frame.f_code) not in settled:
                    note(frame, event, value)
            elif event == "return":
                if frame.f_code is _IMPORTING:
                    note(frame, event, value)
                elif reflecting and (id(value) in known or type(value) in _CONTAINERS):
                    seen = reflecting.get(id(getattr(frame.f_back, "f_code", 0)))
                    if seen is not None and id(value) not in seen:
                        note(frame, event, value)
            elif event == "c_call" and value in UNREPEATABLE_CALLS:
                note(frame, event, value)

        hide_from_dynamo(hook)
        self._hook = hook
        sys.setprofile(hook)
        try:
            yield
        finally:
            self._hook = None
            if profiler is outer:
                sys.setprofile(profiler)
            else:  # cProfile's is not a Python function.
                profiler.enable()  # type: ignore[union-attr]

    def pause(self) -> bool:
        """Stop watching: what runs inside a torch op is not the program. If this returns True, `resume` afterwards."""
        if self._is_paused:
            return False
        if self._hook:
            sys.setprofile(self._outer)
        self._is_paused = True
        return True

    def resume(self) -> None:
        """Watch again, unless it is Dynamo that called the op."""
        self._is_paused = False
        if self._hook and not (self.assumes_all_run and dynamo_compile() is not self._outer_compile):
            sys.setprofile(self._hook)

    def _note(self, frame: types.FrameType, event: str, value: Any) -> None:
        code = frame.f_code
        if code is _IMPORTING:
            self._import_depth += 1 if event == "call" else -1
        if self._import_depth:
            return
        with without_function_modes():
            if event == "c_call":
                if _origin(code, frame.f_globals) is Origin.OWN or UNREPEATABLE_CALLS[value][1]:
                    self._note_unrepeatable(UNREPEATABLE_CALLS[value][0])
            elif code is _IMPORTING:
                self._add_root(("import", getattr(value, "__name__", "")), value)
            elif event == "return":
                self._reflect(frame.f_back.f_code, frame.f_back.f_globals, [value])  # type: ignore[union-attr]
            elif enters_dynamo(code):
                self._assume_all_run()
                sys.setprofile(self._outer)  # Until the end of the next op.
            elif self._start(code, frame.f_globals):
                self._reflect(code, frame.f_globals, frame.f_locals.values())
            else:
                self._settled[id(code)] = code
            if self.assumes_all_run:
                self._assume_reached_run()

    def _note_unrepeatable(self, what: str) -> None:
        where = user_line()
        if where and origin_of(None, where.file) is Origin.OWN:
            self.warnings.setdefault(f"{what} is fixed at capture: the compiled program uses one value", where)

    def _add_root(self, step: tuple[str, str], value: Any) -> None:
        path: Path = (step, step[1])
        if value is not None and id(value) not in self.snapshot.paths:
            self.reads.roots[path] = value
            self.snapshot.reach([(path, value)])

    def _start(self, code: types.CodeType, scope: dict[str, Any]) -> bool:
        """Follow the names in a function's code. Returns whether it computes others."""
        origin, reads = _origin(code, scope), self.reads
        if origin is Origin.MACHINERY or code in MODULE_ACCESSORS:
            return False
        names = names_in(code)
        if id(code) not in self._started:
            self._started[id(code)] = code, scope
            if origin > Origin.FIXED or scope.get("__name__") in AUTOGRAD_MODULES:
                used = _AUTOGRAD_QUESTIONS.keys() & {*names.attributes, *names.globals.keys() - {"grad"}}
                asks = max(map(_AUTOGRAD_QUESTIONS.__getitem__, used), default=Asks.NOTHING)
                if asks > reads.asks_autograd:
                    raise AutogradQuestion(asks)
            # Its own name guards a method that a library finds by name.
            added: set[Any] = {*names.attributes, code.co_name} - reads.attributes
            reads.attributes |= added
            tables = names.attributes.intersection(MODULE_STATE) - reads.iterated
            reads.iterated |= tables
            reads.codes.add(Identity(code))
            self.snapshot.extend({*added, *tables, Identity(code)})
            if origin > Origin.FIXED:
                self._follow_globals(names, scope)
        return names.is_reflective

    def _follow_globals(self, names: Names, scope: dict[str, Any]) -> None:
        if names.globals:
            known = self.reads.globals.setdefault(Identity(scope), {})
            known.update(dict.fromkeys(scope) if "globals" in names.globals else names.globals)
            self.snapshot.reach_globals(scope, known)
        for name in names.imports:
            with contextlib.suppress(ImportError):
                full = importlib.util.resolve_name(name, scope.get("__package__"))
                for imported in (full.partition(".")[0], full):
                    self._add_root(("import", imported), sys.modules.get(imported))
        if not {"environ", "getenv"}.isdisjoint({*names.attributes, *names.globals}):
            self._add_root(("import", "os.environ"), os.environ)

    def _reflect(self, code: types.CodeType, scope: dict[str, Any], values: Iterable[Any]) -> None:
        """Guard every attribute of what a function that computes names can reach from these values and its globals.

        A library's function is taken to go on only through containers and the attributes that it spells out.
        """
        names, is_own, snapshot = names_in(code), _origin(code, scope) is Origin.OWN, self.snapshot
        seen = self._reflecting.setdefault(id(code), set())
        pending = [*values, *(scope[name] for name in names.globals if is_own and name in scope)]
        while pending:
            value = pending.pop()
            if id(value) not in snapshot.paths:
                parts = value.values() if type(value) is dict else value if type(value) in (list, tuple) else ()
                pending += (part for part in parts if id(part) in snapshot.paths)
            elif id(value) not in seen and not issubclass(type(value), torch.Tensor):
                seen.add(id(value))
                if type(value) in (list, tuple):  # They have no attributes, and may be long.
                    pending += (x for x in value if id(x) in snapshot.paths and not issubclass(type(x), _DEFINITIONS))
                    continue
                kinds = [value] if issubclass(type(value), types.ModuleType) else type(value).__mro__
                added = set(map(Identity, value.__mro__ if issubclass(type(value), type) else kinds))
                added -= self.reads.reflected
                self.reads.reflected |= added
                snapshot.extend(added)
                is_open = is_own or type(value) is dict
                for path, child in snapshot.children(value, is_new=False):
                    is_state = not is_constant(child) and not issubclass(type(child), _DEFINITIONS)
                    pending += [child] if is_state and (is_open or path[-1] in names.attributes) else []

    def _assume_all_run(self) -> None:
        if not self.assumes_all_run:
            self.assumes_all_run = True
            self._start(MODULE_CALL, vars(torch.nn.modules.module))
            self.reads.iterated.update(MODULE_STATE)
            self.snapshot.extend(set(MODULE_STATE))
        for code, scope in list(self._started.values()):
            self._assume(code, scope)

    def _assume(self, code: types.CodeType, scope: dict[str, Any]) -> None:
        """Count a function, and those defined in it, as started."""
        if id(code) not in self._settled and self._start(code, scope):
            is_own = _origin(code, scope) is Origin.OWN
            owners = (x for x in list(self.snapshot.objects.values()) if is_own or code in _methods(type(x)).values())
            self._reflect(code, scope, (x for x in owners if not issubclass(type(x), _DEFINITIONS)))
        for inner in code.co_consts:
            if isinstance(inner, types.CodeType) and id(inner) not in self._started:
                self._assume(inner, scope)

    def _assume_reached_run(self) -> None:
        """Count each function that was reached as started, and each method that is named or that operators call."""
        before = None
        while before != (before := len(self._started)) or self._unassumed:
            reached, self._unassumed = self._unassumed, []
            for function in (value for value in reached if type(value) is types.FunctionType):
                self._assume(function.__code__, function.__globals__)
            for kind in {type(value) for value in self.snapshot.objects.values()}:
                for (name, function), code in _methods(kind).items():
                    if id(code) not in self._started and name in self.reads.attributes:
                        self._assume(code, function.__globals__)

    def follow(self, names: set[str]) -> None:
        """Guard the attributes that PyTorch would read on the program's behalf."""
        with without_function_modes():
            added = names - self.reads.attributes
            self.reads.attributes |= added
            self.snapshot.extend(added)

    def reach_arguments(self, call: Any) -> None:
        """Record the call's containers and objects, so that the program's writes to them are found."""
        with without_function_modes():
            self.snapshot.reach([(ARGUMENTS, call)])

    def read_whole(self, results: Any) -> None:
        """Guard every attribute of the objects that the program returns, since they are copied."""
        with without_function_modes():
            self._reflect(_RETURNING, {}, pytree.tree_leaves(results))

    def has_started(self, code: types.CodeType) -> bool:
        """Whether the capture ran this code, or resumed a generator of it."""
        return id(code) in self._started

    def may_load(self, name: str) -> bool:
        """Whether any code that ran can read an attribute or a global of this name."""
        return any(name in names_in(code).loaded for code, _ in self._started.values())

    def may_ask_for_float_type(self) -> bool:
        """Whether any code that ran could hold `type(x) is float`, which no stand-in for a float can satisfy."""
        started = (code for code, scope in self._started.values() if _origin(code, scope) > Origin.FIXED)
        return any(names_in(code).globals.keys() >= {"type", "float"} for code in started)

    def line_of(self, path: Path, within: Iterable[types.CodeType] = ()) -> SourceLine | None:
        """The line that most likely changes what lies at `path`: the first that mentions it and writes something.

        The search starts `within` the given code.
        """
        codes = [*within, *(code for code, _ in self._started.values() if is_user_file(code.co_filename))]
        found = [
            (line not in names_in(code).writing_lines, depth, SourceLine(code.co_filename, line))
            for depth, step in enumerate(step for step in reversed(path) if isinstance(step, str))
            for code in codes
            for line in names_in(code).lines.get(step, ())
        ]
        return min(found, key=lambda entry: entry[:2])[2] if found else None


def unwatched(function: Function) -> Function:
    """Decorator for a dialect's function that is called thousands of times, and runs none of the user's code.

    Capture does not watch it for reads of Python state if it gets only tensors, numbers, strings and lists of those.
    """

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        if kwargs or torch.compiler.is_dynamo_compiling() or (monitor := context.monitor) is None:
            return function(*args, **kwargs)
        was_watching = monitor.pause()
        try:
            if _PLAIN.issuperset(map(type, args)) or _is_plain(args):
                return function(*args)
        finally:
            if was_watching:
                monitor.resume()
        return function(*args)

    return call  # type: ignore[return-value]


class Sealed:
    """Holds a large `value` that never changes. Capture guards the holder's identity, and does not look inside."""

    def __init__(self, value: Any) -> None:
        self.value = value


def _is_plain(value: Any) -> bool:
    return all(map(_is_plain, value)) if type(value) in (list, tuple) else type(value) in _PLAIN


def _origin(code: types.CodeType, scope: dict[str, Any]) -> Origin:
    return origin_of(scope.get("__name__"), code.co_filename)


def _methods(kind: type) -> dict[tuple[str, types.FunctionType], types.CodeType]:
    """The methods of a class, but for those that every module or tensor has."""
    bases = [base for base in kind.__mro__ if base not in (torch.nn.Module, torch.Tensor)]
    members = (
        (name, getattr(m, "fget", m) if type(m) is property else m) for b in bases for name, m in vars(b).items()
    )
    return {(name, m): m.__code__ for name, m in members if type(m) is types.FunctionType}
