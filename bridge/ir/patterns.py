"""Replacing ops by their names, on MLIR's pattern rewriter."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch_mlir import ir, rewrite

from bridge.ir.context import before

Conversion = Callable[[ir.Operation], Sequence[ir.Value] | None]
"""Builds what replaces an op and returns its results, or returns None to leave the op as it is."""


def convert_ops(module: ir.Operation, conversions: Mapping[str, Conversion]) -> None:
    """Apply to each op the conversion under its name, once, in program order and inner ops first.

    New ops go in front of the old one, and get its source line.
    """
    failures: list[BaseException] = []

    def apply(convert: Conversion, view: Any, rewriter: Any) -> bool:
        try:
            with before(view.operation):
                results = None if failures else convert(view.operation)
        except BaseException as error:  # It must not unwind through the driver's C++ frames.
            failures.append(error)
            return True
        if results is not None:
            rewriter.replace_op(view, list(results))
        return results is None

    patterns = rewrite.RewritePatternSet()
    for name, convert in conversions.items():
        patterns.add(name, functools.partial(apply, convert))
    rewrite.walk_and_apply_patterns(module, patterns.freeze())
    if failures:
        raise failures[0]
