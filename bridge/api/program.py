"""An exported program, compiled for one target."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch

from bridge.adapters.torch import is_transforming
from bridge.api.gradients import Gradients, refuse_transforms
from bridge.backends.placement import Placed, for_capture, together
from bridge.capture.failures import InferenceOnlyError
from bridge.errors import BridgeError
from bridge.ir.context import mlir_context
from bridge.runtime.executable import Callee, Executable

if TYPE_CHECKING:
    from bridge.api.exported import Exported

MAX_PROGRAMS = 64
"""How many signatures one compiled callable keeps. The oldest goes first."""


class Program:
    """An exported program, compiled for one target. Call it with arguments like those it was exported with."""

    def __init__(self, exported: Exported, executable: Callee, callbacks: list[str], target: Any = "xla") -> None:
        self.exported = exported
        self.callbacks = callbacks
        """The ops that run by a call back to PyTorch."""
        self.mlir: Callable[..., str] = exported.mlir
        self._callee = executable
        self.executable = Placed(executable)
        self._gradients = Gradients(exported, target, self.executable, executable.written)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.run([*self.exported.convention.flatten(args, kwargs), *self.exported.weights.values()])

    def run(self, tensors: Sequence[torch.Tensor]) -> Any:
        """Call with a tensor for each argument of `main`, weights included."""
        refuse_transforms()
        is_training = torch.is_grad_enabled() and any(getattr(tensor, "requires_grad", False) for tensor in tensors)
        if is_training:
            tensors = together(tensors, self.executable.written)
        return self.exported.convention.results.fill((self._gradients if is_training else self.executable)(tensors))

    def runner(self, tensors: Sequence[torch.Tensor]) -> Callable[[Sequence[torch.Tensor]], Any]:
        """`run`, for plain tensors that differ from these, which it has taken, only in their values."""
        if not isinstance(self._callee, Executable):
            return self.run
        fill, run_plain = self.exported.convention.results.filler(), self._callee.run_plain
        wants_gradient = any(tensor.requires_grad for tensor in tensors)

        def run(tensors: Sequence[torch.Tensor]) -> Any:
            if (wants_gradient and torch.is_grad_enabled()) or is_transforming():
                return self.run(tensors)
            return fill(run_plain(tensors))

        return run

    @property
    def backward(self) -> Exported:
        """The backward program of the latest call that wanted gradients."""
        if self._gradients.latest is None:
            raise BridgeError("no call has wanted a gradient yet", fix="call it with a tensor that requires one")
        return self._gradients.latest.backward


class InferenceProgram(Program):
    """Captured with gradients off, so its graph does not say which parts have one."""

    def run(self, tensors: Sequence[torch.Tensor]) -> Any:
        if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
            raise InferenceOnlyError
        return super().run(tensors)


class DynamicProgram(Program):
    """XLA needs static sizes, so this compiles the one captured graph again for each new set of them."""

    def __init__(self, exported: Exported, target: str) -> None:
        self.exported = exported
        self.callbacks = []
        self.mlir = self._mlir
        self._target = target
        self._parameters = exported.parameters
        self._by_shapes: dict[tuple[Any, ...], Program] = {}
        self._latest: Program | None = None

    def _mlir(self, stage: str = "hybrid", **options: Any) -> str:
        is_static = stage in ("runtime", "kernels")  # They show what ran.
        return (self._latest.exported if self._latest and is_static else self.exported).mlir(stage, **options)

    def for_inputs(self, tensors: Sequence[torch.Tensor]) -> Program:
        """The static program that `run` uses for these tensors."""
        shapes = tuple(getattr(tensor, "shape", None) for tensor in tensors)
        program = self._by_shapes.get(shapes)
        if program is None:
            for parameter, tensor in zip(self._parameters, tensors, strict=True):
                parameter.check(for_capture(tensor))
            with mlir_context():
                program = self._by_shapes[shapes] = self.exported.compile_for([t.shape for t in tensors], self._target)
                while len(self._by_shapes) > MAX_PROGRAMS:
                    del self._by_shapes[next(iter(self._by_shapes))]
        self._latest, self.callbacks = program, program.callbacks
        return program

    def run(self, tensors: Sequence[torch.Tensor]) -> Any:
        return self.for_inputs(tensors).run(tensors)

    def runner(self, tensors: Sequence[torch.Tensor]) -> Callable[[Sequence[torch.Tensor]], Any]:
        return self.run

    @property
    def backward(self) -> Exported:
        if self._latest is None:
            raise BridgeError(
                "the program has not been called yet", fix="call it with a tensor that requires a gradient"
            )
        return self._latest.backward
