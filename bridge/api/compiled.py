"""`bridge.compile`: a callable that finds, or else compiles, the program for its arguments and the Python state."""

from __future__ import annotations

import contextlib
import copy
import functools
import os
import pkgutil
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, overload

import torch
from torch import get_default_dtype
from torch.compiler import is_dynamo_compiling

from bridge.adapters.torch import count_dispatch_modes, is_plain, is_tracing, likeness, share_module_state
from bridge.adapters.torch_state import has_freed_history, has_own_hooks
from bridge.api.arrays import call_on_tensors, has_arrays
from bridge.api.cache import Call, Entry, Found
from bridge.api.exported import Exported
from bridge.api.gradients import Constant
from bridge.api.options import Options
from bridge.api.program import Program
from bridge.api.sources import export, require_callable
from bridge.api.specializer import Specializer
from bridge.capture.context import Asks, is_capturing
from bridge.capture.dynamic_shapes.specs import takes_dynamic_numbers
from bridge.capture.guards.checks import Guards, current_modes
from bridge.capture.guards.holders import Path, name_of
from bridge.capture.guards.stores import make_stores
from bridge.capture.objects import with_arguments
from bridge.capture.shared_memory import Sharing
from bridge.errors import BridgeError, GradientWarning
from bridge.graph.aliasing import SharedMemoryError
from bridge.graph.patterns.rewriting import Pattern
from bridge.ir.passes import Pass
from bridge.ops.dialects import DEFAULT_GRADIENT
from bridge.ops.methods import AUTO, MethodChoice
from bridge.targets import resolve_target


class _Repeat(NamedTuple):
    """What it takes to make the latest call again on other values."""

    arity: int
    weights: tuple[torch.Tensor, ...]
    others: tuple[torch.Tensor, ...]
    """The tensors of the state that are no operands, but whose types the program may have read."""
    are_alike: Callable[..., bool]
    guards: Guards
    named: Mapping[Path, torch.Tensor]
    default_dtype: torch.dtype
    modes: tuple[Any, ...] | None
    """Set if they hold more than `are_alike` and the default dtype tell."""
    run: Callable[[Sequence[torch.Tensor]], Any]

    @staticmethod
    def of(call: Call, found: Found, given: Sequence[torch.Tensor]) -> _Repeat | None:
        asks_autograd = found.key.state.watch.reads.asks_autograd
        if call.structure is not None or not given or not all(map(is_plain, given)):
            return None
        # It may ask whether they are leaves.
        if asks_autograd is Asks.HISTORY and any(x.requires_grad for x in call.tensors):
            return None
        operands, arity = set(map(id, given[len(call.tensors) :])), len(call.tensors)
        others = tuple(x for x in found.named.values() if id(x) not in operands)
        modes = found.key.modes if asks_autograd or torch.is_autocast_enabled("cpu") else None
        guards = likeness([*given, *others]), found.guards, found.named, get_default_dtype(), modes
        return _Repeat(arity, tuple(given[arity:]), others, *guards, found.entry.program.runner(given))


class _Methods(dict[Any, Any]):
    """An instance's compiled methods. A copy or a pickle of the instance starts without them."""

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, ()


