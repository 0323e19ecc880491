"""The pass that gives ops their native forms."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

from torch_mlir import ir

from bridge import hlo
from bridge.ir.passes import register_pass
from bridge.ir.patterns import convert_ops
from bridge.ir.walk import users
from bridge.lowering.native import elementary, lapack, products, scans, scattering, sorting
from bridge.lowering.routines import routine_of

_FACTORIZATIONS = ("cholesky", "solve_triangular", "lu", "householder", "householder_product", "eigh", "svd", "eig")
_ROUTINES: dict[str, Callable[..., Any]] = {
    "sort": sorting.sort,
    "scan": scans.scan,
    "scatter": scattering.scatter,
    **{n: getattr(lapack, n) for n in _FACTORIZATIONS},
}
"""Each takes a composite's operands and attributes, and builds its results or returns None."""


def _wanted(op: ir.Operation, dim: int) -> int | None:
    """How many elements along `dim` are read of the results, if only slices read them."""
    readers = [user for result in op.results for user in users(result)]
    if not all(reader.name == "stablehlo.slice" and dim in range(reader.result.type.rank) for reader in readers):
        return None
    return max((reader.attributes["limit_indices"][dim] for reader in readers), default=None)


def _routine(op: ir.Operation) -> list[ir.Value] | None:
    """The IR may come from a file, so nothing is taken on trust: what does not fit runs as its decomposition."""
    name, operands = routine_of(op), list(map(hlo.Tensor, op.operands))
    if name not in _ROUTINES or not all(x.type.has_static_shape and 0 not in x.type.shape for x in operands):
        return None
    options = {x.name: getattr(x.attr, "value", None) for x in op.attributes.get("composite_attributes", ())}
    if name == "sort" and isinstance(options.get("dim"), int):
        options["wanted"] = _wanted(op, options["dim"])  # type: ignore[arg-type]
    try:
        inspect.signature(_ROUTINES[name]).bind(*operands, **options)
    except TypeError:
        return None
    if name in _FACTORIZATIONS and not lapack.has_routines(operands[0]):
        return None
    results = _ROUTINES[name](*operands, **options)
    return [x.value for x in results] if results and [x.type for x in results] == list(op.results.types) else None


@register_pass("native-routines")
def native_routines(module: ir.Operation) -> None:
    """Call LAPACK or a kernel for the composites that stand for our routines."""
    convert_ops(module, {"stablehlo.composite": _routine})


@register_pass("native-ops")
def native_ops(module: ir.Operation) -> None:
    """Call a kernel for each large product, convolution, remainder and trigonometric function."""
    contractions = {"stablehlo.dot_general": products.dot, "stablehlo.convolution": products.convolution}
    convert_ops(module, contractions | dict.fromkeys(elementary.FUNCTIONS, elementary.elementary))
