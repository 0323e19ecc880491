"""`bridge.pattern`, against eager PyTorch running the program as it was written."""

import pytest
import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.testing import assert_close

import bridge
from bridge import BridgeError
from tests.backends.test_backends import register, table
from tests.helpers import assert_matches_eager, blamed_code, custom_op, op_names

X, W, B = torch.randn(4, 8), torch.randn(8, 8), torch.randn(8)


def linear_gelu(x: Tensor, w: Tensor, b: Tensor) -> Tensor:
    return F.gelu(F.linear(x, w, b))


fused = custom_op("fusing::linear_gelu")(linear_gelu)
bridge.register_lowering(fused)(linear_gelu)


def count(text):
    return op_names(text).count("fusing.linear_gelu")


def matches(search, program, *args, replace=None, **options):
    """How often `search` matches. Its replacement is the same computation, unless one is given."""
    found = bridge.pattern(search, replace or search, **options)
    assert_matches_eager(program, *args, passes=[found])
    return found.matches


@pytest.mark.parametrize("target", ["cpu", "xla", "table"])
def test_modules_and_regions_are_fused(target):
    model = nn.Sequential(nn.Linear(8, 8), nn.Dropout(), nn.GELU(), nn.Linear(8, 8), nn.GELU("tanh")).eval()

    def program(x):
        x = bridge.for_loop(2, lambda i, x: model(x), model(x))
        return linear_gelu(x, W, B) if x.sum() > 0 else x

    found = bridge.pattern(linear_gelu, fused)
    target = register(primitives=table()) if target == "table" else target
    compiled = assert_matches_eager(program, X, target=target, passes=[found])
    assert found.matches == 3 == count(compiled.latest.exported.mlir())
    assert "fusing.linear_gelu" in compiled.latest.exported.mlir("fx")


def test_an_inner_value_that_is_used_elsewhere_stays():
    def program(x):
        inner = F.linear(x, W, B)
        return F.gelu(inner) + inner + linear_gelu(inner, W, B)

    assert matches(linear_gelu, program, X, replace=fused) == 1
    assert matches(linear_gelu, lambda x: (y := F.linear(x, W, B), F.gelu(y)), X) == 0


def attention(q, k, v):
    return (q @ k.transpose(-2, -1) * q.shape[-1] ** -0.5).softmax(-1) @ v


def rms_norm(x, weight, eps):
    return weight * (x.float() * torch.rsqrt(x.float().pow(2).mean(-1, keepdim=True) + eps)).to(x.dtype)


