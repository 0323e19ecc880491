"""Finding the program, the Python code and the IR that a command names."""

from __future__ import annotations

import codecs
import contextlib
import importlib
import importlib.util
import logging
import operator
import re
import sys
import types
import warnings
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import torch

from bridge.api.compiled import CompiledFunction, CompiledModule
from bridge.errors import BridgeError, SourceLine, raising_line, summary

_FORMS = "name a program as file.py:name, package.module:name, file.pt2, file.mlir, file.hlob or file.qasm"


def read_text(path: str, fix: str = "give the text that `hlo-bridge export` prints") -> str:
    """The text of a file, or of standard input for `-`."""
    try:
        data = sys.stdin.buffer.read() if path == "-" else Path(path).read_bytes()
        is_wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))  # What PowerShell's `>` writes.
        text = data.decode("utf-16" if is_wide else "utf-8-sig")
    except OSError as error:
        raise BridgeError(f"cannot read {path}: {error.strerror}", fix="check the path") from None
    except UnicodeDecodeError:
        raise BridgeError(f"{path} is not UTF-8 text", fix=fix) from None
    if not text.strip():
        raise BridgeError(f"{path} is empty", fix=fix)
    return text


@contextlib.contextmanager
def _collecting_logs() -> Iterator[list[str]]:
    messages: list[str] = []

    def collect(record: logging.LogRecord) -> bool:
        messages.append(logging.Formatter().format(record))
        return False

    logger = logging.getLogger("torch.export")
    logger.addFilter(collect)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield messages
    finally:
        logger.removeFilter(collect)


def _is_intact(file: BinaryIO) -> bool:
    """Whether an archive's checksums match, if it has any. PyTorch would load a damaged weight."""
    try:
        with zipfile.ZipFile(file) as archive:
            return not any(member.CRC for member in archive.infolist()) or archive.testzip() is None
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, ValueError):
        return False


def read_archive(path: str) -> torch.export.ExportedProgram:
    """The program in a `.pt2` archive."""
    fix = "write it with torch.export.save"
    try:
        with open(path, "rb") as file:
            if not zipfile.is_zipfile(file):
                raise BridgeError(f"{path} is truncated or not a .pt2 archive", fix=fix)
            if not _is_intact(file):
                raise BridgeError(f"{path} is damaged: its checksums do not match", fix=f"copy it again, or {fix}")
            file.seek(0)
            with _collecting_logs() as logged:
                try:
                    return torch.export.load(file)
                except Exception as error:
                    # PyTorch logs the first failure, tries an older format and raises only that one's.
                    reasons = "\n".join([*logged, str(error)])
            if unknown := re.search(r"failed to resolve (?:torch\.ops\.)?([\w.]*\w)", reasons):
                cause = f"{path} uses the op {unknown[1]}, which is not registered"
                raise BridgeError(cause, fix="import the code that defines it with --import FILE")
            raise BridgeError(f"{path} is damaged, or holds no exported program that this PyTorch can read", fix=fix)
    except OSError as error:
        raise BridgeError(f"cannot read {path}: {error.strerror}", fix="check the path") from None


@contextlib.contextmanager
def _running_user_code(source: str) -> Iterator[None]:
    try:
        yield
    except BridgeError:
        raise
    except SyntaxError as error:
        where = SourceLine(error.filename or source, error.lineno or 1)
        raise BridgeError(f"{source} is not valid Python: {error.msg}", fix="correct that line", where=where) from error
    except (Exception, SystemExit) as error:
        cause = f"loading {source} raised {summary(error)}"
        raise BridgeError(cause, fix="check that Python can import it", where=raising_line(error)) from error


def import_code(source: str) -> types.ModuleType:
    """Import a file by its path, with its folder on the search path as for a script, or a module by its name."""
    if not source.endswith(".py"):
        sys.path.insert(0, "")
        with _running_user_code(source):
            return importlib.import_module(source)
    path = Path(source).resolve()
    if not path.is_file():
        raise BridgeError(f"there is no file {source}", fix="check the path")
    name = path.stem
    while name in sys.modules:
        if getattr(sys.modules[name], "__file__", None) == str(path):
            return sys.modules[name]
        name += "_"
    specification: Any = importlib.util.spec_from_file_location(name, path)
    sys.path.insert(0, str(path.parent))
    module = importlib.util.module_from_spec(specification)
    sys.modules[name] = module
    try:
        with _running_user_code(source):
            specification.loader.exec_module(module)
    except BridgeError:
        del sys.modules[name]
        raise
    return module


def find_program(specification: str) -> Any:
    """The function, module or exported program at `source:name`. A module's class is made with no arguments."""
    source, _, name = specification.rpartition(":")
    if not source or not name:
        raise BridgeError(f"{specification} does not name a program", fix=_FORMS)
    code = import_code(source)
    try:
        program = operator.attrgetter(name)(code)
    except AttributeError:
        own = [
            key
            for key, value in vars(code).items()
            if isinstance(value, torch.nn.Module)
            or (callable(value) and getattr(value, "__module__", "") == code.__name__)
        ]
        raise BridgeError(f"{source} has no {name}", fix=f"it has {', '.join(own)}" if own else _FORMS) from None
    if isinstance(program, type) and issubclass(program, torch.nn.Module):
        with _running_user_code(specification):
            return program()
    return program.__wrapped__ if isinstance(program, CompiledFunction | CompiledModule) else program
