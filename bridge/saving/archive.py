"""The container: an uncompressed zip archive with a manifest."""

from __future__ import annotations

import contextlib
import io
import json
import os
import stat
import struct
import zipfile
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from bridge.errors import BridgeError
from bridge.runtime.memory import format_bytes, machine_memory
from bridge.support.files import replacing

FORMAT, VERSION = "hlo-bridge program", 2
MANIFEST, PORTABLE, WEIGHTS = "manifest.json", "program.stablehlo", "weights.safetensors"
HYBRID = "program.mlir"  # In version 1 only.
BUNDLE = "bundle"
FEATURES = frozenset({BUNDLE})
"""The names in a manifest's `requires` that this release knows."""
_MAX_MANIFEST_BYTES, _MAX_PROGRAM_BYTES = 16 << 20, 1 << 30
_HEADER_BYTES = 30  # A member's local header, up to its name.
_MAX_DIRECTORY_BYTES = 1 << 17
_ZIP_ERRORS = (zipfile.BadZipFile, EOFError, NotImplementedError, RuntimeError, ValueError, OverflowError, struct.error)


def damaged(path: str, detail: str) -> BridgeError:
    """The error for a file that is not as the format says."""
    return BridgeError(f"{path} is damaged: {detail}", fix="copy the file again, or save the program again")


def require_size(path: str, name: str, size: int) -> None:
    """Raise if the member `name` is too large to read. Reading the weights holds them twice."""
    limit = {MANIFEST: _MAX_MANIFEST_BYTES, WEIGHTS: machine_memory() // 2}.get(name, _MAX_PROGRAM_BYTES)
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
    """Whether a file starts as a saved program does. It may still be damaged."""
    try:
        if not os.path.isfile(path):
            return False
        with open(path, "rb") as file:
            start = file.read(_HEADER_BYTES + len(MANIFEST))
    except OSError:
        return False
    return start.startswith(b"PK\3\4") and start.endswith(MANIFEST.encode())


class _LimitedReader(io.BufferedReader):
    """A file that refuses large reads until `max_bytes` is None. zipfile would index a directory of any size."""

    max_bytes: int | None = _MAX_DIRECTORY_BYTES

    def read(self, size: int | None = -1, /) -> bytes:
        if self.max_bytes is not None and size is not None and size > self.max_bytes:
            raise zipfile.BadZipFile("its directory is too large")
        return super().read(size)


def names_in(described: Mapping[str, Any], key: str, path: str, default: list[str] | None = None) -> list[str]:
    """The list of distinct strings under `key` in part of a manifest."""
    names = described.get(key, default)
    if not isinstance(names, list) or len({name for name in names if isinstance(name, str)}) != len(names):
        raise damaged(path, f"its manifest has no list of {key}")
    return names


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
    if unknown := [name for name in names_in(manifest, "requires", path, []) if name not in FEATURES]:
        raise BridgeError(f"{path} needs {', '.join(unknown)}, which this release lacks", fix="upgrade hlo-bridge")
    return manifest


@contextlib.contextmanager
def _unzipping(path: str) -> Iterator[None]:
    try:
        yield
    except BridgeError:
        raise
    except (OSError, *_ZIP_ERRORS) as error:
        raise damaged(path, f"it is truncated or altered ({error})") from None


class Archive:
    """A saved program that is open for reading. `manifest` has the layout of the current version."""

    def __init__(self, path: str, members: zipfile.ZipFile) -> None:
        self.path, self._members = path, members
        self.manifest = _manifest(self.read(MANIFEST), path)
        if self.manifest["version"] == 1:
            program = HYBRID if HYBRID in members.namelist() else PORTABLE
            self.manifest |= {"ops": {}, "entries": {"main": self.manifest | {"program": program}}}

    def read(self, name: str) -> bytes:
        """A member's bytes, checked against their CRC."""
        if name not in self._members.namelist():
            raise damaged(self.path, f"it has no {name!s:.80}")
        entry = self._members.getinfo(name)
        if entry.compress_type != zipfile.ZIP_STORED:
            raise damaged(self.path, f"{name} is compressed")
        require_size(self.path, name, max(entry.file_size, entry.compress_size))
        with _unzipping(self.path):
            return self._members.read(entry)


@contextlib.contextmanager
def open_archive(path: str) -> Iterator[Archive]:
    """Open a saved program, and check its format and version."""
    try:
        if not stat.S_ISREG(os.stat(path).st_mode):
            raise BridgeError(f"{path} is not a regular file", fix="name the file that .save wrote")
        file = _LimitedReader(io.FileIO(path))
    except OSError as error:
        raise BridgeError(f"cannot read {path}: {error.strerror}", fix="check the path") from None
    with file:
        if not is_saved_program(path):
            raise BridgeError(f"{path} is not a saved program", fix="write one with bridge.export(...).save(path)")
        with _unzipping(path):
            members = zipfile.ZipFile(file)
        file.max_bytes = None
        yield Archive(path, members)
