"""The dense state vector as a method of simulation. It holds any circuit that fits in memory."""

from __future__ import annotations

import functools
from collections.abc import Collection

from bridge import ext
from bridge.ext import ir
from dialects.quantum.ir.register import Layout
from dialects.quantum.simulators import backward, forward, lowering, noise  # noqa: F401  Importing them fills the rules.
from dialects.quantum.simulators.methods import Life, Method
from dialects.quantum.simulators.statevector.native import tables  # noqa: F401
from dialects.quantum.simulators.statevector.native.simulator import NativeSimulator
from dialects.quantum.simulators.statevector.stablehlo.simulator import StablehloSimulator


def _obstacle(layout: Layout, life: Life) -> str | None:
    return next((f"it has no {name}" for name, _ in life if f"quantum.{name}" not in lowering.rules), None)


def _lower(module: ir.Operation, layouts: Collection[Layout], native: bool) -> None:
    in_stablehlo = functools.partial(StablehloSimulator, devices=ext.device_count(module))
    lowering.lower(module, NativeSimulator if native else in_stablehlo)


def _require_memory(module: ir.Operation, layouts: Collection[Layout]) -> None:
    for op in ext.walk(module):
        if op.name in ("quantum.alloc", "quantum.alloc_mixed", "quantum.start_pair"):
            with ext.before(op):
                if (layout := Layout.of_type(op.result.type)) in layouts:
                    layout.require_memory(
                        3 if op.name == "quantum.start_pair" else 1
                    )  # A pair comes from a saved state.


STATEVECTOR = Method(
    "statevector", _obstacle, lambda layout, life: len(life) * 2.0 ** min(layout.qubits, 1000), _lower, _require_memory
)
