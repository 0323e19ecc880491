"""The passes between the stages."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import io
from collections.abc import Callable, Collection, Sequence
from typing import Any

from torch_mlir import ir

from bridge.capture.captured import Captured
from bridge.errors import BridgeError, GradientWarning, warn
from bridge.ir.context import diagnostic_error, source_line
from bridge.ir.passes import Observer, Pass, may_change_values, run_passes
from bridge.ir.walk import walk
from bridge.lowering import composites, quantization, rules  # noqa: F401  Importing them fills the table.
from bridge.lowering.callbacks import call_back, call_back_rest, callback_sites
from bridge.lowering.custom_ops import expand_custom_ops, lower_custom_ops, lower_custom_ops_native
from bridge.lowering.effects import thread_effects
from bridge.lowering.importer import import_program
from bridge.lowering.native.forms import native_ops, native_routines
from bridge.lowering.portability import portable_dynamic_ops, shape_of_to_stablehlo
from bridge.lowering.routines import inline_routines
from bridge.lowering.scf_to_stablehlo import scf_to_stablehlo
from bridge.lowering.simplify_sizes import simplify_sizes
from bridge.lowering.stablehlo_to_scf import stablehlo_to_scf
from bridge.ops.dialects import dialects_of
from bridge.ops.linearity import check_consumption
from bridge.ops.methods import AUTO
from bridge.ops.opaque import opaque_kind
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
class Form:
    """What a consumer wants of the `stablehlo` stage."""

    keeps: frozenset[str] = frozenset()
    """The dialects whose ops stay as they are."""
    workarounds: bool = True
    """Whether to spell ops on dynamic sizes as IREE needs them."""
    routines: bool = False
    """Whether routines, such as factorizations, stay composites, as in a saved program."""


DEFAULT_FORM = Form()


def kept_dialects(keeps: object) -> frozenset[str]:
    """The value of `keeps=` as a set. Raises `BridgeError` unless it lists dialects that can be kept."""
    if not isinstance(keeps, list | tuple | set | frozenset) or not all(isinstance(name, str) for name in keeps):
        raise BridgeError("keeps must be a list of dialects' names", fix='write keeps=["npu"]')
    for name in keeps:
        if not name.isidentifier() or name in ("bridge", "builtin", "func", "scf", "stablehlo"):
            raise BridgeError(f"{name!r} is not a dialect that can be kept", fix="name the dialect of some custom ops")
    return frozenset(keeps)


@dataclasses.dataclass(frozen=True)
class Pipeline:
    """Each method leaves its argument as it is, and returns the module of a later stage."""

    user_passes: Sequence[Pass | str] = ()
    optimize: bool = True
    allow_custom_calls: bool = False
    observe: Observer | None = None
    observing_graphs: Callable[[], contextlib.AbstractContextManager[None]] = contextlib.nullcontext
    """Gives the context for the FX passes on the way to `hybrid`."""
    method: str = AUTO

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

    def lowered(
        self, optimized: ir.Operation, *, native: bool, form: Form = DEFAULT_FORM, offload: Pass | None = None
    ) -> ir.Operation:
        """The `runtime` stage if `native`, and else the `stablehlo` stage.

        `offload` is a pass that takes the kept ops out, once all around them is StableHLO.
        """
        module, keeps = optimized.clone(ip=False).operation, form.keeps
        whole = lower_custom_ops_native if native else lower_custom_ops
        expand = Pass(whole.name, functools.partial(expand_custom_ops, native=native, keeps=keeps))
        routines = [native_routines, inline_routines] if native and not offload else [inline_routines]
        run_passes(module, [expand], self.observe)
        run_passes(module, [] if form.routines else routines)  # Unobserved, since the numbers of dumps are released.
        dialects = [dialect for dialect in dialects_of(module) if dialect.name not in keeps]
        own = [step for dialect in dialects for step in (dialect.lower_native if native else dialect.lower)]
        run_passes(module, [*own, Pass(call_back.name, functools.partial(call_back_rest, keeps=keeps))], self.observe)
        if not (native or self.allow_custom_calls):
            _refuse_callbacks(module)
            _refuse_custom_calls(module)
        run_passes(module, [] if "chlo" in keeps else ["chlo-legalize-to-stablehlo"], self.observe)
        sizes: list[Any] = [portable_dynamic_ops] if form.workarounds else [shape_of_to_stablehlo, simplify_sizes]
        last = [scf_to_stablehlo, *([offload, call_back] if offload else []), thread_effects]
        if any(opaque_kind(value.type) for op in (walk(module) if keeps else ()) for value in op.results):
            last = [Pass("thread-effects", functools.partial(_around_opaque_values, last))]
        run_passes(module, [*sizes, *last], self.observe)
        run_passes(module, [native_ops] * native)
        run_passes(module, ["cse"], self.observe)
        _require_stablehlo(module, () if offload else keeps)
        return module


def _around_opaque_values(passes: Sequence[Pass], module: ir.Operation) -> None:
    """StableHLO's regions may not carry an opaque value. Those that would are its ops only until these passes end."""
    for step in passes:
        step.rewrite(module)
    stablehlo_to_scf(module, lambda op: any(map(opaque_kind, op.results.types)))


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


def _require_stablehlo(module: ir.Operation, keeps: Collection[str]) -> None:
    allowed = ("stablehlo.", "func.", *(f"{name}." for name in keeps))
    allowed += ("scf.", "tensor.extract") if keeps else ()
    for op in walk(module):
        if not op.name.startswith(allowed):
            cause = f"{op.name} has no lowering to StableHLO"
            raise BridgeError(cause, fix="write it in StableHLO ops, or lower it with a pass").at(
                source_line(op.location)
            )
