"""The lean tracer gives the graphs of `make_fx`, and leaves to it what it does not know."""

import pytest
import torch

import bridge
from bridge.graph import tracing

FUNCTIONS = {
    "several results": (lambda x: x.max(1).values + x.split(1)[0].sum(), True),
    "a change in place": (lambda x: x.clone().t().add_(1), True),
    "a composite": (lambda x: torch.nn.functional.layer_norm(x @ x.t(), [2]).detach(), True),
    "a gradient": (torch.func.grad(lambda x: x.softmax(1).square().sum()), True),
    "a constant": (lambda x: x * torch.tensor([1.0, 2, 3]), False),
    "a branch": (lambda x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)), False),
    "a loop": (lambda x: bridge.for_loop(3, lambda _, x: x * 2, x), False),
}


@pytest.mark.parametrize(("function", "is_lean"), FUNCTIONS.values(), ids=FUNCTIONS)
def test_the_graph_is_that_of_make_fx(function, is_lean, monkeypatch):
    def calls():
        nodes = tracing.trace(function, [torch.ones(2, 3)], {}).graph.nodes
        places = {node: place for place, node in enumerate(nodes)}
        return [
            (node.target, torch.fx.map_arg((node.args, node.kwargs), places.get), str(node.meta["val"]))
            for node in nodes
            if node.op == "call_function"
        ]

    record, graphs = tracing.record, []
    monkeypatch.setattr(tracing, "record", lambda *args: graphs.append(record(*args)) or graphs[-1])
    ours = calls()
    assert (graphs[0] is not None) == is_lean
    monkeypatch.setattr(tracing, "record", lambda *args: None)
    assert ours == calls()
