"""The passes between the stages."""

from __future__ import annotations

import contextlib
import dataclasses
import io
from collections.abc import Callable, Sequence

from torch_mlir import ir

from bridge.capture.captured import Captured
from bridge.errors import BridgeError, GradientWarning, warn
from bridge.ir.context import diagnostic_error, source_line
from bridge.ir.passes import Observer, Pass, may_change_values, run_passes
from bridge.ir.walk import walk
from bridge.lowering import composites, rules  # noqa: F401  Importing them fills the table.
from bridge.lowering.callbacks import call_back, callback_sites
from bridge.lowering.custom_ops import lower_custom_ops, lower_custom_ops_native
from bridge.lowering.effects import thread_effects
from bridge.lowering.importer import import_program
from bridge.lowering.portability import portable_dynamic_ops
from bridge.lowering.scf_to_stablehlo import scf_to_stablehlo
from bridge.ops.dialects import dialects_of
from bridge.ops.linearity import check_consumption
from bridge.support.timing import stage

_PASS_MISSES_GRADIENT = (
    "the pass {} changes the program, but the gradient is that of the program before it. "
    "If the results stay the same, register the pass with keeps_values=True"
)


@stage("rules")
def to_hybrid(captured: Captured, keep_whole: Sequence[object] = ()) -> ir.Operation:
    module = import_program(captured, keep_whole)
    try:
        module.verify()
    except ir.MLIRError as error:
        raise diagnostic_error(error, "the program is not valid") from None
    run_passes(module, [check_consumption, "cse"])
    return module


@dataclasses.dataclass(frozen=True)
class Pipeline:
    """Each method leaves its argument as it is, and returns the module of a later stage."""

    user_passes: Sequence[Pass | str] = ()
    optimize: bool = True
    allow_custom_calls: bool = False
    observe: Observer | None = None
    observing_graphs: Callable[[], contextlib.AbstractContextManager[None]] = contextlib.nullcontext
    """Gives the context for the FX passes on the way to `hybrid`."""

    @property
    def is_plain(self) -> bool:
        """Whether it is the default, which no user's pass or dump looks into."""
        return self.optimize and not self.user_passes and self.observe is None

    def optimized(self, hybrid: ir.Operation, *, is_differentiated: bool = False) -> ir.Operation:
        """The `optimized` stage. Warns if a user's pass changes a program whose gradient has been built already."""
        module = hybrid.clone(ip=False).operation
        for step in self.user_passes:
            before = _bytecode(module) if is_differentiated and may_change_values(step) else None
            run_passes(module, [step], self.observe)
            if before and before != _bytecode(module):
                warn(_PASS_MISSES_GRADIENT.format(getattr(step, "name", step)), GradientWarning)
        own = [step for dialect in dialects_of(module) for step in dialect.optimize] if self.optimize else []
        run_passes(module, [*own, check_consumption, "cse"], self.observe)
        return module

    def lowered(self, optimized: ir.Operation, *, native: bool) -> ir.Operation:
        """The `runtime` stage if `native`, and else the `stablehlo` stage."""
        module = optimized.clone(ip=False).operation
        run_passes(module, [lower_custom_ops_native if native else lower_custom_ops], self.observe)
        own = [step for dialect in dialects_of(module) for step in (dialect.lower_native if native else dialect.lower)]
        run_passes(module, [*own, call_back], self.observe)
        if not (native or self.allow_custom_calls):
            _refuse_callbacks(module)
            _refuse_custom_calls(module)
        last: list[Pass | str] = ["chlo-legalize-to-stablehlo", portable_dynamic_ops, scf_to_stablehlo, thread_effects]
        run_passes(module, [*last, "cse"], self.observe)
        _require_stablehlo(module)
        return module


def _bytecode(module: ir.Operation) -> bytes:
    module.write_bytecode(stream := io.BytesIO())
    return stream.getvalue()


def _refuse_callbacks(module: ir.Operation) -> None:
    if sites := callback_sites(module):
        raise BridgeError(
            f"StableHLO alone cannot run {', '.join(sorted({site.definition.name for site in sites}))}",
            fix="give it a rule with @bridge.register_lowering, use the cpu target, or allow custom calls",
        ).at(sites[0].where)


def _refuse_custom_calls(module: ir.Operation) -> None:
    for op in walk(module):
        if op.name == "stablehlo.custom_call":
            raise BridgeError(
                f"the program needs the custom call {op.attributes['call_target_name'].value}, which is not portable",
                fix="use the cpu target, or allow custom calls",
            ).at(source_line(op.location))


def _require_stablehlo(module: ir.Operation) -> None:
    for op in walk(module):
        if not op.name.startswith(("stablehlo.", "func.")):
            cause = f"{op.name} has no lowering to StableHLO"
            raise BridgeError(cause, fix="write it in StableHLO ops, or lower it with a pass").at(
                source_line(op.location)
            )
