"""The frames in which PyTorch answers questions about symbolic sizes."""

from __future__ import annotations

import os
from types import FrameType
from typing import Any

import torch

OPERATOR_CODE = torch.SymInt.__eq__.__code__
"""The code that every binary operator of symbolic numbers shares."""

_TORCH = os.path.dirname(torch.__file__)
_FORWARDING = (torch.__file__, os.path.join(_TORCH, "_export", "non_strict_utils.py"))
_DYNAMO = os.path.join(_TORCH, "_dynamo", "")


def operation_in(frame: FrameType) -> tuple[str, Any, Any]:
    """The operator's name, such as `eq`, and its operands, in a frame of `OPERATOR_CODE`."""
    return frame.f_locals["method"], frame.f_locals["self"], frame.f_locals["other"]


def asking_file(frame: FrameType) -> str:
    """The file that called, looking past `SymInt.__bool__` and what torch.export puts in place of `max` and `min`."""
    caller = frame.f_back
    while caller is not None and caller.f_code.co_filename in _FORWARDING:
        caller = caller.f_back
    return caller.f_code.co_filename if caller else torch.__file__


def interprets_user_code(file: str) -> bool:
    """Whether Dynamo applies the operators of the code that it traces from this file."""
    names = ("utils.py", "symbolic_convert.py", "tensor.py", "builtin.py")
    return file.startswith(_DYNAMO) and os.path.basename(file) in names
