"""Python floats that have varied from call to call. The program sees each as a `Number`, and its graph as a weight."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping, Sequence

import torch

from bridge.capture.captured import Captured
from bridge.capture.convention import Template
from bridge.capture.guards.assumptions import VaryingFloat
from bridge.capture.modes.numbers import Number
from bridge.capture.weights import Weights
from bridge.graph.nodes import GraphBuilder, example, placeholders


@contextlib.contextmanager
def standing_in(floats: Sequence[VaryingFloat], weights: Weights, call: Template) -> Iterator[Template]:
    """Put a `Number` in the place of each float, for the time of the enclosed code. Gives the call with its own."""
    leaves = list(call.leaves)
    with contextlib.ExitStack() as stack:
        for name, holder, key, tensor, item in floats:
            number = Number(weights.fake_of(tensor), float, frozenset([name]))
            if holder is None:
                leaves[key] = number
            else:
                stack.callback(holder.write, key, old := holder.read()[key])
                holder.write(key, number if item is None else (*old[:item], number, *old[item + 1 :]))
        yield Template(call.spec, leaves)


def with_constant_floats(captured: Captured, values: Mapping[str, torch.Tensor]) -> Captured:
    """The program with these `values` in place of its varying floats, which are its last weights."""
    captured, builder = captured.expanded(), GraphBuilder()
    inputs = builder.inputs(example(placeholders(captured.graph))[: -len(captured.floats)])
    inputs += [builder.add("get_attr", "number", attribute=values[name], val=values[name]) for name in captured.floats]
    weights = {name: tensor for name, tensor in captured.weights.items() if name not in captured.floats}
    graph = builder.finish(builder.inline(captured.graph, inputs))
    return dataclasses.replace(captured, graph=graph, weights=weights, floats={})
