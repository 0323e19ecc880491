"""Derivatives of any order, forward mode and `vmap`, around a compiled program and inside one, against eager."""

import itertools

import pytest
import torch
from torch import func, nn
from torch.autograd import forward_ad, functional, gradcheck, gradgradcheck

import bridge
from dialects import quantum as qu
from tests.helpers import blamed_code, filecheck, only_in_interop

pytestmark = pytest.mark.filterwarnings("ignore:`torch.jit.script`")  # PyTorch's forward mode uses it.
X, V = torch.tensor([[0.3, -1.2, 0.8], [0.5, 0.4, -2.0]], dtype=torch.float64)
BATCH = torch.stack([X, V, -X, V * 3])
MATRIX = torch.linspace(-1, 1, 9, dtype=torch.float64).view(3, 3)


def classical(x):
    return (nn.functional.silu(MATRIX @ x).softmax(0) * x.exp()).tanh() + x[0] * x.detach()[1]


def regions(x):
    y = bridge.for_loop(3, lambda i, y: y.sin() * x[i] + x, x)
    y = bridge.cond(MATRIX.sum() < 1, lambda: y * y.cos(), lambda: y)
    return y * x


def circuit(x):
    q = qu.rot(qu.h(qu.alloc(2), 1), x[0], x[1], x[2], 0)
    q = bridge.for_loop(2, lambda i, q: qu.crx(qu.ry(q, x[i] * x[2], i), x[1], i, 1 - i), q)
    return torch.cat([qu.expval_z(q), qu.expval(q, [("XY", x[0]), ("ZZ", 0.5)])[None]])


def total(f):
    return lambda x: (f(x) * V).sum().sin()


def double_backward(f, x):
    x = x.clone().requires_grad_()
    (slope,) = torch.autograd.grad(total(f)(x), x, create_graph=True)
    return torch.autograd.grad(slope, x, V)


TRANSFORMS = {
    "grad": lambda f, x: func.grad_and_value(total(f))(x),
    "jacrev": lambda f, x: func.jacrev(f)(x),
    "jacfwd": lambda f, x: func.jacfwd(f)(x),
    "hessian": lambda f, x: func.hessian(total(f))(x),
    "jvp of grad": lambda f, x: func.jvp(func.grad(total(f)), (x,), (V,)),
    "grad of jvp": lambda f, x: func.grad(lambda x: func.jvp(total(f), (x,), (x * V,))[1])(x),
    "vmap of grad": lambda f, x: func.vmap(func.grad(total(f)), in_dims=1, out_dims=1)((BATCH * x).T),
    "grad of vmap": lambda f, x: func.grad(lambda x: func.vmap(f)(BATCH * x).square().sum())(x),
    "create_graph": double_backward,
}
PROGRAMS = {f.__name__: (f, bridge.compile(f)) for f in (classical, regions, circuit)}


def assert_close(found, expected):
    torch.testing.assert_close(found, expected, rtol=1e-10, atol=1e-12)


LONG = [("circuit", transform) for transform in ("grad of jvp", "jvp of grad", "jacfwd")]


@pytest.mark.parametrize(
    ("name", "transform"),
    [pytest.param(*case, marks=[only_in_interop] * (case in LONG)) for case in itertools.product(PROGRAMS, TRANSFORMS)],
)
def test_around_and_inside_match_eager(name, transform):
    (f, compiled), apply = PROGRAMS[name], TRANSFORMS[transform]
    expected = apply(f, X)
    assert_close(apply(compiled, X), expected)
    assert_close(bridge.compile(lambda x: apply(f, x))(X), expected)


@pytest.mark.parametrize("name", PROGRAMS)
def test_third_derivatives(name):
    def third(f):
        return func.grad(lambda x: func.grad(lambda y: func.grad(total(f))(y) @ V)(x) @ V)(X)

    assert_close(third(PROGRAMS[name][1]), third(PROGRAMS[name][0]))


def test_eager_circuits_have_the_closed_form():
    def energy(t):
        return qu.expval(qu.ry(qu.rx(qu.alloc(1), t[0], 0), t[1], 0), "Z")

    assert_close(func.vmap(func.hessian(energy))(BATCH), func.vmap(func.hessian(lambda t: t[:2].cos().prod()))(BATCH))


def test_dual_tensors_and_autograds_own_batches():
    f, compiled = PROGRAMS["classical"]
    with forward_ad.dual_level():
        assert_close(*(forward_ad.unpack_dual(g(forward_ad.make_dual(X, V))).tangent for g in (compiled, f)))
    assert_close(*(functional.hessian(total(g), X, vectorize=True) for g in (compiled, f)))
    compiled = bridge.compile(regions)
    assert gradcheck(compiled, X.clone().requires_grad_(), check_forward_ad=True)
    assert gradgradcheck(compiled, X.clone().requires_grad_(), check_fwd_over_rev=True)


