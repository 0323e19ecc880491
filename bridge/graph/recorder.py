"""Tracing a few ops on tensors of fixed sizes, without the 7 ms that `make_fx` takes to set itself up."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import fx

from bridge.adapters import torch_tracer as tracing
from bridge.adapters.torch import FakeTensorMode, OpOverload, is_composite
from bridge.graph.nodes import SYMBOLIC, GraphBuilder

_UNUSUAL_TAGS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape, torch.Tag.inplace_view}


class _UnusualError(Exception):
    """Only `make_fx` knows how to record this call."""


class _Recorder(tracing.InPlaceOfTracer):
    def __init__(self, mode: FakeTensorMode) -> None:
        super().__init__()
        self.builder, self.has_failed, self._fake = GraphBuilder(), False, tracing.FakeMaker(mode)
        self._nodes: dict[int, tuple[fx.Node, torch.Tensor]] = {}
        """By the id of each tensor, which is kept so that no other gets that id."""

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is torch.ops.prim.device.default:
            return func(*args)
        has_failed, self.has_failed = self.has_failed, True  # The function may catch what is raised here.
        if not isinstance(func, OpOverload) or not _UNUSUAL_TAGS.isdisjoint(func.tags) or is_composite(func):
            raise _UnusualError
        call = fx.node.map_aggregate((args, kwargs), self.node_of)
        result = func(*args, **kwargs)
        node = self.builder.add("call_function", func, *call, val=self.snapshot(result))
        self.track(result, self.builder.unpack(node))
        self.has_failed = has_failed
        return result

    def node_of(self, value: Any) -> Any:
        """The node of a tensor; a constant as it is."""
        if isinstance(value, (*SYMBOLIC, torch.Generator)):
            raise _UnusualError
        return self._nodes[id(value)][0] if isinstance(value, torch.Tensor) else value

    def snapshot(self, value: Any) -> Any:
        """Fakes with the same layout and storage, which autograd leaves alone."""
        if isinstance(value, list | tuple):
            return (list if isinstance(value, list) else tuple)(map(self.snapshot, value))
        if value is not None and not tracing.is_plain_fake(value):
            raise _UnusualError
        with tracing.without_function_modes(), tracing.without_dispatch_modes():
            return None if value is None else self._fake(tracing.meta_view(value))

    def track(self, value: Any, node: Any) -> None:
        if isinstance(value, list | tuple):
            for pair in zip(value, node, strict=True):
                self.track(*pair)
        elif value is not None:
            self._nodes[id(value)] = node, value


def record(function: Callable[..., list[Any]], inputs: Sequence[Any], mode: FakeTensorMode) -> fx.Graph | None:
    """The graph that `make_fx` would give; None if the function fails, or has regions, constants or dynamic sizes."""
    recorder = _Recorder(mode)
    try:
        recorder.track(inputs, recorder.builder.inputs(recorder.snapshot(inputs)))
        with recorder:
            results = function(*inputs)
        return None if recorder.has_failed else recorder.builder.finish(list(map(recorder.node_of, results)))
    except Exception:
        return None
