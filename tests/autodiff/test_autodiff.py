import pytest
import torch
from torch._higher_order_ops.scan import scan

import bridge
from bridge import BridgeError
from tests.dialects.quantum.circuits import assert_close, with_gradients
from tests.helpers import blamed_code

F = torch.nn.functional


def randn(*shape):
    return torch.randn(shape, dtype=torch.float64)


def assert_same_gradients(program, *inputs, reference=None):
    assert_close(with_gradients(bridge.compile(program), *inputs), with_gradients(reference or program, *inputs), 1e-10)


def in_place_on_views(x, w):
    y = x * w
    y[0] = 3
    y[:, 1] *= w[1, 1]
    y.t()[2].exp_()
    return y


def hidden_from_autograd(x, w):
    y = x * w
    with torch.no_grad():
        scale = w.abs().max()
        y.add_(1)
    y.detach().mul_(2)
    return y * scale * w.detach() * y


def picked_elements(x, w):
    return x[0, 1] * x[2][2] + x[0, 1] * w[:, 1] + x[-1] * x[..., 0] + F.pad(w, (0, 40))[1, 2] + x.sum()


@pytest.mark.parametrize(
    "program",
    [
        in_place_on_views,
        hidden_from_autograd,
        picked_elements,
        lambda x, w: (F.softplus(x * 500), (x * 0).norm(), F.relu(x * 0), x.clamp(max=w), (x @ w).logsumexp(0)),
        lambda x, w: (x.max(1), x.split([1, 2])[1] * w[:2], torch.cat([x, w, x]).cumsum(0), x[torch.tensor([0, 0, 2])]),
        lambda x, w: (torch.complex(x, w).conj().exp() * x).abs(),
        lambda x, w: (torch.complex(x, w).zero_() + x * w).abs(),
        lambda x, w: F.scaled_dot_product_attention(x[None, None], w[None, None], x[None, None], is_causal=True),
        lambda x, w: F.max_pool2d(F.conv2d(x[None, None], w[None, None], padding=2), 2),
    ],
)
def test_straight_line_programs(program):
    assert_same_gradients(program, randn(3, 3), randn(3, 3))


def test_a_result_that_is_not_used_adds_no_nan():
    x = torch.zeros(2, requires_grad=True)
    bridge.compile(lambda x: (x.sqrt(), x * 3))(x)[1].sum().backward()
    assert x.grad.tolist() == [3, 3]


def test_a_loop_whose_first_carry_needs_no_gradient():
    def cube(x, w):
        return torch.while_loop(lambda i, y: i < 3, lambda i, y: (i + 1, y * w), (torch.tensor(0), x))[1]

    w = torch.tensor(2.0, requires_grad=True)
    assert torch.autograd.grad(bridge.compile(cube)(torch.tensor(1.0), w), w)[0] == 12


@pytest.mark.parametrize("trips", [0, 1, 5, 700])
def test_loops_of_any_length_known_only_at_run_time(trips, compiled=bridge.compile(lambda *a: loops(*a))):  # noqa: B008
    inputs = randn(3), randn(3), torch.tensor(trips)
    assert_close(with_gradients(compiled, *inputs), with_gradients(loops, *inputs), 1e-9)


def loops(x, w, trips):
    y = bridge.for_loop(trips, lambda i, y: (y * w).sin() + x[i % 3], x)
    return bridge.while_loop(
        lambda c: c[0] < trips, lambda c: (c[0] + 1, (c[1] + c[2]).tanh(), c[1] * x.cos()), (0, y, w)
    )


@pytest.mark.parametrize("sign", [1, -1])
def test_nested_regions(sign):
    def nested(x, w):
        def trip(i, y):
            inner = lambda: bridge.for_loop(i + 1, lambda j, z: (z @ w).sin() + x[j], y)  # noqa: E731
            return bridge.cond((i % 2 == 0) ^ (x[0, 0] > 0), inner, lambda: y * x[i, 1])

        return bridge.for_loop(3, trip, bridge.cond(x.sum() > 0, lambda y: y @ w, None, (x,)))

    assert_same_gradients(nested, randn(3, 3).abs() * sign, randn(3, 3))


def test_scan():
    def step(h, x, w):
        return (h * w + x).tanh(), h.sin()

    def unrolled(xs, w):
        h, ys = torch.ones(3, dtype=torch.float64), []
        for x in xs:
            h, y = step(h, x, w)
            ys.append(y)
        return h, torch.stack(ys)

    def scanned(xs, w):
        return scan(lambda h, x: step(h, x, w), torch.ones(3, dtype=torch.float64), xs)

    assert_same_gradients(scanned, randn(5, 3), randn(3), reference=unrolled)


def test_rows_read_and_written_at_the_counter():
    def program(xs, w):
        def trip(i, carry):
            h, ys = carry
            ys[i] = h + ys[i - 1]
            picked = xs[i] * xs[i, 1] + xs[:, 1][i] + xs.narrow(0, i, 1)[0] + xs[i.view(1)][0] + xs[-1 - i] * xs.sum()
            return (h * picked + xs.gather(0, i.expand(1, 3))[0]).sin(), ys

        return bridge.for_loop(len(xs), trip, (w, xs.cos()))

    assert_same_gradients(program, randn(5, 3), randn(3))


