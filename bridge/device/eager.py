"""Running one op on the device: compiled for its signature once, or else on the CPU, with a report."""

from __future__ import annotations

import collections
import dataclasses
import sys
from collections.abc import Callable, Hashable
from typing import Any

import cachetools
import torch

from bridge.adapters.torch import OpOverload, pytree, schema, storage_key
from bridge.adapters.torch_device import PRINTING_FILE
from bridge.api.exported import Exported
from bridge.api.options import Options
from bridge.backends.op_programs import capture_call
from bridge.backends.placement import is_on_device, on_device, on_host, registration
from bridge.capture.failures import explaining_failures
from bridge.device.memory import require_index, resize
from bridge.device.scalars import callable_from_python, with_numbers_as_tensors
from bridge.errors import BridgeError, FallbackWarning, warn
from bridge.graph.nodes import example, outputs
from bridge.graph.tracing import signature_key
from bridge.ir.context import mlir_context
from bridge.ops.definition import bind, unbind, written_arguments

aten = torch.ops.aten
MAX_SIGNATURES = 4096
_TAKE_CPU_INDICES = ("aten::index", "aten::index_put", "aten::index_put_", "aten::_index_put_impl_")


@dataclasses.dataclass
class Statistics:
    """Calls of each op since the device was registered, by where they ran, and the programs compiled for them."""

    on_backend: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)
    draws: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)
    fallbacks: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)
    compiles: int = 0


@dataclasses.dataclass(frozen=True)
class _Kernel:
    run: Callable[..., list[Any]]
    fill: Callable[[list[Any]], Any]
    strides: list[tuple[int, ...]]
    """Those that PyTorch gives each result. Whether a later `view` works depends on them."""

    def __call__(self, tensors: list[torch.Tensor]) -> Any:
        return self.fill(
            [_with_strides(y, strides) for y, strides in zip(self.run(tensors), self.strides, strict=True)]
        )


def _with_strides(tensor: torch.Tensor, strides: tuple[int, ...]) -> torch.Tensor:
    if tensor.stride() == strides or 0 in strides:
        return tensor
    return torch.empty_strided(tensor.shape, strides, dtype=tensor.dtype, device="cpu").copy_(tensor)


