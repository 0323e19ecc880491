"""The extension interface: with `bridge`, `bridge.hlo` and `bridge.kernels`, all that a dialect may import."""

from torch_mlir import ir

from bridge.adapters.torch import pytree
from bridge.errors import bridge_error_like, hide_frames, user_line
from bridge.ir.context import before, mlir_context, source_line
from bridge.ir.dtypes import describe, element_type, torch_dtype
from bridge.ir.passes import Pass, register_pass
from bridge.ir.walk import blocks, operations, producer, replace, users, walk
from bridge.lowering.from_jax import call_jax
from bridge.ops.dialects import register_dialect
from bridge.ops.effects import check, random_bits, random_uniform
from bridge.ops.opaque import Opaque, OpaqueType, cast, store_as_tensors, type_parameters
from bridge.ops.registry import arguments_of, build_op, declare_op
from bridge.runtime.memory import format_bytes, require_memory

__all__ = [
    "Opaque",
    "OpaqueType",
    "Pass",
    "arguments_of",
    "before",
    "blocks",
    "bridge_error_like",
    "build_op",
    "call_jax",
    "cast",
    "check",
    "declare_op",
    "describe",
    "element_type",
    "format_bytes",
    "hide_frames",
    "ir",
    "mlir_context",
    "operations",
    "producer",
    "pytree",
    "random_bits",
    "random_uniform",
    "register_dialect",
    "register_pass",
    "replace",
    "require_memory",
    "source_line",
    "store_as_tensors",
    "torch_dtype",
    "type_parameters",
    "user_line",
    "users",
    "walk",
]
