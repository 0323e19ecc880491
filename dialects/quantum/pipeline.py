"""The dialect's place in the compiler."""

from __future__ import annotations

import functools

from bridge import ext
from bridge.ext import ir
from dialects.quantum import backward, forward, gradients, lowering, modifiers, optimize, shifts  # noqa: F401  Imports enter rules.
from dialects.quantum.interop import catalyst, qasm
from dialects.quantum.native.simulator import NativeSimulator
from dialects.quantum.portable import PortableSimulator


@ext.register_pass("quantum-to-stablehlo")
def to_stablehlo(module: ir.Operation) -> None:
    """Simulate registers in StableHLO alone."""
    lowering.lower(module, functools.partial(PortableSimulator, devices=ext.device_count(module)))


@ext.register_pass("quantum-to-native")
def to_native(module: ir.Operation) -> None:
    """Simulate registers by calls to the native kernels."""
    lowering.lower(module, NativeSimulator)


ext.register_dialect(
    "quantum",
    optimize=[optimize.remove_clones, optimize.cancel_inverses, optimize.merge_rotations],
    lower=[to_stablehlo],
    lower_native=[to_native],
    gradient_methods={"parameter-shift": shifts.with_shifts},
    rewrite_graph=modifiers.resolve,
    stages={"qasm": qasm.write, "catalyst": catalyst.write},
    check_runnable=lowering.require_memory,
)
