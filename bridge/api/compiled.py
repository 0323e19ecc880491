"""`bridge.compile`: a callable that compiles again for each new signature."""

from __future__ import annotations

import copy
import dataclasses
import functools
import types
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple, overload

import torch
from torch import get_default_dtype
from torch.compiler import is_dynamo_compiling

from bridge.adapters.torch import count_dispatch_modes, is_plain, is_tracing, likeness, share_module_state
from bridge.api.exported import Exported
from bridge.api.gradients import refuse_transforms
from bridge.api.options import Options, is_native
from bridge.api.program import MAX_PROGRAMS, DynamicProgram, Program
from bridge.api.sources import export, export_checked, require_callable
from bridge.backends.placement import capturing_on_host, for_capture
from bridge.capture.adopt import require_dense_cpu
from bridge.capture.context import is_capturing
from bridge.capture.convention import Template, signature_of
from bridge.capture.dynamic_shapes.size_rules import AssumptionError
from bridge.capture.dynamic_shapes.specs import DynamicSizes, takes_dynamic_numbers
from bridge.capture.exporting import capture
from bridge.capture.guards.environment import Environment
from bridge.errors import BridgeError
from bridge.ir.context import compiler_lock, mlir_context


@dataclasses.dataclass
class _Entry:
    program: Program
    weight_types: list[tuple[torch.Size, torch.dtype]]
    depends_on_strides: bool


class _Repeat(NamedTuple):
    """What it takes to make the latest call again on other values."""

    arity: int
    weights: tuple[torch.Tensor, ...]
    are_alike: Callable[..., bool]
    is_current: Callable[[], bool]
    default_dtype: torch.dtype
    run: Callable[[Sequence[torch.Tensor]], Any]


def _types(tensors: Sequence[torch.Tensor]) -> list[tuple[torch.Size, torch.dtype]]:
    return [(tensor.shape, tensor.dtype) for tensor in tensors]


