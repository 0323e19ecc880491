import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import bridge
from dialects import quantum as qu
from tests.helpers import blamed_code, copies

graph_break = torch._dynamo.graph_break


def compiled(f, **settings):
    return torch.compile(f, backend="bridge", **settings)


def assert_same(f, *calls, **settings):
    """Results and changed inputs, for each call in turn. Returns what the backend did."""
    ours, before = compiled(f, **settings), bridge.dynamo.statistics()
    for args in calls:
        a, b = copies(args), copies(args)
        assert_close((ours(*a), a), (f(*b), b))
    done = bridge.dynamo.statistics() - before
    assert done.programs
    return done


def assert_same_gradients(f, *args, reference=None, **settings):
    def run(function):
        leaves = [x.detach().clone().requires_grad_(x.is_floating_point()) for x in args]
        result = function(*leaves)
        result.sum().backward()
        return result, [x.grad for x in leaves]

    before = bridge.dynamo.statistics()
    assert_close(run(compiled(f, **settings)), run(reference or f))
    assert (bridge.dynamo.statistics() - before).programs


def test_training_updates_weights_and_buffers():
    theirs = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.ReLU(inplace=True))
    ours, x = copy.deepcopy(theirs), torch.randn(5, 3)
    for model in (compiled(ours), theirs):
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for _ in range(2):
            optimizer.zero_grad()
            model(x).square().mean().backward()
            optimizer.step()
    assert_close(ours.state_dict(), theirs.state_dict())


def test_an_optimizers_step():
    def train(wrap):
        weight = nn.Parameter(torch.arange(3.0))
        step = wrap(torch.optim.Adam([weight], 0.1).step)
        for _ in range(3):
            weight.grad = weight.detach().cos()
            step()
        return weight

    assert_close(train(compiled), train(lambda step: step))


def test_gradients_cross_breaks_and_changes_in_place():
    def f(x):
        y = x.sin()
        if y.sum() > -100:
            y[0].mul_(x[1])
        return y * x

    assert_same_gradients(f, torch.randn(2, 3))


def test_views_stay_views_across_a_break():
    def f(x):
        row, (left, right) = x.add_(1)[0], x.t().chunk(2)
        y = (x * 2).t()
        part = y.t().view(-1)[1:]
        graph_break()
        row.zero_()
        graph_break()
        right.add_(5)
        graph_break()
        part.neg_()
        return x, left, y

    assert_same(f, (torch.randn(3, 4),))


def test_inputs_that_share_memory_and_change_are_compiled():
    def f(x, row):
        row.zero_()
        return x.sum()

    x = torch.ones(2, 2)
    assert compiled(f)(x, x[0]) == 2
    assert x.tolist() == [[0, 0], [1, 1]]


def test_inputs_that_share_memory_and_stay_as_they_are_are_compiled():
    def f(x):
        y = x.sin()
        constant = y.detach()
        graph_break()
        return y * constant

    assert_same_gradients(f, torch.randn(3))


def test_a_counted_loop_over_wires():
    def f(theta):
        return qu.expval(bridge.for_loop(2, lambda i, q: qu.ry(q, theta, i), qu.alloc(2)), "ZZ")

    assert_same_gradients(f, torch.tensor(0.3, dtype=torch.float64), fullgraph=True)


def test_one_capture_serves_every_size():
    def f(x, n):
        return x.reshape(-1)[:n].softmax(0) * x.shape[0], x.shape[0] + 1

    done = assert_same(f, *[(torch.randn(k, 4), k + 1) for k in (2, 3, 5)], dynamic=True)
    assert (done.graphs, done.captures, done.programs) == (1, 1, 3)


def test_gradients_with_dynamic_sizes():
    assert_same_gradients(lambda x: x.view(-1).cumsum(0) / x.shape[0], torch.randn(3, 4), dynamic=True)


def test_changing_numbers_are_data():
    done = assert_same(lambda x, n, s: x * s + n, *[(torch.randn(3), k - 3, k / 7) for k in range(6)])
    assert (done.graphs, done.programs) == (2, 2)


def test_numbers_that_an_op_needs_at_capture():
    def f(x, n, slope):
        return nn.functional.gelu(x.roll(n)).clamp(max=slope) + nn.functional.softplus(x, slope)

    assert_same(f, *[(torch.randn(7), k, k / 7) for k in (2, 3, 4)])


def test_grad_modes_inside_a_graph():
    def f(x):
        with torch.no_grad():
            scale = x * 2
            graph_break()
            with torch.enable_grad():
                y = x * scale
            z = y + 1
        return y * z

    assert_same_gradients(f, torch.randn(3))
    assert torch.is_grad_enabled()


