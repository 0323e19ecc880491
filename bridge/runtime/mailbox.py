"""Passing small tensors by their addresses, since wrapping one for XLA takes longer than copying it.

XLA gets one lasting buffer, the mailbox, that holds the addresses. A kernel copies the small arguments in at the start
of the program, and another copies the small results out at its end.
"""

from __future__ import annotations

import ctypes
import functools
import math
import operator
import struct
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch_mlir import ir
from torch_mlir.dialects import func

from bridge import hlo
from bridge import kernels as k
from bridge.adapters.jax import (
    XlaError,
    XlaProgram,
    buffer_maker,
    capsule_maker,
    collect_garbage,
    data_pointer,
    inherited_clients,
)
from bridge.adapters.torch import empty_on_cpu, from_dlpack, is_plain
from bridge.errors import BridgeError, summary
from bridge.ir.dtypes import numpy_dtype, to_numpy
from bridge.ir.walk import main_function, walk
from bridge.kernels.threads import thread_count
from bridge.lowering.callbacks import called_back
from bridge.ops.verifier import tensor_of
from bridge.runtime.callbacks import activity, take_exception
from bridge.runtime.compiler import compile_module
from bridge.runtime.executable import Executable, Signature, plain_copy
from bridge.runtime.interrupts import Interrupter
from bridge.runtime.patches import return_patches
from bridge.runtime.polling import add_polls
from bridge.runtime.tables import hoist_tables

MAX_MAILED_BYTES = 16 << 10
_FIRST_COPIED = 2  # The kernels' operands are the mailbox, a table, and then what they copy.
_abandoned: list[object] = []


def _copy(frame: k.Frame, *, inward: bool) -> None:
    """The table has the first place in the mailbox, and then each tensor's size. The last place says "not done"."""
    mailbox, table = frame.operand(0, torch.int64), frame.operand(1, torch.int64)
    with k.loop(frame.operand_shape(1)[1] - 1) as j, k.when(table[1 + j] > 0):
        outside = k.Pointer.at(mailbox[table[0] + j], torch.int8)
        inside = frame.result(j, torch.int8) if inward else frame.operand(_FIRST_COPIED + j, torch.int8)
        k.call_c("memmove", torch.int64, *((inside, outside) if inward else (outside, inside)), table[1 + j])
    if not inward:
        frame.result(0, torch.int8)[0] = 0
        mailbox[frame.operand_shape(0)[0] - 1] = 0


_LIBRARY = k.Library(
    "bridge_mailbox",
    {"take": functools.partial(_copy, inward=True), "give": functools.partial(_copy, inward=False)},
    sources=[__name__],
)


def _spec(kind: ir.Type) -> hlo.Spec:
    shape, dtype = tensor_of(kind)
    if None in shape:
        raise BridgeError(f"XLA needs fixed sizes, but main has {kind}", fix="export the program with fixed sizes")
    return hlo.Spec(tuple(shape), dtype)  # type: ignore[arg-type]


def _bytes(spec: hlo.Spec) -> int:
    return math.prod(spec.shape) * spec.dtype.itemsize


def _table(first: int, specs: Sequence[hlo.Spec]) -> hlo.Tensor:
    """It is a matrix, since XLA would compile a loop to compute a vector of two numbers."""
    return hlo.constant([[first, *map(_bytes, specs)]])


def _by_size(specs: Sequence[hlo.Spec]) -> tuple[list[int], list[int]]:
    small = [position for position, spec in enumerate(specs) if _bytes(spec) <= MAX_MAILED_BYTES]
    return small, sorted(set(range(len(specs))) - set(small))


def _allocator(spec: hlo.Spec) -> Callable[[], torch.Tensor]:
    strides = torch.empty(spec.shape, device="meta").stride()  # type: ignore[arg-type]
    return functools.partial(empty_on_cpu, tuple(spec.shape), strides, spec.dtype)


def _has_side_effects(module: ir.Operation) -> bool:
    return any("has_side_effect" in op.attributes for op in walk(module) if op.name == "stablehlo.custom_call")


