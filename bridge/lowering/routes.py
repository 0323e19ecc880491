"""Ways out of the compiler that leave a dialect's ops to someone else: files, dialects' stages and their targets."""

from __future__ import annotations

import abc

from torch_mlir import ir

from bridge.errors import BridgeError
from bridge.ir.passes import run_passes
from bridge.ir.walk import dialects_in
from bridge.lowering.custom_ops import lower_custom_ops
from bridge.lowering.portability import INLINE, portable_dynamic_ops
from bridge.lowering.signature import size_rules
from bridge.ops.dialects import Dialect, dialects_of


class Target(abc.ABC):
    """A value for `target=` that runs some dialect's ops in its own way. The rest runs as on the `cpu` target."""

    @abc.abstractmethod
    def lower(self, module: ir.Operation) -> None:
        """Rewrite a copy of the `optimized` stage in place. The compiled program keeps this object alive.

        Custom ops that it builds, and that have no rule, call back to their PyTorch kernels in program order.
        """


def with_classical_lowered(optimized: ir.Operation) -> ir.Operation:
    """A copy in which CHLO, and the custom ops that have a portable rule, are StableHLO."""
    module = optimized.clone(ip=False).operation
    run_passes(module, [lower_custom_ops, "chlo-legalize-to-stablehlo", portable_dynamic_ops, "cse"])
    return module


def stage_text(optimized: ir.Operation, owner: Dialect, stage: str) -> str:
    """The text of a stage that the dialect `owner` adds. Raises `BridgeError` if the program cannot have it."""
    if owner.name not in dialects_in(optimized):
        raise BridgeError(
            f"the {stage} stage is for programs with ops of the {owner.name} dialect", fix="use the stablehlo stage"
        )
    if size_rules(optimized):
        raise BridgeError(f"the {stage} stage cannot have dynamic sizes", fix="export the program with fixed sizes")
    module = with_classical_lowered(optimized)
    others = [step for dialect in dialects_of(module) if dialect is not owner for step in dialect.lower]
    run_passes(module, [*others, *INLINE])
    return owner.stages[stage](module)
