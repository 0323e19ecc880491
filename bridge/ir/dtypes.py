"""Element types, as PyTorch, MLIR and NumPy name them."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import ml_dtypes
import numpy as np
import torch
from torch_mlir import ir

from bridge.errors import BridgeError

_NAMES: dict[torch.dtype, tuple[str, Any]] = {
    torch.bool: ("i1", np.bool_),
    torch.int8: ("i8", np.int8),
    torch.int16: ("i16", np.int16),
    torch.int32: ("i32", np.int32),
    torch.int64: ("i64", np.int64),
    torch.uint8: ("ui8", np.uint8),
    torch.uint16: ("ui16", np.uint16),
    torch.uint32: ("ui32", np.uint32),
    torch.uint64: ("ui64", np.uint64),
    torch.float8_e4m3fn: ("f8E4M3FN", ml_dtypes.float8_e4m3fn),
    torch.float8_e4m3fnuz: ("f8E4M3FNUZ", ml_dtypes.float8_e4m3fnuz),
    torch.float8_e5m2: ("f8E5M2", ml_dtypes.float8_e5m2),
    torch.float8_e5m2fnuz: ("f8E5M2FNUZ", ml_dtypes.float8_e5m2fnuz),
    torch.float16: ("f16", np.float16),
    torch.bfloat16: ("bf16", ml_dtypes.bfloat16),
    torch.float32: ("f32", np.float32),
    torch.float64: ("f64", np.float64),
    torch.complex64: ("complex<f32>", np.complex64),
    torch.complex128: ("complex<f64>", np.complex128),
}
DTYPES = tuple(_NAMES)
FLOAT8 = tuple(dtype for dtype in DTYPES if dtype.is_floating_point and dtype.itemsize == 1)
NOT_IN_NUMPY = {torch.bfloat16: torch.int16, **dict.fromkeys(FLOAT8, torch.int8)}
"""The dtypes that PyTorch cannot hand to NumPy or take from it, and an integer of the same width for each."""
_BY_MLIR_NAME = {name: dtype for dtype, (name, _) in _NAMES.items()}


@functools.cache
def element_type(dtype: torch.dtype) -> ir.Type:
    """Return the MLIR type for a dtype. Raises `BridgeError` if StableHLO has none."""
    if dtype not in _NAMES:
        raise BridgeError(f"{dtype} is not supported", fix="convert the tensor to a standard dtype")
    return ir.Type.parse(_NAMES[dtype][0])


@functools.cache
def torch_dtype(element: ir.Type) -> torch.dtype:
    """Return the dtype for an MLIR element type. Raises `BridgeError` if PyTorch has none."""
    if str(element) not in _BY_MLIR_NAME:
        raise BridgeError(f"PyTorch has no dtype for {element}", fix=f"use one of {', '.join(_BY_MLIR_NAME)}")
    return _BY_MLIR_NAME[str(element)]


def numpy_dtype(dtype: torch.dtype) -> np.dtype:
    return np.dtype(_NAMES[dtype][1])


def to_numpy(tensor: torch.Tensor) -> np.ndarray:
    """A row-major array of the tensor's values, sharing its memory where that is possible."""
    tensor = tensor.contiguous()
    if bits := NOT_IN_NUMPY.get(tensor.dtype):
        return tensor.detach().resolve_neg().view(bits).numpy(force=True).view(numpy_dtype(tensor.dtype))
    return tensor.numpy(force=True)


def short_name(dtype: torch.dtype) -> str:
    """`f32`, `i64`, `u8`, `c128`, `bf16` or `bool`."""
    name = str(dtype).removeprefix("torch.")
    for long, short in (("bfloat", "bf"), ("float", "f"), ("uint", "u"), ("int", "i"), ("complex", "c")):
        name = name.replace(long, short)
    return name


def describe(shape: Sequence[object], dtype: torch.dtype) -> str:
    """A tensor's type as messages and the command line write it: `f32[4,8]`."""
    return f"{short_name(dtype)}[{','.join('?' if size is None else str(size) for size in shape)}]"
