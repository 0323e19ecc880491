"""Libraries of kernels that XLA calls directly, as FFI handlers."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch_mlir import ir
from torch_mlir.execution_engine import ExecutionEngine
from torch_mlir.passmanager import PassManager

from bridge.adapters import xla_ffi
from bridge.adapters.jax import register_handler
from bridge.errors import BridgeError
from bridge.ir.context import diagnostic_error
from bridge.kernels.control import address_of, building, define, otherwise, variable, when
from bridge.kernels.lanes import vector_bytes
from bridge.kernels.threads import runtime_symbols
from bridge.kernels.values import Pointer, Value, constant, pointer_type
from bridge.support.disk_cache import Entry, source_digest
from bridge.support.timing import stage

_TO_LLVM = (
    "convert-scf-to-cf,convert-vector-to-llvm,convert-math-to-llvm,convert-math-to-libm,convert-to-llvm,"
    "reconcile-unrealized-casts"
)
_OPTIMIZATION = 2
_LANGUAGE_SOURCES = ("bridge.kernels", "bridge.adapters.xla_ffi", "bridge.ir.dtypes")
_libraries: dict[str, Library] = {}


def _field(structure: Pointer, field: Any, dtype: torch.dtype = torch.int64) -> Pointer:
    return (structure.view(torch.int8) + field.offset).view(dtype)


def _follow(structure: Pointer, field: Any, dtype: torch.dtype = torch.int64) -> Pointer:
    return Pointer.at(_field(structure, field)[0], dtype)


class Frame:
    """One custom call's buffers. Positions may be known only at run time."""

    def __init__(self, address: Pointer) -> None:
        self.address = address

    def _buffer(self, group: Any, position: Value | int) -> Pointer:
        return Pointer.at(_follow(_field(self.address, group), xla_ffi.Buffers.buffers)[position], torch.int64)

    def operand(self, position: Value | int, dtype: torch.dtype) -> Pointer:
        return _follow(self._buffer(xla_ffi.CallFrame.operands, position), xla_ffi.Buffer.data, dtype)

    def result(self, position: Value | int, dtype: torch.dtype) -> Pointer:
        return _follow(self._buffer(xla_ffi.CallFrame.results, position), xla_ffi.Buffer.data, dtype)

    def operand_shape(self, position: Value | int) -> Pointer:
        return _follow(self._buffer(xla_ffi.CallFrame.operands, position), xla_ffi.Buffer.dims)

    def result_shape(self, position: Value | int) -> Pointer:
        return _follow(self._buffer(xla_ffi.CallFrame.results, position), xla_ffi.Buffer.dims)


def _handler(kernel: Callable[[Frame], None], address: ir.Value) -> Pointer:
    frame = Pointer(address, torch.int64)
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
        kernel(Frame(frame))
    return Pointer.at(constant(0), torch.int64)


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
        self.name = name
        self._kernels, self._sources, self._parameters = kernels, sources, parameters
        self._engine: object = None
        _libraries[name] = self

    def target(self, kernel: str) -> str:
        return f"{self.name}.{kernel}"

    def generate(self) -> ir.Module:
        with ir.Location.unknown():
            module = ir.Module.create()
            module.operation.attributes["sym_name"] = ir.StringAttr.get(self.name)
            with building(module):
                for name, kernel in self._kernels.items():
                    define(f"handle_{name}", [pointer_type()], functools.partial(_handler, kernel), public=True)
                    # The engine hands out only wrappers with packed arguments, so one of those tells the address.
                    define(f"address_of_{name}", [], functools.partial(address_of, f"handle_{name}", 1, 1), public=True)
        try:
            module.operation.verify()
        except ir.MLIRError as error:
            raise diagnostic_error(error, f"the kernels of {self.name} are not valid") from None
        return module

    def _entry_by_source(self) -> Entry | None:
        digests = [source_digest(name) for name in (*_LANGUAGE_SOURCES, *self._sources)] if self._sources else [None]
        settings = self.name, list(self._kernels), self._parameters, vector_bytes(), list(runtime_symbols())
        return Entry(repr(settings), *filter(None, digests)) if all(digests) else None

    def _machine_code(self) -> tuple[object, Callable[[str], int]]:
        """From the cache by the generators' source, or else by the MLIR, or else from LLVM."""
        by_source = self._entry_by_source()
        if by_source and (code := by_source.read()):
            return _linked(code)
        module = self.generate()
        by_text = Entry(module.operation.get_asm(), _TO_LLVM, str(_OPTIMIZATION))
        code = by_text.read()
        loaded = _linked(code) if code else _compiled(module, f"address_of_{next(iter(self._kernels))}", by_text)
        if by_source and (code := by_text.read()):
            by_source.write(code)
        return loaded

    def load(self) -> None:
        """Compile the kernels and tell XLA of them, once."""
        if self._engine is not None:
            return
        with stage("native kernels"):
            engine, find = self._machine_code()
            for name in self._kernels:
                handler = ctypes.c_void_p()
                packed = (ctypes.c_void_p * 1)(ctypes.addressof(handler))
                ctypes.CFUNCTYPE(None, ctypes.c_void_p)(find(f"address_of_{name}"))(packed)
                register_handler(self.target(name), handler.value or 0)
        self._engine = engine


def _compiled(module: ir.Module, some_function: str, entry: Entry) -> tuple[object, Callable[[str], int]]:
    """What keeps the code alive, and a way to find a function's wrapper in it."""
    PassManager.parse(f"builtin.module({_TO_LLVM})").run(module.operation)
    engine = ExecutionEngine(module, opt_level=_OPTIMIZATION)
    for symbol, address in runtime_symbols().items():
        engine.raw_register_runtime(symbol, ctypes.c_void_p(address))
    engine.raw_lookup(some_function)  # The engine compiles on first use.
    with contextlib.suppress(OSError), tempfile.NamedTemporaryFile() as file:
        engine.dump_to_object_file(file.name)
        if code := Path(file.name).read_bytes():
            entry.write(code)
    return engine, engine.raw_lookup


def _linked(code: bytes) -> tuple[object, Callable[[str], int]]:
    """MLIR's engine writes object files but cannot load them."""
    from llvmlite import binding

    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    for symbol, address in runtime_symbols().items():
        binding.add_symbol(symbol, address)
    machine = binding.Target.from_default_triple().create_target_machine()
    engine = binding.create_mcjit_compiler(binding.parse_assembly(""), machine)
    engine.add_object_file(binding.ObjectFileRef.from_data(code))
    engine.finalize_object()
    return engine, lambda name: engine.get_function_address(f"_mlir_{name}")


def library_for(target: str) -> Library | None:
    """The library that has the kernel for a custom call's target."""
    return _libraries.get(target.rpartition(".")[0])
