"""A region op that is added from outside, with `bridge.ext` alone."""

import pytest
import torch
from torch.testing import assert_close

import bridge
from bridge import ext
from tests.backends.test_backends import register, table


def _reverse(reversal):
    call, scope = reversal.call, reversal.scope
    _, middle = reversal.replay(scope, call.graphs[0], call.inputs)
    late = reversal.pullback(scope, call.graphs[0], [*middle, *call.captures], reversal.cotangents)
    early = reversal.pullback(scope, call.graphs[0], call.inputs, late[: len(middle)])
    shared = zip(early[len(middle) :], late[len(middle) :], strict=True)
    return [*early[: len(middle)], *(first and scope.call(torch.add, first, second) for first, second in shared)]


def _twice(call):
    return call.run(0, *call.run(0, *call.carries))


TWICE = ext.register_region_op(ext.RegionOp("twice", _twice, _twice, _reverse, has_carries=True))


def program(x, w):
    calls = torch.zeros(())

    def body(y):
        calls.add_(1)
        return ((y * w).sin(),)

    return ext.call_region_op(TWICE, [body], carries=[x])[0] * calls


@pytest.mark.parametrize("target", [None, "cpu", "backend"])
def test_one_record_gives_values_mutation_and_gradients(target):
    target = register(primitives=table()) if target == "backend" else target
    x, w = inputs = [torch.tensor(value, dtype=torch.float64, requires_grad=True) for value in (0.7, 1.3)]
    found = (bridge.compile(program, target=target) if target else program)(x, w), ((x * w).sin() * w).sin() * 2
    assert_close(*((y, torch.autograd.grad(y, inputs)) for y in found))


def test_its_name_is_its_own_and_appears_in_refusals():
    with pytest.raises(bridge.BridgeError, match="cannot be named 'twice'"):
        ext.RegionOp("twice", _twice, _twice)
    with pytest.raises(bridge.BridgeError, match="the Torch dialect has no twice"):
        bridge.export(program, (torch.ones(()), torch.ones(()))).mlir("torch")
