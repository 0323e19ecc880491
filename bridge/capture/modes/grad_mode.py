"""Keeping the grad mode that the graph records equal to the one that decides eager's gradients.

torch.export records the switches that Python makes. It misses those that `inference_mode` and `Function.apply` make in
C++, so a `no_grad` inside either of them would seem to last for the rest of the program.
"""

from __future__ import annotations

from types import FrameType

import torch

from bridge.adapters.torch import FakeTensor, pytree
from bridge.adapters.torch_autograd import (
    frame_arguments,
    is_checkpoints_own_switch,
    is_in_function,
    running_function,
    set_grad_enabled,
)
from bridge.adapters.torch_tracer import without_function_modes
from bridge.capture.context import context


class GradModeTracker:
    """For a function mode, which hands it each switch of the grad mode and calls `before_op` for all else."""

    def __init__(self) -> None:
        self.recorded = torch.is_grad_enabled()
        """The grad mode as the graph has it."""
        self._function: FrameType | None = None

    def switch(self, is_enabled: bool) -> None:
        """Set the grad mode, and record it unless an `autograd.Function`'s own backward decides the gradient."""
        if running_function():
            with without_function_modes():
                set_grad_enabled(is_enabled)
        else:
            # A checkpoint's backward runs its function again with gradients on, so that is the run to record.
            self.recorded = self.recorded if is_in_function() and is_checkpoints_own_switch() else is_enabled
            set_grad_enabled(self.recorded)

    def before_op(self) -> None:
        """Record a switch that was missed, or the start of an `autograd.Function`."""
        if function := running_function():
            if function[1] not in (None, self._function):
                self._function = function[1]
                _mark_arguments(function[1])
        elif torch.is_grad_enabled() != self.recorded and not (self.recorded and is_in_function()):
            self.switch(not self.recorded)


def _mark_arguments(frame: FrameType) -> None:
    """Use each argument in an op: the function's backward may give a gradient to one that its forward never reads."""
    for leaf in pytree.tree_leaves(frame_arguments(frame)):
        if isinstance(tensor := (context.fakes or {}).get(id(leaf), leaf), FakeTensor):
            torch.ops.aten.alias.default(tensor)
