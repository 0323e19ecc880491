"""Refusing work that cannot fit in memory, since the kernel would end the process for it."""

from __future__ import annotations

import contextlib
import ctypes
import functools
from pathlib import Path

import psutil

from bridge.errors import BridgeError

_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")
_UNITS = ("bytes", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB")


@functools.cache
def machine_memory() -> int:
    limits = [psutil.virtual_memory().total]
    for path in _CONTAINER_LIMITS:
        with contextlib.suppress(OSError, ValueError):
            limits.append(int(Path(path).read_text()))
    return min(limits)


def release_free_memory() -> None:
    """glibc keeps what a large compilation has freed."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def format_bytes(count: int) -> str:
    power = max(count.bit_length() - 1, 0)
    if power // 10 >= len(_UNITS):
        return f"2^{power} bytes"
    return f"{count / 1024 ** (power // 10):.4g} {_UNITS[power // 10]}"


def require_memory(count: int, subject: str, fix: str) -> None:
    """Raise if `subject` needs more bytes than this machine has."""
    if count > machine_memory():
        cause = f"{subject} needs {format_bytes(count)}, but this machine has {format_bytes(machine_memory())}"
        raise BridgeError(cause, fix=fix)
