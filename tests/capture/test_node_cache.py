import pytest
import torch

import bridge
from bridge.capture.modes import node_cache
from dialects import quantum as qu
from tests.capture.tracing import without_shortcuts


class Layer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weights = torch.nn.Parameter(torch.rand(3, 2, dtype=torch.float64))

    def forward(self, q, theta):
        for k in range(3):
            q = qu.rx(q, 2 * theta[k] - self.weights[k, -1], 0)
            q = qu.cnot(qu.rz(qu.ry(q, 0.25 * k, 1), theta[-1] * theta[k], 1), 0, 1)
        return q


class Circuit(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = Layer(), Layer()

    def forward(self, theta):
        q = self.second(self.first(qu.alloc(2), theta), theta)
        q = bridge.for_loop(2, lambda _, q: self.first(q, theta), q)
        return qu.expval(q, "ZI"), qu.expval(q, "ZI"), qu.expval(q, "IX")


def test_the_ir_is_that_of_pytorchs_own_trace(monkeypatch):
    model, theta, added = Circuit(), torch.rand(3, dtype=torch.float64), []
    add_call = node_cache.add_call
    monkeypatch.setattr(node_cache, "add_call", lambda *args: added.append(args[1]) or add_call(*args))
    quick = bridge.export(model, (theta,)).mlir(locations=True)
    assert torch.ops.quantum.expval.default in added
    with without_shortcuts():
        assert quick == bridge.export(model, (theta,)).mlir(locations=True)


def test_a_picked_element_is_a_view():
    def change(x):
        for k in (0, 1, -1):
            element = x[k]
            element += x[1] * 2
            element.unsqueeze_(0)
        return x[0] * 2, element

    x = torch.arange(4.0)
    expected, changed = change(original := x.clone()), bridge.compile(change)(x)
    torch.testing.assert_close((changed, x), (expected, original), rtol=0, atol=0)


def test_numbers_that_are_equal_but_of_other_types_are_told_apart():
    def scaled(x):
        return [x[k] * factor for k in range(2) for factor in (1, 1.0, True, 0.0, -0.0)]

    x = torch.tensor([3, 4])
    for ours, theirs in zip(bridge.compile(scaled)(x), scaled(x), strict=True):
        assert repr(ours) == repr(theirs)


def test_every_way_to_pick_an_element_or_a_row():
    def pick(x):
        return (
            x[1, -2],
            x[:, 2, -1],
            x[..., 1, 0],
            x[0, ..., 3],
            x[1, 2, 3, ...],
            x[1, :, 0],
            x[0],
            x[1:, 0, 1],
            x[True],
        )

    x = torch.randn(2, 3, 4)
    torch.testing.assert_close(bridge.compile(pick)(x), pick(x), rtol=0, atol=0)


def test_an_index_out_of_range_is_still_refused():
    with pytest.raises(bridge.BridgeError, match="out of"):
        bridge.compile(lambda x: x[0] + x[2])(torch.ones(2))


class Block(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.mix, self.out = torch.nn.BatchNorm1d(3), torch.nn.Linear(4, 12), torch.nn.Linear(4, 4)

    def forward(self, x):
        heads = torch.nn.functional.scaled_dot_product_attention(*self.mix(self.norm(x)).split(4, -1), is_causal=True)
        mixed = self.out(heads.transpose(0, 1).contiguous().transpose(0, 1))
        return x + torch.nn.functional.gelu(mixed) * (2 if torch.is_grad_enabled() else 3)


def test_repeated_layers_give_the_ir_of_pytorchs_own_trace(monkeypatch):
    model, x, added = torch.nn.Sequential(Block(), Block(), Block()), torch.randn(2, 3, 4), []
    add_call = node_cache.add_call
    monkeypatch.setattr(node_cache, "add_call", lambda *args: added.append(args[1]) or add_call(*args))
    quick = bridge.export(model, (x,)).mlir(locations=True)
    assert added.count(torch.ops.aten.gelu.default) == 2
    with without_shortcuts():
        assert quick == bridge.export(model, (x,)).mlir(locations=True)


def test_a_repeated_view_shares_the_memory_of_its_own_tensor(monkeypatch):
    def change(x, y):
        copies = [x * 2, y * 3, x + y]
        views = [tensor.view(3, 2).t()[:, 1:] for tensor in (*copies, x, y)]
        for k, view in enumerate(views):
            view += k
        return copies, views, [tensor.t().reshape(6).add_(1) for tensor in (x, y)]

    added, add_call = [], node_cache.add_call
    monkeypatch.setattr(node_cache, "add_call", lambda *args: added.append(args[1]) or add_call(*args))
    ours, theirs = ((torch.arange(6.0).view(2, 3), torch.ones(2, 3)) for _ in range(2))
    results = bridge.compile(change)(*ours)
    assert added.count(torch.ops.aten.view.default) == 4
    torch.testing.assert_close((results, ours), (change(*theirs), theirs), rtol=0, atol=0)
    assert results[1][-1].untyped_storage().data_ptr() == ours[1].data_ptr()