class CompiledFunction:
    """A function as `bridge.compile` returns it. It calls like that function, and compiles whenever it has to."""

    def __init__(self, function: Callable[..., Any], target: str, options: Options) -> None:
        if isinstance(function, torch.nn.Module):
            self.__wrapped__ = function
        else:
            functools.update_wrapper(self, function, updated=())
        self._target, self._options = target, options
        self._specializer = Specializer(function, target, options)
        self._latest: Program | None = None
        self._repeat: _Repeat | None = None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            return self.__wrapped__(*args, **kwargs)
        if self._repeat and not kwargs and not count_dispatch_modes():
            arity, weights, others, are_alike, guards, named, default_dtype, modes, run = self._repeat
            tensors = args + weights
            if (
                len(args) == arity
                and are_alike(*(tensors + others))
                and get_default_dtype() is default_dtype
                and guards.hold()
                and guards.tensors is named
                and (modes is None or modes == current_modes(guards.snapshot.reads.asks_autograd))
            ):
                try:
                    return run(tensors)
                except SharedMemoryError:
                    pass
        if is_capturing() or is_tracing():  # It becomes part of the program around it.
            return call_on_tensors(self.__wrapped__, args, kwargs)
        if has_arrays(args):
            return call_on_tensors(self, args, kwargs)
        call = Call.of(args, kwargs, self._specializer.floats.positions)
        return call_on_tensors(self, args, kwargs) if has_arrays(call.leaves) else self._look_up_and_run(call)

    def _look_up_and_run(self, call: Call) -> Any:
        self._repeat = None
        found = self._find(call)
        given, is_repeated = found.operands(call), self._latest is found.entry.program
        try:
            result = self._run(call, found, given)
        except SharedMemoryError:
            sharing = Sharing.of(given, found.entry.written)
        else:
            self._repeat = _Repeat.of(call, found, given) if is_repeated and not found.entry.stores else None
            return result
        found = self._find(call, sharing)
        with torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda saved: saved):  # The inputs will change.
            return self._run(call, found, found.operands(call), sharing)

    def _find(self, call: Call, sharing: Sharing | None = None) -> Found:
        return self._specializer.find(call, sharing)

    def _run(self, call: Call, found: Found, given: list[torch.Tensor], sharing: Sharing | None = None) -> Any:
        entry = found.entry
        self._latest = entry.program
        entry.program.exported.note_floats(given)
        if entry.stores and torch.is_grad_enabled():
            self._cut_freed_history(entry, given)
        result, further = entry.program.run(given), []
        if entry.has_further_results:
            result, further = result
        if call.objects and entry.program.exported.convention.returns_arguments:
            result = with_arguments(result, call.objects)
        if sharing:
            sharing.write_back(further)
        if entry.stores:
            make_stores(entry.stores, found.guards, (call.args, call.kwargs), further)
            self._specializer.note_stores(entry)
        return result

    def _cut_freed_history(self, entry: Entry, given: list[torch.Tensor]) -> None:
        """Make a constant of each stored tensor that an earlier `backward()` went through, so that the next can run."""
        places = dict(enumerate(entry.weights, len(given) - len(entry.weights)))
        freed = [k for k in places if k not in entry.written and has_freed_history(given[k])]
        live = [x for k, x in enumerate(given) if x.requires_grad and k not in freed] if freed else []
        for position in freed:
            name = name_of(place) if isinstance(place := places[position], tuple) else "a tensor"
            message = f"an earlier backward() freed the history of {name}, so it counts as a constant; detach it"
            report = functools.partial(self._specializer.warn, message, GradientWarning)
            given[position] = Constant.apply(report, given[position].detach(), *live)

    @property
    def latest(self) -> Program:
        """The program that ran the latest call. Raises `BridgeError` before the first."""
        if self._latest is None:
            raise BridgeError("the program has not been called yet", fix="call it first, or use bridge.export")
        return self._latest

    def mlir(self, stage: str = "hybrid", *, locations: bool = False, elide: int | None = None, **form: Any) -> str:
        """The IR of the latest call, as `Exported.mlir` gives it."""
        return self.latest.mlir(stage, locations=locations, elide=elide, **form)

    @property
    def callbacks(self) -> list[str]:
        """The ops of the latest call that run by a call back to PyTorch."""
        return self.latest.callbacks

    @property
    def placement(self) -> dict[str, list[str]]:
        """For the latest call on a backend with a fallback, the ops that ran on that and those that ran on `cpu`."""
        return self.latest.placement

    @property
    def methods(self) -> list[MethodChoice]:
        """For the latest call, the method of each quantum register, and why."""
        return self.latest.methods

    @property
    def backward(self) -> Exported:
        """The backward program of the latest call."""
        return self.latest.backward

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        """As a method, it is compiled for each instance."""
        if instance is None:
            return self
        method = types.MethodType(self.__wrapped__, instance)
        if is_dynamo_compiling() or is_capturing():
            return method
        methods = vars(instance).get("_bridge_methods")
        if type(methods) is not _Methods or any(m.__wrapped__.__self__ is not instance for m in methods.values()):
            methods = vars(instance)["_bridge_methods"] = _Methods()
        return methods.get(self) or methods.setdefault(self, CompiledFunction(method, self._target, self._options))

    def __deepcopy__(self, memo: dict[int, Any]) -> CompiledFunction:
        return CompiledFunction(copy.deepcopy(self.__wrapped__, memo), self._target, self._options)

    def __reduce__(self) -> Any:
        name = getattr(self, "__qualname__", "")
        with contextlib.suppress(AttributeError, ImportError, ValueError):
            if pkgutil.resolve_name(f"{self.__module__}:{name}") is self:  # As a decorator, it took the name.
                return name
        return CompiledFunction, (self.__wrapped__, self._target, self._options)

    def __setstate__(self, state: Mapping[str, Any]) -> None:
        """The first release pickled the attributes."""
        CompiledFunction.__init__(self, state["__wrapped__"], state["_target"], state["_options"])


