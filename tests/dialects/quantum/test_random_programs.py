import dataclasses
import random

import pytest
import torch

import bridge
from dialects import quantum as qu
from dialects.quantum.simulators.statevector.native import simulator
from dialects.quantum.simulators.statevector.native.state import Tuning
from tests.dialects.quantum.circuits import (
    EDGES,
    Flow,
    Unrolled,
    angles,
    assert_all_agree,
    assert_close,
    random_circuit,
    random_gates,
    random_nest,
    random_unitary,
    weighted_sum,
    with_gradients,
)
from tests.helpers import only_in_interop

pytestmark = pytest.mark.filterwarnings("ignore::bridge.errors.GradientWarning")
THREE_WIRES = random_unitary(8)


@pytest.mark.parametrize(("seed", "qubits"), list(enumerate([1, 2, 3, 5, 7])))
def test_random_circuits_agree(seed, qubits):
    assert_all_agree(random_circuit(seed, qubits, 40), angles())


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=only_in_interop) for seed in (1, 2)), 3])
def test_random_nests_agree_given_the_outcomes(seed):
    theta = angles()
    exported = bridge.export(random_nest(seed, Flow()), (theta,))
    programs = exported.compile("xla"), exported.compile("cpu")
    for draw in range(4):
        portable, native = (torch.manual_seed(draw) and program(theta) for program in programs)
        assert_close(native, portable)
        assert_close(native, random_nest(seed, Unrolled(native[-1]))(theta))


@pytest.mark.parametrize(
    ("seed", "target", "optimize"),
    [(5, "cpu", False), *(pytest.param(k, "xla" if k == 6 else "cpu", True, marks=only_in_interop) for k in (4, 6, 7))],
)
def test_gradients_of_random_nests(seed, target, optimize):
    theta, compiled = (
        angles(),
        bridge.compile(random_nest(seed, Flow(), depth=2 - seed % 2), target=target, optimize=optimize),
    )
    for _ in range(2):
        results, (gradient,) = with_gradients(compiled, theta)

        def unrolled(theta, history=results[-1]):
            return random_nest(seed, Unrolled(history), depth=2 - seed % 2)(theta)

        assert_close((results, (gradient,)), with_gradients(unrolled, theta), 1e-9)
    step = torch.randn(6, dtype=torch.float64) * 1e-6
    difference = (weighted_sum(unrolled(theta + step)) - weighted_sum(unrolled(theta - step))) / 2
    # A central difference is off by the cube of the step times the third derivative, which loops make large.
    assert_close(gradient @ step, difference, 1e-10)


def assert_native_matches_eager(circuit, theta, tolerance=1e-11):
    compiled, edges = bridge.compile(circuit), torch.tensor(EDGES, dtype=theta.dtype)
    for given in (theta, edges[:6].expand_as(theta).clone(), edges[2:].expand_as(theta).clone()):
        assert_close(with_gradients(compiled, given), with_gradients(circuit, given), tolerance)


@pytest.mark.parametrize("qubits", [10, 11, 12, 13, 14])
def test_sizes_on_both_sides_of_plans_tiles_and_threads(qubits):
    assert_native_matches_eager(random_circuit(qubits, qubits, 12, layers=2), angles())


def test_a_start_from_any_first_gates():
    def circuit(theta):
        q = qu.cphase(qu.cnot(qu.x(qu.x(qu.alloc(6), 0), 3), 3, 4), theta[0], 0, 3)
        q = qu.crz(qu.rz(q, theta[1], 4), theta[2], 1, 0)
        q = qu.cry(qu.rx(qu.ry(qu.h(q, 0), theta[3], 3), theta[4], 4), theta[5], 5, 2)
        return qu.state(qu.rz(qu.h(q, 1), theta[0], 0))

    assert_native_matches_eager(circuit, angles())


