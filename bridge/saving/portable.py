"""StableHLO's portable form, which later versions of StableHLO promise to read."""

from __future__ import annotations

import io
import re
import subprocess
import sys

from torch_mlir import ir

from bridge.adapters import stablehlo_reader
from bridge.adapters.mlir import stablehlo
from bridge.errors import BridgeError
from bridge.ir.passes import run_passes
from bridge.saving.archive import PORTABLE, damaged, require_size

_PRODUCER = re.compile(rb"ML\xefR.StableHLO_v(\d{1,4})\.(\d{1,4})\.(\d{1,4})\0", re.DOTALL)
_MIN_SECONDS, _BYTES_PER_SECOND = 60, 1 << 20


def text_of(artifact: bytes, path: str) -> str:
    """The text of a portable artifact. MLIR's reader may crash on malformed input, so it runs in a child process."""
    producer, current = _PRODUCER.match(artifact), stablehlo.get_current_version()
    if producer is None:
        raise damaged(path, f"{PORTABLE} is not portable StableHLO")
    if tuple(map(int, producer.groups())) > _numbers(current):
        needed = b".".join(producer.groups()).decode()
        raise BridgeError(f"{path} needs StableHLO {needed}, and this one is {current}", fix="upgrade hlo-bridge")
    try:
        done = subprocess.run(
            [sys.executable, "-P", stablehlo_reader.__file__],
            input=artifact,
            capture_output=True,
            timeout=_MIN_SECONDS + len(artifact) / _BYTES_PER_SECOND,
        )
    except subprocess.TimeoutExpired:
        raise damaged(path, f"reading {PORTABLE} does not end") from None
    if done.returncode:
        last = done.stderr.decode(errors="replace").strip().rpartition("\n")[2][:200]
        raise damaged(path, f"{PORTABLE} cannot be read ({last or f'exit status {done.returncode}'})")
    require_size(path, PORTABLE, len(done.stdout) // 4)  # Text takes more room than bytecode.
    return done.stdout.decode(errors="replace")


def _numbers(version: str) -> tuple[int, ...]:
    return tuple(map(int, version.split(".")))


def versioned_artifact(module: ir.Operation, version: str | None) -> bytes:
    """A StableHLO module as a portable artifact for that version, or else for the newest."""
    oldest, newest = stablehlo.get_minimum_version(), stablehlo.get_current_version()
    version = newest if version is None else version
    is_version = isinstance(version, str) and re.fullmatch(r"\d{1,4}\.\d{1,4}\.\d{1,4}", version, re.ASCII)
    if not is_version or not _numbers(oldest) <= _numbers(version) <= _numbers(newest):
        raise BridgeError(f"{version!r} is not a version of StableHLO", fix=f'use one from "{oldest}" to "{newest}"')
    copy = module.clone(ip=False).operation
    try:  # The serializer would not say which op fails.
        run_passes(copy, ["stablehlo-legalize-to-vhlo", f"vhlo-to-version{{target={version}}}"])
    except BridgeError as error:
        cause = f"StableHLO {version} cannot hold this program: {error.cause.partition(': ')[2].partition(' that ')[0]}"
        raise BridgeError(cause, fix="ask for a later version").at(error.where) from None
    module.write_bytecode(stream := io.BytesIO())
    return stablehlo.serialize_portable_artifact_str(stream.getvalue(), version)
