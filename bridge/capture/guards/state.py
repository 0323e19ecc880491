"""Assignments to a module's attributes, such as `self.total = self.total + x`, which torch.export undoes unseen."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from bridge.adapters.torch import module_state, recomputed_attributes
from bridge.capture.context import context
from bridge.errors import BridgeError
from bridge.ir.dtypes import describe


class Attributes:
    """A snapshot of the buffers and plain attributes of some modules."""

    def __init__(self, modules: Sequence[torch.nn.Module]) -> None:
        self.modules = modules
        self._scopes = [(m, scope, dict(scope)) for m in modules for scope in (module_state(m)[1], vars(m))]

    def undo(self) -> list[tuple[str, Any, Any]]:
        """Undo each assignment of a tensor or a number, and return its name, old value and new value."""
        undone = []
        for module, scope, before in self._scopes:
            for key, new in list(scope.items()):
                old = before.get(key)
                is_counted = type(old) in (int, float) and type(new) in (int, float) and old != new
                if is_counted or (isinstance(new, torch.Tensor) and new is not old):
                    if key not in recomputed_attributes(module):
                        undone.append((f"{type(module).__name__}.{key}", old, new))
                    scope.update({key: old}) if key in before else scope.pop(key)
        return undone

    def write_back(self, results: list[Any]) -> tuple[list[Any], list[str]]:
        """Turn assignments into changes in place. Returns the results, and the attributes that cannot be updated."""
        undone = self.undo()
        writes = [(name, old, new.clone()) for name, old, new in undone if isinstance(old, torch.Tensor)]
        if writes:  # A result may be a view of an old value.
            results = [result.clone() if isinstance(result, torch.Tensor) else result for result in results]
        for name, old, new in writes:
            if (old.shape, old.dtype) != (new.shape, new.dtype):
                cause = f"{name} is {describe(old.shape, old.dtype)}, but is assigned {describe(new.shape, new.dtype)}"
                raise BridgeError(cause, fix="keep its shape and dtype, or pass it as an argument and return it")
            with torch.no_grad():
                old.copy_(new)
        return results, [name for name, old, _ in undone if not isinstance(old, torch.Tensor)]


@contextlib.contextmanager
def refusing_assignments() -> Iterator[None]:
    """Python runs every region once, whatever happens at run time."""
    snapshot = Attributes(context.modules)
    yield
    if undone := snapshot.undo():
        cause = f"a branch or a loop body assigns to {undone[0][0]}"
        raise BridgeError(cause, fix="change a buffer in place, as with .copy_(), or return the new value")
