"""Channels and mixed registers, against density matrices in NumPy and closed forms."""

import functools
import math

import numpy as np
import pytest
import torch

import bridge
from bridge import BridgeError, GradientWarning
from dialects import quantum as qu
from dialects.quantum.devices import Recorder
from dialects.quantum.ir.matrices import PAULIS, word_matrix
from tests.dialects.quantum.circuits import (
    angles,
    assert_all_agree,
    assert_close,
    every_way,
    random_unitary,
    spread,
    with_gradients,
)
from tests.helpers import only_in_interop

ISOMETRY = random_unitary(12)[:, :4].reshape(3, 4, 4)
PAIRS = [a + b for a in "IXYZ" for b in "IXYZ"]
KRAUS = {
    "bit_flip": lambda p: [math.sqrt(1 - p) * PAULIS["I"], math.sqrt(p) * PAULIS["X"]],
    "phase_flip": lambda p: [math.sqrt(1 - p) * PAULIS["I"], math.sqrt(p) * PAULIS["Z"]],
    "depolarize": lambda p: [math.sqrt(1 - p if x == "I" else p / 3) * PAULIS[x] for x in "IXYZ"],
    "depolarize2": lambda p: [math.sqrt(1 - p if x == "II" else p / 15) * word_matrix(x) for x in PAIRS],
    "amplitude_damp": lambda p: [np.diag([1, math.sqrt(1 - p)]), np.array([[0, math.sqrt(p)], [0, 0]])],
    "phase_damp": lambda p: [np.diag([1, math.sqrt(1 - p)]), np.diag([0, math.sqrt(p)])],
}


def number(x):
    return torch.tensor(x, dtype=torch.float64)


def entangled(q, theta):
    return qu.cnot(qu.cnot(spread(q, theta, 3), 0, 1), 1, 2)


def every_channel(q, p):
    for name in KRAUS:
        q = qu.depolarize2(q, p, 2, 0) if name == "depolarize2" else getattr(qu, name)(qu.sx(q, 1), p, 1)
    return qu.kraus(q, ISOMETRY, [1, 2])


