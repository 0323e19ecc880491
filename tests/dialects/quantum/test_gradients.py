import math
import re

import pytest
import torch

import bridge
from bridge import BridgeError, GradientWarning
from dialects import quantum as qu
from tests.dialects.quantum.circuits import (
    angles,
    assert_all_agree,
    assert_close,
    random_unitary,
    spread,
    with_gradients,
)
from tests.helpers import filecheck


def slope(circuit, x, **options):
    x = torch.tensor(x, dtype=torch.float64, requires_grad=True)
    return torch.autograd.grad(bridge.compile(circuit, **options)(x), x)[0].item()


def test_a_shared_parameter():
    assert slope(lambda x: qu.expval(qu.ry(qu.ry(qu.alloc(1), x, 0), x, 0), "Z"), 0.3) == pytest.approx(
        -2 * math.sin(0.6), abs=1e-12
    )


def test_two_readouts_add_in_one_sweep():
    def circuit(x):
        q = qu.ry(qu.alloc(1), x, 0)
        return qu.expval(q, "Z") + qu.expval(q, "X")

    assert slope(circuit, 0.3) == pytest.approx(math.cos(0.3) - math.sin(0.3), abs=1e-12)
    checks = """
        CHECK:      quantum.start_pair
        CHECK-NOT:  quantum.start_pair
        CHECK-COUNT-2: quantum.expval_backward
        CHECK:      quantum.ry_backward
        CHECK-NOT:  quantum.
    """
    filecheck(bridge.export(circuit, (torch.tensor(0.3),)).differentiate().backward.mlir(), checks)


def test_after_postselection():
    def circuit(x):
        q = qu.ry(qu.cnot(qu.h(qu.alloc(2), 0), 0, 1), x, 1)
        return qu.expval(qu.measure(q, 1, postselect=0)[0], "ZI")

    assert slope(circuit, 0.7) == pytest.approx(-math.sin(0.7), abs=1e-12)


def test_a_random_measurement_warns_and_backward_sees_the_forwards_outcomes():
    def circuit(x):
        def trip(i, carry):
            q, bit = qu.measure(qu.h(carry[0], 0), 0, reset=True)
            return qu.ry(q, x * bit, 1), carry[1] + bit

        q, ones = bridge.for_loop(6, trip, (qu.alloc(2), 0))
        return qu.expval(q, "IZ"), ones

    compiled, x = bridge.compile(circuit), torch.tensor(0.2, dtype=torch.float64, requires_grad=True)
    calls = [compiled(x) for _ in range(6)]
    with pytest.warns(GradientWarning, match="given the outcomes"):
        gradients = [torch.autograd.grad(z, x)[0] for z, _ in calls]
    assert len({int(ones) for _, ones in calls}) > 1
    assert_close(gradients, [-ones * (ones * x).sin() for _, ones in calls])


def test_matrices_amplitudes_and_coefficients():
    def circuit(theta, small, large, amplitudes, weights):
        q = qu.prepare(qu.ry(qu.alloc(4), theta[0], 2), amplitudes, [3, 1])
        q = qu.ctrl(qu.adjoint(qu.unitary), 2)(qu.unitary(qu.rx(q, theta[1], 1), small, [1]), small, [0])
        q = qu.ctrl(qu.adjoint(qu.unitary), 1)(qu.unitary(q, large, [2, 0]), large, [0, 3])
        observable = [("XYZI", weights[0]), ("ZIZX", weights[1]), ("IIII", 0.5)]
        return qu.expval(q, observable), qu.var(q, observable), qu.probs(q, [3, 0]), qu.state(q)

    inputs = angles(), random_unitary(2), random_unitary(4), random_unitary(4)[0], angles(2)
    assert_all_agree(circuit, *inputs, gradients=True, tolerance=1e-10)


def test_at_an_angle_of_zero():
    assert slope(lambda x: qu.expval(qu.rx(qu.alloc(1), x, 0), "Y"), 0.0) == pytest.approx(-1, abs=1e-12)


def test_a_branch_that_only_reads_the_register():
    def circuit(theta):
        q = spread(qu.alloc(2), theta, 2)
        seen = bridge.cond(theta[0] > 0, lambda: qu.expval(q, "XZ"), lambda: qu.expval(q, "ZZ"))
        seen = bridge.for_loop(2, lambda i, total: total * qu.expval_z(q, [i])[0], seen)
        return qu.expval(qu.rx(q, seen, 0), "ZI")

    assert_all_agree(circuit, angles(), gradients=True, tolerance=1e-11)


