"""Refusing work that cannot fit in memory, since the kernel would end the process for it."""

from __future__ import annotations

import contextlib
import ctypes
import functools
from pathlib import Path

import psutil

from bridge.errors import BridgeError

_LIMIT_FILES = {"": "memory.max", "memory": "memory.limit_in_bytes"}
"""By the controller, which version 2 of cgroups leaves unnamed."""
_UNITS = ("bytes", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB")


def cgroup_limits(root: Path = Path("/")) -> list[int]:
    """The memory limits of this process's cgroup, and of each one around it."""
    limits, membership = [], root / "proc/self/cgroup"
    for line in membership.read_text().splitlines() if membership.exists() else ():
        _, controllers, group = line.split(":", 2)
        for controller in _LIMIT_FILES.keys() & controllers.split(","):
            for folder in (own := Path(group.lstrip("/")), *own.parents):
                with contextlib.suppress(OSError, ValueError):  # It has no limit, or lies outside the container.
                    limits.append(
                        int((root / "sys/fs/cgroup" / controller / folder / _LIMIT_FILES[controller]).read_text())
                    )
    return limits


@functools.cache
def machine_memory() -> int:
    """How many bytes this process may use."""
    return min([psutil.virtual_memory().total, *cgroup_limits()])


def release_free_memory() -> None:
    """glibc keeps what a large compilation has freed."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def format_bytes(count: int) -> str:
    """Write a size for a message, such as `1.5 GiB`."""
    power = max(count.bit_length() - 1, 0)
    if power // 10 >= len(_UNITS):
        return f"2^{power} bytes"
    return f"{count / 1024 ** (power // 10):.4g} {_UNITS[power // 10]}"


def require_memory(count: int, subject: str, fix: str) -> None:
    """Raise `BridgeError` if `subject` needs more bytes than this process may use."""
    if count > machine_memory():
        cause = f"{subject} needs {format_bytes(count)}, but this machine has {format_bytes(machine_memory())}"
        raise BridgeError(cause, fix=fix)
