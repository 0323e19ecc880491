"""Quantum registers, gates and measurements as PyTorch ops: `from dialects import quantum as qu`.

A gate consumes a register and returns the next one; a readout only looks at it. Wire 0 is the leftmost letter of a
Pauli word and the most significant bit of an index.
"""

import os
from collections.abc import Callable
from typing import TYPE_CHECKING

from bridge import ext
from dialects.quantum import devices, nn, pipeline
from dialects.quantum.averages import average
from dialects.quantum.drawing import draw
from dialects.quantum.functions import (
    GATE_FUNCTIONS,
    Register,
    adjoint,
    alloc,
    counts,
    ctrl,
    expval,
    expval_z,
    measure,
    pauli_rot,
    prepare,
    probs,
    reset,
    sample,
    shots,
    state,
    unitary,
    var,
)
from dialects.quantum.geometry import metric_tensor

ext.hide_frames(os.path.dirname(__file__))
ext.register_drawer("quantum", draw)

globals().update(GATE_FUNCTIONS)

if TYPE_CHECKING:

    def __getattr__(name: str) -> Callable[..., Register]:
        """Tells a type checker of the gates' functions, which come from their records."""
