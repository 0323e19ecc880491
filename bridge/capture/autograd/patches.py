"""Putting our own functions in the place of PyTorch's, for the thread that captures."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection, Iterator
from typing import Any

import torch
from torch.utils.checkpoint import CheckpointFunction, checkpoint

from bridge.adapters.torch import TorchDispatchMode, is_transforming
from bridge.adapters.torch_autograd import APPLY_OWNER, CHECKPOINT_SCOPE, NATIVE_APPLY, checkpoint_contexts
from bridge.adapters.torch_functorch import TRANSFORMS
from bridge.capture.autograd import functions, hooks
from bridge.capture.context import is_capturing
from bridge.capture.guards.origins import Origin, origin_of_module
from bridge.capture.modes import derivatives
from bridge.capture.modes.overrides import need_marks
from bridge.graph.transforms import CHECKPOINT
from bridge.support.patching import replacing_attribute


def _is_ours() -> bool:
    return is_capturing() and not is_transforming()


def _replacing(owner: Any, name: str, ours: Callable[..., Any]) -> contextlib.AbstractContextManager[None]:
    theirs = getattr(owner, name)

    def either(*args: Any, **kwargs: Any) -> Any:
        is_asked = ours is need_marks and is_capturing()
        return (ours if is_asked or _is_ours() else theirs)(*args, **kwargs)

    return replacing_attribute(owner, name, either)


def _checkpoint_scope(*args: Any, **kwargs: Any) -> Iterator[None]:
    CHECKPOINT(True)
    own, _ = checkpoint_contexts(*args, **kwargs)()
    with contextlib.nullcontext() if isinstance(own, TorchDispatchMode) else own:
        yield
    CHECKPOINT(False)


def _replacing_apply(owner: Any, refused: Collection[type]) -> contextlib.AbstractContextManager[None]:
    def apply(cls: Any, *args: Any, **kwargs: Any) -> Any:
        if _is_ours() and cls is CheckpointFunction:
            function, _, *given = args
            return checkpoint(function, *given, use_reentrant=False)
        if _is_ours() and cls not in refused and origin_of_module(cls.__module__) > Origin.FIXED:
            return functions.apply(cls, *args, **kwargs)
        return NATIVE_APPLY.__get__(None, cls)(*args, **kwargs)

    return replacing_attribute(owner, "apply", classmethod(apply))


@contextlib.contextmanager
def recording_autograd(refused: Collection[type], *, marks_transforms: bool) -> Iterator[None]:
    """Record checkpoints and all functions but the `refused`, and with `marks_transforms` derivatives and hooks too."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(_replacing(*CHECKPOINT_SCOPE, _checkpoint_scope))
        stack.enter_context(_replacing_apply(APPLY_OWNER, refused))
        for name, place in TRANSFORMS.items():
            if marks_transforms or name != "vmap":  # PyTorch traces a `vmap` of plain ops itself.
                stack.enter_context(_replacing(*place, getattr(derivatives, name) if marks_transforms else need_marks))
        if marks_transforms:
            stack.enter_context(_replacing(torch.func, "hessian", derivatives.hessian))
            stack.enter_context(_replacing(torch.Tensor, "register_hook", hooks.register_hook))
        yield
