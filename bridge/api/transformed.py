"""A compiled program under `torch.func`, forward mode or `create_graph`.

Each of its derivatives and batches is one more compiled program, which is differentiated and batched in the same way.
"""

from __future__ import annotations

import abc
import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from bridge.adapters.torch_functorch import is_legacy_batch, outside_transforms, over_legacy_batch
from bridge.autodiff.randomness import DETERMINISTIC, SET_STATE
from bridge.capture.captured import Captured
from bridge.capture.convention import Convention, Template
from bridge.errors import BridgeError
from bridge.graph.nodes import GraphBuilder, example
from bridge.graph.passes.decompose import decompose
from bridge.graph.tracing import call_traced
from bridge.graph.transforms import JVP, REBATCH, UNBATCH, VJP
from bridge.ir.context import mlir_context

WRONG_DRAWS = "a called-back kernel draws random numbers where a gradient runs it again, so that would be wrong"
Flags = tuple[bool, ...]
_pick = itertools.compress


def _is_differentiable(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and (value.is_floating_point() or value.is_complex())


def _replaced(values: Sequence[Any], flags: Flags, new: Sequence[Any]) -> list[Any]:
    remaining = iter(new)
    return [next(remaining) if flag else value for value, flag in zip(values, flags, strict=True)]


def _with_copies(builder: GraphBuilder, inputs: Sequence[Any], flags: Flags) -> list[Any]:
    """An input may be marked again further out, so each mark gets a value of its own."""
    return _replaced(inputs, flags, [call_traced(builder, torch.clone, x) for x in _pick(inputs, flags)])


class Transform(abc.ABC):
    """A function of flat tensors, the first of which is the seed, that is derived from a program's graph."""

    @abc.abstractmethod
    def build(self, builder: GraphBuilder, graph: fx.Graph, inputs: Sequence[Any]) -> list[Any]:
        """Append it with marks for its derivatives and batches, and return its results."""

    def build_jvp(self, builder: GraphBuilder, graph: fx.Graph, inputs: Any, flags: Flags, tangents: Any) -> list[Any]:
        """Append the tangents of its results of floating type, for those of the inputs that `flags` marks."""
        inputs = _with_copies(builder, inputs, flags)
        results = [y for y in self.build(builder, graph, inputs) if _is_differentiable(example(y))]
        return call_traced(builder, JVP, results, list(_pick(inputs, flags)), list(tangents))


@dataclasses.dataclass(frozen=True)
class _Itself(Transform):
    has_seed: bool

    def build(self, builder: GraphBuilder, graph: fx.Graph, inputs: Sequence[Any]) -> list[Any]:
        if self.has_seed:
            call_traced(builder, SET_STATE, inputs[0])
        return builder.inline(graph, inputs[1:])


@dataclasses.dataclass(frozen=True)
class _Vjp(Transform):
    """Takes the inputs of `inner` and the cotangents that are `given`, and returns the gradients that are `wanted`."""

    inner: Transform
    wanted: Flags
    given: Flags

    def build(self, builder: GraphBuilder, graph: fx.Graph, inputs: Sequence[Any]) -> list[Any]:
        own = _with_copies(builder, inputs[: len(self.wanted)], self.wanted)
        results = list(_pick(self.inner.build(builder, graph, own), self.given))
        return call_traced(builder, VJP, results, list(_pick(own, self.wanted)), [*inputs[len(own) :]], False, False)

    def build_jvp(self, builder: GraphBuilder, graph: fx.Graph, inputs: Any, flags: Flags, tangents: Any) -> list[Any]:
        """Second derivatives are symmetric, so this is a gradient of the slope along the tangents: one order less."""
        count = len(self.wanted)
        own = _with_copies(builder, inputs[:count], tuple(map(max, self.wanted, flags)))
        results = list(_pick(self.inner.build(builder, graph, own), self.given))
        moved = list(_pick(own, flags))
        slopes = call_traced(builder, VJP, results, moved, [*inputs[count:]], False, True) if moved else []
        terms = [*slopes, *_pick(results, flags[count:])]
        return call_traced(builder, VJP, terms, list(_pick(own, self.wanted)), list(tangents), False, False)


@dataclasses.dataclass(frozen=True)
class _Jvp(Transform):
    """Takes the inputs of `inner` and the tangents of those that `flags` marks."""

    inner: Transform
    flags: Flags

    def build(self, builder: GraphBuilder, graph: fx.Graph, inputs: Sequence[Any]) -> list[Any]:
        return self.inner.build_jvp(builder, graph, inputs[: len(self.flags)], self.flags, inputs[len(self.flags) :])


@dataclasses.dataclass(frozen=True)
class _Vmap(Transform):
    """Takes the inputs of `inner`, with a batch in front of those that `flags` marks."""

    inner: Transform
    flags: Flags

    def build(self, builder: GraphBuilder, graph: fx.Graph, inputs: Sequence[Any]) -> list[Any]:
        batches = list(_pick(inputs, self.flags))
        members = call_traced(builder, UNBATCH, batches)
        results = self.inner.build(builder, graph, _replaced(inputs, self.flags, members))
        if not all(isinstance(result, torch.Tensor) for result in example(results)):
            raise BridgeError("a program under vmap returns a Python number", fix="return a tensor")
        return call_traced(builder, REBATCH, results, members[0], len(example(batches[0])), "different")

    def build_jvp(self, builder: GraphBuilder, graph: fx.Graph, inputs: Any, flags: Flags, tangents: Any) -> list[Any]:
        mapped = _Vmap(_Jvp(self.inner, flags), (*self.flags, *_pick(self.flags, flags)))
        return mapped.build(builder, graph, [*inputs, *tangents])


def _starts_from_program(transform: Any) -> bool:
    return isinstance(transform, _Vjp) and isinstance(transform.inner, _Itself)


class Transformed:
    """The programs that are derived from one, each compiled when a call first needs it.

    `captured(is_packed)` gives its graph, `compile` a program for another graph, and `plain` runs it as it is.
    """

    def __init__(self, captured: Callable[[bool], Captured], compile: Callable[[Captured], Any], plain: Any) -> None:
        self._captured, self._compile, self._plain = captured, compile, plain
        self._programs: dict[tuple[Any, ...], Any] = {}

    def __call__(self, tensors: Sequence[torch.Tensor], seed: torch.Tensor | None) -> Sequence[Any]:
        """The results, and then the new values of the inputs that the program changes. It has a `seed` if it draws."""
        return _Call.apply(self, _Itself(seed is not None), NO_SEED if seed is None else seed, *tensors)

    def vjp(self, tensors: Sequence[Any], seed: Any, wanted: Flags, cotangents: Sequence[Any]) -> list[Any]:
        """The gradient of each of `tensors`, or None where it is not `wanted`."""
        inputs = NO_SEED if seed is None else seed, *tensors
        return self.pull_back(_Itself(seed is not None), inputs, (False, *wanted), cotangents)[1:]

    def pull_back(self, transform: Transform, inputs: Sequence[Any], wanted: Flags, cotangents: Any) -> list[Any]:
        """`vjp` for any of the derived programs."""
        given = tuple(cotangent is not None for cotangent in cotangents)
        if not any(given) or not any(wanted):
            return [None] * len(wanted)
        apply = functools.partial(_Call.apply, self, _Vjp(transform, wanted, given))
        tensors = [*inputs, *_pick(cotangents, given)]
        found = over_legacy_batch(apply, tensors) if any(map(is_legacy_batch, tensors)) else apply(*tensors)
        return _replaced([None] * len(wanted), wanted, found)

    def run(self, transform: Transform, tensors: Sequence[torch.Tensor]) -> Sequence[Any]:
        """Run one of them on plain tensors."""
        if transform == _Itself(False) and not self._plain.written:
            return self._plain(tensors[1:])
        key = transform, *((x.shape, x.dtype) for x in tensors)
        if key not in self._programs:
            with mlir_context(), outside_transforms():
                self._programs[key] = self._compile(self._derived(transform, tensors))
        program = self._programs[key]
        repeats = program.callbacks and _has_derivative(transform)
        before = torch.get_rng_state() if repeats else None
        results = program.executable(tensors, NO_SEED)
        if before is not None and not torch.equal(before, torch.get_rng_state()):
            raise BridgeError(WRONG_DRAWS, fix="give the op a lowering, or pass its random numbers in")
        return results

    def _derived(self, transform: Transform, tensors: Sequence[torch.Tensor]) -> Captured:
        builder = GraphBuilder()
        inputs = builder.inputs([torch.empty(x.shape, dtype=x.dtype, device="meta") for x in tensors])
        graph = decompose(self._captured(_starts_from_program(transform)).graph, DETERMINISTIC)  # All draw alike.
        results = transform.build(builder, graph, inputs)
        holes = Template.split((NO_SEED,) * len(results))[1]
        convention = Convention.positional([f"input_{k}" for k in range(len(inputs))], holes)
        return Captured(builder.finish(results), convention, {}, [], None)


def _has_derivative(transform: Any) -> bool:
    return _has_derivative(transform.inner) if isinstance(transform, _Vmap) else not isinstance(transform, _Itself)


NO_SEED = torch.zeros((), dtype=torch.int64)
"""For a program that draws nothing, or takes its random state from its inputs."""


class _Call(torch.autograd.Function):
    @staticmethod
    def forward(programs: Transformed, transform: Transform, *tensors: torch.Tensor) -> Any:
        return tuple(programs.run(transform, tensors))

    @staticmethod
    def setup_context(context: Any, inputs: tuple[Any, ...], output: Any) -> None:
        context.programs, context.transform, *tensors = inputs
        context.has_tangent = tuple(map(_is_differentiable, output))
        context.set_materialize_grads(False)
        context.save_for_backward(*tensors)
        context.save_for_forward(*tensors)

    @staticmethod
    def backward(context: Any, *cotangents: torch.Tensor | None) -> Any:
        wanted = context.needs_input_grad[2:]
        return None, None, *context.programs.pull_back(context.transform, context.saved_tensors, wanted, cotangents)

    @staticmethod
    def jvp(context: Any, *tangents: torch.Tensor | None) -> Any:
        tensors = context.saved_tensors
        flags = tuple(_is_differentiable(x) and t is not None for x, t in zip(tensors, tangents[2:], strict=True))
        apply = functools.partial(_Call.apply, context.programs, _Jvp(context.transform, flags))
        tensors = [*tensors, *_pick(tangents[2:], flags)]
        found = over_legacy_batch(apply, tensors) if any(map(is_legacy_batch, tensors)) else apply(*tensors)
        return tuple(_replaced([None] * len(context.has_tangent), context.has_tangent, found))

    @staticmethod
    def vmap(info: Any, dims: Sequence[int | None], programs: Transformed, transform: Transform, *tensors: Any) -> Any:
        batches = [x if dim is None else x.movedim(dim, 0) for x, dim in zip(tensors, dims[2:], strict=True)]
        results = _Call.apply(programs, _Vmap(transform, tuple(dim is not None for dim in dims[2:])), *batches)
        return results, (0,) * len(results)