def swap_halves(x):
    rows, columns = x.shape
    first, second = x.view(rows, 2, columns // 2).unbind(1)
    return torch.cat([second, first], -1)


def both(x):
    return x.sin() * 2, x.cos()


IMAGE, KERNEL = torch.randn(1, 2, 5, 5), torch.randn(3, 2, 3, 3)
CASES = {
    "commuted": (lambda x, w, b: (x @ w + b).relu(), lambda x: torch.relu(B + torch.mm(x, W)), X, 1),
    "in place": (lambda x, b: (x + b).relu(), lambda x: x.sin().add_(B).relu_(), X, 1),
    "not commutative": (lambda x: x.sin() - x, lambda x: x - x.sin(), X, 0),
    "another literal": (lambda x: x.sin() * 0.5, lambda x: x.sin() * 0.25 + x.sin() * 0.5, X, 1),
    "one parameter twice": (lambda x: x * x.sigmoid(), lambda x: x * x.sigmoid() + x * (-x).sigmoid(), X, 1),
    "two parameters, one tensor": (lambda a, b: (a * b).exp(), lambda x: (x * x).exp(), X, 1),
    "a chain": (lambda x: x.sin().sin(), lambda x: x.sin().sin().sin().sin().sin(), X, 2),
    "a dimension from the back": (
        lambda x: x.softmax(-1).log(),
        lambda x: x.softmax(1).log() + x.softmax(0).log(),
        X,
        1,
    ),
    "a constant from a shape": (attention, lambda x: attention(x, x + 1, x) + attention(x[:, :4], x[:, 4:], x), X, 2),
    "a wrong constant": (attention, lambda x: (x @ x.transpose(-2, -1) * 0.3).softmax(-1) @ x, X, 0),
    "casts and a number": (rms_norm, lambda x: rms_norm(x, B.half(), 1e-3), X.half(), 1),
    "unpacked shapes and lists": (swap_halves, lambda x: swap_halves(x.exp()), X, 1),
    "several results": (both, lambda x: x.cos().exp() + x.sin() * 2, X, 1),
    "a tensor literal": (lambda x: x * torch.tensor(2.0), lambda x: x * torch.tensor(2.0) * torch.tensor(3.0), X, 1),
    "a convolution": (
        lambda x, w, stride: F.conv2d(x, w, stride=stride, padding=1).relu(),
        lambda x: F.conv2d(x, KERNEL, None, 2, 1).relu().sum() + F.conv2d(x, KERNEL).relu().sum(),
        IMAGE,
        1,
    ),
    "a fixed shape": (lambda x, w: F.layer_norm(x, (8,), w).tanh(), lambda x: F.layer_norm(x, [8], B).tanh(), X, 1),
    "a string": (lambda x, how: F.gelu(-x, approximate=how), lambda x: F.gelu(-x, approximate="tanh"), X, 1),
    "half without gradients": (lambda x: x.sin().cos(), lambda x: torch.no_grad()(torch.sin)(x).cos(), X, 0),
}


@pytest.mark.parametrize("name", CASES)
def test_what_matches(name):
    search, program, x, expected = CASES[name]
    assert matches(search, program, x) == expected


def test_a_condition_sees_shapes_and_constants():
    def program(x):
        return F.leaky_relu(-x, 0.1) + F.leaky_relu(-x, 0.3) + F.leaky_relu(-x[:1], 0.1)

    def search(x, slope: float):
        return F.leaky_relu(-x, slope)

    assert matches(search, program, X) == 3
    assert matches(search, program, X, when=lambda x, slope: slope < 0.2 and x.shape[0] % 4 == 0) == 1


def test_a_dynamic_size_meets_only_a_condition_that_holds_for_all_its_values():
    shapes = [{0: torch.export.Dim("rows")}]
    for when, expected in ((lambda x, w, b: x.shape[1] == 8, 1), (lambda x, w, b: x.shape[0] == 4, 0)):
        found = bridge.pattern(linear_gelu, fused, when=when)
        exported = bridge.export(lambda x: linear_gelu(x, W, B), (X,), passes=[found], dynamic_shapes=shapes)
        assert found.matches == count(exported.mlir()) == expected and "tensor<?x8xf32>" in exported.mlir()
        assert_close(exported.compile()(X[:3]), linear_gelu(X[:3], W, B))


def test_a_dynamic_batch_and_length_match():
    found, shapes = bridge.pattern(linear_gelu, fused), [{0: torch.export.Dim("b"), 1: torch.export.Dim("t")}]
    bridge.export(
        lambda x: linear_gelu(x.transpose(0, 1), W, B), (torch.ones(3, 5, 8),), passes=[found], dynamic_shapes=shapes
    )
    assert found.matches == 1


def test_it_fires_in_training_with_the_gradient_of_the_search():
    model = nn.Sequential(nn.Linear(64, 256), nn.GELU(), nn.Linear(256, 4)).double()
    x, found = torch.randn(128, 64, dtype=torch.float64, requires_grad=True), bridge.pattern(linear_gelu, fused)
    compiled, inputs = bridge.compile(model, passes=[found]), [x, *model.parameters()]
    assert_close(*(torch.autograd.grad(f(x).square().sum(), inputs) for f in (compiled, model)))
    forward = compiled.latest.exported.differentiate().forward.mlir()
    assert found.matches == count(forward) == op_names(forward).count("stablehlo.dot_general") == 1
    assert "random_state" not in forward


def test_every_derivative_passes_a_match():
    def program(x):
        return bridge.for_loop(2, lambda i, x: linear_gelu(x, W.double(), x[0]), x).sum()

    compiled, x = bridge.compile(program, passes=[bridge.pattern(linear_gelu, fused)]), X[:2].double() / 4
    for transform in (torch.func.grad, torch.func.hessian):
        assert_close(transform(compiled)(x), transform(program)(x))
    assert_close(torch.vmap(compiled)(torch.stack([x, -x])), torch.stack([program(x), program(-x)]))


def test_a_replacement_with_a_gradient_keeps_it():
    @custom_op("fusing::straight_through")
    def straight_through(x: Tensor) -> Tensor:
        return (x * 2).round()

    bridge.register_lowering(straight_through)(straight_through._init_fn)
    straight_through.register_autograd(lambda context, cotangent: cotangent * 2)
    found, x = bridge.pattern(lambda x: (x * 2).round(), straight_through), B.clone().requires_grad_()
    y = bridge.compile(lambda x: (x * 2).round().sum(), passes=[found])(x)
    assert torch.autograd.grad(y, x)[0].tolist() == [2] * 8


def test_under_torch_compile():
    found = bridge.pattern(linear_gelu, fused)
    compiled = torch.compile(linear_gelu, backend="bridge", options={"passes": [found]})
    assert_close(compiled(X, W, B), linear_gelu(X, W, B))
    assert found.matches == 1


@pytest.mark.parametrize(
    ("search", "replace", "when", "message"),
    [
        (lambda x: x.sin(), lambda x: x.sin().double(), None, r"gives f64\[4,8\], but what it replaces gives f32"),
        (lambda x: x.sin(), lambda x: x.sin_(), None, "changes its input"),
        (lambda x: x.sin(), lambda x, y: x, None, r"replacement, on f32\[4,8\], raised TypeError"),
        (lambda x: x.sin(), torch.sin, lambda x: x.nothing, "condition raised AttributeError"),
        (lambda x, y: x.sin(), torch.add, None, "no op .* takes y"),
        (lambda x: x, torch.sin, None, "tensors that it computes"),
        (lambda x: x.sin().relu_(), torch.sin, None, "cannot search for aten.relu_"),
        (lambda x: F.dropout(x.sin()), torch.sin, None, "cannot search for aten.dropout"),
        (lambda x: x.nothing(), torch.sin, None, "search raised AttributeError"),
    ],
)
def test_a_wrong_pattern_is_refused(search, replace, when, message):
    with pytest.raises(BridgeError, match=message) as caught:
        bridge.export(lambda x: x.sin(), (X,), passes=[bridge.pattern(search, replace, when=when)])
    assert "lambda x" in blamed_code(caught.value)


def test_ir_has_no_graph_to_match():
    with pytest.raises(BridgeError, match="needs the captured graph"):
        bridge.parse(bridge.export(torch.sin, (X,)).mlir(), passes=[bridge.pattern(linear_gelu, fused)])