def _tensors(tree: Any) -> list[torch.Tensor]:
    return [leaf for leaf in pytree.tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def _is_printing() -> bool:
    """Formatting a tensor reads it, with a dozen ops that are no part of the user's program."""
    frame: Any = sys._getframe(2)
    for _ in range(4):
        if frame is None or frame.f_code.co_filename == PRINTING_FILE:
            return frame is not None
        frame = frame.f_back
    return False


def _is_draw(op: OpOverload) -> bool:
    return op.namespace == "aten" and any(argument.name == "generator" for argument in schema(op).arguments)


def _require_one_device(op: OpOverload, arguments: dict[str, Any]) -> None:
    for name, value in arguments.items():
        if isinstance(value, torch.device):
            require_index(value)
        if name == "indices" and schema(op).name in _TAKE_CPU_INDICES:
            continue
        for tensor in _tensors(value):
            if not is_on_device(tensor) and (tensor.ndim or not tensor.is_cpu or name in written_arguments(op)):
                cause = f"{op} gets tensors on both {registration.device} and {tensor.device}"
                raise BridgeError(cause, fix=f'move its argument {name} with .to("{registration.device}")')


def _apart(arguments: dict[str, Any], written: list[str]) -> dict[str, Any]:
    """A program cannot change memory that another of its inputs reads, as `x.add_(x)` would."""
    changed = {storage_key(tensor) for name in written for tensor in _tensors(arguments[name])}

    def copied(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.clone() if storage_key(tensor) in changed else tensor

    return {k: v if k in written else pytree.tree_map_only(torch.Tensor, copied, v) for k, v in arguments.items()}


class Dispatcher:
    def __init__(self, allow_fallback: bool) -> None:
        self.statistics = Statistics()
        self.allow_fallback = allow_fallback
        self._kernels: cachetools.Cache[Hashable, _Kernel | BridgeError] = cachetools.FIFOCache(MAX_SIGNATURES)

    def run(self, op: OpOverload, /, *args: Any, **kwargs: Any) -> Any:
        arguments, written = bind(op, args, kwargs), written_arguments(op)
        _require_one_device(op, arguments)
        host = callable_from_python(op, pytree.tree_map(on_host, arguments))
        if _is_printing():
            result = self._on_cpu(op, arguments, host)
        elif _is_draw(op):
            result = self._on_cpu(op, arguments, host)
            self.statistics.draws[str(op)] += 1
        else:
            result = self._on_backend(op, arguments, _apart(host, written) if written else host)
        # What an op returns of its own arguments must be those very tensors.
        declared: Any = schema(op).returns
        taken: Any = schema(op).arguments
        by_alias = {frozenset(a.alias_info.before_set): arguments[a.name] for a in taken if a.is_write}
        parts = [
            by_alias[frozenset(entry.alias_info.before_set)] if entry.is_write else pytree.tree_map(on_device, part)
            for entry, part in zip(declared, [result] if len(declared) == 1 else result or (), strict=True)
        ]
        return parts[0] if len(parts) == 1 else tuple(parts) or None

    def _on_cpu(self, op: OpOverload, arguments: dict[str, Any], host: dict[str, Any]) -> Any:
        # The kernel may resize an `out=` tensor, which must not move the memory under the device's storage.
        outs = [a.name for a in schema(op).arguments if a.is_out]
        host = host | {name: pytree.tree_map_only(torch.Tensor, torch.clone, host[name]) for name in outs}
        args, kwargs = unbind(op, host)
        result = op(*args, **kwargs)
        for name in outs:
            for target, value in zip(_tensors(arguments[name]), _tensors(host[name]), strict=True):
                on_host(resize(target, value.shape)).copy_(value)
        return result

    def _on_backend(self, op: OpOverload, arguments: dict[str, Any], host: dict[str, Any]) -> Any:
        function, args, kwargs = with_numbers_as_tensors(op, *unbind(op, host))
        key = function, signature_key(args, kwargs)
        if (kernel := self._kernels.get(key)) is None:
            with mlir_context():
                kernel = self._kernels[key] = self._compile(op, function, args, kwargs)
        if isinstance(kernel, BridgeError):
            return self._fall_back(op, arguments, host, kernel)
        self.statistics.on_backend[str(op)] += 1
        outs = [a.name for a in schema(op).arguments if a.is_out]
        if not outs:
            return kernel(_tensors((args, kwargs)))
        result, values = kernel(_tensors((args, kwargs)))
        for target, value in zip(_tensors([arguments[name] for name in outs]), values, strict=True):
            on_host(resize(target, value.shape)).copy_(value)
        return result

    def _compile(self, op: OpOverload, function: Any, args: Any, kwargs: Any) -> _Kernel | BridgeError:
        try:
            with explaining_failures():
                captured = capture_call(_returning_new_tensors(op, function), args, kwargs)
            program = Exported.of(captured, Options(), registration.target).compile(registration.target, quiet=True)
        except BridgeError as error:
            return error
        if program.callbacks:
            return BridgeError("it is a custom op with no lowering")
        if lacking := program.placement.get("cpu"):
            return BridgeError(f"the backend {registration.target} lacks {', '.join(lacking)}")
        self.statistics.compiles += 1
        fakes = example(outputs(captured.graph))[: len(outputs(captured.graph)) - len(captured.written)]
        return _Kernel(program.executable, captured.convention.results.fill, [tuple(y.stride()) for y in fakes])

    def _fall_back(self, op: OpOverload, arguments: dict[str, Any], host: dict[str, Any], why: BridgeError) -> Any:
        reason = " ".join(why.cause.split())
        if not self.allow_fallback:
            cause = f"{op} cannot run on {registration.device}: {reason}"
            raise BridgeError(cause, fix="run it on .cpu() tensors, or register the device with allow_fallback=True")
        result = self._on_cpu(op, arguments, host)  # First, since a mistake in the call is no fallback.
        self.statistics.fallbacks[str(op)] += 1
        if self.statistics.fallbacks[str(op)] == 1:
            message = f"{op} falls back to the CPU: {reason}"
            warn(message, FallbackWarning)
        return result


def _returning_new_tensors(op: OpOverload, function: Callable[..., Any]) -> Callable[..., Any]:
    """`function` with None for each argument that it returns. An `out=` op also gives the values for those."""
    declared, outs = schema(op).returns, [a.name for a in schema(op).arguments if a.is_out]

    def without_arguments(*args: Any, **kwargs: Any) -> Any:
        result = function(*args, **kwargs)
        if len(declared) == 1:
            return None if declared[0].is_write else result
        return tuple(None if entry.is_write else part for entry, part in zip(declared, result or (), strict=True))

    def into_fresh(*args: Any, **kwargs: Any) -> Any:
        twin = _without_out(op)
        values = _tensors(twin(*args, **{name: value for name, value in kwargs.items() if name not in outs}))
        for value, target in zip(values, _tensors([kwargs[name] for name in outs]), strict=True):
            if value.dtype is not target.dtype:
                raise BridgeError("its out= tensor has another dtype than its result")
        return (None if len(declared) == 1 else (None,) * len(declared)), values

    return into_fresh if outs else without_arguments


def _without_out(op: OpOverload) -> OpOverload:
    def parameters(overload: OpOverload, ignored: tuple[str, ...] = ()) -> list[tuple[str, str]]:
        return [(a.name, str(a.type)) for a in schema(overload).arguments if not a.is_out and a.name not in ignored]

    packet = op.overloadpacket
    for ignored in ((), ("dtype", "layout", "device", "pin_memory")):
        for twin in (getattr(packet, name) for name in packet.overloads()):
            if not schema(twin).is_mutable and parameters(twin, ignored) == parameters(op):
                return twin
    raise BridgeError("it exists only with out=")
