"""`bridge.load`, and the gradient of a program that was saved with one."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from bridge.api.bundles import Bundle, is_entry_name
from bridge.api.exported import Exported
from bridge.api.gradients import Derivative
from bridge.api.options import Options
from bridge.autodiff.programs import Backward
from bridge.errors import BridgeError
from bridge.ir.context import mlir_context
from bridge.saving.archive import damaged
from bridge.saving.programs import Saved, SavedBundle, SavedGradient, count_outputs, read_program


def _exported(saved: Saved, options: Options) -> Exported:
    exported = Exported(saved.module, saved.convention, options)
    exported.weights = saved.weights
    return exported


class _LoadedDerivative(Derivative[Exported]):
    """The one derivative that a file has. Its backward program takes every cotangent."""

    def __init__(self, gradient: SavedGradient, outputs: int, options: Options) -> None:
        self.forward, self.backward = _exported(gradient.forward, options), _exported(gradient.backward, options)
        self._wiring, self._active = gradient.wiring, tuple(k in gradient.wiring.active for k in range(outputs))

    def layout(self) -> tuple[Sequence[bool], Sequence[int], tuple[bool, ...]]:
        return self._active, self._wiring.saved_inputs, self._active

    def backward_for(self, given: tuple[bool, ...]) -> tuple[Backward, Exported] | None:
        backward = Backward(fx.Graph(), self._wiring.reads, self._wiring.gives, dict.fromkeys(self._wiring.warnings))
        return (backward, self.backward) if given == self._active else None


class _Trainable(Exported):
    """A program that was saved with its gradient."""

    is_differentiable = True

    def __init__(self, saved: Saved, gradient: SavedGradient, options: Options) -> None:
        super().__init__(saved.module, saved.convention, options)
        self._wanted = tuple(k in gradient.wiring.wanted for k in range(len(self.parameters)))
        self._derivative = _LoadedDerivative(gradient, count_outputs(saved.module), options)
        weights = zip(saved.weights.items(), self._wanted[len(saved.convention.tensors) :], strict=True)
        self.weights = {name: torch.nn.Parameter(x) if is_trained else x for (name, x), is_trained in weights}

    def gradients_to_build(self, wanted: tuple[bool, ...]) -> tuple[bool, ...]:
        for parameter, is_wanted, is_saved in zip(self.parameters, wanted, self._wanted, strict=False):
            if is_wanted and not is_saved:
                raise BridgeError(f"the program was saved without a gradient for {parameter.name}", fix="detach it")
        return self._wanted

    def differentiate(self, wanted: Sequence[bool] | None = None) -> Derivative[Exported]:
        self.gradients_to_build(tuple(wanted or ()))
        return self._derivative


def read_saved(path: str | os.PathLike[str], **options: Any) -> Exported | Bundle:
    """Read and verify a saved program or bundle, without compiling it."""
    # The file holds the program as it was after the optimizations that its author chose.
    chosen = Options.of({"optimize": False} | options)
    with mlir_context():
        saved = read_program(os.fsdecode(path))
        if isinstance(saved, SavedBundle):
            if not all(map(is_entry_name, saved.entries)):
                raise damaged(os.fsdecode(path), "an entry has a name that a bundle cannot give")
            return Bundle({name: _exported(entry, chosen) for name, entry in saved.entries.items()})
        return _Trainable(saved, saved.gradient, chosen) if saved.gradient else _exported(saved, chosen)


def load(path: str | os.PathLike[str], *, target: Any = "cpu", **options: Any) -> Any:
    """Read the program or the bundle that `save` wrote to `path`, and compile it for `target`.

    `options` are those of `export`. The result's `.exported` has the stages and the weights. If it was saved with
    `gradients=True`, its `.parameters()` train.

    Raises `BridgeError` for a file that is damaged, is too large, comes from a later release, or needs a dialect or an
    op that is not installed.
    """
    return read_saved(path, **options).compile(target)