def test_autocast():
    def f(x):
        with torch.autocast("cpu"):
            return x @ x

    assert_same(f, (torch.eye(2) * 1.3,))
    with torch.autocast("cpu"):
        assert_same(lambda x: x @ x, (torch.eye(2) * 1.3,))


@pytest.mark.parametrize("sign", [1, -1])
def test_cond(sign):
    def f(x, w):
        return torch.cond(x.sum() > 0, lambda x: x.sin() * w, lambda x: x * w * w, (x,))

    def plain(x, w):
        return x.sin() * w if x.sum() > 0 else x * w * w

    assert_same_gradients(f, torch.rand(3) * sign, torch.randn(3), reference=plain, fullgraph=True)


def test_the_gradient_of_a_loop():
    def f(w):
        start = torch.tensor(0), torch.ones(())
        return torch.while_loop(lambda i, y: i < 3, lambda i, y: (i + 1, y * w), start)[1]

    assert_same_gradients(f, torch.tensor(2.0), reference=lambda w: w**3, fullgraph=True)


def test_checkpointing():
    def f(x):
        return torch.utils.checkpoint.checkpoint(lambda y: y.sin() * y, x * 2, use_reentrant=False)

    assert_same_gradients(f, torch.randn(3), fullgraph=True)


def test_a_custom_op_is_called_back():
    @torch.library.custom_op("from_dynamo::triple", mutates_args=())
    def triple(x: torch.Tensor) -> torch.Tensor:
        return x * 3

    triple.register_fake(torch.empty_like)
    triple.register_autograd(lambda context, cotangent: cotangent * 3)
    with pytest.warns(bridge.CallbackWarning, match="from_dynamo.triple"):
        assert_same_gradients(lambda x: triple(x.sin()), torch.randn(3))


def test_an_autograd_function_keeps_its_backward():
    class Reversed(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            return x * 2

        @staticmethod
        def backward(context, cotangent):
            return -cotangent

    def f(x):
        return Reversed.apply(x.sin()).exp() * x

    assert_same(f, (torch.randn(3),))
    with pytest.warns(bridge.FallbackWarning, match="autograd.Function"):
        assert_same_gradients(f, torch.randn(3))


def test_a_derivative_inside_the_graph_runs_in_eager():
    def f(x):
        return torch.func.grad(lambda y: y.sin().sum())(x)

    x = torch.randn(3)
    with pytest.warns(bridge.FallbackWarning, match="uses autograd inside"):
        assert_close(compiled(f)(x), x.cos())


def test_vmap():
    assert_same(lambda x: torch.vmap(torch.dot)(x, x), (torch.randn(3, 2),))


def test_teleportation():
    def teleport(theta):
        q = qu.ry(qu.alloc(3), theta, 0)
        q = qu.cnot(qu.h(q, 1), 1, 2)
        q = qu.h(qu.cnot(q, 0, 1), 0)
        q, m0 = qu.measure(q, 0)
        q, m1 = qu.measure(q, 1)
        q = torch.cond(m1, lambda q: qu.x(q, 2), lambda q: q.clone(), (q,))
        q = torch.cond(m0, lambda q: qu.z(q, 2), lambda q: q.clone(), (q,))
        return qu.expval(q, "IIZ")

    theta, f = torch.tensor(0.3, dtype=torch.float64), compiled(teleport, fullgraph=True)
    for _ in range(8):
        assert_close(f(theta), theta.cos())


def test_a_register_crosses_a_break():
    def f(theta):
        q = qu.cnot(qu.ry(qu.alloc(2), theta, 0), 0, 1)
        early = qu.expval(q, "ZI")
        graph_break()
        return qu.expval(qu.rx(q, theta, 1), "ZZ") + early

    assert_same_gradients(f, torch.tensor(0.3, dtype=torch.float64))


def test_a_failed_check_names_the_users_line():
    def f(x, rows):
        y = x + 1
        return y[rows]

    with pytest.raises(IndexError) as caught:
        compiled(f)(torch.ones(3), torch.tensor([3]))
    assert "y[rows]" in blamed_code(caught.value)


@pytest.mark.parametrize(
    "settings, message",
    [
        ({"options": {"target": "nowhere"}}, "no target"),
        ({"options": {"dump": "x"}}, "no option dump"),
        ({"options": {"dump_dir": 3}}, "dump_dir is 3"),
        ({"mode": "max-autotune"}, "no mode"),
    ],
)
def test_bad_settings(settings, message):
    with pytest.raises(RuntimeError, match=message):
        compiled(lambda x: x + 1, **settings)(torch.ones(1))
