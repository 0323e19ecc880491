"""Excitations, algorithms, observables and reduced states, against matrices in NumPy and closed forms."""

import functools
import itertools
import json

import numpy as np
import pytest
import scipy.linalg
import torch

import bridge
from bridge import BridgeError
from dialects import quantum as qu
from dialects.quantum.devices import Recorder, decompose_into
from dialects.quantum.ir.matrices import word_matrix
from dialects.quantum.ir.records import Call
from dialects.quantum.transforms.decompose import decomposed
from tests.dialects.quantum.circuits import (
    angles,
    assert_all_agree,
    assert_close,
    random_unitary,
    spread,
    with_gradients,
)
from tests.dialects.quantum.interop.qasm_reader import Run
from tests.helpers import ROOT

THETA = torch.arange(1.0, 7, dtype=torch.float64)
H2 = json.loads((ROOT / "examples/data/h2.json").read_text())


def start(qubits, **kind):
    return spread(qu.alloc(qubits, **kind), THETA, qubits)


def assert_applies(gates, matrix, tolerance=1e-12):
    qubits = len(matrix).bit_length() - 1
    assert_close(qu.state(gates(start(qubits))), torch.from_numpy(matrix + 0j) @ qu.state(start(qubits)), tolerance)


def annihilator(wire, qubits):
    return functools.reduce(np.kron, [np.diag([1, -1])] * wire + [[[0, 1], [0, 0]]] + [np.eye(2)] * (qubits - 1 - wire))


@pytest.mark.parametrize("count", [1, 2])
def test_a_fermionic_excitation_is_the_exponential_of_its_operators_in_any_order_of_wires(count):
    for wires in itertools.permutations([0, 2, 3, 5], 2 * count):
        full, empty = wires[:count], wires[count:]
        steps = [*(annihilator(w, 6) for w in full), *(annihilator(w, 6).T for w in empty)]
        moved = functools.reduce(np.matmul, reversed(steps))
        gates = functools.partial(qu.fermionic_excitation, angle=0.7, occupied=full, virtual=empty)
        assert_applies(gates, scipy.linalg.expm(0.35 * (moved - moved.T)))


def excited(theta, **kind):
    q = qu.fermionic_excitation(start(6, **kind), theta[..., 0], [0, 2], [3, 5])
    return qu.ctrl(qu.adjoint(qu.fermionic_excitation), 0)(q, theta[..., 1], 4, 1)


def test_fermionic_excitations_compile_differentiate_shift_draw_and_export():
    assert_all_agree(lambda theta: qu.state(excited(theta, batch=2)), angles(2, 2), gradients=True)
    program, theta = lambda theta: qu.probs(excited(theta), [1, 5]), angles(2)
    exported = bridge.export(program, (theta,), gradient="parameter-shift")
    assert_close(with_gradients(exported.compile(Recorder()), theta), with_gradients(program, theta))
    assert "G+(θ)" in str(qu.draw(exported))
    run = Run(bridge.export(lambda x: qu.probs(excited(x)), (theta,)).bind(theta).mlir("qasm"))
    assert_close(torch.from_numpy(run.state.ravel()), qu.state(excited(theta)))


def test_uccsd_reaches_the_ground_energy_of_h2_with_undecomposed_excitations():
    energy = bridge.compile(lambda theta: qu.expval(qu.uccsd(qu.alloc(4), theta, 2), H2["terms"]))
    theta = torch.zeros(3, dtype=torch.float64, requires_grad=True)
    assert energy(theta).item() == pytest.approx(H2["hartree_fock_energy"], abs=1e-9)
    for _ in range(30):
        theta.data -= torch.autograd.grad(energy(theta), theta)[0]
    assert energy(theta).item() == pytest.approx(H2["ground_energy"], abs=1e-9)
    assert qu.draw(energy).after.gates == {"fermionic_excitation": 3, "x": 2}
    assert qu.excitations(2, 4) == ([[0, 2], [1, 3]], [[0, 1, 2, 3]])
    assert sum(map(len, qu.excitations(4, 12))) == 92


def test_basis_states_the_fourier_transform_and_mcx():
    for bits in ("101", [1, 0, 1], torch.tensor([1, 0, 1])):
        assert_applies(functools.partial(qu.basis_state, bits=bits, wires=[2, 1, 0]), word_matrix("XIX"))
    assert_applies(lambda q: qu.qft(q, range(4)), np.fft.ifft(np.eye(16), norm="ortho"))
    for count in range(5):
        size = 2 << count
        assert_applies(lambda q, n=count: qu.mcx(q, range(n), n), np.eye(size)[[*range(size - 2), -1, -2]])