class CpuExecutable(Executable):
    """A lowered module with fixed sizes, compiled by XLA for the CPU."""

    def __init__(self, module: ir.Operation) -> None:
        super().__init__(Signature.of(module))
        self.callbacks = called_back(module)
        module = module.clone(ip=False).operation
        self.patches = return_patches(module)
        kind = main_function(module).attributes["function_type"].value
        self._arguments, self._results = [_spec(t) for t in kind.inputs], [_spec(t) for t in kind.results]
        self._small_inputs, self._large_inputs = _by_size(self._arguments)
        self._small_results, self._large_results = _by_size(self._results)
        self._places = len(self._small_inputs) + len(self._small_results) + 1
        self._is_repeatable, self._is_polled = not _has_side_effects(module), add_polls(module)
        self._tables = hoist_tables(module)
        self._wrap(module)
        self._allocators = [_allocator(self._results[j]) for j in self._small_results]
        self._address = struct.Struct(f"{self._places}Q").pack_into
        self._load(compile_module(module, is_shared=bool(self._tables)))
        self.bytes_needed = self.program.bytes_needed()
        """For results and intermediate values, by XLA's own account."""

    def _load(self, program: XlaProgram) -> None:
        """Set up all that belongs to this process's XLA client."""
        self.program, self._forks = program, len(inherited_clients)
        self._interrupter = Interrupter(is_repeatable=self._is_repeatable) if self._is_polled else None
        self._lenders = [
            (j, buffer_maker(self._arguments[j].shape, numpy_dtype(self._arguments[j].dtype)))  # type: ignore[arg-type]
            for j in self._large_inputs
        ]
        large = [(self._results[j].shape, numpy_dtype(self._results[j].dtype)) for j in self._large_results]
        self._as_capsules = capsule_maker([*large, ((), np.int8)])  # type: ignore[list-item]
        self._table_buffers = [buffer_maker(x.shape, x.dtype)(x).block_until_ready() for x in self._tables]
        self._idle: list[tuple[Any, Any]] = []

    def _wrap(self, module: ir.Operation) -> None:
        """Give `module` a new `main`, which takes the mailbox, any flags for polls and tables, and large inputs."""
        inner, symbols = main_function(module), ir.SymbolTable(module)
        name = "program"
        while name in symbols:
            name += "_"
        inner.attributes["sym_name"], inner.attributes["sym_visibility"] = map(ir.StringAttr.get, (name, "private"))
        own_types = list(inner.attributes["function_type"].value.inputs)[len(self._arguments) :]
        inputs = [
            hlo.tensor_type([self._places], torch.int64),
            *own_types,
            *(self._arguments[j].type for j in self._large_inputs),
        ]
        outputs = [*(self._results[j].type for j in self._large_results), hlo.tensor_type((), torch.int8)]
        with ir.InsertionPoint(module.regions[0].blocks[0]):
            block = func.FuncOp("main", (inputs, outputs)).add_entry_block()
        with ir.InsertionPoint(block):
            mailbox, *lent = map(hlo.Tensor, block.arguments)
            values = dict(
                zip(
                    [*range(len(self._arguments), len(self._arguments) + len(own_types)), *self._large_inputs],
                    lent,
                    strict=True,
                )
            )
            if specs := [self._arguments[j] for j in self._small_inputs]:
                table = _table(0, specs)
                taken = hlo.custom_call(_LIBRARY.target("take"), [spec.type for spec in specs], [mailbox, table])
                values.update(zip(self._small_inputs, taken, strict=True))
            call = func.CallOp([spec.type for spec in self._results], name, [values[j].value for j in sorted(values)])
            results = hlo.results_of(call.operation)
            table = _table(len(self._small_inputs), [self._results[j] for j in self._small_results])
            operands = [mailbox, table, *(results[j] for j in self._small_results)]
            done = hlo.custom_call(_LIBRARY.target("give"), outputs[-1:], operands)
            func.ReturnOp([result.value for result in (*(results[j] for j in self._large_results), *done)])

    def _new_mailbox(self) -> tuple[Any, Any]:
        buffer = buffer_maker([self._places], np.int64)(np.zeros(self._places, np.int64)).block_until_ready()
        return buffer, (ctypes.c_int64 * self._places).from_address(data_pointer(buffer))

    def accept(self, tensors: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
        return [x if is_plain(x) else plain_copy(x) for x in super().accept(tensors)]

    def execute(self, inputs: Sequence[torch.Tensor], seed: torch.Tensor | None) -> list[torch.Tensor]:
        if activity.inside_callback:
            raise BridgeError("a called-back kernel runs a compiled program", fix="call the uncompiled function there")
        thread_count.memory.value = torch.get_num_threads()
        if inherited_clients:
            thread_count.memory.value = 1  # OpenMP's threads did not survive the fork either.
            if self._forks != len(inherited_clients):
                _abandoned.append(dict(vars(self)))
                self._load(XlaProgram(b"", compiled=self.program.serialize()))
        try:
            return self._interrupter.run(self._run, inputs) if self._interrupter else self._run(inputs)
        except XlaError as error:
            failure = take_exception(error) or BridgeError(f"XLA failed while running the program: {summary(error)}")
        raise failure

    def _run(self, inputs: Sequence[torch.Tensor], *flags: Any) -> list[torch.Tensor]:
        try:
            buffer, places = mailbox = self._idle.pop()
        except IndexError:
            buffer, places = mailbox = self._new_mailbox()
        results, buffers, copied = (
            list(map(operator.call, self._allocators)),
            [buffer, *flags, *self._table_buffers],
            inputs,
        )
        if self._lenders:
            buffers += [lend(to_numpy(inputs[j])) for j, lend in self._lenders]
            copied = [inputs[j] for j in self._small_inputs]
        self._address(places, 0, *map(torch.Tensor.data_ptr, (*copied, *results)), 1)
        try:
            running = self.program.start(buffers)
            # XLA runs on the calling thread unless it must wait for an argument.
            if self._lenders or self._large_results or places[-1]:
                for position, capsule in zip(self._large_results, self._as_capsules(running), strict=False):
                    results.insert(position, from_dlpack(capsule))
        except BaseException as error:
            if self._lenders and not isinstance(error, XlaError):
                _abandoned.append((mailbox, copied, results))  # The program may still be using them.
            raise
        self._idle.append(mailbox)
        collect_garbage()
        return results