def test_a_loss_with_a_derivative_in_it_trains():
    network = nn.Sequential(nn.Linear(1, 4), nn.Tanh(), nn.Linear(4, 1)).double()

    def loss(t):
        t = t.requires_grad_()
        y = network(t) * t.contiguous().to(torch.float64).cos()
        (slope,) = torch.autograd.grad(y, t, torch.ones_like(y), create_graph=True)
        (constant,) = torch.autograd.grad(y.sum(), t, retain_graph=True)
        return (slope + y * constant).square().mean()

    compiled = bridge.compile(loss)
    for _ in range(2):
        assert_close(*(torch.autograd.grad(f(X[:, None].clone()), [*network.parameters()]) for f in (compiled, loss)))
    assert len(bridge.explain(compiled).splitlines()) == 1


def test_a_module_gives_per_sample_gradients():
    module = nn.Sequential(nn.Linear(3, 2), nn.LayerNorm(2), nn.GELU()).double()

    def per_sample(model):
        slope = func.grad(lambda weights, x: func.functional_call(model, weights, x).sum())
        return func.vmap(slope, (None, 0))(dict(module.named_parameters()), BATCH)

    assert_close(per_sample(bridge.compile(module)), per_sample(module))
    assert_close(bridge.compile(lambda: per_sample(module))(), per_sample(module))


def test_complex_numbers():
    def f(z):
        return (z * z.conj().exp()).sin() * z.abs()

    z = torch.complex(X, V).requires_grad_()
    assert gradcheck(compiled := bridge.compile(f), z, check_forward_ad=True)
    assert gradgradcheck(compiled, z, check_fwd_over_rev=True)


def test_vmap_of_plain_ops_needs_no_loop():
    assert "scf." not in bridge.export(func.hessian(total(classical)), (X,)).mlir()


def test_vmap_over_a_circuit_is_its_batch():
    exported = bridge.export(func.vmap(circuit), (BATCH,))
    filecheck(
        exported.mlir(), "CHECK-NOT: scf\nCHECK: quantum.alloc{{.*}}batch = 4\nCHECK: scf.for\nCHECK-NOT: scf.for"
    )


def test_vmap_over_a_circuit_with_a_batch_of_its_own():
    def batched(x):
        return qu.probs(qu.rx(qu.ry(qu.alloc(1, batch=3), x, 0), x[0], 0)).square().sum()

    def mapped(f):
        return func.vmap(func.vmap(func.grad_and_value(f)))(BATCH.view(2, 2, 3))

    assert_close(mapped(bridge.compile(batched)), mapped(batched))


def test_a_register_crosses_a_vmap():
    def program(x):
        start = qu.h(qu.alloc(2), 1)
        return qu.expval_z(func.vmap(lambda angle: qu.crx(start.clone(), angle, 1, 0))(x))

    assert_close(bridge.compile(program)(X), program(X))


def decided_by_data(x):
    while x.abs().sum() < 5:
        x = x * 1.5
    q = qu.rx(qu.alloc(2), x[1], 0)
    if x[0] > 0:
        q = qu.ry(q, x[2], (x[1] > 0).long())
    assert x[0] < 50, "too large"
    return qu.expval_z(q).sum() + x.sum()


def test_vmap_around_regions_that_each_member_decides():
    expected = torch.stack([func.grad(decided_by_data)(x) for x in BATCH])
    for mapped in (
        func.vmap(func.grad(bridge.compile(decided_by_data))),
        bridge.compile(func.vmap(func.grad(decided_by_data))),
    ):
        assert_close(mapped(BATCH), expected)
        with pytest.raises(AssertionError, match="too large"):
            mapped(BATCH * 100)


def test_eager_says_how_to_vmap_a_region():
    with pytest.raises(bridge.BridgeError, match=r"bridge\.compile"):
        func.vmap(lambda x: bridge.cond(x > 0, torch.sin, torch.cos, (x,)))(X)


def noisy(x):
    return bridge.for_loop(2, lambda i, y: y * torch.rand(3, dtype=x.dtype), x * x)