class CompiledFunction:
    """Calls like the function that it wraps."""

    def __init__(self, function: Callable[..., Any], target: str, options: Options) -> None:
        if isinstance(function, torch.nn.Module):
            self.__wrapped__ = function
        else:
            functools.update_wrapper(self, function, updated=())
        self._target, self._options = target, options
        self._by_environment: dict[Hashable, dict[Hashable, _Entry]] = {}
        self._current: tuple[Environment, dict[Hashable, _Entry]] | None = None
        self._latest: Program | None = None
        self._repeat: _Repeat | None = None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            return self.__wrapped__(*args, **kwargs)
        if self._repeat and not kwargs and not count_dispatch_modes():
            arity, weights, are_alike, is_current, default_dtype, run = self._repeat
            tensors = args + weights
            if len(args) == arity and are_alike(*tensors) and get_default_dtype() is default_dtype and is_current():
                return run(tensors)
        if is_capturing() or is_tracing():
            return self.__wrapped__(*args, **kwargs)  # It becomes part of the program around it.
        return self._look_up_and_run(args, kwargs)

    def _look_up_and_run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not kwargs and all(isinstance(arg, torch.Tensor) for arg in args):
            tensors, structure = list(args), None
        else:
            tensors, template = Template.split((args, kwargs))
            structure = template.key()
        key = (structure, get_default_dtype(), torch.is_autocast_enabled("cpu"), *_types(tensors))
        current = self._current
        if current is None or not current[0].is_current():
            current = self._refresh()
        entry = current[1].get(key)
        if entry and entry.depends_on_strides and (strides := _odd_strides(tensors)):
            entry = current[1].get((key, strides))
        weights = _weights(entry.program, current[0]) if entry else []
        if entry is None or _types(weights) != entry.weight_types:
            entry, weights = self._compile(key, tensors, args, kwargs)
            current = self._current or current
        is_repeated, given = self._latest is entry.program, tensors + weights
        self._latest, self._repeat = entry.program, None
        result = entry.program.run(given)
        if is_repeated and structure is None and given and all(map(is_plain, given)):
            run, is_current = entry.program.runner(given), current[0].is_current
            self._repeat = _Repeat(len(args), tuple(weights), likeness(given), is_current, get_default_dtype(), run)
        return result

    def _refresh(self) -> tuple[Environment, dict[Hashable, _Entry]]:
        # Under the lock, since a capture on another thread swaps fake tensors into the modules.
        with compiler_lock:
            environment = Environment(self.__wrapped__)
            entries = self._by_environment.setdefault(environment.key, {})
            _trim(self._by_environment)
            self._current = environment, entries
            return self._current

    def _compile(
        self, key: tuple[Any, ...], tensors: list[torch.Tensor], args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> tuple[_Entry, list[torch.Tensor]]:
        refuse_transforms()
        with mlir_context():
            environment, entries = self._refresh()
            for position, tensor in enumerate(tensors):
                require_dense_cpu(f"input {position}", for_capture(tensor))

            def entry_for(key: Hashable, **how: Any) -> _Entry:
                entry = entries.pop(key, None)
                if entry is None or _types(_weights(entry.program, environment)) != entry.weight_types:
                    with capturing_on_host(environment.tensors.values(), tensors):
                        captured = capture(self.__wrapped__, args, kwargs, environment, **how)
                    program = export_checked(captured, self._options, self._target).compile(self._target)
                    entry = _Entry(program, _types(list(captured.weights.values())), captured.depends_on_strides)
                entries[key] = entry
                return entry

            if (shapes := self._options.dynamic_shapes) is not None:
                pattern = DynamicSizes(shapes, signature_of(self.__wrapped__), args, kwargs).pattern()
                shared = entry_for(("dynamic", *key[:3], pattern), dynamic_shapes=shapes)
                if _serves(shared.program, tensors + _weights(shared.program, environment)):
                    entries[key] = shared
            entry = entry_for(key)
            if entry.depends_on_strides and (strides := _odd_strides(tensors)):
                entry = entry_for((key, strides), keep_strides=True)
            _trim(entries)
            # What the function itself changed while being captured is no reason to capture it again.
            after = Environment(self.__wrapped__)
            self._by_environment[after.key] = entries
            self._current = after, entries
            return entry, _weights(entry.program, environment)

    @property
    def latest(self) -> Program:
        """The program that ran the latest call."""
        if self._latest is None:
            raise BridgeError("the program has not been called yet", fix="call it first, or use bridge.export")
        return self._latest

    def mlir(self, stage: str = "hybrid", *, locations: bool = False, elide: int | None = None) -> str:
        """The IR of the latest call."""
        return self.latest.mlir(stage, locations=locations, elide=elide)

    @property
    def callbacks(self) -> list[str]:
        """The ops of the latest call that run by a call back to PyTorch."""
        return self.latest.callbacks

    @property
    def backward(self) -> Exported:
        """The backward program of the latest call."""
        return self.latest.backward

    def __set_name__(self, owner: type, name: str) -> None:
        self._attribute = name

    def __get__(self, instance: object, owner: type | None = None) -> CompiledFunction:
        """As a method, it is compiled for each instance."""
        if instance is None:
            return self
        bound = CompiledFunction(types.MethodType(self.__wrapped__, instance), self._target, self._options)
        return vars(instance).setdefault(self._attribute, bound)

    def __deepcopy__(self, memo: dict[int, Any]) -> CompiledFunction:
        return CompiledFunction(copy.deepcopy(self.__wrapped__, memo), self._target, self._options)


def _weights(program: Program, environment: Environment) -> list[torch.Tensor]:
    return [environment.tensors.get(name, tensor) for name, tensor in program.exported.weights.items()]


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


def _odd_strides(tensors: Sequence[torch.Tensor]) -> tuple[Any, ...]:
    """Nothing for contiguous tensors. Whether `reshape` copies, and so what a change reaches, depends on strides."""
    is_plain = all(tensor.layout is not torch.strided or tensor.is_contiguous() for tensor in tensors)
    return () if is_plain else tuple(tensor.stride() for tensor in tensors)


def _trim(cache: dict[Hashable, Any]) -> None:
    while len(cache) > MAX_PROGRAMS:
        del cache[next(iter(cache))]


class CompiledModule(torch.nn.Module):
    """Shares the original's parameters, buffers, attributes and `state_dict` keys."""

    __wrapped__: torch.nn.Module
    _compiled: CompiledFunction
    # While one thread captures, FX replaces `Module.__call__` for all threads.
    __call__ = torch.nn.Module.__call__

    def __init__(self, module: torch.nn.Module, target: str, options: Options) -> None:
        super().__init__()
        share_module_state(module, self)
        del vars(self)["training"]
        vars(self).update(__wrapped__=module, _compiled=CompiledFunction(module, target, options))

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self._compiled(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name in ("latest", "mlir", "callbacks", "backward"):
            return getattr(self._compiled, name)
        if "__wrapped__" not in vars(self):
            raise AttributeError(name)
        return getattr(self.__wrapped__, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.__wrapped__, name, value)

    def train(self, mode: bool = True) -> CompiledModule:
        self.__wrapped__.train(mode)
        return self

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self.__wrapped__.state_dict(*args, **kwargs)

    def load_state_dict(self, *args: Any, **kwargs: Any) -> Any:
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
def compile(f: Any = None, *, target: Any = "cpu", **options: Any) -> Any:
    """Compile a function, a module or an `ExportedProgram`. Also a decorator, with or without options."""
    is_native(target)
    chosen = Options.of(options)
    if f is None:
        return functools.partial(compile, target=target, **options)
    if isinstance(f, torch.export.ExportedProgram):
        if not takes_dynamic_numbers(f):
            return export(f, **options).compile(target)
        f = f.module()
    require_callable(f)
    return (CompiledModule if isinstance(f, torch.nn.Module) else CompiledFunction)(f, target, chosen)
