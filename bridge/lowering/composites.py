"""What the user keeps whole becomes a `stablehlo.composite`, with its ordinary lowering as the decomposition."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from bridge import hlo
from bridge.errors import BridgeError
from bridge.graph.passes.outline import Whole, composite
from bridge.graph.transforms import MODULE_OPERANDS
from bridge.lowering.importer import Subgraph, as_ir_value, import_graph
from bridge.lowering.routines import build_composite
from bridge.lowering.table import rule


def _require_tensors(whole: Whole, values: Sequence[Any]) -> None:
    for value in values:
        if not isinstance(value, hlo.Tensor):
            cause = f"{whole.name} takes or returns a {value.kind.noun}, so it cannot be kept whole"
            raise BridgeError(cause, fix="keep only ops and modules that work on tensors")


rule(MODULE_OPERANDS)(lambda out, tensors: None)


@rule(composite)
def _composite(out: Any, whole: Whole, body: Subgraph, inputs: Sequence[Any]) -> list[hlo.Tensor]:
    def decomposition(*arguments: hlo.Tensor) -> list[hlo.Tensor]:
        _require_tensors(whole, results := [as_ir_value(value) for value in import_graph(body.graph, arguments)])
        return results

    _require_tensors(whole, operands := [as_ir_value(value) for value in inputs])
    return build_composite(whole.name, whole.attributes, operands, decomposition)
