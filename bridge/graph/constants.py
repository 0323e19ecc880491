"""The Python values that a graph holds as constants."""

from __future__ import annotations

import enum

import numpy as np
import torch

PLAIN = (type(None), bool, int, float, complex, str, bytes, enum.Enum, torch.dtype, torch.device, np.generic)
"""Values that a program is specialised to, and that compare by value."""


def plain_key(value: object) -> tuple[type, str]:
    """A hashable key for a constant. It tells 1 from 1.0 and 0.0 from -0.0, and finds NaN equal to itself."""
    return type(value), repr(value)