@pytest.mark.parametrize("name", KRAUS)
def test_a_channel_is_the_sum_over_its_kraus_matrices(name):
    theta, wires = angles(), (0, 1) if name == "depolarize2" else (0,)
    psi = qu.state(entangled(qu.alloc(3), theta)).numpy()
    wide = [np.kron(matrix, np.eye(8 // len(matrix))) for matrix in KRAUS[name](0.3)]
    expected = torch.from_numpy(sum(k @ np.outer(psi, psi.conj()) @ k.conj().T for k in wide))
    for channel in (lambda q: getattr(qu, name)(q, 0.3, *wires), lambda q: qu.kraus(q, KRAUS[name](0.3), wires)):
        assert_close(qu.density_matrix(channel(entangled(qu.alloc(3, mixed=True), theta))), expected)


def test_a_mixed_register_without_noise_is_the_pure_one():
    def results(**kind):
        q = qu.ctrl(qu.adjoint(qu.pauli_rot), 0)(entangled(qu.alloc(3, **kind), theta), 0.4, "YX", [2, 1])
        q = qu.measure(qu.unitary(q, matrix, [2, 0]), 1, postselect=1, reset=True)[0]
        q = qu.prepare(q, [0.6, 0.8j], 1)
        return qu.density_matrix(q, [2, 0]), qu.probs(q, [2, 1]), qu.var(q, terms), qu.expval(q, terms), qu.expval_z(q)

    theta, matrix, terms = angles(), random_unitary(4), [("XYZ", 0.5), ("IYY", -1.0), ("ZIX", 2.0)]
    assert_close(results(mixed=True), results())
    for way in every_way(lambda: results(mixed=True)):
        assert_close(way(), results())


@pytest.mark.parametrize("batch", [None, pytest.param(2, marks=only_in_interop)])
def test_feedback_on_a_mixed_register_with_gradients_in_angles_and_probabilities(batch):
    def program(theta, p):
        q, _ = qu.measure(every_channel(entangled(qu.alloc(3, mixed=True, batch=batch), theta), p), 0, postselect=1)
        q = bridge.cond(p.sum() > 0.1, lambda q: qu.amplitude_damp(qu.h(q, 2), p, 2), None, (q,))
        q = bridge.for_loop(2, lambda i, q: qu.phase_damp(qu.rx(q, theta[..., 0], i), p, i), q)
        return qu.probs(q, [2, 0]), qu.expval(q, "XYZ")

    size = [batch] if batch else []
    theta, p = angles(6, *size), number(0.2).expand(size).contiguous()
    assert_all_agree(program, theta, p, gradients=True)
    assert torch.autograd.gradcheck(program, (theta.requires_grad_(), p.requires_grad_()), fast_mode=True)


def test_second_derivatives_and_vmap_of_a_mixed_register():
    def z(x):
        return qu.expval(qu.amplitude_damp(qu.ry(qu.alloc(1, mixed=True), x[0], 0), x[1], 0), "Z")

    def closed_form(x):
        return x[1] + (1 - x[1]) * x[0].cos()

    x = number([[0.7, 0.2], [1.1, 0.4]])
    assert_close(bridge.compile(torch.func.hessian(z))(x[0]), torch.func.hessian(closed_form)(x[0]))
    assert_close(bridge.compile(torch.vmap(z))(x), torch.vmap(closed_form)(x))


def test_trajectories_average_to_the_mixed_register_and_draw_alike_on_both_targets():
    def z(theta, p, **kind):
        return qu.expval_z(every_channel(entangled(qu.alloc(3, **kind), theta), p))

    inputs, runs = (angles(), number(0.3)), []
    exact = z(*inputs, mixed=True)
    for way in every_way(functools.partial(z, batch=4000), *inputs):
        torch.manual_seed(1)
        runs.append(way(*inputs))
        assert_close(runs[-1].mean(0), exact, 4 / math.sqrt(4000))  # Four standard deviations at most.
    assert_close(runs[1], runs[2])


def test_the_gradient_of_a_trajectory_is_that_of_its_outcome_and_warns():
    def program(angle):
        return qu.expval(qu.ry(qu.bit_flip(qu.ry(qu.alloc(1), angle, 0), 1.0, 0), 3 * angle, 0), "Z")

    with pytest.warns(GradientWarning, match="mixed=True"):
        found = with_gradients(bridge.compile(program), number(0.3))
    assert_close(found, with_gradients(lambda x: -(2 * x).cos(), number(0.3)))
    assert_close(with_gradients(program, number(0.3)), found)


def test_a_reset_of_a_mixed_register_draws_nothing_and_average_measures_it():
    def teleported(angle):
        q = qu.cnot(qu.depolarize(qu.ry(qu.alloc(2, mixed=True), angle, 0), 0.3, 0), 0, 1)
        q, bit = qu.measure(qu.reset(q, 0), 1)
        return bit, qu.probs(q, 0)[0]

    assert_close(qu.average(teleported)(number(0.5)), (number(0.5 - 0.3 * math.cos(0.5)), number(1.0)))


@pytest.mark.parametrize("mixed", [False, True])
def test_wrong_probabilities_and_matrices_are_errors(mixed):
    with pytest.raises(ValueError, match="not between 0 and 1: 1.5"):
        qu.depolarize(qu.alloc(1, mixed=mixed), 1.5, 0)
    for way in every_way(lambda p: qu.probs(qu.phase_damp(qu.alloc(1, mixed=mixed), p, 0)), number(0.1)):
        for wrong in (-0.1, math.nan):
            with pytest.raises(BridgeError, match="not between 0 and 1"):
                way(number(wrong))
    for way in every_way(lambda: qu.probs(qu.kraus(qu.alloc(1, mixed=mixed), [[[1, 0], [0, 0.9]]], 0))):
        with pytest.raises(ValueError, match="sum of K†K"):
            way()


def test_what_noise_rules_out_is_refused_by_name():
    with pytest.raises(BridgeError, match="no amplitudes(.|\n)*density_matrix"):
        qu.state(qu.alloc(1, mixed=True))
    inverted = lambda: qu.probs(qu.adjoint(qu.bit_flip)(qu.alloc(1), 0.1, 0))  # noqa: E731
    for run in (inverted, bridge.compile(inverted)):
        with pytest.raises(BridgeError, match="bit_flip cannot be inside adjoint"):
            run()
    damped = bridge.export(lambda: qu.probs(qu.amplitude_damp(qu.alloc(1), 0.1, 0)))
    for leave in (
        *(functools.partial(damped.mlir, x) for x in ("qasm", "qasm2", "catalyst")),
        lambda: damped.compile(Recorder()),
    ):
        with pytest.raises(BridgeError, match="amplitude_damp"):
            leave()


def test_a_noisy_program_is_drawn_saved_and_parsed(tmp_path):
    def program(theta, p):
        return qu.probs(qu.barrier(every_channel(entangled(qu.alloc(3, mixed=True), theta), p)))

    inputs = angles(), number(0.1)
    exported = bridge.export(program, inputs)
    assert all(label in str(qu.draw(exported)) for label in ("DEP(p)", "AD(p)", "Kraus", "░"))
    exported.save(tmp_path / "noisy.hlob")
    for way in (bridge.load(tmp_path / "noisy.hlob"), bridge.parse(exported.mlir(inline_weights=True)).compile("xla")):
        assert_close(way(*inputs), program(*inputs))


def test_a_device_gets_the_errors_that_were_drawn():
    device = Recorder(gates=["rx", "rz"])
    found = bridge.compile(
        lambda: qu.probs(qu.bit_flip(qu.bit_flip(qu.alloc(2), 1.0, [0, 1]), 0.0, 0)), target=device
    )()
    assert_close(found, number([0, 0, 0, 1]))


def bell(q, angle):
    return qu.cnot(qu.ry(q, angle, 0), 0, 1)


def test_a_noise_model_follows_gates_under_modifiers_and_its_probability_trains():
    def by_hand(angle, p):
        q = qu.amplitude_damp(bell(qu.alloc(3, mixed=True), angle), p, 1)
        q = qu.amplitude_damp(qu.toffoli(qu.h(q, 2), 2, 0, 1), p, 1)
        return qu.probs(qu.cry(q, -angle, 2, 0))

    def program(angle):
        q = qu.h(bell(qu.alloc(3, mixed=True), angle), 2)
        return qu.probs(qu.ctrl(qu.adjoint(bell), 2)(q, angle))

    p, angle = number(0.2).requires_grad_(), number(0.7).requires_grad_()
    noisy = bridge.compile(program, passes=[qu.noise_model({"cnot": lambda q, a, b: qu.amplitude_damp(q, p, b)})])
    found, expected = noisy(angle), by_hand(angle, p)
    assert_close(found, expected)
    assert_close(*(torch.autograd.grad(y[2], (angle, p)) for y in (found, expected)))


def test_a_noise_model_sees_changes_and_torch_cond_and_gives_its_own_gates_no_noise():
    def program(flag):
        q = torch.cond(flag, lambda q: qu.x(q, 0), lambda q: q.clone(), (qu.alloc(1, mixed=True),))
        return qu.probs(q)[1]

    rates = {"x": 0.1}
    model = qu.noise_model({"x": lambda q, w: qu.x(qu.bit_flip(qu.x(q, w), rates["x"], w), w)})
    noisy = bridge.compile(program, passes=[model])
    assert_close(noisy(torch.tensor(True)), number(0.9))
    rates["x"] = 0.25
    assert_close(noisy(torch.tensor(True)), number(0.75))
    assert_close(bridge.compile(program)(torch.tensor(True)), number(1.0))


def test_a_readout_error_reaches_every_readout():
    def program():
        q = qu.x(qu.alloc(2), 0)
        exact = (
            qu.probs(q),
            qu.expval_z(q),
            qu.expval(q, [("ZZ", 2.0), ("II", 1.0)]),
            qu.average(lambda: qu.measure(q.clone(), 0)[1])(),
        )
        bits = qu.shots(lambda: qu.measure(qu.x(qu.alloc(1), 0), 0)[1], 4000)()
        return exact, (qu.counts(q, 4000).double() / 4000, qu.sample(q, 4000).double().mean(0), bits.double().mean())

    exact, drawn = bridge.compile(program, passes=[qu.noise_model(readout=0.1)])()
    chances = number([0.09, 0.01, 0.81, 0.09])
    assert_close(exact, (chances, number([-0.8, 0.8]), number(1 - 2 * 0.64), number(0.9)))
    assert_close(drawn, (chances, number([0.9, 0.1]), number(0.9)), 0.025)  # Four standard deviations.


def test_a_noise_model_refuses_what_it_cannot_reach():
    model = qu.noise_model({"h": lambda q, w: qu.bit_flip(q, 0.1, w)})
    with pytest.raises(BridgeError, match="no gate 'cx'"):
        qu.noise_model({"cx": qu.depolarize2})
    with pytest.raises(BridgeError, match="calls their ops directly"):
        bridge.export(lambda: qu.probs(torch.ops.quantum.h(qu.alloc(1), [0])), passes=[model])
    with pytest.raises(BridgeError, match="needs the program's Python"):
        bridge.parse(bridge.export(lambda: qu.probs(qu.h(qu.alloc(1), 0))).mlir(), passes=[model])


def test_folding_multiplies_the_noise_and_extrapolation_removes_it():
    def noisy_turn(q, angle):
        return qu.depolarize(qu.ry(q, angle, 0), 0.03, 0)

    def run(gates, scale, angle):
        return qu.expval(qu.fold(gates, scale)(qu.alloc(1, mixed=True), angle), "Z")

    angle, model = number(0.4), qu.noise_model({"ry": lambda q, w: qu.depolarize(q, 0.03, w)})
    modelled = bridge.compile(lambda angle: run(lambda q, x: qu.ry(q, x, 0), 5, angle), passes=[model])
    for found in (
        run(noisy_turn, 5, angle),
        bridge.compile(functools.partial(run, noisy_turn, 5))(angle),
        modelled(angle),
    ):
        assert_close(found, 0.96**5 * angle.cos())
    assert_close(qu.zne(lambda scale: run(noisy_turn, scale, angle)), angle.cos(), 2e-4)  # The error is cubic in p.
    assert qu.zne(lambda scale: 2 + scale - scale**2, (1, 2, 4)) == pytest.approx(2, abs=1e-14)
    folded = bridge.export(lambda x: qu.probs(qu.fold(bell, 3)(qu.alloc(2), x)), (angle,))
    assert qu.draw(folded).after.gates == {"cnot": 3, "ry": 3}
    assert folded.mlir("qasm").count("barrier q[0], q[1];") == 2
    with pytest.raises(BridgeError, match="scale 2"):
        qu.fold(bell, 2)
