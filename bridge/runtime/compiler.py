"""Compiling a lowered module for the CPU with XLA, through the disk cache."""

from __future__ import annotations

import math
import os
import time
from collections.abc import Hashable, Sequence

import cachetools
from torch_mlir import ir

from bridge.adapters.jax import (
    READ_BEFORE_WRITING,
    SAVE_MEMORY,
    UNSPLIT,
    Setting,
    XlaError,
    XlaProgram,
    inherited_clients,
)
from bridge.errors import BridgeError, summary
from bridge.ir.dtypes import torch_dtype
from bridge.ir.passes import run_passes
from bridge.ir.walk import walk
from bridge.kernels import Library, library_for
from bridge.lowering import signature
from bridge.lowering.callbacks import is_callback
from bridge.lowering.native.contraction import CONTRACTIONS
from bridge.runtime.callbacks import enable_callbacks
from bridge.runtime.executable import portable_artifact
from bridge.runtime.memory import release_free_memory, require_memory
from bridge.support.disk_cache import Entry, capacity
from bridge.support.timing import stage

_MAX_CACHED_BYTES = 64 << 20  # A larger program has its weights inline.
_MIN_CACHED_SECONDS = 0.05
_MAX_UNSPLIT = 1 << 19
_shared: cachetools.LRUCache[Hashable, XlaProgram] = cachetools.LRUCache(32)
"""The latest programs that take tables, and so are likely to be asked for again."""


def libraries_of(module: ir.Operation) -> list[Library]:
    """The kernel libraries that a lowered module calls."""
    calls = (op for op in walk(module) if op.name == "stablehlo.custom_call")
    return list(dict.fromkeys(filter(None, (library_for(op.attributes["call_target_name"].value) for op in calls))))


@stage("XLA")
def _cached_program(artifact: bytes, settings: Sequence[Setting]) -> XlaProgram:
    entry, start = Entry(artifact, str(settings), os.environ.get("XLA_FLAGS", "")), time.perf_counter()
    compiled = entry.read()
    program = XlaProgram(artifact, settings=settings, compiled=compiled)
    is_worth_keeping = (
        len(artifact) < min(_MAX_CACHED_BYTES, capacity()) and time.perf_counter() - start > _MIN_CACHED_SECONDS
    )
    if compiled is None and is_worth_keeping:
        entry.write(program.serialize())
    return program


def _reads_and_updates_in_loop(op: ir.Operation) -> bool:
    """Whether `op` updates, in a loop, a tensor that is also read. By default XLA would copy it on each trip."""
    if op.name not in ("stablehlo.dynamic_update_slice", "stablehlo.scatter") or len(list(op.operands[0].uses)) < 2:
        return False
    outer = op.parent
    while outer is not None and outer.name != "stablehlo.while":
        outer = outer.parent
    return outer is not None


def _is_mostly_products(ops: Sequence[ir.Operation]) -> bool:
    """Whether XLA's threads would gain less on the other ops than they cost the threads of our kernels."""
    calls = (op.attributes["call_target_name"].value for op in ops if op.name == "stablehlo.custom_call")
    sizes = (math.prod(getattr(result.type, "shape", ())) for op in ops for result in op.results)
    return any(target.startswith(CONTRACTIONS) for target in calls) and max(sizes) <= _MAX_UNSPLIT


def _without_lines(module: ir.Operation) -> bytes:
    """The module for XLA. Source lines mean nothing to it, and would only keep the caches from finding the program."""
    run_passes(module, ["strip-debuginfo"])
    if signature.CHECKS in module.attributes:
        del module.attributes[signature.CHECKS]
    return portable_artifact(module)


def compile_module(module: ir.Operation, *, is_shared: bool = False) -> XlaProgram:
    """Compile `module`, which it edits, and its kernels. If it `is_shared`, keep the result for others like it.

    Raises `BridgeError` if XLA refuses it, or it cannot fit in memory.
    """
    for library in libraries_of(module):
        library.load()
    ops = walk(module)
    for kind in {op.result.type for op in ops if op.name == "stablehlo.constant"}:  # XLA writes each out in full.
        require_memory(
            math.prod(kind.shape) * torch_dtype(kind.element_type).itemsize, f"a constant {kind}", "broadcast it"
        )
    if any(map(is_callback, ops)):
        enable_callbacks()
    # XLA transposes each convolution's kernel, and its usual schedule holds all those copies at once.
    convolves = any(op.name == "stablehlo.convolution" for op in ops)
    # With that setting, XLA may give two results of a branch one buffer.
    has_branches = any(op.name in ("stablehlo.if", "stablehlo.case") for op in ops)
    saves_copies = not has_branches and any(map(_reads_and_updates_in_loop, ops))
    settings = [SAVE_MEMORY] * convolves + [READ_BEFORE_WRITING] * saves_copies + [UNSPLIT] * _is_mostly_products(ops)
    try:
        key = (artifact := _without_lines(module)), len(inherited_clients)
        program = _shared.get(key) or _cached_program(artifact, settings)
    except (XlaError, ValueError) as error:
        raise BridgeError(f"XLA cannot compile the program: {summary(error)}") from None
    if is_shared and not inherited_clients:  # A forked child must not free its parent's programs.
        _shared[key] = program
    if convolves:
        release_free_memory()
    require_memory(program.bytes_needed(), "the program", "use smaller tensors")
    return program
