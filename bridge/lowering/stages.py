"""One program's MLIR modules, from `hybrid` to StableHLO."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence

from torch_mlir import ir

from bridge.capture.captured import Captured
from bridge.errors import BridgeError
from bridge.ir.context import source_line
from bridge.ir.walk import walk
from bridge.lowering.implementations import is_overridden
from bridge.lowering.linalg import to_linalg
from bridge.lowering.pipeline import DEFAULT_FORM, Form, Pipeline, to_hybrid
from bridge.ops.dialects import dialects_of
from bridge.ops.methods import MethodChoice, repeat_choices, requesting


@dataclasses.dataclass(eq=False)
class Stages:
    """Builds each stage's module when it is first asked for. Use it inside `mlir_context`, and edit only copies."""

    given: Captured | None
    """The FX graph, perhaps with packed runs. A program that was read from IR has none, and starts from `parsed`."""
    pipeline: Pipeline
    keep_whole: Sequence[object] = ()
    parsed: ir.Operation | None = None
    saves_from: int | None = None
    """In a forward program, the position of the first result that is only for the backward one."""
    built: dict[object, ir.Operation] = dataclasses.field(default_factory=dict)
    _choices: dict[object, list[MethodChoice]] = dataclasses.field(default_factory=dict)

    @functools.cached_property
    def captured(self) -> Captured | None:
        """The FX graph with a node for each call."""
        return self.given and self.given.expanded()

    @property
    def packed(self) -> Stages:
        """The stages on the way to `runtime`: those of the graph with packed runs, unless something needs each op."""
        return self._packed or self

    @functools.cached_property
    def _packed(self) -> Stages | None:
        if self.given is None or self.given.expand is None or self.keep_whole or not self.pipeline.is_plain:
            return None
        packed = Stages(dataclasses.replace(self.given, expand=None), self.pipeline)
        try:
            dialects = dialects_of(packed.module("hybrid"))
        except BridgeError:  # Only an op for each call can name the line of a wrong one.
            return None
        has_rule = any(is_overridden(op) for dialect in dialects for op in dialect.run_ops)
        return None if has_rule or not all(dialect.run_ops for dialect in dialects) else packed

    def built_hybrid(self) -> ir.Operation | None:
        """A module with the signature of `main`, if one is at hand."""
        return (vars(self).get("_packed") or self).built.get("hybrid")

    def module(self, stage: str, form: Form = DEFAULT_FORM) -> ir.Operation:
        """The module of `hybrid`, `optimized` or `runtime`, or that of `stablehlo` or `linalg` in some `form`."""
        key = stage if form == DEFAULT_FORM else (stage, form)
        if key not in self.built:
            with requesting(method=self.pipeline.method) as self._choices[key]:
                self.built[key] = self._build(stage, form)
        repeat_choices(self._choices.get(key, []))
        return self.built[key]

    def _build(self, stage: str, form: Form) -> ir.Operation:
        if stage == "linalg":
            return to_linalg(self.module("stablehlo", Form(form.keeps, False)), form.keeps, self.pipeline.observe)
        if stage == "runtime" and self.packed is not self:
            return self.packed.module(stage)
        if stage == "optimized":
            return self.pipeline.optimized(self.module("hybrid"), is_differentiated=self.saves_from is not None)
        if stage != "hybrid":
            return self.pipeline.lowered(self.module("optimized"), native=stage == "runtime", form=form)
        with self.pipeline.observing_graphs():
            hybrid = to_hybrid(self.captured, self.keep_whole) if self.captured else self.parsed
        if self.pipeline.observe:
            self.pipeline.observe("hybrid", hybrid)
        return hybrid

    def require_values(self) -> None:
        """Raise `BridgeError` if the program was read from text in which constants were elided."""
        for op in walk(self.parsed) if self.parsed else ():
            value = op.attributes["value"] if op.name == "stablehlo.constant" else None
            if not isinstance(value, ir.DenseElementsAttr | None) and str(value).startswith("dense_resource"):
                cause = "the values of a constant were elided"
                raise BridgeError(cause, fix="export the program again without eliding").at(source_line(op.location))