@pytest.mark.parametrize("order", [1, 2, 4])
def test_trotters_error_falls_with_its_order(order):
    terms = [("XXI", 0.7), ("IZY", -0.4), ("ZII", 0.9), ("III", 0.3)]
    matrix = scipy.linalg.expm(-1j * sum(c * word_matrix(word) for word, c in terms))
    exact = torch.from_numpy(matrix) @ qu.state(start(3))
    errors = [(qu.state(qu.trotter(start(3), terms, 1.0, steps, order)) - exact).norm() for steps in (8, 16)]
    assert errors[0] / errors[1] == pytest.approx(2**order, rel=0.05)  # Higher orders of the error make up the rest.


def test_many_trotter_steps_compile_as_a_loop():
    def program(time):
        return qu.expval(qu.trotter(qu.alloc(1), [("X", 0.3), ("Y", 0.4)], time, 400, 2), "Z")

    compiled, time = bridge.compile(program), torch.tensor(2.0, dtype=torch.float64)
    assert_close(with_gradients(compiled, time), with_gradients(torch.cos, time), 1e-5)  # Trotter's error.
    assert compiled.mlir().count("quantum.pauli_rot") == 3


def test_reduced_states_entropy_and_fidelity_have_their_closed_forms():
    def program(x):
        pair = lambda angle, **kind: qu.cnot(qu.ry(qu.alloc(3, **kind), angle, 0), 0, 2)  # noqa: E731
        blurred = lambda p: qu.bit_flip(qu.alloc(1, mixed=True), p, 0)  # noqa: E731
        return (
            qu.density_matrix(pair(x[0]), [2])[0, 0].real,
            qu.entropy(pair(x[0]), [0, 1]),
            qu.entropy(pair(x[0], mixed=True), [2, 1]),
            qu.fidelity(pair(x[0]), pair(x[1])),
            qu.fidelity(pair(x[0], mixed=True), pair(x[1])),
            qu.fidelity(blurred(x[0]), blurred(x[1])),
        )

    def closed_forms(x):
        zero, overlap = (x[0] / 2).cos() ** 2, ((x[0] - x[1]) / 2).cos() ** 2
        entropy = -zero * zero.log() - (1 - zero) * (1 - zero).log()
        return zero, entropy, entropy, overlap, overlap, (x.prod().sqrt() + (1 - x).prod().sqrt()) ** 2

    x = torch.tensor([0.5, 0.2], dtype=torch.float64)  # At 0.5, both eigenvalues of one matrix are equal.
    for way in (program, bridge.compile(program)):
        assert_close(with_gradients(way, x), with_gradients(closed_forms, x))


@pytest.mark.parametrize("wires", [[3, 1], [4, 0, 2, 1, 5]])
def test_a_hermitian_matrix_is_an_observable(wires):
    def program(matrix):
        observable = qu.hermitian(matrix + matrix.mH, wires)
        return qu.expval(start(6), observable), qu.var(start(6), observable)

    matrix = random_unitary(2 ** len(wires))
    rows = qu.state(start(6)).reshape([2] * 6).movedim(wires, tuple(range(len(wires)))).reshape(len(matrix), -1)
    applied = (matrix + matrix.mH) @ rows
    mean = (rows.conj() * applied).sum().real
    for way in (program, bridge.compile(program)):
        assert_close(way(matrix), (mean, applied.norm() ** 2 - mean**2))
    with pytest.raises(ValueError, match="not Hermitian"):
        qu.hermitian(matrix, wires)


def test_observables_from_a_dictionary():
    assert qu.observable({"X0 Z3": 0.5, "": 2, "y1": 1 + 0j}) == [("XIIZ", 0.5), ("IIII", 2.0), ("IYII", 1.0)]
    assert qu.observable({"Z0": 1}, qubits=3) == [("ZII", 1.0)]


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: qu.observable({"X0": 1j}), "not real"),
        (lambda: qu.observable({"XZ": 1}), "with its wire"),
        (lambda: qu.observable({"X0 Z0": 1}), "two letters on one wire"),
        (lambda: qu.observable({"X3": 1}, qubits=2), "wire 3 is out of range"),
        (lambda: qu.uccsd(qu.alloc(4), torch.zeros(2), 2), "takes 3 angles"),
        (lambda: qu.fermionic_excitation(qu.alloc(4), 0.1, [0, 1], [2]), "2 wires to 1"),
        (lambda: qu.basis_state(qu.alloc(2), [1, 2]), "neither 0 nor 1"),
        (lambda: qu.basis_state(qu.alloc(2), [1]), "as many bits"),
        (lambda: qu.trotter(qu.alloc(1), "X", 1.0, order=3), "order 3"),
        (lambda: qu.fidelity(qu.alloc(1), qu.alloc(2)), "one size"),
    ],
)
def test_mistakes_are_named(mistake, message):
    with pytest.raises(BridgeError, match=message):
        mistake()


