import copy

import pytest
import torch
from torch import nn

import bridge
from tests.helpers import assert_matches_eager


def assert_same_life(module, *calls):
    """A compiled copy gives the module's results, and ends with its buffers."""
    twin = bridge.compile(copy.deepcopy(module))
    for x in calls:
        torch.testing.assert_close(twin(x), module(x))
        torch.testing.assert_close(dict(twin.named_buffers()), dict(module.named_buffers()))


def views(x):
    row, column = x[1], x.t()[2]
    x[:, ::2].mul_(2)
    row += column.sum()
    x.view(-1)[3:5] = 7
    x.diagonal().neg_()
    first, _ = x.chunk(2, 1)
    first.clamp_(min=0)
    x[x < -5] = 0
    return row, column * 1, x.unsqueeze(0).sub_(1)


def test_in_place_ops_on_views():
    assert_matches_eager(views, torch.randn(3, 4))


def test_whether_reshape_copies_follows_the_strides_of_the_input():
    def program(x):
        x.reshape(-1).add_(1)
        return x.contiguous().mul_(2) + x

    compiled = bridge.compile(program)
    for make in (lambda: torch.ones(3, 2), lambda: torch.ones(2, 3).t(), lambda: torch.ones(3, 2)):
        ours, theirs = make(), make()
        torch.testing.assert_close((compiled(ours), ours), (program(theirs), theirs))


@pytest.mark.parametrize(
    "norm",
    [nn.BatchNorm1d(3), nn.BatchNorm1d(3, affine=False, momentum=0.3), nn.InstanceNorm1d(3, track_running_stats=True)],
)
def test_norms_in_training_update_their_statistics(norm):
    assert_same_life(norm, *torch.randn(2, 4, 3, 5))


class Counter(nn.Module):
    def __init__(self, step):
        super().__init__()
        self.step, self.norm = step, nn.BatchNorm1d(2)
        self.register_buffer("total", torch.ones(2), persistent=False)

    def forward(self, x):
        return self.step(self, x)


def rebinding(self, x):
    self.total = self.total + x.sum(0)
    return self.total * 2


def written_after_a_branch(self, x):
    y = torch.cond(x.sum() > 0, lambda: x * self.total, lambda: x - self.total, ())
    self.total.add_(1)
    return y


def written_in_a_branch(self, x):
    def grow():
        self.total += x[0]
        return self.norm(x)

    return bridge.cond(x.sum() > 0, grow, lambda: x) + self.total


def written_in_nested_regions(self, x):
    def body(i, y):
        bridge.cond(x[i, 0] > 0, lambda: self.total[1:].mul_(2), lambda: self.total[:1].sub_(1))
        return y + self.total

    return bridge.for_loop(3, body, x)


@pytest.mark.parametrize("step", [rebinding, written_after_a_branch, written_in_a_branch, written_in_nested_regions])
def test_buffers_change_as_in_eager(step):
    assert_same_life(Counter(step), torch.rand(3, 2), -torch.rand(3, 2), torch.randn(3, 2))


def test_a_region_with_no_results_changes_an_input_and_a_literal():
    def program(x):
        seen = torch.tensor(0)

        def note():
            seen.add_(1)
            x.neg_()

        bridge.cond(x.sum() > 0, note)
        return x * seen.item(), seen + 1

    for x in (torch.ones(2), -torch.ones(2)):
        assert_matches_eager(program, x)


def test_a_loop_owns_its_carry():
    def program(x):
        return bridge.for_loop(3, lambda i, c: c.add_(x), x)

    assert assert_matches_eager(program, torch.ones(2))(torch.ones(2)).tolist() == [4, 4]


def test_torch_cond_mutates_only_without_gradients_as_in_eager():
    def program(x, y):
        return torch.cond(x.sum() > 0, lambda: y.add_(x) * 2, lambda: y * 3, ())

    compiled, y = bridge.compile(program), torch.ones(2)
    assert (compiled(torch.ones(2), y).tolist(), y.tolist()) == ([4, 4], [2, 2])
    assert (compiled(-torch.ones(2), y).tolist(), y.tolist()) == ([6, 6], [2, 2])
    with pytest.raises(bridge.BridgeError, match="no_grad"):
        compiled(torch.ones(2, requires_grad=True), y)


