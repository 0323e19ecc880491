"""`average` and `metric_tensor`, against closed forms, in eager and compiled."""

import math

import pytest
import torch
from torch import func

import bridge
from dialects import quantum as qu

pytestmark = pytest.mark.filterwarnings("ignore:`torch.jit.script`")  # PyTorch's forward mode uses it.
ANGLES = torch.tensor([0.9, -0.4, 2.1], dtype=torch.float64)
either_way = pytest.mark.parametrize("prepare", [lambda f: f, bridge.compile], ids=["eager", "compiled"])


def assert_close(found, expected):
    torch.testing.assert_close(found, expected, rtol=1e-11, atol=1e-12)


def value_and_slopes(f, x=ANGLES):
    x = x.clone().requires_grad_()
    value = f(x)
    return value.detach(), torch.autograd.grad(value.sum(), x)[0]


def feedback(x):
    q, first = qu.measure(qu.cnot(qu.ry(qu.alloc(2), x[0], 0), 0, 1), 0, reset=True)
    if first:
        q, second = qu.measure(qu.rx(q, x[1], 1), 1)
        if not second:
            q = qu.ry(q, x[2], 1)
    return qu.expval(q, "IZ") ** 2 * qu.expval(q, "ZZ") + first


def feedback_in_closed_form(x):
    first, flipped = (x[0] / 2).sin() ** 2, (x[1] / 2).sin() ** 2
    return 1 - first + first * flipped * (x[2].cos() ** 3 + 1)


@either_way
def test_the_mean_and_its_derivatives_are_exact(prepare):
    mean = prepare(qu.average(feedback))
    assert_close(value_and_slopes(mean), value_and_slopes(feedback_in_closed_form))
    assert_close(func.hessian(mean)(ANGLES), func.hessian(feedback_in_closed_form)(ANGLES))


def tries(x):
    count, done = 0, False
    while not done:
        _, done = qu.measure(qu.ry(qu.alloc(1), x[2], 0), 0)
        count += 1
    return {"count": count}


@either_way
def test_a_loop_until_success_has_its_geometric_mean(prepare):
    mean = prepare(lambda x: qu.average(tries)(x)["count"])
    assert_close(value_and_slopes(mean), value_and_slopes(lambda x: (x[2] / 2).sin() ** -2))


@either_way
def test_an_impossible_outcome_is_left_out(prepare):
    at_zero = ANGLES * torch.tensor([0, 1, 1])
    mean = prepare(qu.average(feedback))
    assert_close(value_and_slopes(mean, at_zero), value_and_slopes(feedback_in_closed_form, at_zero))
    assert func.hessian(mean)(at_zero)[0, 0].isnan()  # It would need the branch that cannot be run.


@either_way
def test_estimates_are_unbiased(prepare):
    shots, repeats = 8, 60 if prepare is not bridge.compile else 1500
    mean = prepare(qu.average(feedback, shots=shots))
    found = torch.stack([torch.hstack(value_and_slopes(mean)) for _ in range(repeats)])
    error = found.mean(0) - torch.hstack(value_and_slopes(feedback_in_closed_form))
    assert (error.abs() < 4 * found.std(0) / math.sqrt(repeats)).all()
    assert found[:, 1].mean().abs() > 4 * found[:, 1].std() / math.sqrt(repeats)  # Only the chances depend on it.


def test_vmap_gives_a_batch_of_means():
    batch = torch.stack([ANGLES, ANGLES.flip(0)])
    assert_close(bridge.compile(func.vmap(qu.average(feedback)))(batch), func.vmap(feedback_in_closed_form)(batch))


def coins(count):
    return bridge.for_loop(count, lambda _, total: total + qu.measure(qu.h(qu.alloc(1), 0), 0)[1], 0)


def test_the_limit_on_branches():
    mean = bridge.compile(qu.average(coins))
    assert mean(torch.tensor(12)).item() == pytest.approx(6, rel=1e-12)
    with pytest.raises(bridge.BridgeError, match=r"more than 4096 branches.*shots="):
        mean(torch.tensor(13))


@either_way
@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda: coins(1) + torch.rand(()), "draws random numbers"),
        (lambda: qu.expval(qu.h(qu.alloc(1), 0), "Z", shots=3), "draws random numbers"),
        (lambda: qu.measure(qu.alloc(1, batch=2), 0)[1], "with a batch"),
    ],
)
def test_what_has_no_exact_mean_is_refused(prepare, function, message):
    with pytest.raises(bridge.BridgeError, match=message):
        prepare(qu.average(function))()


def test_a_compiled_function_is_averaged_only_inside_a_compiled_one():
    inner = bridge.compile(feedback)
    with pytest.raises(bridge.BridgeError, match="compile the average"):
        qu.average(inner)(ANGLES)
    assert_close(bridge.compile(qu.average(inner))(ANGLES), feedback_in_closed_form(ANGLES))


def test_the_warning_of_a_biased_gradient_points_to_it():
    with pytest.warns(bridge.GradientWarning, match=r"qu\.average"):
        value_and_slopes(bridge.compile(feedback))


@either_way
def test_the_metric_of_the_bloch_sphere(prepare):
    def sphere(x, wire):
        return qu.phase(qu.rz(qu.ry(qu.alloc(2), x[0], wire), x[1], wire), x[2], wire)

    azimuth = ANGLES[0].sin().item() ** 2
    expected = torch.tensor([[1, 0, 0], [0, azimuth, azimuth], [0, azimuth, azimuth]], dtype=torch.float64) / 4
    assert_close(prepare(qu.metric_tensor(sphere))(ANGLES.numpy(), 1), expected)


def shiftable(x):
    q = qu.rot(qu.h(qu.alloc(4), 1), x[0], x[1] * x[2], 0.3, 0)
    q = qu.pauli_rot(qu.cry(qu.cnot(q, 0, 2), x[2], 1, 3), x[0].sin(), "XY", [0, 3])
    return qu.phase(qu.fermionic_excitation(q, x[1], [0], [3]), x[0], 2)


def with_a_modifier(x):
    return qu.adjoint(lambda q: qu.rx(q, x[1], 2))(shiftable(x))


def with_a_readout(x):
    return qu.rx(q := shiftable(x), qu.expval(q, "ZIII"), 1)


@pytest.mark.parametrize("circuit", [shiftable, with_a_modifier, with_a_readout])
def test_the_compiled_metric_is_that_of_finite_differences(circuit):
    steps = 1e-5 * torch.eye(3, dtype=torch.float64)
    slopes = torch.stack([qu.state(circuit(ANGLES + x)) - qu.state(circuit(ANGLES - x)) for x in steps]) / 2e-5
    phases = slopes @ qu.state(circuit(ANGLES)).conj()
    expected = (slopes.conj() @ slopes.T - phases.conj()[:, None] * phases).real
    # The error of central differences is the square of the step.
    torch.testing.assert_close(bridge.compile(qu.metric_tensor(circuit))(ANGLES), expected, atol=1e-9, rtol=0)
