"""Programs that would give a plausible wrong number. Each is right, warns or is refused."""

import math
import re

import pytest
import torch

import bridge
from dialects import quantum as qu
from dialects.quantum.devices import Recorder
from tests.dialects.quantum.circuits import assert_all_agree, assert_close
from tests.dialects.quantum.interop.qasm_reader import Run

A = torch.tensor(0.7, dtype=torch.float64)


def turned(angle):
    return qu.ry(qu.alloc(1), angle, 0)


def energy(angle):
    return qu.expval(turned(angle), "Z")


def slope(program):
    angle = A.clone().requires_grad_()
    return torch.autograd.grad(program(angle), angle)[0]


def test_torch_func_on_an_eager_circuit():
    assert_close([torch.func.jacfwd(energy)(A), torch.func.jacrev(energy)(A)], [-A.sin()] * 2)
    assert_close(torch.func.hessian(energy)(A), -A.cos())
    assert_close(torch.func.vmap(energy)(torch.stack([A, 2 * A])), torch.stack([A, 2 * A]).cos())
    with pytest.raises(bridge.BridgeError, match="no forward mode"):
        torch.func.jacfwd(lambda angle: torch.ops.quantum.ry(qu.alloc(1), angle, [0]))(A)


@pytest.mark.parametrize("wrap", [lambda f: f, bridge.compile], ids=["eager", "compiled"])
def test_counts_in_a_loss_warn(wrap):
    for draw in (lambda q: qu.counts(q, 10)[0], lambda q: qu.sample(q, 10).sum()):
        with pytest.warns(bridge.GradientWarning, match="no gradient"):
            assert_close(slope(wrap(lambda angle, draw=draw: draw(turned(angle)) / 10 + angle * angle)), 2 * A)


@pytest.mark.filterwarnings("error")
def test_an_outcome_in_a_loss_warns_unless_it_is_detached():
    def outcomes(angle):
        return qu.shots(lambda: qu.measure(turned(angle), 0)[1], 4)().double().mean()

    with pytest.warns(bridge.GradientWarning, match="random measurement"):
        slope(bridge.compile(lambda angle: outcomes(angle) + angle))
    assert slope(bridge.compile(lambda angle: outcomes(angle.detach()) + angle)) == 1


@pytest.mark.parametrize("wrap", [lambda f: f, bridge.compile], ids=["eager", "compiled"])
def test_draws_from_nan_are_nan_or_an_error(wrap):
    def estimates(angle):
        q = turned(angle)
        return qu.expval(q, "Z", shots=9), qu.probs(q, shots=9), qu.expval_z(q, shots=9)

    assert all(estimate.isnan().all() for estimate in wrap(estimates)(A * math.nan))
    for draw in (lambda q: qu.counts(q, 9), lambda q: qu.measure(q, 0)[1]):
        with pytest.raises(ValueError, match="NaN"):
            wrap(lambda angle, draw=draw: draw(turned(angle)))(A * math.nan)


@pytest.mark.parametrize("count", [1, 40], ids=["a gate", "a table"])
def test_nan_between_two_measurements_is_an_error(count):
    def circuit(angle):
        q, _ = qu.measure(qu.h(qu.alloc(1), 0), 0)
        for _ in range(count):
            q = qu.ry(qu.h(q, 0), angle, 0)
        return qu.measure(qu.h(q, 0), 0)[1]

    with pytest.raises(ValueError, match="NaN"):
        bridge.compile(circuit)(A * math.nan)


def test_a_sum_of_outcomes_warns():
    def program():
        q, first = qu.measure(qu.x(qu.x(qu.alloc(2), 0), 1), 0)
        return (first + qu.measure(q, 1)[1]) % 2

    with pytest.warns(bridge.BridgeWarning, match=r"\+ is `or`: write \^"):
        bridge.export(program, ())


def test_circuits_that_lie_whole_in_regions_are_shifted():
    def program(angle):
        def trip(i, total):
            return total + bridge.cond(i > 0, lambda: energy(angle * i), lambda: angle * 1)

        return bridge.for_loop(3, trip, angle * 0)

    compiled = bridge.compile(program, gradient="parameter-shift")
    assert_close(slope(compiled), 1 - A.sin() - 2 * (2 * A).sin())
    assert "pair" not in compiled.backward.mlir()


def test_qasm_divides_plainly_and_means_the_same_modulo_two_pi():
    def program(θ, φ):
        q = qu.rx(qu.h(qu.h(qu.alloc(3), 0), 1), θ / 3, 2)
        q = qu.crz(qu.crx(q, 7.0, 0, 2), -0.5, 1, 2)
        return qu.ctrl(qu.adjoint(qu.cry), 0)(q, φ, 1, 2)

    text = bridge.export(lambda θ, φ: qu.probs(program(θ, φ)), (A, A)).mlir("qasm")
    assert "rx((theta / 3.0))" in text
    assert not re.search(r"(@ |c)r[xyz]", text)
    assert_close(torch.from_numpy(Run(text, theta=0.7, phi=7.0).state.ravel()), qu.state(program(A, A * 10)))


def test_a_readout_gives_its_qubits_back_to_catalyst():
    text = bridge.export(lambda angle: qu.expval(turned(angle), "Z"), (A,)).mlir("catalyst")
    assert text.count("quantum.extract") == text.count("quantum.insert") == 2
    assert re.search(r"(%\w+) = quantum.insert[^\n]*\n\s*quantum.dealloc \1 ", text)


def chosen(k, angle):
    def step(q):
        return bridge.switch(k, [lambda q: qu.rx(q, angle, 0), lambda q: q, lambda q: qu.s(qu.h(q, 0), 0)], (q,))

    return qu.probs(qu.ctrl(qu.adjoint(step), 1)(step(qu.h(qu.ry(qu.alloc(2), angle, 0), 1))))


@pytest.mark.parametrize("k", torch.arange(3))
def test_a_switch_on_a_register_runs_everywhere(k):
    assert_all_agree(lambda angle: chosen(k, angle), A, gradients=True)
    exported = bridge.export(chosen, (k, A))
    assert_close(exported.compile(Recorder())(k, A), chosen(k, A))
    assert_close(torch.from_numpy(abs(Run(exported.bind(k, A).mlir("qasm")).state.ravel()) ** 2), chosen(k, A))


def test_other_tools_take_a_switch_or_refuse_it_by_name():
    exported = bridge.export(chosen, (torch.tensor(0), A))
    assert "scf.index_switch" in exported.mlir("catalyst")
    assert "case 2" in str(qu.draw(exported))
    with pytest.raises(bridge.BridgeError, match="cannot express .*switch"):
        exported.mlir("qasm")
    with pytest.raises(bridge.BridgeError, match="through a measurement or a branch"):
        slope(bridge.compile(lambda angle: chosen(torch.tensor(0), angle)[0], gradient="parameter-shift"))
