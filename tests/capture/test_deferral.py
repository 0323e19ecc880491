"""Calls that capture only notes give the graph of PyTorch's own tracer."""

import operator

import pytest
import torch

import bridge
from bridge.capture.modes import deferral, spellings
from tests.capture.tracing import without_shortcuts


def calls(exported):
    nodes = exported._stages.captured.graph.nodes
    places = {node: place for place, node in enumerate(nodes)}
    return [
        (node.target, torch.fx.map_arg(node.args, places.get), str(node.meta["val"]), node.meta["line"])
        for node in nodes
        if node.op == "call_function"
    ]


def assert_deferred_and_traced_alike(program, *inputs):
    refused, call = [], deferral.Deferral.call

    def noting(self, func, args, kwargs):
        result = call(self, func, args, kwargs)
        refused.extend([func] * (result is None and func in self._handlers and func not in spellings.QUESTIONS))
        return result

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(deferral.Deferral, "call", noting)
        bridge.export(program, inputs)
    ours = bridge.export(program, inputs)
    assert not refused
    with without_shortcuts():
        theirs = bridge.export(program, inputs)
    assert calls(ours) == calls(theirs)
    assert ours.mlir(locations=True) == theirs.mlir(locations=True)


def test_every_spelling_of_arithmetic():
    def program(x, y):
        operands = {"T": [[x[0]], [y]], "Tn": [[x[0], 2], [y, 0.5]], "TT": [[x[0], y], [y[1], x[1]], [x, y]]}
        named = [
            function(*args)
            for function, spelling in spellings.POINTWISE.items()
            for signature in spelling.signatures
            for args in operands[signature]
        ]
        binary = operator.add, operator.sub, operator.mul, operator.truediv
        return named, [f(*args) for f in binary for args in ((x, 2), (2.0, x), (x, y))], -x, abs(x), x**2

    assert_deferred_and_traced_alike(program, torch.rand(3, dtype=torch.float64), torch.rand(6)[::2])


def test_every_way_to_pick():
    def program(x):
        row = x[1][2]
        return x[1, -2], x[:, 2, -1], x[..., 1, 0], x[0, ..., 3], x[1, :, 0], x[1:, 0, 1], row[1::2], *row, x.unbind(1)

    assert_deferred_and_traced_alike(program, torch.randn(2, 3, 4))


def test_a_view_of_a_deferred_value_sees_changes_to_it():
    def program(x):
        doubled = 2 * x
        first, second = doubled[0], doubled[1]
        first += 10
        doubled.mul_(3)
        x[2].neg_()
        return first * 1, second + x[2], doubled

    x = torch.arange(3.0)
    expected, changed = program(original := x.clone()), bridge.compile(program)(x)
    torch.testing.assert_close((changed, x), (expected, original), rtol=0, atol=0)


@pytest.mark.parametrize("cond", [bridge.cond, torch.cond])
def test_a_branch_may_close_over_a_deferred_value(cond):
    def program(x):
        a, b = x[0] * 2, x[1]
        return cond(x[2] > 0, lambda y: y + a, lambda y: y * b, (x[1] + 1,))

    compiled = bridge.compile(program)
    for x in (torch.tensor([1.0, 2, 3]), torch.tensor([1.0, 2, -3])):
        assert compiled(x) == (5 if x[2] > 0 else 6)
