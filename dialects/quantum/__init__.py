"""Quantum registers, gates and measurements as PyTorch ops: `from dialects import quantum as qu`.

A gate consumes a register and returns the next one; a readout only looks at it. Wire 0 is the leftmost letter of a
Pauli word and the most significant bit of an index.
"""

import os

from bridge import ext
from dialects.quantum import devices, nn, pipeline
from dialects.quantum.drawing import draw
from dialects.quantum.functions import (
    GATE_FUNCTIONS,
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

ext.hide_frames(os.path.dirname(__file__))
ext.register_drawer("quantum", draw)

h, x, y, z, s, t, sx = (GATE_FUNCTIONS[name] for name in ("h", "x", "y", "z", "s", "t", "sx"))
cnot, cz, swap, toffoli, cswap = (GATE_FUNCTIONS[name] for name in ("cnot", "cz", "swap", "toffoli", "cswap"))
rx, ry, rz, phase, rot = (GATE_FUNCTIONS[name] for name in ("rx", "ry", "rz", "phase", "rot"))
crx, cry, crz, cphase = (GATE_FUNCTIONS[name] for name in ("crx", "cry", "crz", "cphase"))
rxx, ryy, rzz = (GATE_FUNCTIONS[name] for name in ("rxx", "ryy", "rzz"))
