"""Making a compiled program's results differentiable, by a forward and a backward program."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Generic, Protocol, TypeVar

import torch

from bridge.adapters.torch import is_transforming
from bridge.adapters.torch_functorch import is_legacy_batch, keeps_graph, outside_transforms, version_of
from bridge.adapters.torch_sizes import GuardError, noting_guards
from bridge.api.transformed import NO_SEED, WRONG_DRAWS, Transformed
from bridge.autodiff.expansion import expand_marks
from bridge.autodiff.programs import Backward, JointGraph
from bridge.capture.captured import Captured
from bridge.capture.convention import Convention, Template
from bridge.capture.dynamic_shapes.specs import for_inputs
from bridge.errors import BridgeError, GradientWarning, bridge_error_like, warn
from bridge.graph.nodes import example, outputs, placeholders
from bridge.graph.passes.manager import GraphPass, run_graph_passes
from bridge.ir.context import mlir_context
from bridge.ops.dialects import DEFAULT_GRADIENT, fused, gradient_rewrites
from bridge.ops.effects import new_seed
from bridge.ops.methods import MethodChoice, requesting
from bridge.runtime.executable import refuse_aliases, write_back
from bridge.support.timing import stage


class Compilable(Protocol):
    """What a running program needs of its `Exported`, which is made in a module that imports this one."""

    convention: Convention
    weights: Mapping[str, torch.Tensor]

    @property
    def parameters(self) -> list[Any]: ...
    @property
    def is_differentiable(self) -> bool: ...
    def mlir(self, stage: str = ...) -> str: ...
    def note_floats(self, operands: Sequence[torch.Tensor]) -> None: ...
    def differentiate(self, wanted: Sequence[bool]) -> Derivative: ...
    def gradients_to_build(self, wanted: tuple[bool, ...]) -> tuple[bool, ...]: ...
    def packed_for(self, target: Any) -> Compilable: ...
    def transformed(self, target: Any, plain: Any) -> Transformed: ...
    def compile(self, target: Any, *, quiet: bool = ...) -> Any: ...
    def buckets(self, target: Any) -> Any: ...
    def compile_for(self, shapes: Sequence[Sequence[int]], target: Any) -> Any: ...


ExportedT = TypeVar("ExportedT", bound=Compilable)


def _with_last(function: Callable[..., Any], last: Any) -> Callable[[Any], Any]:
    return lambda first: function(first, last)


def _tuple_of(count: int) -> Template:
    return Template.split((torch.empty(0),) * count)[1]


class Derivative(Generic[ExportedT]):
    """The two programs for one choice of the inputs whose gradients are `wanted`.

    `forward` returns the results, the new values of mutated inputs, and then what it saves. A backward program takes
    the saved tensors that it needs and the results' cotangents, and returns gradients.
    """

    methods: Sequence[MethodChoice] = ()
    """What the dialects chose on the graph, before the forward program had to save anything."""

    def __init__(
        self, captured: Captured, wanted: Sequence[bool], method: str, derive: Callable[[Captured], ExportedT]
    ) -> None:
        self._captured, self._derive = captured, derive
        self.failure = None
        try:
            graph = expand_marks(captured.graph, method, is_differentiated=True)
            for rewrite in gradient_rewrites(method):
                graph = run_graph_passes(graph, [GraphPass(method, _with_last(rewrite, wanted))])
            with requesting() as self.methods:
                graph = fused(graph)
        except BridgeError as error:
            graph, self.failure = expand_marks(captured.graph, DEFAULT_GRADIENT, is_differentiated=True), error
        with stage("differentiate"), self._for_all_sizes():
            self.split = JointGraph(graph, wanted, captured.written)
        convention = dataclasses.replace(
            captured.convention, results=_tuple_of(len(outputs(self.split.forward))), views=None, counts=()
        )
        self.forward = derive(
            dataclasses.replace(
                captured, graph=self.split.forward, convention=convention, written=[], source=None, floats={}
            )
        )

    @contextlib.contextmanager
    def _for_all_sizes(self) -> Iterator[None]:
        try:
            with noting_guards(example(placeholders(self._captured.graph)) if self._captured.sizes else []) as assumed:
                yield
            self._assumed = assumed
        except GuardError as error:
            raise BridgeError(f"the gradient depends on a dynamic size: {error}", fix="use fixed sizes") from None

    def export(self, backward: Backward) -> ExportedT:
        """One of the backward graphs of `split`, as a program."""
        given = len(backward.graph.find_nodes(op="placeholder")) - len(backward.reads)
        names = [*(f"saved_{position}" for position in backward.reads), *(f"cotangent_{k}" for k in range(given))]
        convention = Convention.positional(names, _tuple_of(len(backward.gives)))
        fakes = example(placeholders(backward.graph))
        sizes = self._captured.sizes and for_inputs(self._captured.sizes, fakes, self._assumed)
        return self._derive(Captured(backward.graph, convention, {}, [], None, sizes))

    def layout(self) -> tuple[Sequence[bool], Sequence[int], tuple[bool, ...]]:
        """Which results depend on a wanted input, which inputs are saved, and which results have a gradient."""
        return self.split.is_active, self.split.saved_inputs, self.split.complete

    def backward_for(self, given: tuple[bool, ...]) -> tuple[Backward, ExportedT] | None:
        """The program for cotangents of the results that `given` marks; None if they need other tensors saved."""
        self.require(given)
        return (found, self.export(found)) if (found := self.split.backward(given)) else None

    def require(self, given: Sequence[bool]) -> None:
        """Raise `BridgeError` if one of the results that `given` marks has no gradient."""
        refusals = [error for position, error in self.split.refusals.items() if given[position]]
        for error in filter(None, (self.failure, *refusals)):
            raise error.with_traceback(None)

    @functools.cached_property
    def backward(self) -> ExportedT:
        """The backward program for a cotangent of every result that has one."""
        with mlir_context():
            self.require(self.split.is_active)
            return self.export(self.split.backward(self.split.complete))  # type: ignore[arg-type]


class _CompiledDerivative:
    """A `Derivative` for one target."""

    def __init__(self, derivative: Derivative, target: Any, transformed: Transformed, written: Sequence[int]) -> None:
        self.derivative, self.target, self.transformed, self.written = derivative, target, transformed, written
        self.is_active, self.saved_inputs, self.complete = derivative.layout()
        program = derivative.forward.compile(target, quiet=True)
        reasons = {choice._replace(reason=""): choice for choice in derivative.methods}
        self.forward = program.executable
        self.methods = [reasons.get(choice._replace(reason=""), choice) for choice in program.methods]
        self._backwards: dict[tuple[bool, ...], tuple[Backward, Any] | None] = {}

    def backward(self, given: tuple[bool, ...]) -> tuple[Backward, Any] | None:
        """`Derivative.backward_for`, compiled."""
        if given not in self._backwards:
            with mlir_context():
                found = self.derivative.backward_for(given)
                self._backwards[given] = found and (found[0], found[1].compile(self.target))
            for message, where in found[0].caveats.items() if found else ():
                warn(message, GradientWarning, where)
        return self._backwards[given]


class _CompiledCall(torch.autograd.Function):
    """A call of the forward program, as one node of autograd's graph."""

    @staticmethod
    def forward(context: Any, compiled: _CompiledDerivative, *tensors: torch.Tensor) -> Any:
        context.compiled, context.seed = compiled, new_seed() if compiled.forward.draws else None
        results, count = compiled.forward(tensors, context.seed), len(compiled.is_active)
        # Only a second derivative needs them all, so a later change of one is no error yet.
        context.inputs = [x.detach().clone() if k in compiled.written else x for k, x in enumerate(tensors)]
        context.versions = list(map(version_of, context.inputs))
        context.set_materialize_grads(False)
        context.save_for_backward(*(tensors[position] for position in compiled.saved_inputs), *results[count:])
        constants = (y for y, flag in zip(results, compiled.is_active, strict=False) if not flag and torch.is_tensor(y))
        context.mark_non_differentiable(*constants)
        return tuple(results[:count])

    @staticmethod
    def backward(context: Any, *cotangents: torch.Tensor | None) -> Any:
        gradients: list[Any] = [None] * len(context.needs_input_grad)
        if all(cotangent is None for cotangent in cotangents):  # Reached only through state that a later call read.
            return tuple(gradients)
        compiled: _CompiledDerivative = context.compiled
        tensors, context.inputs = context.inputs, context.inputs if keeps_graph() else None
        is_batched = any(y is not None and is_legacy_batch(y) for y in cotangents)
        if tensors and (torch.is_grad_enabled() or is_transforming() or is_batched):
            wanted = context.needs_input_grad[1:]
            if list(map(version_of, tensors)) != context.versions or any(wanted[k] for k in compiled.written):
                cause = "an input of the program has been changed in place, and a gradient of this kind needs them all"
                raise bridge_error_like(RuntimeError)(cause, fix="change a .clone() of it")
            return None, *compiled.transformed.vjp(tensors, context.seed, wanted, cotangents)
        given = tuple(flag and y is not None for y, flag in zip(cotangents, compiled.is_active, strict=True))
        found = compiled.backward(given)
        if found is None:  # Those results alone would need other tensors saved.
            given = compiled.complete
            found = compiled.backward(given)
        assert found is not None
        (backward, program), saved = found, context.saved_tensors
        inputs = [saved[position] for position in backward.reads]
        for cotangent in itertools.compress(cotangents, given):
            slot = program.executable.parameters[len(inputs)]
            inputs.append(torch.zeros(slot.shape, dtype=slot.dtype) if cotangent is None else cotangent)
        # A region is run again here, with the seed that it had; but a PyTorch kernel draws from torch's generator.
        before = torch.get_rng_state() if program.callbacks else None
        for position, gradient in zip(backward.gives, program.executable(inputs, NO_SEED), strict=True):
            gradients[1 + position] = gradient
        if before is not None and not torch.equal(before, torch.get_rng_state()):
            raise BridgeError(WRONG_DRAWS, fix="give the op a lowering, or pass its random numbers in")
        return tuple(gradients)


