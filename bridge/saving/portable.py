"""StableHLO's portable form, which later versions of StableHLO promise to read."""

from __future__ import annotations

import re
import subprocess
import sys

from bridge.adapters import stablehlo_reader
from bridge.adapters.mlir import stablehlo
from bridge.errors import BridgeError
from bridge.saving.archive import PORTABLE, damaged, require_size

_PRODUCER = re.compile(rb"ML\xefR.StableHLO_v(\d{1,4})\.(\d{1,4})\.(\d{1,4})\0", re.DOTALL)
_MIN_SECONDS, _BYTES_PER_SECOND = 60, 1 << 20


def text_of(artifact: bytes, path: str) -> str:
    """The text of a portable artifact. MLIR's reader may crash on malformed input, so it runs in a child process."""
    producer, current = _PRODUCER.match(artifact), stablehlo.get_current_version()
    if producer is None:
        raise damaged(path, f"{PORTABLE} is not portable StableHLO")
    if tuple(map(int, producer.groups())) > tuple(map(int, current.split("."))):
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
