"""The extension interface: with `bridge`, `bridge.hlo` and `bridge.kernels`, all that a dialect may import."""

from torch_mlir import ir

from bridge.adapters.torch import is_in_forward_mode, is_tracing, is_transforming, pytree
from bridge.autodiff.activity import Activity, analyze_activity, region_activities
from bridge.autodiff.batching import register_batching
from bridge.autodiff.rules import (
    OpaqueGradient,
    OpaqueOperand,
    is_creating_graph,
    register_gradient,
    register_opaque_gradient,
)
from bridge.autodiff.scopes import Scope
from bridge.autodiff.tape import Reversal, reverse_branches
from bridge.capture.context import CapturePass, is_capturing
from bridge.capture.control_flow.closure_conversion import rehearse
from bridge.capture.control_flow.primitives import call_region_op
from bridge.capture.guards.monitor import Sealed, unwatched
from bridge.capture.modes.counters import exact_value
from bridge.capture.modes.recording import call_op
from bridge.errors import SourceLine, bridge_error_like, hide_frames, user_line, warn
from bridge.graph.deferred.packing import Run
from bridge.graph.nodes import GraphBuilder, Rewriter, all_nodes, example, outputs, placeholders
from bridge.graph.regions import RegionCall, RegionOp, region_call, register_region_op, trip_count
from bridge.graph.tracing import call_traced
from bridge.ir.context import before, mlir_context, source_line
from bridge.ir.dtypes import describe, element_type, torch_dtype
from bridge.ir.passes import Pass, register_pass
from bridge.ir.walk import blocks, main_function, operations, producer, replace, users, walk
from bridge.lowering.from_jax import call_jax
from bridge.lowering.implementations import is_overridden
from bridge.lowering.routes import Target
from bridge.ops.commands import register_drawer, register_reader
from bridge.ops.definition import bind
from bridge.ops.dialects import register_dialect
from bridge.ops.effects import check, keys_of_trips, random_bits, random_uniform
from bridge.ops.irdl_files import load_irdl
from bridge.ops.linearity import is_branch
from bridge.ops.methods import MethodChoice, MethodRequest, method_request
from bridge.ops.opaque import Opaque, OpaqueType, cast, opaque_kind, store_as_tensors, type_parameters
from bridge.ops.parsing import parse_module
from bridge.ops.registry import arguments_of, build_op, declare_op
from bridge.ops.splitting import device_count, split_over_devices
from bridge.ops.typed_attributes import Attribute
from bridge.regions.declared import region_op
from bridge.runtime.folding import evaluate
from bridge.runtime.memory import format_bytes, require_memory
from bridge.support.files import write_atomically
from bridge.targets.protocol import register_target

Role, find_roles = Activity, analyze_activity  # The released names.

# What a dialect's author needs first: declaring ops, and reading and rewriting their IR.
__all__ = [
    "Attribute",
    "Opaque",
    "OpaqueType",
    "Pass",
    "Target",
    "arguments_of",
    "before",
    "blocks",
    "build_op",
    "call_jax",
    "cast",
    "check",
    "declare_op",
    "ir",
    "load_irdl",
    "operations",
    "producer",
    "random_bits",
    "random_uniform",
    "region_op",
    "register_dialect",
    "register_pass",
    "replace",
    "store_as_tensors",
    "users",
    "walk",
]
ESSENTIALS = tuple(__all__)

# Advanced: FX graphs, gradients of opaque types, region ops, meshes, export formats and messages.
__all__ += [
    "Activity",
    "CapturePass",
    "GraphBuilder",
    "MethodChoice",
    "MethodRequest",
    "OpaqueGradient",
    "OpaqueOperand",
    "RegionCall",
    "RegionOp",
    "Reversal",
    "Rewriter",
    "Role",
    "Run",
    "Scope",
    "Sealed",
    "SourceLine",
    "all_nodes",
    "analyze_activity",
    "bind",
    "bridge_error_like",
    "call_op",
    "call_region_op",
    "call_traced",
    "describe",
    "device_count",
    "element_type",
    "evaluate",
    "exact_value",
    "example",
    "find_roles",
    "format_bytes",
    "hide_frames",
    "is_branch",
    "is_capturing",
    "is_creating_graph",
    "is_in_forward_mode",
    "is_overridden",
    "is_tracing",
    "is_transforming",
    "keys_of_trips",
    "main_function",
    "method_request",
    "mlir_context",
    "opaque_kind",
    "outputs",
    "parse_module",
    "placeholders",
    "pytree",
    "region_activities",
    "region_call",
    "register_batching",
    "register_drawer",
    "register_gradient",
    "register_opaque_gradient",
    "register_reader",
    "register_region_op",
    "register_target",
    "rehearse",
    "require_memory",
    "reverse_branches",
    "source_line",
    "split_over_devices",
    "torch_dtype",
    "trip_count",
    "type_parameters",
    "unwatched",
    "user_line",
    "warn",
    "write_atomically",
]
