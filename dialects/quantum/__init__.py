"""Quantum registers, gates and measurements as PyTorch ops: `from dialects import quantum as qu`.

A gate consumes a register and returns the next one; a readout only looks at it. Wire 0 is the leftmost letter of a
Pauli word and the most significant bit of an index.
"""

import os
from collections.abc import Callable
from typing import TYPE_CHECKING

from bridge import ext
from dialects.quantum import devices, nn, pipeline
from dialects.quantum.algorithms import basis_state, excitations, mcx, qft, trotter, uccsd
from dialects.quantum.arguments import Register
from dialects.quantum.averages import average
from dialects.quantum.drawing import draw
from dialects.quantum.functions import (
    GATE_FUNCTIONS,
    adjoint,
    alloc,
    barrier,
    counts,
    ctrl,
    expval,
    expval_z,
    fermionic_excitation,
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
from dialects.quantum.importers import ImportedCircuit, from_qasm, from_qiskit, from_stim
from dialects.quantum.information import density_matrix, entropy, fidelity
from dialects.quantum.mitigation import fold, zne
from dialects.quantum.noise import CHANNEL_FUNCTIONS, kraus, noise_model
from dialects.quantum.observables import group_terms, hermitian, observable

ext.hide_frames(os.path.dirname(__file__))
ext.register_drawer("quantum", draw)

globals().update(GATE_FUNCTIONS | CHANNEL_FUNCTIONS)

if TYPE_CHECKING:

    def __getattr__(name: str) -> Callable[..., Register]:
        """Tells a type checker of the functions of gates and channels, which come from their records."""
