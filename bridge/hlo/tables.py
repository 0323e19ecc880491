"""Constants that tell one program from another of the same structure, so that both can share XLA's work."""

from __future__ import annotations

import numpy as np
import torch
from torch_mlir import ir

from bridge.hlo.tensor import Tensor, constant

TABLE = "bridge.table"
_MIN_ROWS = 64


def table(values: np.ndarray | torch.Tensor) -> Tensor:
    """Build a real constant that XLA gets as an argument. Programs that differ only in such values compile once."""
    built = constant(values)
    built.value.owner.attributes[TABLE] = ir.BoolAttr.get(True)
    return built


def padded_size(rows: int, *, is_costly: bool = False) -> int:
    """The size to pad a table to, so that similar ones have one shape: a power of two.

    If a row `is_costly`, the padding is at most an eighth.
    """
    if is_costly:
        step = 1 << max(rows.bit_length() - 4, 0)
        return -(-rows // step) * step
    return rows and max(1 << (rows - 1).bit_length(), _MIN_ROWS)
