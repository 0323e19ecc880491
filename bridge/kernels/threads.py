"""Splitting a kernel's loop over the threads of torch's own OpenMP runtime."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch_mlir import ir

from bridge.adapters.torch import linked_function
from bridge.errors import warn
from bridge.kernels.control import address_of, allocate, call_c, define_once, function, otherwise, when
from bridge.kernels.process import Global, eager_float_mode, float_mode, symbols
from bridge.kernels.values import Pointer, Value, as_value, constant, minimum, pointer_type

MAX_THREADS = 256
_OPENMP = ("GOMP_parallel", "omp_get_thread_num", "omp_get_num_threads")

thread_count = Global("thread_count", ctypes.c_int64(1))
"""How many threads the latest call may use. OpenMP's own setting is not shared between threads."""


@functools.cache
def has_openmp() -> bool:
    """Whether torch's OpenMP runtime has the GNU interface. If so, kernels are linked against it."""
    symbols.update((name, address) for name in _OPENMP if (address := linked_function(name)))
    if not (is_complete := symbols.keys() >= set(_OPENMP)):
        warn("this torch has no GNU OpenMP interface, so native kernels use one thread")
    return is_complete


def parallel(count: Value | int, body: Callable[..., None], *args: Any, worthwhile: Value | None = None) -> None:
    """Share `range(count)` out: each thread runs `body(thread, start, stop, *args)`.

    `body` may use no value of the caller's but `args`, which follow the rules of `function` and hold no vector.
    Unless `worthwhile`, the calling thread does it all, as thread 0.
    """
    work, total = function(body), as_value(count)
    if not has_openmp():
        work(0, 0, total, *args)
        return
    given = [as_value(arg) if isinstance(arg, Value) or type(arg) is int else arg for arg in (total, *args)]
    threads = minimum(minimum(thread_count.pointer()[0], MAX_THREADS), total)
    with when((threads > 1) & (constant(True) if worthwhile is None else worthwhile)):
        packed = allocate(len(given) + 1, torch.int64)
        for slot, arg in enumerate(given):
            if isinstance(arg, Pointer):
                packed[slot] = arg.address
            elif isinstance(arg, Value):
                (packed + slot).view(arg.dtype)[0] = arg

        def team_member(address: ir.Value) -> None:
            slots = Pointer(address, torch.int64)
            size, *rest = (_unpacked(arg, slots + slot) for slot, arg in enumerate(given))
            me, team = (call_c(name, torch.int32).to(torch.int64) for name in _OPENMP[1:])
            with float_mode(Pointer.at(slots[len(given)], torch.int64)):
                work(me, size * me // team, size * (me + 1) // team, *rest)

        name, _ = define_once(object(), f"{body.__name__}_thread", [pointer_type()], team_member)
        # A thread that OpenMP starts here inherits the mode, and would keep XLA's for all later work of eager's.
        with float_mode(eager_float_mode.pointer()) as xla_mode:
            packed[len(given)] = xla_mode.address
            call_c(_OPENMP[0], None, address_of(name, 1, 0), packed, threads.to(torch.int32), constant(0, torch.int32))
    with otherwise():
        work(0, 0, total, *args)


def _unpacked(argument: Any, slot: Pointer) -> Any:
    if isinstance(argument, Pointer):
        return Pointer.at(slot[0], argument.dtype)
    return slot.view(argument.dtype)[0] if isinstance(argument, Value) else argument
