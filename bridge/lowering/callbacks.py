"""Custom ops that have no other way to run become calls back to their PyTorch kernels."""

from __future__ import annotations

import dataclasses
import hashlib
from collections.abc import Collection
from typing import Any

from torch_mlir import ir

from bridge import hlo
from bridge.adapters.torch import pytree
from bridge.errors import BridgeError, SourceLine
from bridge.ir.context import before, source_line
from bridge.ir.passes import register_pass
from bridge.ir.walk import dialect_of, walk
from bridge.ops.definition import OpDefinition
from bridge.ops.effects import EFFECTS
from bridge.ops.lists import replace_results, result_types
from bridge.ops.opaque import opaque_kind
from bridge.ops.registry import definition_for

TARGET = "bridge.callback"


@dataclasses.dataclass(frozen=True)
class Operand:
    """Where an argument is among a custom call's operands, and whether the kernel takes it as a Python number."""

    position: int
    is_number: bool


@dataclasses.dataclass(frozen=True)
class CallSite:
    """One call back: the op, its arguments by name with an `Operand` for each run-time value, and its line."""

    definition: OpDefinition
    arguments: dict[str, Any]
    where: SourceLine | None


call_sites: dict[str, CallSite] = {}
"""By the `site` attribute of the custom call. That is a digest, so compiling a program again adds nothing."""


def is_callback(op: ir.Operation) -> bool:
    """Whether `op` is a custom call to a PyTorch kernel."""
    return op.name == "stablehlo.custom_call" and op.attributes["call_target_name"].value == TARGET


def callback_sites(module: ir.Operation) -> list[CallSite]:
    """The calls back in a lowered module, in program order."""
    return [call_sites[op.attributes["backend_config"]["site"].value] for op in walk(module) if is_callback(op)]


def called_back(module: ir.Operation) -> list[str]:
    """The names of the ops that a lowered module runs by a call back, sorted."""
    return sorted({site.definition.name for site in callback_sites(module)})


def _call_back(op: ir.Operation, definition: OpDefinition) -> list[hlo.Tensor]:
    if any(opaque_kind(value.type) for value in (*op.operands, *op.results)):
        raise BridgeError(f"{op.name} has no lowering for its opaque type", fix="give its dialect a lowering pass")
    operands: list[hlo.Tensor] = []

    def pass_on(value: hlo.Tensor) -> Operand:
        operands.append(value)
        return Operand(len(operands) - 1, isinstance(value, hlo.Scalar))

    site = CallSite(
        definition, pytree.tree_map_only(hlo.Tensor, pass_on, definition.read(op)), source_line(op.location)
    )
    digest = hashlib.sha256(repr((op.name, site.arguments, site.where)).encode()).hexdigest()[:16]
    call_sites[digest] = site
    config = {"op": op.name, "site": digest}
    return hlo.custom_call(TARGET, result_types(op), operands, config=config, has_side_effect=True)


@register_pass("call-back")
def call_back(module: ir.Operation) -> None:
    """Replace every custom op that is left by a call to its PyTorch kernel."""
    call_back_rest(module, ())


def call_back_rest(module: ir.Operation, keeps: Collection[str]) -> None:
    """`call_back`, but for the ops of the dialects that it `keeps`."""
    for op in walk(module):
        definition = definition_for(op)
        if definition is not None and op.name not in EFFECTS and dialect_of(op) not in keeps:
            with before(op):
                results = _call_back(op, definition)
            replace_results(op, results)
