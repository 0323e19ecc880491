"""`bridge.load`."""

from __future__ import annotations

import os
from typing import Any

from bridge.api.exported import Exported
from bridge.api.options import Options
from bridge.api.program import Program
from bridge.ir.context import mlir_context
from bridge.saving.programs import read_program


def read_saved(path: str | os.PathLike[str], **options: Any) -> Exported:
    """Read and verify a saved program, without compiling it."""
    # The file holds the program as it was after the optimizations that its author chose.
    chosen = Options.of({"optimize": False} | options)
    with mlir_context():
        saved = read_program(os.fsdecode(path))
        exported = Exported(saved.module, saved.convention, chosen)
    exported.weights = saved.weights
    return exported


def load(path: str | os.PathLike[str], *, target: Any = "cpu", **options: Any) -> Program:
    """Read the program that `Exported.save` wrote to `path`, and compile it for `target`.

    `options` are those of `export`. The result's `.exported` has the stages and the weights.

    Raises `BridgeError` for a file that is damaged, is too large, comes from a later release, or needs a dialect or an
    op that is not installed.
    """
    return read_saved(path, **options).compile(target)
