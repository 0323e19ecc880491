"""Defining one op of the dialect: its schema, its verifier and its types in the IR."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from bridge import BridgeError, ext
from dialects.quantum.ir.channels import NOISE_OPS
from dialects.quantum.ir.register import LIBRARY, PAIR, REGISTER, Layout

Kernel = Callable[..., Any]
"""A function of an op's arguments, by name."""

EAGER_KERNELS: dict[Any, Kernel] = {}
"""Filled by `reference`. An op that has none occurs only inside compiled programs."""

FORMULAS: dict[Any, Kernel] = {}
"""Likewise, for an op that has derivatives: its first result, from its other results and its arguments."""

DEFINED: dict[Any, ext.OpaqueType | None] = {}
"""Each op, with the type of its first result if that is opaque."""

_FAKE_KERNELS: dict[Any, Kernel] = {}
_DRAWING = ("measure", "sample", "counts", "estimate", "misread", *NOISE_OPS)
_OPAQUE_NAMES = {"q": REGISTER, "pair": PAIR, "other": PAIR}


def is_random(name: str, q: Any = None, shots: int | None = None, postselect: int | None = None, **_: Any) -> bool:
    """Whether the op `name` draws random numbers when it is given these arguments."""
    if name in NOISE_OPS:
        return not Layout.of(ext.example(q)).is_mixed
    return shots is not None or name == "misread" or (name == "measure" and postselect is None)


def check_arguments(op: Any, arguments: dict[str, Any]) -> None:
    """Raise what the op's fake kernel does. Nothing is allocated."""
    with torch.device("meta"):
        _FAKE_KERNELS[op](**arguments)


def run_eagerly(op: Any, arguments: dict[str, Any]) -> Any:
    """Check an op's arguments, and compute it in plain PyTorch."""
    if op not in EAGER_KERNELS:
        raise BridgeError(f"{op.name().replace('::', '.')} runs only inside a compiled program")
    check_arguments(op, arguments)
    return EAGER_KERNELS[op](**arguments)


def define(schema: str, fake: Kernel, *, returns: ext.OpaqueType | None = None, consumes: bool = True) -> Any:
    """Define the op `quantum.<schema>`, and return it. A bare name stands for a schema that is defined already.

    `fake` checks the arguments and gives empty results. It runs in eager, in capture and in the IR's verifier.
    """
    name = schema.partition("(")[0]
    if name != schema:
        LIBRARY.define(schema, tags=(torch.Tag.nondeterministic_seeded,) if name in _DRAWING else ())
    op = getattr(torch.ops.quantum, name).default

    def eager_kernel(*args: Any, **kwargs: Any) -> Any:
        if ext.is_in_forward_mode() and any(map(torch.is_tensor, args)):
            cause = f"PyTorch has no forward mode for a custom op such as quantum.{name}, and would give 0"
            raise BridgeError(cause, fix="call the dialect's functions, with bridge.cond in place of torch.cond")
        return run_eagerly(op, ext.bind(op, args, kwargs))

    _FAKE_KERNELS[op], DEFINED[op] = fake, returns
    LIBRARY.impl(name, eager_kernel, "CompositeExplicitAutograd")
    torch.library.register_fake(op, lambda *args, **kwargs: fake(**ext.bind(op, args, kwargs)), lib=LIBRARY)
    ext.declare_op(
        op,
        operands={key: _OPAQUE_NAMES[key] for key in ext.bind(op, (), {}) if key in _OPAQUE_NAMES},
        results={0: returns} if returns else {},
        consumes=consumes,
        is_random=functools.partial(is_random, name),
    )
    return op
