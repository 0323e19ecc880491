"""An exported program, compiled for one target."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from typing import Any, Generic

import cachetools
import torch

from bridge.adapters.torch import is_in_forward_mode, is_transforming
from bridge.adapters.torch_functorch import outside_transforms
from bridge.api.arrays import call_on_tensors, has_arrays
from bridge.api.gradients import Compilable, ExportedT, Gradients
from bridge.backends.placement import Placed, for_capture, together
from bridge.capture.failures import InferenceOnlyError
from bridge.capture.objects import opening_arguments, with_arguments
from bridge.errors import BridgeError, RecompileWarning, warn
from bridge.ir.context import mlir_context
from bridge.ops.methods import MethodChoice
from bridge.runtime.executable import Executable, PostponedExecutable

MAX_PROGRAMS = 64
"""How many signatures one compiled callable keeps. The oldest goes first."""
MAX_SIZES = 4096
"""For how many sets of sizes it remembers which of those serves."""
_MAX_QUIET_SIZES = 16


class Program(Generic[ExportedT]):
    """An exported program, compiled for one target, as `Exported.compile` and `bridge.load` return it.

    Call it with arguments of the structure, shapes and dtypes that it was exported with; others raise `BridgeError`.
    """

    _methods: Sequence[MethodChoice] = ()

    def __init__(self, exported: ExportedT, executable: Executable, callbacks: list[str], target: Any = "xla") -> None:
        self.exported = exported
        """The `Exported` that it was compiled from."""
        self.callbacks = callbacks
        """The ops that run by a call back to PyTorch."""
        self.mlir: Callable[..., str] = exported.mlir
        """`Exported.mlir`, of the program as the target got it."""
        self.executable = Placed(executable)
        """The program on flat tensors, without gradients."""
        self._gradients = Gradients(exported, target, self.executable, executable.written)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        tensors = self.exported.convention.flatten(args, kwargs)
        if has_arrays(tensors):
            return call_on_tensors(self, args, kwargs)
        result = self.run([*tensors, *self.exported.weights.values()])
        if self.exported.convention.returns_arguments:
            return with_arguments(result, opening_arguments(args, kwargs)[1])
        return result

    def __deepcopy__(self, memo: dict[int, Any]) -> Program[ExportedT]:
        twin = copy.copy(self)
        twin.exported = copy.deepcopy(self.exported, memo)
        return twin

    def run(self, tensors: Sequence[torch.Tensor]) -> Any:
        """Call with a tensor for each argument of `main`, weights included."""
        if is_transforming():
            return self.exported.convention.returned(tensors, self._gradients.under_transforms(tensors))
        is_training = torch.is_grad_enabled() and any(getattr(tensor, "requires_grad", False) for tensor in tensors)
        is_training = is_training and not self.exported.convention.is_step
        results = (
            self._gradients(together(tensors, self.executable.written)) if is_training else self.executable(tensors)
        )
        return self.exported.convention.returned(tensors, results)

    def runner(self, tensors: Sequence[torch.Tensor]) -> Callable[[Sequence[torch.Tensor]], Any]:
        """A quicker `run` that checks nothing, for a caller that guards the tensors itself.

        They must be plain, and differ only in their values from `tensors`, which `run` has taken.
        """
        if self.exported.convention.views is not None or self.exported.convention.counts:
            return self.run
        fill, run_guarded = self.exported.convention.results.filler(), self.executable.run_guarded
        wants_gradient = any(tensor.requires_grad for tensor in tensors) and not self.exported.convention.is_step

        def run(tensors: Sequence[torch.Tensor]) -> Any:
            if (wants_gradient and torch.is_grad_enabled()) or is_transforming():
                return self.run(tensors)
            return fill(run_guarded(tensors))

        return run

    def parameters(self) -> list[torch.Tensor]:
        """The weights that require a gradient, for an optimizer."""
        return [weight for weight in self.exported.weights.values() if weight.requires_grad]

    @property
    def placement(self) -> dict[str, list[str]]:
        """On a backend with a fallback, the ops that run on it and on `cpu`, under those names. Otherwise empty."""
        return self.executable.placement

    @property
    def methods(self) -> list[MethodChoice]:
        """The method of each quantum register, and why. Once a call has wanted gradients, they are that call's."""
        return self._gradients.methods or list(self._methods)

    @property
    def backward(self) -> ExportedT:
        """The backward program of the latest call that wanted gradients. Raises `BridgeError` if none has."""
        if self._gradients.latest is None:
            raise BridgeError("no call has wanted a gradient yet", fix="call it with a tensor that requires one")
        return self._gradients.latest.backward