def test_changes_that_would_miss_an_alias_are_refused():
    def program(x):
        half = x[:1]
        return bridge.cond(x.sum() > 0, lambda: x.add_(1) + half, lambda: x)

    with pytest.raises(bridge.BridgeError, match="another view"):
        bridge.export(program, (torch.ones(2),))
    x = torch.ones(2)
    with pytest.raises(bridge.BridgeError, match="shares memory"):
        bridge.export(lambda a, b: a.add_(1) + b, (x, x)).compile()(x, x)
    assert bridge.compile(lambda a, b: a.add_(1) + b)(x, x).tolist() == [4, 4]


def test_a_tensor_that_leaks_from_a_region_is_refused():
    def step(self, x):
        def leak():
            self.total = self.total + 1
            return x

        return bridge.cond(x.sum() > 0, leak, lambda: x)

    with pytest.raises(bridge.BridgeError, match="assigns to Counter.total"):
        bridge.export(Counter(step), (torch.ones(2),))


def test_state_in_plain_attributes_is_updated_or_reported():
    def step(self, x):
        old, self.hidden = self.hidden, (self.hidden + x).tanh()
        return old

    eager, module = Counter(step), Counter(step)
    eager.hidden, module.hidden = torch.zeros(2), torch.zeros(2)
    compiled = bridge.compile(module)
    for x in torch.randn(3, 2):
        torch.testing.assert_close((compiled(x), module.hidden), (eager(x), eager.hidden))
    with pytest.raises(bridge.BridgeError, match=r"is assigned f32\[3,2\]"):
        bridge.export(module, (torch.ones(3, 2),))
    exported = bridge.export(module, (x,))
    assert "bridge.writes" in exported.mlir()
    torch.testing.assert_close((exported.compile()(x), module.hidden), (eager(x), eager.hidden))
    torch.testing.assert_close((compiled(torch.ones(3, 2)), module.hidden), (eager(torch.ones(3, 2)), eager.hidden))
    with pytest.warns(bridge.BridgeWarning, match="does not update Counter.last"):
        bridge.export(Counter(lambda self, x: setattr(self, "last", x + 1)), (x,))


@pytest.mark.parametrize("grad_mode", [torch.enable_grad, torch.inference_mode])
def test_capture_neither_changes_nor_reads_a_tensor_of_the_closure(grad_mode):
    total = torch.zeros(())

    def grow():
        total.add_(10)

    def program(x):
        total.add_(1)
        bridge.cond(x > 0, grow)
        return x.mul_(total.item()), torch.cond(x > 0, lambda: total * 2, lambda: -total, ()), total

    compiled = bridge.compile(program)
    with grad_mode():
        assert [part.item() for part in compiled(torch.tensor(1.0))] == [11, 22, 11]
        assert [part.item() for part in compiled(torch.tensor(-1.0))] == [-12, -12, 12]
    assert total == 12


def test_batch_norm_with_a_cumulative_average():
    theirs, ours = (torch.nn.BatchNorm1d(3, momentum=None) for _ in range(2))
    compiled = bridge.compile(ours)
    for x in torch.randn(3, 5, 3):
        for module in (theirs, compiled):
            module(x).sin().sum().backward()
    torch.testing.assert_close((ours.state_dict(), ours.weight.grad), (theirs.state_dict(), theirs.weight.grad))
    assert ours.momentum is None
    assert "forward" not in vars(ours)


