"""What kernels share with the rest of the process: memory that Python owns, and the floating-point mode."""

from __future__ import annotations

import contextlib
import ctypes
from collections.abc import Iterator
from typing import Any

import torch

from bridge.kernels.control import address_of, allocate, call_c, declare
from bridge.kernels.values import Pointer

_FENV_WORDS = 8  # More than any platform's fenv_t.

symbols: dict[str, int] = {}
"""The addresses that generated code is linked against, by name."""


class Global:
    """A ctypes object that kernels reach by a symbol, so that their cached code holds no address."""

    def __init__(self, name: str, memory: Any) -> None:
        self._name, self.memory = f"hlo_bridge_{name}", memory
        symbols[self._name] = ctypes.addressof(memory)

    def pointer(self) -> Pointer:
        """Inside a kernel, the memory as int64."""
        declare(self._name, [], None)  # A function's declaration is the simplest way to an external address.
        return address_of(self._name, 0, 0)


eager_float_mode = Global("eager_float_mode", (ctypes.c_int64 * _FENV_WORDS)())
"""The mode outside XLA. While XLA runs a program on a thread, that thread flushes denormals to zero."""
ctypes.CDLL(None).fegetenv(eager_float_mode.memory)


@contextlib.contextmanager
def float_mode(mode: Pointer) -> Iterator[Pointer]:
    """Run the enclosed code in this floating-point environment. Yields the one that it replaces."""
    outer = allocate(_FENV_WORDS, torch.int64)
    call_c("fegetenv", torch.int32, outer)
    call_c("fesetenv", torch.int32, mode)
    yield outer
    call_c("fesetenv", torch.int32, outer)
