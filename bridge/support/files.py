"""Writing files whole or not at all."""

from __future__ import annotations

import os
import secrets
from pathlib import Path

from bridge.errors import BridgeError


def write_atomically(path: str | os.PathLike[str], content: str | bytes) -> None:
    data = content.encode() if isinstance(content, str) else content
    target = Path(path)
    try:
        if target.exists() and not target.is_file():  # A device or a pipe must not be replaced.
            target.write_bytes(data)
            return
        target = target.resolve()
        scratch = target.with_name(f".{target.name}.{secrets.token_hex(4)}")
        try:
            scratch.write_bytes(data)
            scratch.replace(target)
        finally:
            scratch.unlink(missing_ok=True)
    except OSError as error:
        raise BridgeError(f"cannot write {path}: {error.strerror}", fix="name a file in a writable folder") from None
