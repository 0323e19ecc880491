"""Calling a compiled program on the arrays of Autograd or JAX, with reverse derivatives of any order."""

from __future__ import annotations

import importlib
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import autograd.extend
import autograd.numpy
import numpy as np
import torch
from autograd.numpy.numpy_vjps import match_complex

Function = Callable[[torch.Tensor], torch.Tensor]
"""From a real vector to a real vector."""


class Shape(NamedTuple):
    sizes: tuple[int, ...]
    is_complex: bool

    @property
    def length(self) -> int:
        return math.prod(self.sizes) << self.is_complex


def framework_of(value: Any) -> str | None:
    """`autograd` or `jax`, for an array that one of those may be differentiating."""
    library = type(value).__module__.partition(".")[0]
    return "autograd" if library == "autograd" else "jax" if library.startswith("jax") else None


def _joined(arrays: Sequence[Any], shapes: Sequence[Shape], xp: Any) -> Any:
    parts = (
        [xp.real(x), xp.imag(x)] if shape.is_complex else [xp.real(x)] for x, shape in zip(arrays, shapes, strict=True)
    )
    return xp.concatenate([xp.reshape(part, (-1,)) for both in parts for part in both])


def _parted(vector: Any, shapes: Sequence[Shape], xp: Any) -> list[Any]:
    arrays, start = [], 0
    for shape in shapes:
        parts = xp.reshape(vector[start : start + shape.length], (1 + shape.is_complex, *shape.sizes))
        arrays.append(parts[0] + 1j * parts[1] if shape.is_complex else parts[0])
        start += shape.length
    return arrays


def _pullback(function: Function, length: int) -> Function:
    """From the argument and a cotangent, one after the other, to the gradient."""

    def pullback(both: torch.Tensor) -> torch.Tensor:
        with torch.enable_grad():
            given = both[:length] if both.requires_grad else both[:length].requires_grad_()
            if not (result := function(given)).requires_grad:
                return torch.zeros_like(given)
            options = {"create_graph": both.requires_grad, "materialize_grads": True}
            return torch.autograd.grad(result, given, both[length:], **options)[0]

    return pullback


def _on_numpy(function: Function, vector: Any) -> np.ndarray:
    return function(torch.from_numpy(np.array(vector, np.float64))).detach().numpy()


def _backward_in_autograd(result: Any, function: Function, vector: Any) -> Callable[[Any], Any]:
    return lambda cotangent: _in_autograd(
        _pullback(function, len(vector)), autograd.numpy.concatenate([vector, cotangent])
    )


_in_autograd = autograd.extend.primitive(_on_numpy)
autograd.extend.defvjp(_in_autograd, _backward_in_autograd, argnums=[1])


def _unstack(numbers: Sequence[int], result: Any, parts: Sequence[Any], _: Any) -> Callable[[Any], list[Any]]:
    if not autograd.numpy.iscomplexobj(result):
        return lambda cotangent: [cotangent[k] for k in numbers]
    return lambda cotangent: [match_complex(parts[k], cotangent[k]) for k in numbers]


# Autograd's own `stack` records several calls for each part.
_stack_in_autograd = autograd.extend.primitive(lambda *parts: np.array(parts))
autograd.extend.defvjp_argnums(_stack_in_autograd, _unstack)


def stack(values: Sequence[Any], framework: str) -> Any:
    if framework == "autograd":
        return _stack_in_autograd(*values)
    return importlib.import_module("jax.numpy").asarray(list(values))


def _in_jax(function: Function, vector: Any, length: int) -> Any:
    import jax

    @jax.custom_vjp
    def call(x: Any) -> Any:
        kind = jax.ShapeDtypeStruct((length,), x.dtype)
        return jax.pure_callback(lambda x: _on_numpy(function, x).astype(kind.dtype), kind, x, vmap_method="sequential")

    def backward(x: Any, cotangent: Any) -> tuple[Any]:
        return (_in_jax(_pullback(function, len(x)), jax.numpy.concatenate([x, cotangent]), len(x)),)

    call.defvjp(lambda x: (call(x), x), backward)
    return call(vector)


def call(program: Callable[..., list[torch.Tensor]], inputs: Sequence[Any], results: Sequence[Shape]) -> list[Any]:
    """`program(*inputs)`, where some of those are a framework's. Its `results` are then that framework's too."""
    if (framework := next(filter(None, map(framework_of, inputs)), None)) is None:
        return program(*inputs)
    xp = importlib.import_module(f"{framework}.numpy")
    arrays = [x.numpy() if isinstance(x, torch.Tensor) else x for x in inputs]
    shapes = [Shape(tuple(x.shape), np.dtype(x.dtype).kind == "c") for x in arrays]

    def function(vector: torch.Tensor) -> torch.Tensor:
        return _joined(program(*_parted(vector, shapes, torch)), results, torch)

    vector, length = _joined(arrays, shapes, xp), sum(shape.length for shape in results)
    return _parted(
        _in_jax(function, vector, length) if framework == "jax" else _in_autograd(function, vector), results, xp
    )
