"""Noting what each module that is kept whole was called with, so that its composite can list that in order."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable
from typing import Any

import torch

from bridge.adapters.torch import MODULE_CALL, is_transforming, pytree
from bridge.capture.context import is_capturing
from bridge.graph.transforms import MODULE_OPERANDS
from bridge.support.patching import replacing_attribute


def noting_operands(is_kept: Callable[[torch.nn.Module], bool]) -> contextlib.AbstractContextManager[None]:
    """A context in which a capture starts each call of such a module with `MODULE_OPERANDS`."""
    call = getattr(*MODULE_CALL)

    def noting(module: torch.nn.Module, *args: Any, **kwargs: Any) -> Any:
        if is_capturing() and not is_transforming() and is_kept(module):
            weights = [*module.parameters(), *module.buffers()]
            given = inspect.signature(module.forward).bind(*args, **kwargs).arguments
            MODULE_OPERANDS([x for x in pytree.tree_leaves([*given.values(), weights]) if isinstance(x, torch.Tensor)])
        return call(module, *args, **kwargs)

    return replacing_attribute(*MODULE_CALL, noting)
