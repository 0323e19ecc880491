"""Libraries of kernels that XLA calls directly, as FFI handlers."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch_mlir import ir

from bridge.adapters import xla_ffi
from bridge.adapters.jax import register_handler
from bridge.errors import BridgeError
from bridge.kernels.control import allocate, call_address, otherwise, variable, when
from bridge.kernels.native_module import NativeModule
from bridge.kernels.values import Pointer, Value

_libraries: dict[str, Library] = {}


def _field(structure: Pointer, field: Any, dtype: torch.dtype = torch.int64) -> Pointer:
    return (structure.view(torch.int8) + field.offset).view(dtype)


def _follow(structure: Pointer, field: Any, dtype: torch.dtype = torch.int64) -> Pointer:
    return Pointer.at(_field(structure, field)[0], dtype)


class Frame:
    """What a kernel of a `Library` gets: the buffers of its custom call. A position may be a run-time value."""

    def __init__(self, address: Pointer) -> None:
        self.address, self._error = address, variable(0)

    def _buffer(self, group: Any, position: Value | int) -> Pointer:
        return Pointer.at(_follow(_field(self.address, group), xla_ffi.Buffers.buffers)[position], torch.int64)

    def operand(self, position: Value | int, dtype: torch.dtype) -> Pointer:
        """The elements of an operand, in row-major order. Nothing checks `dtype`."""
        return _follow(self._buffer(xla_ffi.CallFrame.operands, position), xla_ffi.Buffer.data, dtype)

    def result(self, position: Value | int, dtype: torch.dtype) -> Pointer:
        """The elements of a result. They are uninitialised unless it takes over the memory of an operand."""
        return _follow(self._buffer(xla_ffi.CallFrame.results, position), xla_ffi.Buffer.data, dtype)

    def operand_shape(self, position: Value | int) -> Pointer:
        """The sizes of an operand, as int64."""
        return _follow(self._buffer(xla_ffi.CallFrame.operands, position), xla_ffi.Buffer.dims)

    def result_shape(self, position: Value | int) -> Pointer:
        """The sizes of a result, as int64."""
        return _follow(self._buffer(xla_ffi.CallFrame.results, position), xla_ffi.Buffer.dims)


def abort_run(frame: Frame, message: Pointer) -> None:
    """Make the kernel fail when it returns. XLA then runs no more ops, and raises with this C string."""
    size = ctypes.sizeof(xla_ffi.ErrorArguments)
    arguments = allocate(size // 8, torch.int64)
    fields: list[Value | int] = [size, 0, message.address, xla_ffi.CANCELLED]
    for slot, value in enumerate(fields):
        arguments[slot] = value
    create = _field(_follow(frame.address, xla_ffi.CallFrame.api), xla_ffi.Api.create_error)[0]
    frame._error.set(call_address(create, torch.int64, arguments))


def handle_call(kernel: Callable[[Frame], None], frame: Pointer) -> Pointer:
    """The body of an FFI handler that runs `kernel`. It returns XLA's error, or null."""
    call = Frame(frame)
    extension = _follow(frame, xla_ffi.CallFrame.extension_start)
    asks_version = variable(False)
    with when(extension.address != 0):
        asks_version.set(_field(extension, xla_ffi.Extension.type, torch.int32)[0] == xla_ffi.METADATA_EXTENSION)
    with when(asks_version):
        metadata = _follow(extension, xla_ffi.Extension.metadata)
        fields = (xla_ffi.Metadata.major_version, xla_ffi.Metadata.minor_version, xla_ffi.Metadata.traits)
        for field, number in zip(fields, (*xla_ffi.VERSION, 0), strict=True):
            _field(metadata, field, torch.int32)[0] = number
    with otherwise():
        kernel(call)
    return Pointer.at(call._error, torch.int64)


class Library:
    """Kernels that are generated and compiled together, when a program first needs one.

    Each kernel is a function of a `Frame`. `target(kernel)` is the name to give `hlo.custom_call`.

    The disk cache finds the machine code by the generated MLIR. Giving `sources` spares later processes from generating
    it: that promises that the code depends only on `name`, `repr(parameters)` and the source files of those modules and
    packages. Raises `BridgeError` if a library has this name already.
    """

    def __init__(
        self,
        name: str,
        kernels: Mapping[str, Callable[[Frame], None]],
        *,
        sources: Sequence[str] = (),
        parameters: object = None,
    ) -> None:
        if name in _libraries:
            raise BridgeError(f"a kernel library named {name} exists already", fix="create each library once")
        handlers = {kernel: functools.partial(handle_call, body) for kernel, body in kernels.items()}
        self.name, self._code = name, NativeModule(name, handlers, sources=sources, parameters=parameters)
        self._is_loaded = False
        _libraries[name] = self

    def target(self, kernel: str) -> str:
        """The name by which `hlo.custom_call` calls this one of the kernels."""
        return f"{self.name}.{kernel}"

    def generate(self) -> ir.Module:
        """The kernels' MLIR. Raises `BridgeError` if it is not valid."""
        return self._code.generate()

    def load(self) -> None:
        """Compile the kernels and tell XLA of them, once."""
        if not self._is_loaded:
            for kernel, address in self._code.addresses.items():
                register_handler(self.target(kernel), address)
            self._is_loaded = True


def library_for(target: str) -> Library | None:
    """The library that has the kernel for a custom call's target; None if there is none."""
    return _libraries.get(target.rpartition(".")[0])
