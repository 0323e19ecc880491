"""`torch.autograd.Function`, tensors' hooks and checkpoints in a compiled program, against eager."""

import types

import pytest
import torch
from torch import func, nn
from torch.autograd import Function, gradgradcheck
from torch.autograd.function import once_differentiable
from torch.utils.checkpoint import checkpoint

import bridge.ext
from bridge.adapters.jax import XlaProgram
from bridge.runtime.executable import portable_artifact
from tests.helpers import blamed_code

X, W = torch.tensor([[0.3, -1.2, 2.8], [0.5, 0.4, -2.0]], dtype=torch.float64)


def gradients(f, *args):
    args = [x.clone().requires_grad_() for x in args]
    result = f(*args)
    return result, torch.autograd.grad(result.sin().sum(), args, allow_unused=True, materialize_grads=True)


class Round(Function):
    @staticmethod
    def forward(ctx, x):
        return x.round()

    @staticmethod
    def backward(ctx, g):
        return g.clamp(-0.5, 0.5)


class Reverse(Function):
    @staticmethod
    def forward(x, scale=2.0):
        return x.view_as(x)

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.scale = inputs[1]

    @staticmethod
    def backward(ctx, g):
        return -ctx.scale * g, None


class Several(Function):
    @staticmethod
    def forward(ctx, x, unread, power):
        y, mask, largest = (x * power).exp(), x > 0, x.max()
        ctx.save_for_backward(x, y, mask)
        ctx.mark_non_differentiable(largest)
        return y, mask, "text", x * x, largest

    @staticmethod
    def backward(ctx, g, _mask, _text, h, _largest):
        x, y, mask = ctx.saved_tensors
        if x.sum() > 0:
            g = g * 3
        return g * y + h * mask, (g * x).float() if ctx.needs_input_grad[1] else None, None


class Exp(Function):
    @staticmethod
    def forward(ctx, x, w):
        ctx.save_for_backward(x, w, y := (x * w).exp())
        return y

    @staticmethod
    def backward(ctx, g):
        x, w, y = ctx.saved_tensors
        return g * w * y, g * x * y