class CompiledModule(torch.nn.Module):
    """A module as `bridge.compile` returns it. It shares the original's parameters, attributes and `state_dict` keys.

    It has `latest`, `mlir`, `callbacks`, `placement`, `methods` and `backward` as a `CompiledFunction` does.
    """

    __wrapped__: torch.nn.Module
    _compiled: CompiledFunction
    _call_with_hooks = torch.nn.Module.__call__  # While one thread captures, FX replaces that for all threads.

    def __init__(self, module: torch.nn.Module, target: str, options: Options) -> None:
        super().__init__()
        share_module_state(module, self)
        del vars(self)["training"]
        vars(self).update(__wrapped__=module, _compiled=CompiledFunction(module, target, options))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        # The global hooks are part of the compiled program, and would run twice.
        return self._call_with_hooks(*args, **kwargs) if has_own_hooks(self) else self.forward(*args, **kwargs)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Call the original module, compiled."""
        return self._compiled(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name in ("latest", "mlir", "callbacks", "backward") or (
            name in ("placement", "methods") and not hasattr(self.__wrapped__, name)
        ):
            return getattr(self._compiled, name)
        if "__wrapped__" not in vars(self):
            raise AttributeError(name)
        return getattr(self.__wrapped__, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.__wrapped__, name, value)

    def train(self, mode: bool = True) -> CompiledModule:
        """Set the original module's training mode."""
        self.__wrapped__.train(mode)
        return self

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        """The original module's."""
        return self.__wrapped__.state_dict(*args, **kwargs)

    def load_state_dict(self, *args: Any, **kwargs: Any) -> Any:
        """Load into the original module."""
        return self.__wrapped__.load_state_dict(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return CompiledModule, (self.__wrapped__, self._compiled._target, self._compiled._options)


@overload
def compile(f: torch.nn.Module, *, target: Any = ..., **options: Any) -> CompiledModule: ...
@overload
def compile(f: torch.export.ExportedProgram, *, target: Any = ..., **options: Any) -> Program: ...
@overload
def compile(f: Callable[..., Any], *, target: Any = ..., **options: Any) -> CompiledFunction: ...
@overload
def compile(f: None = None, *, target: Any = ..., **options: Any) -> Callable[[Any], Any]: ...
def compile(
    f: Any = None,
    *,
    target: Any = "cpu",
    passes: Sequence[Pass | Pattern | str] = (),
    optimize: bool = True,
    allow_custom_calls: bool = False,
    dump_dir: str | os.PathLike[str] | None = None,
    dynamic_shapes: Any = None,
    keep_whole: Sequence[Any] = (),
    gradient: str = DEFAULT_GRADIENT,
    composite_operands: str = "first-use",
    method: str = AUTO,
    **unknown: Any,
) -> Any:
    """Compile a function, a module or an `ExportedProgram`. Also a decorator, with or without options.

    The result calls like `f`. It compiles at its first call, and again when the types of the arguments or the Python
    state that `f` read have changed.

    - `target`: `cpu`, `xla`, `cuda`, a `Mesh`, a backend's name, or an `ext.Target` such as a quantum device.
    - `passes`: patterns, and passes or their names to run on the hybrid IR before the dialects' own.
    - `optimize`: whether to run the dialects' optimizations.
    - `allow_custom_calls`: whether the `stablehlo` stage and the `xla` target may call back to PyTorch.
    - `dump_dir`: a folder for the graph and the IR after each pass.
    - `dynamic_shapes`: the sizes that may change from call to call, as for `torch.export.export`.
    - `keep_whole`: the ATen ops and the modules that stay in the IR as `stablehlo.composite`.
    - `gradient`: `adjoint`, or a method that a dialect offers, such as `parameter-shift`.
    - `composite_operands`: `signature` orders a kept module's operands as its `forward` and `named_parameters()` do.
    - `method`: `auto`, or the way to simulate every quantum register, such as `dense`.

    Raises `BridgeError` for an unknown target or option. A call raises it if the program cannot be compiled.
    """
    resolve_target(target)
    options: dict[str, Any] = dict(passes=passes, optimize=optimize, allow_custom_calls=allow_custom_calls, **unknown)
    options |= {"dump_dir": dump_dir, "dynamic_shapes": dynamic_shapes, "keep_whole": keep_whole, "gradient": gradient}
    options |= {"composite_operands": composite_operands, "method": method}
    chosen = Options.of(options)
    if f is None:
        return functools.partial(compile, target=target, **options)
    if isinstance(f, torch.export.ExportedProgram):
        if not takes_dynamic_numbers(f):
            return export(f, **options).compile(target)
        f = f.module()
    require_callable(f)
    return (CompiledModule if isinstance(f, torch.nn.Module) else CompiledFunction)(f, target, chosen)


def explain(compiled: CompiledFunction | CompiledModule) -> str:
    """Say why each compile of `compiled` happened: one line for each, with the name of what had changed.

    Raises `BridgeError` unless `compiled` is a function or a module that `bridge.compile` returned.
    """
    function = compiled._compiled if isinstance(compiled, CompiledModule) else compiled
    if not isinstance(function, CompiledFunction):
        raise BridgeError(f"a {type(compiled).__name__} never compiles again", fix="pass what bridge.compile returned")
    return str(function._specializer.log)
