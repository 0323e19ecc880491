"""Finding the calls of `torch.autograd.Function`s on the stack. No mode or hook of PyTorch's sees them."""

from __future__ import annotations

import inspect
import sys
import traceback
from types import FrameType
from typing import Any

import torch
from torch.utils.checkpoint import CheckpointFunction

from bridge.adapters.torch import autograd_forwards

set_grad_enabled = torch._C._set_grad_enabled
"""What `torch.no_grad` and its kin call, and torch.export records."""
_APPLY = getattr(getattr(torch.autograd.Function.apply, "__func__", None), "__code__", None)  # None from 2.14 on.
APPLY_OWNER = torch.autograd.function._SingleLevelFunction if _APPLY else torch.autograd.Function
"""The class whose `apply` every `Function` goes through."""
NATIVE_APPLY = vars(torch._C._FunctionBase)["apply"]
_SCOPE = "_checkpoint_without_reentrant_generator"
CHECKPOINT_SCOPE = (
    torch.utils.checkpoint,
    f"{_SCOPE}_impl" if hasattr(torch.utils.checkpoint, f"{_SCOPE}_impl") else _SCOPE,
)
"""A generator that runs up to its `yield` before a checkpoint's function, and to its end afterwards."""


def checkpoint_contexts(*args: Any, **kwargs: Any) -> Any:
    """The `context_fn` among the arguments of that generator."""
    return args[2] if CHECKPOINT_SCOPE[1] == _SCOPE else kwargs["context_fn"]


def is_in_function() -> bool:
    """Whether a `Function` is being applied. Unlike `no_grad`, that turns forward gradients off too."""
    return not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


def running_function() -> tuple[str, FrameType | None] | None:
    """The name and the frame of the innermost `Function` that is being applied, if any.

    A reentrant checkpoint does not count, since its gradient is that of the ops inside it.
    """
    if not is_in_function():
        return None
    names, is_checkpoint = autograd_forwards(), False
    for frame, _ in traceback.walk_stack(sys._getframe()):
        name = frame.f_locals["cls"].__name__ if frame.f_code is _APPLY else names.get(frame.f_code)
        if name and name != CheckpointFunction.__name__:
            return name, frame
        is_checkpoint |= name is not None
    return None if is_checkpoint else ("Function", None)


def frame_arguments(frame: FrameType) -> list[Any]:
    """The values that the parameters of a running function have."""
    found = inspect.getargvalues(frame)
    return [found.locals.get(name) for name in (*found.args, found.varargs, found.keywords) if name]


def is_checkpoints_own_switch() -> bool:
    """Whether the grad mode is being set by the `no_grad` that a reentrant checkpoint runs its function under."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    switch = next((frame for frame in frames if isinstance(frame.f_locals.get("self"), torch.no_grad)), None)
    return switch is not None and getattr(switch.f_back, "f_code", None) is CheckpointFunction.forward.__code__