class _NoGradient(torch.autograd.Function):
    """Ties results to their inputs, so that asking for a gradient raises instead of giving zero."""

    @staticmethod
    def forward(context: Any, results: list[Any], *inputs: torch.Tensor) -> Any:
        return tuple(results)

    @staticmethod
    def backward(context: Any, *cotangents: torch.Tensor) -> Any:
        raise BridgeError(
            "a program read from IR has no gradient", fix="compile it from Python, or save it with gradients=True"
        )


class Constant(torch.autograd.Function):
    """A tensor that gets no gradient, but calls `report` if one arrives on the way to any of the `wanted` tensors."""

    @staticmethod
    def forward(context: Any, report: Callable[[], None], tensor: torch.Tensor, *wanted: torch.Tensor) -> Any:
        context.report = report
        context.set_materialize_grads(False)
        return tensor.detach()

    @staticmethod
    def backward(context: Any, *cotangents: torch.Tensor | None) -> Any:
        if cotangents[0] is not None:
            context.report()
        return (None,) * len(context.needs_input_grad)


class Gradients:
    """Runs a program on inputs of which some require a gradient."""

    def __init__(self, exported: Compilable, target: Any, plain: Any, written: Sequence[int]) -> None:
        self._exported, self._target, self._plain, self._written = exported, target, plain, written
        self._transformed = exported.transformed(target, plain)
        self._compiled: dict[tuple[bool, ...], _CompiledDerivative] = {}
        self._shown: dict[tuple[bool, ...], Derivative] = {}
        self._latest: tuple[bool, ...] | None = None

    @property
    def latest(self) -> Derivative | None:
        """The derivative of the latest call, with an op for each call even where the one that ran has packed runs."""
        if self._latest is not None and self._latest not in self._shown:
            self._shown[self._latest] = self._exported.differentiate(self._latest)
        return None if self._latest is None else self._shown[self._latest]

    @property
    def methods(self) -> list[MethodChoice] | None:
        """Those of the latest call; None if there was none."""
        return None if self._latest is None else self._compiled[self._latest].methods

    def compiled_for(self, wanted: tuple[bool, ...]) -> _CompiledDerivative:
        """The derivative for the inputs that `wanted` marks, with its forward program compiled."""
        if wanted not in self._compiled:
            with mlir_context():
                packed = self._exported.packed_for(self._target)
                self._compiled[wanted] = _CompiledDerivative(
                    packed.differentiate(wanted), self._target, self._transformed, self._written
                )
                self._shown |= {wanted: self._compiled[wanted].derivative} if packed is self._exported else {}
        return self._compiled[wanted]

    def under_transforms(self, tensors: Sequence[torch.Tensor]) -> Sequence[Any]:
        """Run it on tensors that may carry tangents, or belong to a transform of `torch.func`."""
        with mlir_context(), outside_transforms():
            has_seed = self._plain.draws
        # The value of `new_seed`, but `vmap` can draw one for each member, as its `randomness` says.
        seed = torch.randint(-(2**62), 2**62, (), device="cpu") + 2**62 if has_seed else None
        given = [x.clone() if k in self._written else x for k, x in enumerate(tensors)]
        results = list(self._transformed(given, seed))
        if self._written:
            write_back([tensors[position] for position in self._written], results)
        return results

    def __call__(self, tensors: Sequence[torch.Tensor]) -> Sequence[Any]:
        if not self._exported.is_differentiable:
            return _NoGradient.apply(self._plain(tensors), *tensors)
        wanted = self._exported.gradients_to_build(tuple(tensor.requires_grad for tensor in tensors))
        compiled, self._latest = self.compiled_for(wanted), wanted
        if not self._written:
            return _CompiledCall.apply(compiled, *tensors)
        refuse_aliases(compiled.forward.parameters, tensors, self._written)
        results = list(_CompiledCall.apply(compiled, *tensors))
        targets = [tensors[position] for position in self._written]
        # Autograd refuses to record a change of a leaf that requires a gradient. Its detached view shares its version.
        write_back([x.detach() if x.is_leaf and x.requires_grad else x for x in targets], results)
        return results
