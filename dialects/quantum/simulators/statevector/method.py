"""The dense state vector. It holds any circuit that fits in memory."""

from __future__ import annotations

import functools

from dialects.quantum.simulators import backward, forward, lowering, noise  # noqa: F401  Imports enter rules.
from dialects.quantum.simulators.statevector.native import tables  # noqa: F401
from dialects.quantum.simulators.statevector.native.simulator import NativeSimulator
from dialects.quantum.simulators.statevector.stablehlo.simulator import StablehloSimulator


def simulator_class(is_native: bool, devices: int = 1) -> lowering.SimulatorClass:
    return NativeSimulator if is_native else functools.partial(StablehloSimulator, devices=devices)
