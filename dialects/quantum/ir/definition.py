"""Defining one op of the dialect: its schema, kernels, eager gradient and types in the IR."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch

from bridge import BridgeError, ext
from dialects.quantum.ir.register import LIBRARY, PAIR, REGISTER

Kernel = Callable[..., Any]
_OPAQUE_NAMES = {"q": REGISTER, "pair": PAIR, "other": PAIR}


def _is_random(name: str, shots: int | None = None, postselect: int | None = None, **_: Any) -> bool:
    return shots is not None or (name == "measure" and postselect is None)


def define(
    schema: str,
    fake: Kernel,
    real: Kernel | None,
    *,
    smooth: Kernel | None = None,
    returns: ext.OpaqueType | None = None,
    consumes: bool = True,
    is_defined: bool = False,
) -> Any:
    """The kernels take the op's arguments by name.

    `fake` checks them, and runs in eager too. `smooth(*draws, ...)` is the op with its random draws fixed and no
    checks of values: eager gradients are its. An op with no `real` kernel occurs only inside compiled programs.
    """
    name = schema.partition("(")[0]
    if not is_defined:
        LIBRARY.define(
            schema, tags=(torch.Tag.nondeterministic_seeded,) if name in ("measure", "sample", "counts") else ()
        )
    op = getattr(torch.ops.quantum, name).default

    def fake_kernel(*args: Any, **kwargs: Any) -> Any:
        return fake(**ext.bind(op, args, kwargs))

    def real_kernel(*args: Any, **kwargs: Any) -> Any:
        if real is None:
            raise BridgeError(f"quantum.{name} runs only inside a compiled program")
        arguments = ext.bind(op, args, kwargs)
        with torch.device("meta"):
            fake(**arguments)
        return real(**arguments)

    LIBRARY.impl(name, real_kernel, "CompositeExplicitAutograd")
    torch.library.register_fake(op, fake_kernel, lib=LIBRARY)
    if smooth:
        _register_gradient(op, smooth)
    operands = {key: _OPAQUE_NAMES[key] for key in ext.bind(op, (), {}) if key in _OPAQUE_NAMES}
    ext.declare_op(
        op,
        operands=operands,
        results={0: returns} if returns else {},
        consumes=consumes,
        is_random=functools.partial(_is_random, name),
    )
    return op


def _register_gradient(op: Any, smooth: Kernel) -> None:
    def remember(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.arguments = {
            key: None if torch.is_tensor(value) else value for key, value in ext.bind(op, inputs, {}).items()
        }
        draws = list(output[1:]) if isinstance(output, tuple) else []
        ctx.save_for_backward(*(value if torch.is_tensor(value) else None for value in inputs), *draws)

    def backward(ctx: Any, cotangent: torch.Tensor, *_: Any) -> tuple[Any, ...]:
        saved, wants_graph = ctx.saved_tensors, torch.is_grad_enabled()
        with torch.enable_grad():
            # Views, so that a tensor passed twice gets each of its two gradients once.
            tensors: Mapping[str, Any] = {
                k: t.view_as(t) for k, t in zip(ctx.arguments, saved, strict=False) if t is not None
            }
            wanted = [key for key, tensor in tensors.items() if tensor.requires_grad]
            result = smooth(*saved[len(ctx.arguments) :], **{**ctx.arguments, **tensors})
            found = torch.autograd.grad(result, [tensors[key] for key in wanted], cotangent, create_graph=wants_graph)
        gradients = dict(zip(wanted, found, strict=True))
        return tuple(
            gradients.get(key, [None] * len(needs) if isinstance(needs, list) else None)
            for key, needs in zip(ctx.arguments, ctx.needs_input_grad, strict=False)
        )

    torch.library.register_autograd(op, backward, setup_context=remember, lib=LIBRARY)
