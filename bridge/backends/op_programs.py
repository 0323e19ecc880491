"""One call of one op as a program."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from bridge.capture.captured import Captured
from bridge.capture.convention import Convention, Template
from bridge.graph.nodes import placeholders
from bridge.graph.passes.functionalize import functionalize
from bridge.graph.tracing import trace


def capture_call(function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Captured:
    """Much quicker than torch.export. The program takes the tensors among the arguments, in order."""
    templates = []

    def flat(*args: Any, **kwargs: Any) -> list[torch.Tensor]:
        tensors, template = Template.split(function(*args, **kwargs))
        templates.append(template)
        return tensors

    graph, written = functionalize(trace(flat, args, kwargs).graph)
    names = [f"input_{position}" for position in range(len(placeholders(graph)))]
    return Captured(graph, Convention.positional(names, templates[0]), {}, written, None)
