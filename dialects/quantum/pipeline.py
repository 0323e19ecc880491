"""The dialect's place in the compiler."""

from __future__ import annotations

import functools

from torch import fx

from bridge import ext
from bridge.ext import ir
from dialects.quantum import importers, noise
from dialects.quantum.devices import Stim
from dialects.quantum.formats import catalyst, qasm, qasm2
from dialects.quantum.gradients import (
    adjoint,  # noqa: F401  Imports enter rules.
    fusion,
    parameter_shift,
)
from dialects.quantum.simulators import methods
from dialects.quantum.transforms import (
    batching,
    modifiers,
    pack,
    peephole,
)
from dialects.quantum.transforms.elide_clones import elide_clones
from dialects.quantum.transforms.mark_shots import mark_shots
from dialects.quantum.transforms.outcome_sums import warn_of_sums

batching.register_rules()
ext.register_reader(".qasm", functools.partial(importers.as_program, importers.from_qasm))
ext.register_reader(".stim", functools.partial(importers.as_program, importers.from_stim))
ext.register_target("stim", Stim)


@ext.register_pass("quantum-to-stablehlo")
def to_stablehlo(module: ir.Operation) -> None:
    """Simulate registers in StableHLO alone."""
    methods.lower(module, native=False)


@ext.register_pass("quantum-to-native")
def to_native(module: ir.Operation) -> None:
    """Simulate registers by calls to the native kernels."""
    methods.lower(module, native=True)


def _rewrite_graph(graph: fx.Graph) -> None:
    noise.require_noise_applied(graph)
    mark_shots(graph)
    modifiers.resolve(graph)
    warn_of_sums(graph)


ext.register_dialect(
    "quantum",
    optimize=[elide_clones, peephole.cancel_inverses, peephole.merge_rotations],
    lower=[to_stablehlo],
    lower_native=[to_native],
    gradient_methods={"parameter-shift": parameter_shift.apply_shift_rule},
    rewrite_graph=_rewrite_graph,
    stages={"qasm": qasm.write, "qasm2": qasm2.write, "catalyst": catalyst.write},
    run_ops=pack.RUN_OPS,
    pack_run=pack.pack_run,
    methods=methods.NAMES,
    fuse_graph=fusion.fuse_lives,
    check_runnable=methods.require_memory,
)