@pytest.mark.parametrize("is_looped", [False, True])
def test_memory_stays_within_five_states_at_any_depth(is_looped):
    qubits = 18

    def needed(layers):
        def circuit(theta):
            def layer(i, q):
                return qu.cnot(qu.rx(qu.ry(q, theta[i % 6], 0), theta[0], 9), 0, 17)

            q = qu.alloc(qubits)
            for i in range(0 if is_looped else layers):
                q = layer(i, q)
            q = bridge.for_loop(layers, layer, q) if is_looped else q
            return (
                qu.expval(q, "Z" * qubits),
                qu.var(q, [("X" * qubits, 1.0), ("Y" * qubits, 2.0)]),
                qu.probs(q, [0, 5]),
            )

        derivative = bridge.export(circuit, (angles(),)).differentiate()
        saved = len(re.findall(rf"tensor<{2**qubits}x", derivative.backward.mlir().partition("->")[0]))
        states = (
            program.compile().executable.bytes_needed / (16 << qubits)
            for program in (derivative.forward, derivative.backward)
        )
        return max(next(states), saved + next(states))

    assert needed(2) <= 5
    assert needed(1000 if is_looped else 20) <= 5


def test_parameter_shift_matches_the_adjoint_method_on_a_batch():
    def circuit(theta, weights):
        def layer(i, q):
            return qu.ctrl(qu.rxx, 2)(qu.cphase(qu.cry(q, weights[i], i, 2), weights[2], 0, 1), weights[i] * 2, 0, 1)

        q = qu.adjoint(qu.rot)(spread(qu.alloc(3, batch=2), theta, 3), weights[0], theta[:, 1], 0.3, 1)
        q = bridge.for_loop(2, layer, q)
        return qu.expval(q, [("XYZ", 0.5), ("ZII", 1.0)]), qu.probs(q, [2, 0]), qu.expval_z(q)

    inputs, compiled = (angles(6, 2), angles(3)), bridge.compile(circuit, gradient="parameter-shift")
    assert_close(with_gradients(compiled, *inputs), with_gradients(circuit, *inputs), 1e-11)
    assert "quantum" not in compiled.backward.mlir()


def test_finite_shots_need_parameter_shift():
    def circuit(x):
        return qu.expval(qu.ry(qu.alloc(1), x, 0), "Z", shots=40_000)

    estimate = slope(circuit, 0.7, gradient="parameter-shift")
    assert 0 < abs(estimate + math.sin(0.7)) < 0.012  # Four standard deviations.
    x = torch.tensor(0.7, requires_grad=True)
    for way in (circuit, bridge.compile(circuit)):
        with pytest.raises(BridgeError, match="parameter-shift"):
            way(x).backward()


@pytest.mark.parametrize(
    "circuit",
    [
        lambda x: qu.var(qu.ry(qu.alloc(1), x, 0), "Z"),
        lambda x: qu.expval(qu.measure(qu.ry(qu.alloc(2), x, 0), 1)[0], "ZI"),
        lambda x: qu.expval(qu.prepare(qu.alloc(1), torch.stack([x.cos(), x.sin()]), [0]), "Z"),
    ],
)
def test_parameter_shift_refuses_what_it_cannot_do(circuit):
    with pytest.raises(BridgeError, match="parameter-shift rule cannot"):
        slope(circuit, 0.3, gradient="parameter-shift")


def test_the_backward_program_parses_back_and_runs():
    def circuit(theta):
        return qu.expval(qu.rzz(spread(qu.alloc(3), theta, 3), theta[4], 0, 2), "XYI")

    theta = angles()
    derivative = bridge.export(circuit, (theta,)).differentiate()
    forward, backward = (bridge.parse(part.mlir()).compile() for part in (derivative.forward, derivative.backward))
    _, state = forward(theta)
    leaf = theta.clone().requires_grad_()
    assert_close(
        backward(theta, state, torch.ones((), dtype=torch.float64)), torch.autograd.grad(circuit(leaf), leaf)[0]
    )


def test_amplitude_embedding_trains_like_eager():
    layers = torch.nn.Sequential(
        qu.nn.AmplitudeEmbedding(2), qu.nn.BasicEntanglingLayers(2, 2), qu.nn.ExpvalZ()
    ).double()
    assert_all_agree(layers, torch.randn(5, 3, dtype=torch.float64), gradients=True)
