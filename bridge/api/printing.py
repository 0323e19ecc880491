"""The text of each stage, for `Exported.mlir`."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping

import torch
from torch_mlir import ir

from bridge.api import weights as weight_files
from bridge.errors import BridgeError
from bridge.ir.text import print_module
from bridge.lowering.linalg import to_linalg
from bridge.lowering.pipeline import DEFAULT_FORM, Form, kept_dialects
from bridge.lowering.quantized_types import with_quantized_types
from bridge.lowering.routes import stage_text
from bridge.lowering.stages import Stages
from bridge.lowering.torch_dialect import to_torch_dialect
from bridge.ops.dialects import dialect_stages, import_installed
from bridge.ops.irdl_files import irdl_text
from bridge.ops.registry import is_dialect
from bridge.ops.spelling import print_exact
from bridge.runtime.compiler import libraries_of

_MODULE_STAGES = ("hybrid", "optimized", "runtime", "stablehlo", "linalg")
_RESERVED = ("fx", "hybrid", "optimized", "runtime", "stablehlo", "kernels", "torch")
"""A dialect's stage of any other name wins over ours, so that adding a stage here breaks no dialect."""


def has_main(stage: str) -> bool:
    """Whether a stage is a module whose `main` has the program's arguments and results."""
    return stage in _MODULE_STAGES and (stage in _RESERVED or stage not in dialect_stages())


def form_of(stage: str, keeps: object, workarounds: bool) -> Form:
    """The form that these options ask for. Raises `BridgeError` if they do not apply to the stage."""
    form = Form(kept_dialects(keeps), bool(workarounds))
    if form != DEFAULT_FORM and stage not in ("stablehlo", "linalg"):
        raise BridgeError(f"the {stage} stage has one form", fix="use keeps and workarounds with stablehlo or linalg")
    if form.keeps:
        import_installed(form.keeps)
    if unknown := sorted(name for name in form.keeps if not is_dialect(name)):
        raise BridgeError(f"there is no dialect {', '.join(unknown)} to keep", fix="write it as the hybrid stage does")
    return form


@dataclasses.dataclass(frozen=True)
class Printer:
    """Prints the stages of one program. `inlined` has the weights to turn into constants, if that is wanted."""

    program: Stages
    inlined: Mapping[str, torch.Tensor] | None
    locations: bool
    elide: int | None
    form: Form = DEFAULT_FORM

    def text(self, stage: str) -> str:
        """Raises `BridgeError` if there is no such stage, or it cannot hold this program."""
        owners = {} if stage in _RESERVED else dialect_stages()
        if stage in owners:
            return stage_text(self.module("optimized"), owners[stage], stage)
        if stage not in STAGES:
            raise BridgeError(f"there is no stage {stage!r}", fix=f"use one of {', '.join(STAGES | owners)}")
        return STAGES[stage](self, stage)

    def module(self, stage: str) -> ir.Operation:
        """The module of a stage that `has_main`."""
        if stage == "linalg" and self.inlined is not None:  # The constants are StableHLO's.
            plain = dataclasses.replace(self, form=Form(self.form.keeps, False))
            return to_linalg(plain.module("stablehlo"), self.form.keeps)
        module = self.program.module(stage, self.form)
        if self.inlined is not None:
            weight_files.inline_weights(module := module.clone(ip=False).operation, self.inlined)
        return with_quantized_types(module) if stage == "hybrid" else module

    def print(self, module: ir.Operation) -> str:
        """The text of a module."""
        return print_exact(module, locations=self.locations, elide=self.elide)

    def _mlir(self, stage: str) -> str:
        return self.print(self.module(stage))

    def _irdl(self, stage: str) -> str:
        return irdl_text(self.program.module("hybrid"))

    def _fx(self, stage: str) -> str:
        if (captured := self.program.captured) is None:
            raise BridgeError("a program read from IR has no fx stage", fix="ask for a later stage")
        if captured.source is None:
            return f"{captured.graph}\n"
        return captured.source.print_readable(print_output=False).rstrip() + "\n"

    def _torch(self, stage: str) -> str:
        if self.program.captured is None or self.inlined is not None:
            cause = "the torch stage is made from the captured graph, with the weights as arguments"
            raise BridgeError(cause, fix="export the Python program, and do not bind or inline anything")
        return print_module(to_torch_dialect(self.program.captured.graph), locations=self.locations, elide=self.elide)

    def _kernels(self, stage: str) -> str:
        modules = [library.generate() for library in libraries_of(self.program.module("runtime"))]
        return "".join(print_module(each.operation) for each in modules) or "// This program has no native kernels.\n"


STAGES: dict[str, Callable[[Printer, str], str]] = {
    "fx": Printer._fx,
    "hybrid": Printer._mlir,
    "optimized": Printer._mlir,
    "runtime": Printer._mlir,
    "kernels": Printer._kernels,
    "stablehlo": Printer._mlir,
    "torch": Printer._torch,
    "linalg": Printer._mlir,
    "irdl": Printer._irdl,
}
