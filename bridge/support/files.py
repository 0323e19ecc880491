"""Writing files whole or not at all."""

from __future__ import annotations

import contextlib
import os
import secrets
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from bridge.errors import BridgeError


@contextlib.contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """Open a file that takes the place of `path` if the block ends without an error. An old file's mode is kept."""
    try:
        old = os.stat(path) if os.path.exists(path) else None
        if old and not stat.S_ISREG(old.st_mode):  # A device or a pipe must not be replaced.
            with open(path, "wb") as file:
                yield file
            return
        target = Path(os.path.realpath(path))
        scratch = target.with_name(f".{target.name[:32]}.{secrets.token_hex(4)}")
        try:
            # What replaces a private file is private from its first byte.
            with open(scratch, "xb", opener=lambda name, flags: os.open(name, flags, 0o600 if old else 0o666)) as file:
                yield file
            if old:
                _copy_access(old, scratch)
            scratch.replace(target)
        finally:
            scratch.unlink(missing_ok=True)
    except OSError as error:
        raise BridgeError(f"cannot write {path}: {error.strerror}", fix="name a file in a writable folder") from None


def _copy_access(old: os.stat_result, path: Path) -> None:
    for owner, group in ((-1, old.st_gid), (old.st_uid, -1)):
        with contextlib.suppress(OSError):  # Only some users may give a file away.
            os.chown(path, owner, group)
    path.chmod(stat.S_IMODE(old.st_mode))


def write_atomically(path: str | os.PathLike[str], content: str | bytes) -> None:
    """Write bytes, or text as UTF-8, so that `path` holds either all of it or what it held before.

    A file that is replaced keeps its mode. Raises `BridgeError` if the file cannot be written.
    """
    with replacing(path) as file:
        file.write(content.encode() if isinstance(content, str) else content)