@pytest.mark.parametrize("is_inside", [False, True])
def test_derivatives_see_the_draws_of_the_call(is_inside):
    def program(f, x):
        value, pull_back = func.vjp(f, x)
        return value, pull_back(torch.ones_like(x))[0], f(x), func.jvp(f, (x,), (x,))

    run = bridge.compile(lambda x: program(noisy, x)) if is_inside else lambda x: program(bridge.compile(noisy), x)
    value, slope, later, (other, tangent) = run(X)
    assert_close((slope * X, tangent), (2 * value, 2 * other))
    assert len({value[0].item(), later[0].item(), other[0].item()}) == 3


def test_create_graph_sees_the_draws_of_the_call():
    x = X.clone().requires_grad_()
    value = bridge.compile(noisy)(x)
    (slope,) = torch.autograd.grad(value.sum(), x, create_graph=True)
    assert_close(torch.autograd.grad(slope.sum(), x)[0] * X * X, 2 * value.detach())


def coin(x):
    return qu.measure(qu.h(qu.alloc(1), 0), 0)[1] * x + noisy(x)


@pytest.mark.parametrize("is_inside", [False, True])
def test_vmap_draws_as_it_is_told(is_inside):
    def run(randomness):
        mapped = func.vmap(coin if is_inside else bridge.compile(coin), randomness=randomness)
        return (bridge.compile(mapped) if is_inside else mapped)(torch.ones(64, 3))[:, 0]

    assert len(run("same").unique()) == 1
    assert len((different := run("different")).unique()) == 64 and 10 < (different >= 1).sum() < 54
    with pytest.raises(RuntimeError, match="randomness"):
        run("error")


def test_second_derivatives_use_a_buffer_as_it_was():
    def f(x, scale):
        result = (x**3 * scale).sum()
        scale.add_(1)
        return result

    x, scale = X.clone().requires_grad_(), V.clone()
    (slope,) = torch.autograd.grad(bridge.compile(f)(x, scale), x, create_graph=True)
    assert_close((torch.autograd.grad(slope.sum(), x)[0], scale), (6 * X * V, V + 1))


def test_an_input_that_has_changed_is_refused():
    x, shift = X.clone().requires_grad_(), V.clone()
    result = bridge.compile(lambda x, shift: (x + shift).exp().sum())(x, shift)
    shift.zero_()
    with pytest.raises(RuntimeError, match="changed in place"):
        torch.autograd.grad(result, x, create_graph=True)


def test_dynamic_sizes():
    compiled = bridge.compile(func.grad(lambda x: x.sin().sum()), dynamic_shapes=[{0: torch.export.Dim("n")}])
    for x in (X, BATCH.flatten()):
        assert_close(compiled(x), x.cos())


def test_parameter_shift_gives_first_derivatives_only():
    def energy(x):
        return qu.expval(qu.rx(qu.alloc(1), x[0], 0), "Z")

    assert_close(bridge.compile(func.grad(energy), gradient="parameter-shift")(X), func.grad(energy)(X))
    assert_close(func.grad(compiled := bridge.compile(energy, gradient="parameter-shift"))(X), func.grad(energy)(X))
    with pytest.raises(bridge.BridgeError, match="first derivatives only"):
        func.hessian(compiled)(X)
    with pytest.raises(bridge.BridgeError, match="first derivatives only"):
        bridge.compile(func.grad(energy), gradient="parameter-shift")(X.clone().requires_grad_()).sum().backward()


def scaled_without_gradient(x):
    with torch.no_grad():
        scale = x.sum()
    return x * scale


def from_outside(x):
    y = x.requires_grad_() * 2
    return bridge.cond(x[0] > 0, lambda: torch.autograd.grad((x * y).sum(), x)[0], lambda: x)


def leaking(x):
    kept = []
    func.vmap(lambda row: kept.append(row * 2) or bridge.cond(row > 0, lambda: row, lambda: -row))(x)
    return kept[0]


@pytest.mark.parametrize(
    ("program", "message", "code"),
    [
        (func.jacfwd(scaled_without_gradient), "forward mode cannot pass through no_grad", "x.sum()"),
        (from_outside, "the other side of a branch", "autograd.grad"),
        (leaking, "escapes from a vmap", "func.vmap"),
        (lambda x: func.grad(lambda y: y.mul_(2).sum())(x), "changes its argument in place", "mul_"),
        (lambda x: func.grad(torch.sin)(x), "one real number", "torch.sin"),
        (lambda x: torch.autograd.grad(V.sum(), x), "has no part in the result", "V.sum"),
        (lambda x: x.sum().backward(), "torch.func.grad", "backward"),
    ],
)
def test_mistakes_name_the_line(program, message, code):
    with pytest.raises(bridge.BridgeError, match=message) as caught:
        bridge.compile(program)(X)
    assert code in blamed_code(caught.value)
