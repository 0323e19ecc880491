"""Small tensors travel by address, and a repeated call skips the look-up. Neither may change a result."""

import pytest
import torch

import bridge
from bridge.runtime.mailbox import MAX_MAILED_BYTES


def assert_equal(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


def test_sizes_on_both_sides_of_the_mailbox_in_any_order():
    def reverse(*tensors):
        return [x + 1 for x in reversed(tensors)], tensors[0].bool()

    compiled = bridge.compile(reverse)
    for _ in range(4):
        tensors = [
            torch.randint(9, (n,), dtype=torch.int8) for n in (1, MAX_MAILED_BYTES + 1, 0, MAX_MAILED_BYTES, 99_999)
        ]
        assert_equal(compiled(*tensors), reverse(*tensors))


def test_results_are_not_overwritten_by_later_calls():
    compiled = bridge.compile(lambda x: x + 1)
    assert [y.item() for y in [compiled(torch.tensor(k)) for k in range(5)]] == [1, 2, 3, 4, 5]


@pytest.mark.parametrize("exported", [False, True])
def test_tensors_whose_memory_is_not_their_values(exported):
    x = torch.randn(2, 2, dtype=torch.complex64)
    double = bridge.export(lambda x: x + x, (x,)).compile() if exported else bridge.compile(lambda x: x + x)
    for odd in (x.conj(), x.T, x[:1].expand(2, 2), torch._neg_view(x), torch.nn.Parameter(x), torch.cat([x, -x])[2:]):
        for given in (x, x, x, odd, odd, odd):
            assert_equal(double(given), given + given)


def test_a_repeated_call_notices_what_changed():
    layer, settings = torch.nn.Linear(2, 2), {"shift": 1}

    def model(x):
        return layer(x) + settings["shift"] * torch.ones(2)

    compiled, x = bridge.compile(model), torch.randn(1, 2)

    def check(x):
        for _ in range(3):
            ours, theirs = compiled(x), model(x)
            torch.testing.assert_close(ours, theirs)
            assert ours.requires_grad == theirs.requires_grad

    with torch.no_grad():
        check(x)
    check(x)
    layer.requires_grad_(False)
    check(x)
    settings["shift"] = 2
    check(x)
    layer.bias.data = torch.ones(1)
    check(x)
    check(x.clone().requires_grad_())
    check(torch.randn(3, 2))
    with torch.autocast("cpu"):
        check(torch.randn(3, 2))
    check(x)
    torch.testing.assert_close(torch.func.jvp(compiled, (x,), (x,)), torch.func.jvp(model, (x,), (x,)))
    try:
        torch.set_default_dtype(torch.float64)
        check(x)
    finally:
        torch.set_default_dtype(torch.float32)