class Implicit(Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.sin()

    @staticmethod
    def backward(ctx, g):
        with torch.enable_grad():
            x = ctx.saved_tensors[0].detach().requires_grad_()
            return torch.autograd.grad(x.tanh(), x, g)[0]


def rounded(x):
    return Round.apply(x)


def several(x, w):
    y, mask, text, square, largest = Several.apply(x, w[0], 0.5)
    return y * mask * len(text) + square * largest


def in_regions(x, w):
    for _ in range((x > 0).sum()):
        x = rounded(x * w) + x if x[0] > 0 else Reverse.apply(x)
    return x


def hooked(x, w):
    y = x * w
    earlier = y.sin()
    y.register_hook(lambda g: g.clamp(min=0))
    y.contiguous().register_hook(lambda g: g * w + 1)
    return earlier + y.cos()


def hooked_in_a_loop(x, w):
    def trip(i, y):
        y = y * w
        y.register_hook(lambda g: g / 2)
        return y.sin()

    return bridge.for_loop(3, trip, x)


PROGRAMS = {
    "straight through": lambda x, w: rounded(x * w) * x,
    "setup_context": lambda x, w: Reverse.apply(x) * Reverse.apply(w, 0.5),
    "under no_grad": lambda x, w: torch.no_grad()(rounded)(x) * w,
    "a gradient in backward": lambda x, w: Implicit.apply(x * w),
    "inside func.grad": lambda x, w: func.grad(lambda y: (Reverse.apply(y * y) * w).sum())(x),
    "in a checkpoint": lambda x, w: checkpoint(lambda a: rounded(a * w).sin() * a, x, use_reentrant=False),
    **{f.__name__: f for f in (several, in_regions, hooked, hooked_in_a_loop)},
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_gradients_match_eager(name):
    compiled = bridge.compile(PROGRAMS[name])
    for x in (X, -X):
        torch.testing.assert_close(gradients(compiled, x, W), gradients(PROGRAMS[name], x, W))
    assert "custom_gradient" not in compiled.mlir() and not compiled.backward.callbacks


def test_a_saved_result_has_a_second_derivative():
    assert gradgradcheck(bridge.compile(lambda x, w: Exp.apply(x, w)), [x.clone().requires_grad_() for x in (X, W)])


def test_vmap_keeps_the_backward():
    program = PROGRAMS["straight through"]
    expected = torch.stack([gradients(program, x, W)[1][0] for x in (X, W)])
    mapped = func.vmap(bridge.compile(program), (0, None))
    torch.testing.assert_close(gradients(mapped, torch.stack([X, W]), W)[1][0], expected)


class InNumpy(Round):
    @staticmethod
    def backward(ctx, g):
        return torch.from_numpy(g.numpy() * 2)


class Dirty(Round):
    @staticmethod
    def forward(ctx, x):
        ctx.mark_dirty(x)
        return x.round_()


@pytest.mark.parametrize(("function", "reason"), [(InNumpy, "numpy"), (Dirty, "changes an input in place")])
def test_a_backward_that_cannot_be_captured_stops_only_the_gradient(function, reason):
    compiled = bridge.compile(lambda x: function.apply(x * 2))
    torch.testing.assert_close(compiled(X), (X * 2).round())
    with pytest.raises(bridge.BridgeError, match=f"(?s)backward method of {function.__name__} .*{reason}"):
        gradients(compiled, X)


@pytest.mark.xfail(torch.__version__ >= "2.14", reason="`apply` is native there", raises=bridge.BridgeError)
def test_an_apply_that_was_bound_before_the_capture():
    torch.testing.assert_close(gradients(bridge.compile(Round.apply), X), gradients(Round.apply, X))


class Once(Exp):
    backward = staticmethod(once_differentiable(Exp.backward))


def test_what_eager_refuses_is_refused():
    compiled = bridge.compile(lambda x: Once.apply(x, W).sum())
    torch.testing.assert_close(func.grad(compiled)(X), W * (X * W).exp())
    with pytest.raises(bridge.BridgeError, match="once_differentiable"):
        func.jacrev(func.grad(compiled))(X)
    with pytest.raises(bridge.BridgeError, match="forward mode"):
        func.jacfwd(compiled)(X)


def test_a_hook_with_effects_is_called_back():
    state = types.SimpleNamespace(seen=[])

    def program(x):
        y = x * 2
        y.register_hook(state.seen.append)
        y.register_hook(lambda g: g * float(g.numpy()[0]))
        return y * y

    compiled = bridge.compile(program)
    for x in (X, W):
        state.seen = []
        with pytest.warns(bridge.CallbackWarning, match="call_hook"):
            found = gradients(compiled, x)
        torch.testing.assert_close(found, gradients(program, x))
        ours, theirs = state.seen
        torch.testing.assert_close(ours, theirs)


def local_list(x):
    seen = []
    (y := x * 2).register_hook(seen.append)
    return y


def removed(x):
    (y := x * 2).register_hook(lambda g: -g).remove()
    return y


@pytest.mark.parametrize(
    ("program", "message"),
    [
        (local_list, "cannot use a list of this call"),
        (removed, "cannot be removed"),
        (lambda x: x.register_hook(lambda g: -g) and x * 2, "from outside the program"),
    ],
)
def test_hooks_that_are_refused(program, message):
    with pytest.raises(bridge.BridgeError, match=message) as caught:
        gradients(bridge.compile(program), X)
    assert "register_hook" in blamed_code(caught.value)


def bytes_needed(program, *args):
    """By XLA's analysis: the results and the scratch memory of the forward and the backward program."""
    derivative = bridge.export(program, args).differentiate()
    with bridge.ext.mlir_context():
        modules = (
            bridge.ext.parse_module(part.mlir("stablehlo"), "") for part in (derivative.forward, derivative.backward)
        )
        return sum(XlaProgram(portable_artifact(module)).bytes_needed() for module in modules)


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_a_checkpoint_saves_memory_and_keeps_the_gradient(use_reentrant):
    layers = [nn.Sequential(*(part for _ in range(6) for part in (nn.Linear(32, 32), nn.Tanh()))) for _ in range(6)]

    def network(x, run=lambda layer, x: layer(x)):
        for layer in layers:
            x = run(layer, x)
        return x.sum()

    def checkpointed(x):
        return network(x, lambda layer, x: checkpoint(layer, x, use_reentrant=use_reentrant))

    x = torch.randn(2048, 32)
    torch.testing.assert_close(gradients(bridge.compile(checkpointed), x), gradients(network, x))
    assert bytes_needed(checkpointed, x) < bytes_needed(network, x) / 2


def test_a_checkpoint_keeps_its_draws():
    result, (slope,) = gradients(
        bridge.compile(lambda x: checkpoint(nn.functional.dropout, x, use_reentrant=False)), torch.ones(4096)
    )
    torch.testing.assert_close(slope, result.detach() * result.cos())
