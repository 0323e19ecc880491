"""The text of each stage, for `Exported.mlir`."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping

import torch
from torch_mlir import ir

from bridge.api import weights as weight_files
from bridge.errors import BridgeError
from bridge.ir.text import print_module
from bridge.lowering.routes import stage_text
from bridge.lowering.stages import Stages
from bridge.lowering.torch_dialect import to_torch_dialect
from bridge.ops.dialects import dialect_stages
from bridge.runtime.compiler import libraries_of

MODULE_STAGES = ("hybrid", "optimized", "runtime", "stablehlo")
"""The stages that have a `main` with the program's arguments and results."""
_RESERVED = ("fx", *MODULE_STAGES, "kernels", "torch")
"""A dialect's stage of any other name wins over ours, so that adding a stage here breaks no dialect."""


@dataclasses.dataclass(frozen=True)
class Printer:
    """Prints the stages of one program. `inlined` has the weights to turn into constants, if that is wanted."""

    program: Stages
    inlined: Mapping[str, torch.Tensor] | None
    locations: bool
    elide: int | None

    def text(self, stage: str) -> str:
        """Raises `BridgeError` if there is no such stage, or it cannot hold this program."""
        owners = {} if stage in _RESERVED else dialect_stages()
        if stage in owners:
            return stage_text(self._module("optimized"), owners[stage], stage)
        if stage not in STAGES:
            raise BridgeError(f"there is no stage {stage!r}", fix=f"use one of {', '.join(STAGES | owners)}")
        return STAGES[stage](self, stage)

    def _module(self, stage: str) -> ir.Operation:
        module = self.program.module(stage)
        if self.inlined is not None:
            module = module.clone(ip=False).operation
            weight_files.inline_weights(module, self.inlined)
        return module

    def _mlir(self, stage: str) -> str:
        return print_module(self._module(stage), locations=self.locations, elide=self.elide)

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
}