def sparse_circuit(seed, qubits, flow, rounds=8):
    """Few wires are mixed at a time, and most of those are then measured."""

    def circuit(theta):
        rng, q, history = random.Random(seed), qu.x(qu.alloc(qubits), 1), torch.tensor(1)
        for _ in range(rounds):
            wires = rng.sample(range(qubits), 3)
            q = random_gates(rng, qu.ry(q, theta[0], wires[0]), theta, wires, rng.choice([1, 2, 6]))
            for wire in wires[: rng.choice([2, 3])]:
                q, bit = flow.measure(q, wire)
                history = 2 * history + bit
        return qu.state(qu.unitary(q, THREE_WIRES, wires)), history

    return circuit


@pytest.mark.parametrize(("seed", "qubits"), [(0, 6), (1, 11), (2, 15)])
def test_registers_that_are_mostly_zero(seed, qubits):
    compiled = bridge.compile(sparse_circuit(seed, qubits, Flow()))
    for theta in angles(6, 3):
        found = compiled(theta)
        assert_close(found, sparse_circuit(seed, qubits, Unrolled(found[-1]))(theta))


def test_branches_of_gates_alone_become_steps():
    def circuit(theta, flags):
        q = qu.h(qu.h(qu.alloc(3), 0), 1)
        q = bridge.cond(flags[0], lambda q: qu.cnot(qu.rx(q, 2 * theta[0], 0), 0, 2), lambda q: qu.x(q, 2), (q,))
        q = torch.cond(flags[1], lambda q: q.clone(), lambda q: qu.pauli_rot(q, theta[1], "XYZ", [2, 0, 1]), (q,))
        return qu.state(qu.ry(q, theta[2], 0))

    compiled, theta = bridge.compile(circuit), angles()
    for flags in torch.tensor([[0, 0], [0, 1], [1, 0], [1, 1]]).bool():
        assert_close(compiled(theta, flags), circuit(theta, flags))
    assert compiled.mlir().count("scf.if") == 2
    assert "stablehlo.if" not in compiled.mlir("runtime")


@pytest.mark.parametrize(
    ("vector_bytes", "dtype"),
    [
        (16, torch.complex128),
        (32, torch.complex128),
        (64, torch.complex64),
        pytest.param(32, torch.complex64, marks=only_in_interop),
        pytest.param(16, torch.complex64, marks=only_in_interop),
    ],
)
def test_every_vector_width_with_tiny_tiles(monkeypatch, vector_bytes, dtype):
    monkeypatch.setattr(simulator, "TUNING", Tuning(vector_bytes, tile=64 * vector_bytes))
    # Sums over 512 amplitudes and 130 gates, each rounded to float32.
    tolerance = 1e-11 if dtype is torch.complex128 else 5e-5
    assert_native_matches_eager(random_circuit(vector_bytes, 9, 20, layers=3, dtype=dtype), angles(), tolerance)


def test_a_batch_shared_between_threads():
    assert_native_matches_eager(random_circuit(0, 6, 15, batch=130), angles(6, 130), 1e-10)


def test_more_gates_than_the_queue_holds(monkeypatch):
    def circuit(theta):
        layer = lambda i, q: qu.crx(qu.cnot(qu.ry(q, theta[i % 6], i % 9), i % 9, (i + 4) % 9), 0.3, i % 9, (i + 1) % 9)  # noqa: E731
        return qu.state(bridge.for_loop(300, layer, qu.alloc(9)))

    monkeypatch.setattr(simulator, "TUNING", dataclasses.replace(simulator.TUNING, tile=2048))
    theta = angles()
    assert_close(bridge.compile(circuit)(theta), circuit(theta))


def test_results_do_not_depend_on_the_number_of_threads():
    compiled, theta, before = bridge.compile(random_circuit(1, 15, 10)), angles(), torch.get_num_threads()
    try:
        one, three = (torch.set_num_threads(count) or with_gradients(compiled, theta) for count in (1, 3))
    finally:
        torch.set_num_threads(before)
    assert_close(one[0], three[0], 0)
    assert_close(one[1], three[1], 1e-12)  # The loss itself is summed by PyTorch's threads.
