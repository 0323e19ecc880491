"""A lowered module, compiled by XLA and callable on flat tensors."""

from __future__ import annotations

import dataclasses
import io
import os
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch_mlir import ir

from bridge.adapters.jax import READ_BEFORE_WRITING, SAVE_MEMORY, Setting, XlaError, XlaProgram, stablehlo_version
from bridge.adapters.mlir import stablehlo
from bridge.adapters.torch import is_plain, likeness, storage_key
from bridge.capture.adopt import require_dense_cpu
from bridge.errors import BridgeError, SourceLine, summary
from bridge.ir.dtypes import describe, to_numpy
from bridge.ir.walk import main_function, walk
from bridge.kernels import Library, library_for
from bridge.kernels.threads import thread_count
from bridge.lowering import signature
from bridge.lowering.callbacks import is_callback
from bridge.ops.effects import failure, new_seed
from bridge.ops.verifier import tensor_of
from bridge.runtime.callbacks import RAISED, activity, enable_callbacks, take_exception
from bridge.runtime.mailbox import MailedProgram
from bridge.runtime.memory import release_free_memory, require_memory
from bridge.support.disk_cache import Entry
from bridge.support.timing import stage

_LARGEST_CACHED = 64 << 20  # Bytes. A larger program has its weights inline.
_QUICKEST_CACHED = 0.05  # Seconds.


@dataclasses.dataclass(frozen=True)
class Parameter:
    """An argument of `main` that the caller gives."""

    name: str
    shape: tuple[int | None, ...]
    dtype: torch.dtype
    is_weight: bool
    layout: tuple[int, ...] = ()

    def fits(self, shape: Sequence[int]) -> bool:
        return len(shape) == len(self.shape) and all(own in (None, n) for own, n in zip(self.shape, shape, strict=True))

    def check(self, tensor: Any) -> None:
        require_dense_cpu(self.name, tensor)
        self.check_type(tensor)

    def check_type(self, tensor: torch.Tensor) -> None:
        if tensor.dtype is not self.dtype or (tensor.shape != self.shape and not self.fits(tensor.shape)):
            wanted = describe(self.shape, self.dtype)
            raise BridgeError(
                f"{self.name} is {describe(tensor.shape, tensor.dtype)}, but the program takes {wanted}",
                fix=f"pass {wanted}, or export the program again for this input",
            )
        if self.layout and not tensor.permute(self.layout).is_contiguous():
            wanted = f"its dimensions in memory in the order {list(self.layout)}, without gaps"
            raise BridgeError(
                f"{self.name} has the strides {tensor.stride()}, but the program depends on strides and needs {wanted}",
                fix="pass it so, as .contiguous() does for the usual order, or use bridge.compile",
            )


def parameters_of(module: ir.Operation) -> list[Parameter]:
    main = main_function(module)
    found: list[Parameter] = []
    for argument, roles in zip(signature.body(main).arguments, signature.roles(main)[0], strict=True):
        if signature.SEED not in roles:
            named = argument.location
            name = named.name_str if isinstance(named, ir.NameLoc) else f"arg{len(found)}"
            shape, dtype = tensor_of(argument.type)
            layout = tuple(roles.get(signature.LAYOUT, ()))
            found.append(Parameter(name, tuple(shape), dtype, signature.WEIGHT in roles, layout))
    return found


def libraries_of(module: ir.Operation) -> list[Library]:
    """The kernel libraries that a lowered module calls."""
    calls = (op for op in walk(module) if op.name == "stablehlo.custom_call")
    return list(dict.fromkeys(filter(None, (library_for(op.attributes["call_target_name"].value) for op in calls))))


def _from_xla(artifact: bytes, settings: Sequence[Setting]) -> XlaProgram:
    entry, start = Entry(artifact, str(settings), os.environ.get("XLA_FLAGS", "")), time.perf_counter()
    compiled = entry.read()
    program = XlaProgram(artifact, settings=settings, compiled=compiled)
    if compiled is None and len(artifact) < _LARGEST_CACHED and time.perf_counter() - start > _QUICKEST_CACHED:
        entry.write(program.serialize())
    return program


@stage("XLA")
def portable_artifact(module: ir.Operation) -> bytes:
    """jaxlib has its own MLIR and an older StableHLO, so a module crosses in the portable form."""
    stream = io.BytesIO()
    module.write_bytecode(stream)
    version = stablehlo.get_smaller_version(stablehlo_version(), stablehlo.get_current_version())
    return stablehlo.serialize_portable_artifact_str(stream.getvalue(), version)


def _reads_and_updates_in_loop(op: ir.Operation) -> bool:
    """By default XLA would copy such a tensor whole on each trip, rather than order the read before the write."""
    if op.name not in ("stablehlo.dynamic_update_slice", "stablehlo.scatter") or len(list(op.operands[0].uses)) < 2:
        return False
    outer = op.parent
    while outer is not None and outer.name != "stablehlo.while":
        outer = outer.parent
    return outer is not None


