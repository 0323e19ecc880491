"""The gradient of one op: PyTorch's own formula, traced, or a rule that a dialect registered."""

from __future__ import annotations

import contextlib
import contextvars
import copy
import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from bridge.adapters.torch import OpOverload, has_autograd_kernel, is_custom, pytree
from bridge.autodiff.surrogates import SURROGATES
from bridge.errors import BridgeError
from bridge.ops.definition import unbind
from bridge.ops.opaque import OpaqueType
from bridge.ops.registry import overload


class OpaqueOperand(NamedTuple):
    """What a gradient rule gets for an opaque operand. The backward program never sees the value itself."""

    saved: torch.Tensor
    """Its `OpaqueGradient.save`, which costs nothing if the rule does not use it."""
    cotangent: torch.Tensor | None
    """For an op that only looks at the operand, the cotangent so far. The rule returns the next one."""


@dataclasses.dataclass(frozen=True)
class OpaqueGradient:
    """How values of an opaque type are kept for a backward program, and what their cotangents are; all in torch ops."""

    save: Callable[[torch.Tensor], torch.Tensor]
    restore: Callable[[torch.Tensor], torch.Tensor]
    zero: Callable[[torch.Tensor], torch.Tensor]
    """From a saved value, its zero cotangent."""
    add: Callable[[torch.Tensor, torch.Tensor], torch.Tensor]


@dataclasses.dataclass(frozen=True)
class GradientRule:
    function: Callable[..., Mapping[str, Any]]
    caveat: Callable[..., str | None] | None


opaque_gradients: dict[OpaqueType, OpaqueGradient] = {}
gradient_rules: dict[OpOverload, GradientRule] = {}
_creates_graph = contextvars.ContextVar("creates_graph", default=False)


def is_creating_graph() -> bool:
    """Whether the gradient that is being built will be differentiated, so that rules must use ops that have one."""
    return _creates_graph.get()


@contextlib.contextmanager
def creating_graph(is_on: bool) -> Iterator[None]:
    """Set `is_creating_graph` for the enclosed code."""
    token = _creates_graph.set(is_on)
    try:
        yield
    finally:
        _creates_graph.reset(token)


def register_opaque_gradient(opaque: OpaqueType, gradient: OpaqueGradient) -> None:
    """Let gradients pass through values of an opaque type. Each op on it also needs `register_gradient`."""
    opaque_gradients[opaque] = gradient


def register_gradient(
    op: object, rule: Callable[..., Mapping[str, Any]], *, caveat: Callable[..., str | None] | None = None
) -> None:
    """Differentiate an op that has opaque operands by `rule(cotangents, results, **arguments)`, written in torch ops.

    The first two are flat lists, and the rule returns the arguments' gradients by name. `caveat(**arguments)` may
    return a warning for whoever asks for such a gradient. An op on plain tensors needs only `register_autograd`.
    """
    gradient_rules[overload(op)] = GradientRule(rule, caveat)


def gradient_of_opaque(opaque: OpaqueType) -> OpaqueGradient:
    if opaque not in opaque_gradients:
        raise BridgeError(
            f"a {opaque.noun} has no gradient", fix="register one with bridge.ext.register_opaque_gradient"
        )
    return opaque_gradients[opaque]


@functools.cache
def with_gradient(opaque: OpaqueType, gradient: OpaqueGradient) -> OpaqueType:
    """A variant of an opaque type, which differs only in how its values are differentiated."""
    opaque_gradients[variant := copy.copy(opaque)] = gradient
    return variant


def by_rule(op: OpOverload, cotangents: Sequence[Any], results: Sequence[Any], arguments: Mapping[str, Any]) -> Any:
    return dict(gradient_rules[op].function(cotangents, results, **arguments))


def by_autograd(op: OpOverload, wanted: Sequence[bool], cotangents: Sequence[Any], arguments: Mapping[str, Any]) -> Any:
    """The gradient of each leaf of `arguments` that is `wanted`. It runs the op again, for its formula to save from."""
    if is_custom(op) and not has_autograd_kernel(op):
        raise BridgeError(f"the custom op {op} has no gradient", fix="give it one with torch.library.register_autograd")
    leaves, spec = pytree.tree_flatten(arguments)
    inputs = [leaf.requires_grad_() for leaf, is_wanted in zip(leaves, wanted, strict=True) if is_wanted]
    args, kwargs = unbind(op, pytree.tree_unflatten(leaves, spec))
    with torch.enable_grad():
        results = pytree.tree_leaves(SURROGATES.get(op, op)(*args, **kwargs))
    pairs = [(y, dy) for y, dy in zip(results, cotangents, strict=True) if dy is not None and y.requires_grad]
    if not pairs:
        return [None] * len(inputs)
    ys, dys = zip(*pairs, strict=True)
    return list(torch.autograd.grad(ys, inputs, dys, allow_unused=True, create_graph=is_creating_graph()))