def test_terms_that_one_basis_measures_share_their_samples_and_one_qasm_program():
    sets = qu.group_terms(H2["terms"])
    assert len(sets) == 5
    assert sorted(term for terms in sets for term in terms) == sorted(H2["terms"])
    assert all("measure" in bridge.export(lambda t=terms: qu.expval(qu.alloc(4), t)).mlir("qasm2") for terms in sets)

    def program():
        pair = qu.cnot(qu.h(qu.alloc(2), 0), 0, 1)  # Its two wires always agree, so shared samples have no error.
        certain = qu.expval(pair, [("ZI", 1.0), ("XX", 0.5), ("IZ", -1.0), ("YY", 0.25), ("II", 2.0)], shots=9)
        return certain, qu.expval(start(4), H2["terms"], shots=2000)

    for way in (program, *(bridge.compile(program, target=target) for target in ("cpu", "xla", Recorder()))):
        certain, estimate = way()
        assert certain.item() == pytest.approx(2.25, abs=1e-12)
        assert_close(estimate, qu.expval(start(4), H2["terms"]), 0.04)  # Four standard deviations.


def as_gates(program, *inputs):
    return bridge.export(program, inputs, passes=[decompose_into(["rz", "ry", "cnot"])])


def assert_same_up_to_phase(a, b):
    assert_close(a * (overlap := torch.vdot(a, b)) / overlap.abs(), b, 1e-11)


@pytest.mark.parametrize("count", [1, 2, 3])
def test_constant_matrices_and_amplitudes_decompose(count):
    def program():
        q = qu.h(qu.prepare(qu.alloc(4), amplitudes, range(count)[::-1]), 3)
        return qu.ctrl(qu.adjoint(qu.unitary), 3)(qu.unitary(q, matrix, range(count)), matrix[::-1], range(count))

    matrix, amplitudes = random_unitary(2**count).tolist(), random_unitary(2**count, 1)[0].tolist()
    run = Run(bridge.export(lambda: qu.probs(program())).mlir("qasm"))
    assert_close(torch.from_numpy(run.state.ravel()), qu.state(program()), 1e-11)
    if count == 2:
        assert_same_up_to_phase(as_gates(lambda: qu.state(program())).compile()(), qu.state(program()))


def test_run_time_amplitudes_and_one_wire_matrices_decompose_and_the_rest_is_refused():
    def program(amplitudes, matrix):
        return qu.state(qu.unitary(qu.prepare(qu.alloc(2), amplitudes, [0, 1]), matrix, range(len(matrix) // 2)))

    inputs = random_unitary(4)[0], random_unitary(2)
    assert_same_up_to_phase(as_gates(program, *inputs).compile()(*inputs), program(*inputs))
    with pytest.raises(BridgeError, match="known only at run time(.|\n)*bind"):
        as_gates(program, inputs[0], random_unitary(4)).mlir("optimized")
    with pytest.raises(BridgeError, match="no gate has touched"):
        as_gates(lambda: qu.probs(qu.prepare(qu.h(qu.alloc(1), 0), [0, 1], 0))).mlir("optimized")


@pytest.mark.parametrize("count", [3, 5, 8, 16])
def test_x_under_many_controls_takes_quadratically_many_cnots(count):

    calls = decomposed(Call("x", (count,), (), tuple(range(count))), frozenset(["rz", "ry", "cnot"]))
    assert sum(call.name == "cnot" for call in calls) <= 4 * count * (count - 1)
    if count <= 8:
        q = start(count + 1)
        for call in calls:
            q = getattr(qu, call.name)(q, *call.angles, *call.wires)
        assert_same_up_to_phase(qu.state(q), qu.state(qu.mcx(start(count + 1), range(count), count)))
