"""Compiled code, kept between processes. Whatever goes wrong with the folder, the code is simply compiled again."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import importlib.metadata
import os
import platform
import sys
import time
from pathlib import Path

import psutil

from bridge.errors import BridgeError
from bridge.support.files import write_atomically

DEFAULT_BYTES = 1 << 30
_LIBRARIES = ("jaxlib", "torch-mlir", "llvmlite")
_DIGEST = hashlib.sha256().digest_size
_STARTED_AT = min(psutil.Process().create_time(), time.time())


def folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "hlo-bridge"


def capacity() -> int:
    """How many bytes the cache may hold."""
    given = os.environ.get("HLO_BRIDGE_CACHE_BYTES", str(DEFAULT_BYTES))
    if not given.isdecimal():
        raise BridgeError(f"HLO_BRIDGE_CACHE_BYTES is {given!r}", fix="set it to a number of bytes, or 0 for no cache")
    return int(given)


@functools.cache
def _machine() -> bytes:
    from llvmlite import binding

    processor = binding.get_host_cpu_name(), binding.get_host_cpu_features().flatten(), os.cpu_count()
    return repr((platform.platform(), processor, [importlib.metadata.version(name) for name in _LIBRARIES])).encode()


@functools.cache
def _file_digest(file: Path) -> bytes:
    return hashlib.sha256(file.read_bytes()).digest()


def source_digest(name: str) -> bytes | None:
    """A digest of the source of the imported module or package `name`, for a key of an `Entry`.

    None if there is no source, or if it changed after the process began: the running code may be either version.
    """
    module = sys.modules.get(name)
    files = [file for root in getattr(module, "__path__", ()) for file in sorted(Path(root).rglob("*.py"))]
    files = files or [Path(getattr(module, "__file__", None) or "")]
    with contextlib.suppress(OSError):
        digest = b"".join(map(_file_digest, files))
        if all(file.suffix == ".py" and file.stat().st_ctime < _STARTED_AT for file in files):
            return digest
    return None


class Entry:
    """The place for what is compiled from `sources`, on this processor and with these libraries."""

    def __init__(self, *sources: str | bytes) -> None:
        parts = (_machine(), *(source.encode() if isinstance(source, str) else source for source in sources))
        self._key = hashlib.sha256(b"".join(hashlib.sha256(part).digest() for part in parts)).digest()
        self._path = folder() / self._key.hex()

    def read(self) -> bytes | None:
        with contextlib.suppress(OSError):
            stored = self._path.read_bytes() if capacity() else b""
            if stored[:_DIGEST] == hashlib.sha256(self._key + stored[_DIGEST:]).digest():
                with contextlib.suppress(OSError):
                    self._path.touch()
                return stored[_DIGEST:]
        return None

    def write(self, content: bytes) -> None:
        if len(content) + _DIGEST <= (limit := capacity()):
            with contextlib.suppress(OSError, BridgeError):
                self._path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)  # It holds code that will run.
                write_atomically(self._path, hashlib.sha256(self._key + content).digest() + content)
                _trim(self._path.parent, limit)


def _trim(cache: Path, room: int) -> None:
    """Remove the entries that were used longest ago."""
    for file in sorted(os.scandir(cache), key=lambda file: -file.stat().st_mtime):
        room -= file.stat().st_size
        if room < 0:
            Path(file.path).unlink(missing_ok=True)