def test_ops_that_change_several_tensors():
    def program(xs, ys, image):
        torch._foreach_add_(xs, ys, alpha=2)
        torch._foreach_addcdiv_([xs[0][1:], xs[0][:2]], [ys[0][1:]] * 2, [ys[0][:2]] * 2, [0.5, 3])
        scaled = torch._foreach_mul(xs, torch.stack(torch._foreach_norm(ys)).sum())
        scaled[0][1:].zero_()
        normed = torch.ops.aten._batch_norm_with_update(image, *image[:2], xs[0], ys[0], 0.1, 1e-5)
        return scaled, torch._foreach_maximum(torch._foreach_pow(2, ys), 1.0), normed

    assert_matches_eager(program, *([torch.randn(3), torch.randn(2, 2)] for _ in range(2)), torch.randn(4, 3))


@pytest.mark.parametrize(
    "program",
    [
        lambda x: (x + 1).as_strided((2,), (1,)),
        lambda x: x.reshape(-1).add_(1),
        lambda x: (torch._foreach_add_([x.reshape(-1)], 1), x * 2)[1],
    ],
    ids=["read", "write", "write in a list"],
)
def test_an_exported_program_that_depends_on_strides_refuses_others(program):
    x = torch.randn(3, 2)
    exported = bridge.export(program, (x,))
    for compiled in (exported.compile(), bridge.parse(exported.mlir()).compile()):
        torch.testing.assert_close(compiled(x.clone()), program(x.clone()))
        with pytest.raises(bridge.BridgeError, match=r"has the strides \(1, 3\)"):
            compiled(torch.randn(2, 3).T)


def test_a_users_export_keeps_the_strides_of_its_example():
    class Program(torch.nn.Module):
        def forward(self, x):
            return x.as_strided((2,), (1,)) * 2

    x = torch.randn(2, 3).T
    compiled = bridge.compile(torch.export.export(Program(), (x,)))
    torch.testing.assert_close(compiled(x), Program()(x))
    with pytest.raises(bridge.BridgeError, match=r"in the order \[1, 0\]"):
        compiled(x.contiguous())


def test_a_change_to_the_parts_of_a_complex_tensor():
    def program(z):
        z.diagonal().imag.zero_()
        z.real.mul_(2)
        torch.view_as_real(z)[0].add_(1)
        return z + 1

    assert_matches_eager(program, torch.randn(3, 3, dtype=torch.complex64))


def _masked_scalar(x):
    v = x.clone()[0, 0]
    v[v > 1] = -1
    y = x.clone()
    y[0, v > 0] = 5
    y[1:, v < 0, 2] = x[0, 1]
    return v * y


def _changing(view):
    def program(x):
        y = x.clone()
        seen = y[1:, 0]
        view(y).mul_(2)
        return y + seen.sum()

    return program


@pytest.mark.parametrize(
    "program",
    [
        _masked_scalar,
        _changing(lambda y: y.diagonal(1).to(y.dtype)),
        _changing(lambda y: y.t()[1:].type_as(y)),
        _changing(lambda y: torch.einsum("ii->i", y)),
        _changing(lambda y: y.expand(2, 3, 3)[0]),
        _changing(lambda y: y.flatten().unfold(0, 3, 1)[2]),
    ],
)
def test_values_and_gradients_through_unusual_views(program):
    def observe(function):
        x = torch.arange(2.0, 11).view(3, 3).requires_grad_()
        y = function(x)
        return y, torch.autograd.grad(y.square().sum(), x)

    torch.testing.assert_close(observe(bridge.compile(program)), observe(program))


@pytest.mark.parametrize(
    "view", [lambda y: y[0], lambda y: y.t().as_strided((2,), (1,)), lambda y: y[1].as_strided((4,), (1,))]
)
def test_as_strided_sees_changes_and_makes_them(view):
    def program(x):
        y = x.clone()
        seen = y[0, 1:].as_strided((3,), (2,))
        view(y).mul_(2)
        return y, seen * 1

    assert_matches_eager(program, torch.arange(2.0, 11).view(3, 3))


def test_a_change_through_overlapping_windows_of_an_imaginary_part():
    def program(z):
        z.imag.unfold(0, 2, 1)[0].add_(1)
        return z * 2

    assert_matches_eager(program, torch.randn(3, 3, dtype=torch.complex64))
