"""The C structures of XLA's foreign function interface, version 0.3, as far as this package reads them."""

from __future__ import annotations

from ctypes import POINTER, Structure, c_int, c_int64, c_size_t, c_uint32, c_void_p
from typing import Any

import torch

VERSION = (0, 3)
METADATA_EXTENSION = 1
CANCELLED = 1
DTYPES = {
    1: torch.bool,
    2: torch.int8,
    3: torch.int16,
    4: torch.int32,
    5: torch.int64,
    6: torch.uint8,
    7: torch.uint16,
    8: torch.uint32,
    9: torch.uint64,
    10: torch.float16,
    11: torch.float32,
    12: torch.float64,
    15: torch.complex64,
    16: torch.bfloat16,
    18: torch.complex128,
    19: torch.float8_e5m2,
    20: torch.float8_e4m3fn,
    24: torch.float8_e5m2fnuz,
    25: torch.float8_e4m3fnuz,
}
_HEAD: list[Any] = [("struct_size", c_size_t), ("extension_start", c_void_p)]


class Metadata(Structure):
    _fields_ = [
        ("struct_size", c_size_t),
        ("version_struct_size", c_size_t),
        ("version_extension_start", c_void_p),
        ("major_version", c_int),
        ("minor_version", c_int),
        ("traits", c_uint32),
    ]


class Extension(Structure):
    _fields_ = [("struct_size", c_size_t), ("type", c_int), ("next", c_void_p), ("metadata", POINTER(Metadata))]


class Buffer(Structure):
    _fields_ = [*_HEAD, ("dtype", c_int), ("data", c_void_p), ("rank", c_int64), ("dims", POINTER(c_int64))]


class Buffers(Structure):
    _fields_ = [*_HEAD, ("size", c_int64), ("types", c_void_p), ("buffers", POINTER(POINTER(Buffer)))]


class ByteSpan(Structure):
    _fields_ = [("data", c_void_p), ("size", c_size_t)]


class Attributes(Structure):
    _fields_ = [*_HEAD, ("size", c_int64), ("types", c_void_p), ("names", c_void_p), ("values", POINTER(c_void_p))]


class CallFrame(Structure):
    _fields_ = [
        ("struct_size", c_size_t),
        ("extension_start", POINTER(Extension)),
        ("api", c_void_p),
        ("context", c_void_p),
        ("stage", c_int),
        ("operands", Buffers),
        ("results", Buffers),
        ("attributes", Attributes),
    ]


class Api(Structure):
    _fields_ = [*_HEAD, ("version", c_size_t * 3), ("internal", c_void_p), ("create_error", c_void_p)]


class ErrorArguments(Structure):
    _fields_ = [*_HEAD, ("message", c_void_p), ("code", c_int)]
