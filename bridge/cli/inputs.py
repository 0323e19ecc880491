"""Reading the values and types that people give after --input."""

from __future__ import annotations

import ast
import math
import re
from typing import Any

import numpy as np
import torch

from bridge.errors import BridgeError, summary
from bridge.ir.dtypes import DTYPES, short_name
from bridge.runtime.memory import require_memory

_DTYPES = {name: dtype for dtype in DTYPES for name in (short_name(dtype), str(dtype).removeprefix("torch."))}
_TYPE = re.compile(r"\s*([A-Za-z]\w*)\s*\[([^\]]*)\]\s*")
_WORDS = {"true": True, "false": False, "inf": math.inf, "nan": math.nan}
_FORMS = "write a type such as f32[4,8], a value such as 0.3, 0.3:f64 or [1,2], or a .npy file"


def _dtype(name: str) -> torch.dtype:
    found = _DTYPES.get(name.strip().lower())
    if found is None:
        raise BridgeError(f"there is no dtype {name!r}", fix=f"use one of {', '.join(map(short_name, DTYPES))}")
    return found


def _of_type(text: str, name: str, sizes: str, *, filled: bool) -> torch.Tensor:
    parts = [part.strip() for part in sizes.split(",")] if sizes.strip() else []
    if not all(part.isdecimal() for part in parts):
        raise BridgeError(f"the sizes in {text} are not whole numbers", fix="write them as in f32[4,8]")
    shape, dtype = [int(part) for part in parts], _dtype(name)
    require_memory(math.prod(max(size, 1) for size in shape) * dtype.itemsize, f"the input {text}", "make it smaller")
    if not filled:
        return torch.empty(shape, dtype=dtype)
    if dtype.is_floating_point or dtype.is_complex:
        return torch.randn(shape, dtype=dtype)
    return torch.randint(2, shape).to(dtype)


def _from_file(path: str) -> torch.Tensor:
    try:
        array = np.load(path, allow_pickle=False)
        return torch.from_numpy(array.astype(array.dtype.newbyteorder("="), order="C"))
    except OSError as error:
        raise BridgeError(f"cannot read {path}: {error.strerror or error}", fix="check the path") from None
    except Exception as error:
        raise BridgeError(
            f"{path} is not an array of numbers: {summary(error)}", fix="save it with numpy.save"
        ) from None


class _Words(ast.NodeTransformer):
    def visit_Name(self, node: ast.Name) -> Any:
        return ast.Constant(_WORDS[node.id.lower()]) if node.id.lower() in _WORDS else node


def _literal(text: str, expected: torch.dtype | None) -> torch.Tensor:
    written, _, suffix = text.partition(":")
    dtype = _dtype(suffix) if suffix else expected
    try:
        tree = ast.parse(written.strip(), mode="eval")
        if isinstance(tree.body, ast.Tuple):
            raise BridgeError(f"{text!r} is ambiguous", fix="write a decimal point as in 0.3, or a list as in [0,3]")
        value = ast.literal_eval(_Words().visit(tree))
        tensor = torch.tensor(value, dtype=dtype)
    except BridgeError:
        raise
    except (SyntaxError, ValueError, TypeError, RuntimeError, OverflowError, MemoryError):
        raise BridgeError(
            f"cannot read the input {text!r}" + (f" as {short_name(dtype)}" if dtype else ""), fix=_FORMS
        ) from None
    if not (tensor.is_floating_point() or tensor.is_complex()) and not np.array_equal(tensor.numpy(), np.array(value)):
        raise BridgeError(f"{written} does not fit {short_name(tensor.dtype)}", fix="give a value of that type")
    return tensor


def read_input(text: str, expected: torch.dtype | None = None, *, filled: bool = True) -> torch.Tensor:
    """The tensor that `text` means. A value takes the `expected` dtype, and a type is `filled` at random."""
    if text.lower().endswith(".npy"):
        return _from_file(text)
    if match := _TYPE.fullmatch(text):
        return _of_type(text, match[1], match[2], filled=filled)
    return _literal(text, expected)
