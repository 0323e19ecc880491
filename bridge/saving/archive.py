"""The container: an uncompressed zip archive with a manifest."""

from __future__ import annotations

import io
import json
import os
import stat
import struct
import zipfile
from collections.abc import Iterable, Mapping
from typing import Any

from bridge.errors import BridgeError
from bridge.runtime.memory import format_bytes, machine_memory
from bridge.support.files import replacing

FORMAT, VERSION = "hlo-bridge program", 1
MANIFEST, HYBRID, PORTABLE, WEIGHTS = "manifest.json", "program.mlir", "program.stablehlo", "weights.safetensors"
MAX_BYTES = {MANIFEST: 16 << 20, HYBRID: 1 << 30, PORTABLE: 1 << 30}
_HEADER_BYTES = 30  # A member's local header, up to its name.
_MAX_DIRECTORY_BYTES = 1 << 17
_ZIP_ERRORS = (zipfile.BadZipFile, EOFError, NotImplementedError, RuntimeError, ValueError, OverflowError, struct.error)


def damaged(path: str, detail: str) -> BridgeError:
    return BridgeError(f"{path} is damaged: {detail}", fix="copy the file again, or save the program again")


def require_size(path: str, name: str, size: int) -> None:
    # Reading the weights holds their bytes and their tensors at once.
    limit = MAX_BYTES.get(name, machine_memory() // 2)
    if size > limit:
        cause = f"{name} in {path} is too large: {format_bytes(size)}, where the limit is {format_bytes(limit)}"
        raise BridgeError(cause, fix="use more memory" if name == WEIGHTS else "make large constants into buffers")


def write_archive(path: str, manifest: Mapping[str, Any], members: Mapping[str, Iterable[bytes | memoryview]]) -> None:
    """Write the manifest, and each member piece by piece."""
    text = json.dumps({"format": FORMAT, "version": VERSION, **manifest}, indent=1, allow_nan=False)
    with replacing(path) as file, zipfile.ZipFile(file, "w") as archive:
        for name, pieces in {MANIFEST: [text.encode()], **members}.items():
            entry, size = zipfile.ZipInfo(name), 0  # It has a fixed date, so one program always gives the same bytes.
            entry.external_attr = 0o644 << 16
            with archive.open(entry, "w", force_zip64=name == WEIGHTS) as member:
                for piece in pieces:
                    require_size(path, name, size := size + len(piece))
                    member.write(piece)


def is_saved_program(path: str) -> bool:
    """Whether the file starts as one does. It may still be damaged."""
    try:
        if not os.path.isfile(path):
            return False
        with open(path, "rb") as file:
            start = file.read(_HEADER_BYTES + len(MANIFEST))
    except OSError:
        return False
    return start.startswith(b"PK\3\4") and start.endswith(MANIFEST.encode())


class _LimitedReader(io.BufferedReader):
    """zipfile reads and indexes a directory of any claimed size, so reads are capped until it has."""

    max_bytes: int | None = _MAX_DIRECTORY_BYTES

    def read(self, size: int | None = -1, /) -> bytes:
        if self.max_bytes is not None and size is not None and size > self.max_bytes:
            raise zipfile.BadZipFile("its directory is too large")
        return super().read(size)


def _member(archive: zipfile.ZipFile, path: str, name: str) -> bytes:
    entry = archive.getinfo(name)
    if entry.compress_type != zipfile.ZIP_STORED:
        raise damaged(path, f"{name} is compressed")
    require_size(path, name, max(entry.file_size, entry.compress_size))
    return archive.read(entry)


def _manifest(data: bytes, path: str) -> dict[str, Any]:
    try:
        manifest = json.loads(data)
    except (ValueError, RecursionError):
        raise damaged(path, "its manifest is not JSON, or nests too deeply") from None
    if not isinstance(manifest, dict) or manifest.get("format") != FORMAT:
        raise BridgeError(f"{path} is not a saved program", fix="write one with bridge.export(...).save(path)")
    version = manifest.get("version")
    if type(version) is not int or version < 1:
        raise damaged(path, "it has no format version")
    if version > VERSION:
        cause = f"{path} has format version {version}, and this release reads up to version {VERSION}"
        raise BridgeError(cause, fix="upgrade hlo-bridge")
    return manifest


def read_archive(path: str) -> tuple[dict[str, Any], dict[str, bytes]]:
    """The manifest and the other members, each checked against its CRC."""
    try:
        if not stat.S_ISREG(os.stat(path).st_mode):
            raise BridgeError(f"{path} is not a regular file", fix="name the file that .save wrote")
        file = _LimitedReader(io.FileIO(path))
    except OSError as error:
        raise BridgeError(f"cannot read {path}: {error.strerror}", fix="check the path") from None
    with file:
        if not is_saved_program(path):
            raise BridgeError(f"{path} is not a saved program", fix="write one with bridge.export(...).save(path)")
        try:
            with zipfile.ZipFile(file) as archive:
                file.max_bytes, names = None, archive.namelist()
                if MANIFEST not in names:
                    raise damaged(path, "it has no manifest")
                manifest = _manifest(_member(archive, path, MANIFEST), path)
                if sorted(names) not in ([MANIFEST, program, WEIGHTS] for program in (HYBRID, PORTABLE)):
                    raise damaged(path, "it does not hold exactly a manifest, a program and its weights")
                return manifest, {name: _member(archive, path, name) for name in names if name != MANIFEST}
        except BridgeError:
            raise
        except (OSError, *_ZIP_ERRORS) as error:
            raise damaged(path, f"it is truncated or altered ({error})") from None