class TrainingProgram(Program):
    """A program whose first call wants gradients. Only its forward program is compiled until a call does not."""

    def __init__(self, exported: Compilable, written: Sequence[int], wanted: tuple[bool, ...], target: Any) -> None:
        plain: Any = PostponedExecutable(lambda: exported.compile(target, quiet=True).executable, written)
        super().__init__(exported, plain, [], target)
        self.callbacks = self._gradients.compiled_for(wanted).forward.callbacks


class InferenceProgram(Program):
    """A program that refuses gradients: it was captured with them off, so its graph does not say which have one."""

    def run(self, tensors: Sequence[torch.Tensor]) -> Any:
        if is_in_forward_mode() or (torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)):
            raise InferenceOnlyError
        return super().run(tensors)


def _cached(programs: cachetools.Cache[Any, Any], shapes: Any) -> Any:
    try:
        return programs[shapes]
    except KeyError:  # Unlike `get`, this is safe while another thread evicts.
        return None


class DynamicProgram(Program):
    """A program with dynamic sizes. XLA needs fixed ones, so the one graph is compiled for each set, or padded."""

    def __init__(self, exported: Compilable, target: Any) -> None:
        self.exported = exported
        self.callbacks = []
        self.mlir = self._mlir
        self._target = target
        self._parameters = exported.parameters
        self._by_shapes: cachetools.Cache[tuple[Any, ...], Program] = cachetools.FIFOCache(MAX_PROGRAMS)
        self._latest: Program | None = None
        self._buckets = exported.buckets(target)
        self._padded: cachetools.Cache[tuple[Any, ...], Any] = cachetools.FIFOCache(MAX_SIZES)

    def _mlir(self, stage: str = "hybrid", **options: Any) -> str:
        is_static = stage in ("runtime", "kernels")  # They show what ran.
        return (self._latest.exported if self._latest and is_static else self.exported).mlir(stage, **options)

    def for_inputs(self, tensors: Sequence[torch.Tensor]) -> Program:
        """The static program that `run` uses for these tensors."""
        shapes = tuple(getattr(tensor, "shape", None) for tensor in tensors)
        may_pad = not is_transforming() and not (
            torch.is_grad_enabled() and any(getattr(x, "requires_grad", False) for x in tensors)
        )
        program = _cached(self._by_shapes, shapes) or (may_pad and _cached(self._padded, shapes))
        self._latest = program = program or self._compile(tensors, shapes, may_pad)
        self.callbacks = program.callbacks
        return program

    def _compile(self, tensors: Sequence[torch.Tensor], shapes: tuple[Any, ...], may_pad: bool) -> Program:
        for parameter, tensor in zip(self._parameters, tensors, strict=True):
            parameter.check(for_capture(tensor))
        with mlir_context(), outside_transforms():
            if may_pad and self._buckets and all(x.is_cpu for x in tensors):
                if bucket := self._buckets.find([parameter.name for parameter in self._parameters], shapes):
                    self._padded[shapes] = bucket
                    return bucket
                if self._buckets.obstacle and len(self._by_shapes) == _MAX_QUIET_SIZES:
                    message = (
                        f"each new size is compiled anew, since the program cannot be padded: {self._buckets.obstacle}"
                    )
                    warn(message, RecompileWarning)
            program = self._by_shapes[shapes] = self.exported.compile_for(shapes, self._target)
        return program

    def run(self, tensors: Sequence[torch.Tensor]) -> Any:
        return self.for_inputs(tensors).run(tensors)

    def runner(self, tensors: Sequence[torch.Tensor]) -> Callable[[Sequence[torch.Tensor]], Any]:
        return self.run

    @property
    def placement(self) -> dict[str, list[str]]:
        return self._latest.placement if self._latest else {}

    @property
    def methods(self) -> list[MethodChoice]:
        return self._latest.methods if self._latest else []

    @property
    def backward(self) -> Any:
        if self._latest is None:
            raise BridgeError(
                "the program has not been called yet", fix="call it with a tensor that requires a gradient"
            )
        return self._latest.backward
