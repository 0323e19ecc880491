"""What a capture gives."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import fx

from bridge.capture.convention import Convention
from bridge.capture.dynamic_shapes.size_rules import SizeRules
from bridge.capture.failures import quietly
from bridge.graph.passes.manager import run_graph_passes


@dataclasses.dataclass
class Captured:
    """A functional graph. Its inputs are the call's tensors, then `weights`. Its outputs are the results, then the new
    values of the inputs at the positions `written`."""

    graph: fx.Graph
    convention: Convention
    weights: dict[str, torch.Tensor]
    written: list[int]
    source: fx.GraphModule | None
    sizes: SizeRules | None = None
    """Which sizes the graph holds for, if some are dynamic."""
    depends_on_strides: bool = False
    """Whether it changes a tensor in place, reads one by strides or returns a view, which all depend on them."""
    is_inference_only: bool = False
    """Whether PyTorch could trace it only with gradients off."""
    layouts: Mapping[int, Sequence[int]] = dataclasses.field(default_factory=dict)
    """The order in memory of the dimensions of those inputs whose strides the results depend on."""
    floats: Mapping[str, str | None] = dataclasses.field(default_factory=dict)
    """The last weights, which stand for varying floats. Each has the name of its argument, if it is one."""
    expand: Callable[[], Captured] | None = None
    """Set if `graph` has packed runs. It gives the same program with a node for each call."""

    def expanded(self) -> Captured:
        """The program with a node for each call, which is what all but the `cpu` target get."""
        if self.expand is None:
            return self
        plain = self.expand()
        return dataclasses.replace(self, graph=plain.graph, source=plain.source, expand=None)

    def rewritten(self, passes: Sequence[Any]) -> Captured:
        """The program after these graph passes; itself if they change nothing."""
        graph = self.expanded().graph if passes else self.graph
        with quietly() if passes else contextlib.nullcontext():  # PyTorch logs each guess of a pattern that fails.
            result = run_graph_passes(graph, passes)
        return self if result is graph else dataclasses.replace(self, graph=result, source=None, expand=None)