def test_a_scan_over_a_trained_weight_from_a_zero_carry():
    layer, xs = torch.nn.Linear(3, 3).double(), randn(4, 3).detach()
    compiled = bridge.compile(lambda xs: scan(lambda h, x: (layer(h + x).tanh(), h * 1), xs.new_zeros(3), xs)[0])
    h = xs.new_zeros(3)
    for x in xs:
        h = layer(h + x).tanh()
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), layer.weight) for y in (compiled(xs), h)))


def test_the_backward_loop_of_a_scan_does_no_work_on_whole_stacks():
    def program(xs):
        return scan(lambda h, x: ((h * x).sin(), h + 1), torch.ones(3), xs)[1]

    text = bridge.export(program, (torch.ones(77, 3, requires_grad=True),)).differentiate().backward.mlir()
    assert "stablehlo.scatter" in text
    assert not [line for line in text.splitlines() if "stablehlo.add" in line and "77x3" in line]


def test_backward_sees_the_forwards_dropout():
    def noisy(x):
        y = bridge.for_loop(2, lambda i, y: F.dropout(y, 0.2) * x, F.dropout(x, 0.1))
        y = bridge.cond(x.sum() > 0, lambda: y * torch.rand_like(y), lambda: y)
        test = lambda c: (c[0] < 2) & (torch.rand(()) < 2)  # noqa: E731
        return bridge.while_loop(test, lambda c: (c[0] + 1, F.dropout(c[1], 0.1)), (0, y))[1]

    compiled, x = bridge.compile(noisy), (randn(50).abs() + 1).requires_grad_()
    first, second = compiled(x), compiled(x)
    assert 0 < first.count_nonzero() < 50
    assert not torch.equal(first, second)
    for y in (first, second):
        assert_close(torch.autograd.grad(y.sum(), x)[0], 3 * y / x, 1e-10)


def define(name, kernel, *, backward=None):
    op = torch.library.custom_op(f"autodiff_test::{name}", kernel, mutates_args=(), schema="(Tensor x) -> Tensor")
    op.register_fake(torch.empty_like)
    if backward:
        op.register_autograd(
            backward, setup_context=lambda ctx, inputs, output: ctx.save_for_backward(inputs[0], output)
        )
    return op


calls = []
noise = define(
    "noise",
    lambda x: calls.append(1) or x * torch.rand_like(x),
    backward=lambda ctx, g: g * ctx.saved_tensors[1] / ctx.saved_tensors[0],
)
rounded = define("rounded", lambda x: x.round(), backward=lambda ctx, g: g * 7)
bare = define("bare", lambda x: x * 2)
for op, lowering in ((rounded, torch.round), (bare, lambda x: x * 2)):
    bridge.register_lowering(op)(lowering)


def test_a_custom_op_is_differentiated_by_its_own_formula():
    assert_same_gradients(lambda x: bridge.for_loop(2, lambda i, y: rounded(y * x), x), randn(4) * 3)


@pytest.mark.filterwarnings("ignore::bridge.errors.CallbackWarning")
def test_a_called_back_kernel_runs_once_and_is_refused_if_it_would_draw_again():
    x = randn(4).requires_grad_()
    y = bridge.compile(lambda x: noise(x))(x)
    assert_close(torch.autograd.grad(y.sum(), x)[0], y / x)
    assert len(calls) == 1
    with pytest.raises(BridgeError, match="draws random numbers"):
        bridge.compile(lambda x: bridge.for_loop(2, lambda i, y: noise(y), x))(x).sum().backward()


def test_an_op_with_no_gradient_is_refused_only_if_one_reaches_it():
    x = randn(2).requires_grad_()
    first, second = bridge.compile(lambda x: (bare(x), x * x))(x)
    assert_close(torch.autograd.grad(second.sum(), x, retain_graph=True)[0], 2 * x)
    with pytest.raises(BridgeError, match="register_autograd") as caught:
        first.sum().backward()
    assert "bare(x)" in blamed_code(caught.value)


class StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.round()

    @staticmethod
    def backward(ctx, gradient):
        return gradient


def test_an_autograd_function_in_torch_cond_never_loses_its_backward_silently():
    compiled = bridge.compile(lambda x: torch.cond(x.sum() > 0, lambda x: StraightThrough.apply(x), torch.sin, (x,)))
    with pytest.raises(BridgeError):
        compiled(torch.ones(2, requires_grad=True)).sum().backward()


def test_a_mutated_input_keeps_its_history():
    def scale(y, w):
        y.mul_(w).sin_()
        return y.sum()

    def caller(function):
        return lambda x, w: (function(y := x * 1, w), y)

    inputs = randn(3), randn(3)
    expected = with_gradients(lambda x, w: ((x * w).sin().sum(), (x * w).sin()), *inputs)
    assert_close(with_gradients(caller(bridge.compile(scale)), *inputs), expected)


class Step(StraightThrough):
    @staticmethod
    def forward(ctx, x):
        return (x > 0).float()


def test_an_autograd_function_has_a_gradient_even_if_its_own_ops_have_none():
    x = torch.tensor([2.0, -3.0], requires_grad=True)
    bridge.compile(lambda x: Step.apply(x) * x)(x).sum().backward()
    assert x.grad.tolist() == [3, -3]
