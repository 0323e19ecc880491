"""The table of rules from FX to StableHLO. The ops in it are the primitive set; all others decompose."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

from bridge.graph.passes.decompose import own_decompositions

Function = TypeVar("Function", bound=Callable[..., Any])

rules: dict[Any, Callable[..., Any]] = {}
"""`rule(out, *args, **kwargs)` gets the `hlo.Spec` of its result (a list for several), then the op's arguments with
every default filled in: `hlo.Tensor` for a tensor, `hlo.Scalar` for a number known only at run time."""


def is_primitive(op: Any) -> bool:
    """Whether backends meet this op. The rule of one that has a decomposition too is only a shortcut to StableHLO."""
    return op in rules and op not in own_decompositions


def _entering(table: dict[Any, Callable[..., Any]], targets: tuple[Any, ...]) -> Callable[[Function], Function]:
    def enter(function: Function) -> Function:
        for target in targets:
            if target in table:
                raise ValueError(f"{target} has two entries")
            table[target] = function
        return function

    return enter


def rule(*targets: Any) -> Callable[[Function], Function]:
    return _entering(rules, targets)


def decomposition(*targets: Any) -> Callable[[Function], Function]:
    """Decorator: write ops in other torch ops, where PyTorch has no such decomposition or an unsuitable one."""
    return _entering(own_decompositions, targets)
