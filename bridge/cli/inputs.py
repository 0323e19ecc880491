"""Reading the values and types that people give after --input."""

from __future__ import annotations

import ast
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from bridge.errors import BridgeError, summary
from bridge.ir.dtypes import DTYPES, short_name
from bridge.runtime.memory import require_memory

_DTYPES = {name: dtype for dtype in DTYPES for name in (short_name(dtype), str(dtype).removeprefix("torch."))}
_DTYPES |= {
    "i1": torch.bool,
    "float": torch.float32,
    "double": torch.float64,
    "half": torch.float16,
    "long": torch.int64,
    "int": torch.int32,
    "cfloat": torch.complex64,
    "cdouble": torch.complex128,
}
_DTYPES |= {f"fp{bits}": _DTYPES[f"f{bits}"] for bits in (16, 32, 64)}
_DTYPES |= {f"ui{bits}": _DTYPES[f"u{bits}"] for bits in (8, 16, 32, 64)}
_DTYPES |= {"complex<f32>": torch.complex64, "complex<f64>": torch.complex128}
_BRACKETED = re.compile(r"(?:torch\.)?([A-Za-z]\w*)\s*[\[(]([^\])]*)[\])]")
_MLIR_STYLE = re.compile(r"((?:(?:\d+|\?)\s*[xX×]\s*)*)([A-Za-z]\w*|complex<f\d+>)")
_SIZE = re.compile(r"(?P<fixed>0|[1-9][0-9]*)|(?P<name>[A-Za-z_][A-Za-z0-9_]*|\?)(?:\s*=\s*(?P<example>[0-9]+))?")
_BETWEEN_SIZES = re.compile(r",|(?<=[0-9?])\s*[x×]\s*(?=[0-9?]+\s*(?:[x×,]|$))")
_UNNAMED = ("None", "-1", "*")  # Other libraries' words for `?`.
_EXAMPLE_SIZE = 4
_WORDS = {"true": True, "false": False, "inf": math.inf, "infinity": math.inf, "nan": math.nan}
_FORMS = "write a type such as f32[4,8], a value such as 0.3, 0.3:f64 or [1,2], or a .npy file"


def _dtype(name: str) -> torch.dtype:
    found = _DTYPES.get(name.strip().lower())
    if found is None:
        raise BridgeError(f"there is no dtype {name!r}", fix=f"use one of {', '.join(map(short_name, DTYPES))}")
    return found


def _cleaned(text: str) -> str:
    """Without what comes along unseen: spaces, the byte order mark of a pasted file, and cmd.exe's single quotes."""
    return text.removeprefix("\N{BYTE ORDER MARK}").strip().strip("'")


def _split_type(text: str) -> tuple[str, list[re.Match[str]]] | None:
    """The dtype's name and the sizes, if `text` is a type."""
    text = _cleaned(text)
    text = text[7:-1] if text.startswith("tensor<") and text.endswith(">") else text
    if found := _BRACKETED.fullmatch(text):
        name, parts = found[1], _BETWEEN_SIZES.split(found[2].strip().removesuffix(",")) if found[2].strip() else []
    elif (
        (found := _MLIR_STYLE.fullmatch(text)) and found[2].lower() not in _WORDS and (found[1] or found[2] in _DTYPES)
    ):
        name, parts = found[2], re.split("[xX×]", found[1])[:-1]
    else:
        return None
    parts = ["?" if part.strip() in _UNNAMED else part.strip() for part in parts]
    sizes = [size for part in parts if (size := _SIZE.fullmatch(part))]
    if len(sizes) != len(parts):
        raise BridgeError(f"the sizes in {text} are not whole numbers or names", fix="write them as in f32[batch,8]")
    return name, sizes


def is_type(text: str) -> bool:
    """Whether an input is a type in any spelling, and so has no value."""
    return not _cleaned(text).lower().endswith(".npy") and _split_type(text) is not None


def dynamic_dims(text: str) -> dict[int, Any]:
    """The entry of `dynamic_shapes` for one input."""
    _, sizes = _split_type(text) or ("", [])
    named = {dim: size["name"] for dim, size in enumerate(sizes) if size["name"]}
    return {dim: torch.export.Dim.DYNAMIC if name == "?" else name for dim, name in named.items()}


def named_sizes(texts: Sequence[str]) -> dict[str, int]:
    """The sizes that some input gives a value, as in f32[batch=3,8]."""
    sizes = (size for text in texts for size in (_split_type(text) or ("", []))[1])
    return {size["name"]: int(size["example"]) for size in sizes if size["example"] and size["name"] != "?"}


def _of_type(text: str, shape: Sequence[int], dtype: torch.dtype, *, filled: bool = True) -> torch.Tensor:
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


class _NamedConstants(ast.NodeTransformer):
    """Replaces names such as `true` and `Inf` by their values."""

    def visit_Name(self, node: ast.Name) -> Any:
        return ast.Constant(_WORDS[node.id.lower()]) if node.id.lower() in _WORDS else node


def _literal(text: str, expected: torch.dtype | None) -> torch.Tensor:
    written, _, suffix = text.partition(":")
    dtype = _dtype(suffix) if suffix else expected
    try:
        tree = ast.parse(written.strip().replace("\N{MINUS SIGN}", "-").replace("∞", "inf"), mode="eval")
        if isinstance(tree.body, ast.Tuple):
            raise BridgeError(f"{text!r} is ambiguous", fix="write a decimal point as in 0.3, or a list as in [0,3]")
        value = ast.literal_eval(_NamedConstants().visit(tree))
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


def read_input(
    text: str, expected: torch.dtype | None = None, *, filled: bool = True, named: Mapping[str, int] | None = None
) -> torch.Tensor:
    """The tensor that `text` means. A value takes the `expected` dtype, and a type is `filled` at random."""
    text = _cleaned(text)
    if text.lower().endswith(".npy"):
        return _from_file(text)
    if kind := _split_type(text):
        shape = [int(n["fixed"] or n["example"] or (named or {}).get(n["name"], _EXAMPLE_SIZE)) for n in kind[1]]
        return _of_type(text, shape, _dtype(kind[0]), filled=filled)
    return _literal(text, expected)
