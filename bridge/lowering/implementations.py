"""The ways a user can give an op to run compiled."""

from __future__ import annotations

import dataclasses
import enum
from collections.abc import Callable
from typing import Any

from bridge.adapters.torch import OpOverload, is_custom
from bridge.errors import BridgeError
from bridge.graph.passes.decompose import forget_expansions, own_decompositions
from bridge.lowering.table import Function, rules
from bridge.ops.registry import overload


class Route(enum.Enum):
    TORCH = "register_lowering"
    BUILDER = "register_builder"
    JAX = "register_jax"
    KERNEL = "register_kernel"
    REGIONS = "region_op"


@dataclasses.dataclass(frozen=True)
class Implementation:
    route: Route
    function: Callable[..., Any]


# An op may have one of each: a kernel for the `cpu` target, and a portable rule for the others.
_kernels: dict[OpOverload, Implementation] = {}
_portable: dict[OpOverload, Implementation] = {}
defaults: dict[str, Implementation] = {}
"""Our rules for ops of PyTorch's other libraries, by name, since those may not be loaded. A user's rule wins."""


def implementation_of(op: OpOverload, *, native: bool) -> Implementation | None:
    return (_kernels.get(op) if native else None) or _portable.get(op) or defaults.get(str(op))


def _registering(route: Route, op: object, replace: bool) -> Callable[[Function], Function]:
    target = overload(op)
    if not is_custom(target) and route not in (Route.TORCH, Route.BUILDER):
        raise BridgeError(f"{route.value} is for custom ops, not {target}", fix="use register_lowering")
    tables: list[dict[Any, Any]] = [_kernels if route is Route.KERNEL else _portable]
    if not is_custom(target):
        tables = [own_decompositions, rules] if route is Route.TORCH else [rules, own_decompositions]

    def register(function: Function) -> Function:
        if not replace and any(target in table for table in tables):
            raise BridgeError(f"{target} has a rule already", fix="pass replace=True to use this one instead")
        for table in tables:
            table.pop(target, None)
        tables[0][target] = Implementation(route, function) if is_custom(target) else function
        forget_expansions()
        return function

    return register


def register_expansion(op: OpOverload, expand: Callable[..., Any]) -> None:
    """Compile an op with regions by `expand(definition, op)`, which builds and returns its results."""
    _registering(Route.REGIONS, op, True)(expand)


def register_lowering(op: object, *, replace: bool = False) -> Callable[[Function], Function]:
    """Decorator: compile `op` as this function of torch ops, which takes the op's own arguments."""
    return _registering(Route.TORCH, op, replace)


def register_builder(op: object, *, replace: bool = False) -> Callable[[Function], Function]:
    """Decorator: compile `op` by `rule(out, *args)`, which builds StableHLO with `bridge.hlo`.

    `out` is the `hlo.Spec` of the result, or a list of them.
    """
    return _registering(Route.BUILDER, op, replace)


def register_jax(op: object, *, replace: bool = False) -> Callable[[Function], Function]:
    """Decorator: compile `op` as this JAX function, which takes the op's own arguments."""
    return _registering(Route.JAX, op, replace)


def register_kernel(op: object, *, replace: bool = False) -> Callable[[Function], Function]:
    """Decorator: on the `cpu` target, run `op` as native code that `kernel(out, *args)` writes with `bridge.kernels`.

    Tensors come as row-major `kernels.Buffer`s. `out` is the one to fill, or a list of them.
    """
    return _registering(Route.KERNEL, op, replace)


def is_overridden(op: OpOverload) -> bool:
    """Whether a rule is registered for this op of a dialect, and so takes the place of the dialect's own lowering."""
    return implementation_of(op, native=True) is not None