def _compile(module: ir.Operation) -> XlaProgram:
    for library in libraries_of(module):
        library.load()
    ops = walk(module)
    if any(map(is_callback, ops)):
        enable_callbacks()
    # XLA transposes each convolution's kernel, and its usual schedule holds all those copies at once.
    convolves = any(op.name == "stablehlo.convolution" for op in ops)
    settings = [SAVE_MEMORY] * convolves + [READ_BEFORE_WRITING] * any(map(_reads_and_updates_in_loop, ops))
    try:
        program = _from_xla(portable_artifact(module), settings)
    except (XlaError, ValueError) as error:
        raise BridgeError(f"XLA cannot compile the program: {summary(error)}") from None
    if convolves:
        release_free_memory()
    require_memory(program.bytes_needed(), "the program", "use smaller tensors")
    return program


def refuse_aliases(parameters: Sequence[Parameter], tensors: Sequence[torch.Tensor], written: Sequence[int]) -> None:
    storages = [storage_key(tensor) for tensor in tensors]
    for position in written:
        if storages.count(storages[position]) > 1:
            cause = f"the program changes {parameters[position].name}, which shares memory with another input"
            raise BridgeError(cause, fix="pass a .clone() for one of them")


class Callee:
    """What `main` says of its arguments and results, and what a caller must do about it after the call."""

    def __init__(self, module: ir.Operation) -> None:
        arguments, results = signature.roles(main_function(module))
        self.parameters = parameters_of(module)
        self._has_seed = len(arguments) > len(self.parameters)
        self._has_status = bool(results) and signature.STATUS in results[-1]
        self.written = [roles[signature.WRITES].value for roles in results if signature.WRITES in roles]
        self._numbers = [position for position, roles in enumerate(results) if signature.NUMBER in roles]
        checks = module.attributes.get(signature.CHECKS, ())
        self._checks = [{entry.name: entry.attr.value for entry in check} for check in checks]

    def _finished(self, results: list[Any], tensors: Sequence[torch.Tensor]) -> list[Any]:
        if self._has_status:
            self._raise_on_failure(*results.pop().tolist())
        if self.written:
            with torch.no_grad():
                for position in reversed(self.written):
                    tensors[position].copy_(results.pop())
        for position in self._numbers:
            results[position] = results[position].item()
        return results

    def _raise_on_failure(self, number: int, value: int) -> None:
        if number == RAISED:
            raise take_exception(value)
        if number:
            check = self._checks[number - 1]
            where = SourceLine(check["file"], check["line"]) if "file" in check else None
            raise failure(check["message"], check["error"], value).at(where)


class Executable(Callee):
    """Takes a tensor for each of `parameters`, updates those that the program mutates, and returns its results."""

    def __init__(self, module: ir.Operation) -> None:
        super().__init__(module)
        self._program = MailedProgram(module, _compile)
        self.bytes_needed = self._program.program.bytes_needed()
        """For results and intermediate values, by XLA's own account."""
        self._is_simple = not (self._has_status or self.written or self._numbers)
        self._are_checked: Callable[..., bool] | None = None

    def __call__(self, tensors: Sequence[torch.Tensor], seed: torch.Tensor | None = None) -> list[Any]:
        if self._are_checked and len(tensors) == len(self.parameters) and self._are_checked(*tensors):
            return self.run_plain(tensors, seed)
        for parameter, tensor in zip(self.parameters, tensors, strict=True):
            parameter.check(tensor)
        if tensors and all(map(is_plain, tensors)):
            self._are_checked = likeness(tensors)
        return self.run_plain(tensors, seed, [x if is_plain(x) else _plain_copy(x) for x in tensors])

    def run_plain(
        self, tensors: Sequence[torch.Tensor], seed: torch.Tensor | None = None, copies: Sequence[torch.Tensor] = ()
    ) -> list[Any]:
        """For tensors that are known to fit the parameters. They, or else their `copies`, must be plain."""
        if activity.inside_callback:
            raise BridgeError("a called-back kernel runs a compiled program", fix="call the uncompiled function there")
        if self.written:
            refuse_aliases(self.parameters, tensors, self.written)
        inputs = copies or tensors
        if self._has_seed:
            inputs = (*inputs, _plain_copy(new_seed() if seed is None else seed))
        thread_count.value = torch.get_num_threads()
        try:
            results = self._program(inputs)
        except XlaError as error:
            raise BridgeError(f"XLA failed while running the program: {summary(error)}") from None
        return results if self._is_simple else self._finished(results, tensors)


def _plain_copy(tensor: torch.Tensor) -> torch.Tensor:
    """By way of NumPy, which refuses a tensor that has no memory of its own."""
    array = to_numpy(tensor)
    return (
        torch.from_numpy(array.view(np.int16)).view(tensor.dtype)
        if tensor.dtype is torch.bfloat16
        else torch.from_numpy(array)
    )
