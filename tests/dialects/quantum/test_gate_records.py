"""Each field of each gate's record, checked against the record's matrix. A new gate needs no test of its own."""

import dataclasses
import functools
import math

import numpy as np
import pytest
import stim
import torch
from scipy.linalg import block_diag

import bridge
from dialects import quantum as qu
from dialects.quantum.devices import Recorder
from dialects.quantum.ir.calls import calls_of, substitute
from dialects.quantum.ir.gates import GATES
from dialects.quantum.ir.matrices import PAULIS, fixed
from dialects.quantum.ir.records import TWO_TERMS, Call, Conserved, Gate, on
from tests.dialects.quantum.circuits import angles, assert_all_agree, assert_close, spread, with_gradients
from tests.dialects.quantum.interop.qasm_reader import MATRICES as QASM_MATRICES
from tests.dialects.quantum.interop.qasm_reader import Run

ANGLES = (0.7, -1.9, 2.3)
CATALYST_NAMES = {
    **{name: name.upper() for name in "s t cnot cz swap cswap rx ry rz crx cry crz".split()},  # noqa: SIM905
    **{name: f"Pauli{name.upper()}" for name in "xyz"},
    **{f"r{word}": f"Ising{word.upper()}" for word in ("xx", "yy", "zz")},
    "h": "Hadamard",
    "toffoli": "Toffoli",
    "rot": "Rot",
    "phase": "PhaseShift",
    "cphase": "ControlledPhaseShift",
    "single_excitation": "SingleExcitation",
    "double_excitation": "DoubleExcitation",
}
"""The gates of Lightning's runtime, whose matrices are PennyLane's."""


def controlled(matrix, count):
    return block_diag(np.eye(len(matrix) * (2**count - 1)), matrix)


def matrix_of(gate, given=ANGLES):
    factors = [factor.at(angle) for factor, angle in zip(gate.factors, [*given, 0], strict=False)]
    return controlled(functools.reduce(np.matmul, reversed(factors)), gate.controls)


def applied(matrix, wires, columns, qubits):
    front = np.moveaxis(columns.reshape(*[2] * qubits, -1), wires, range(len(wires)))
    product = (matrix @ front.reshape(len(matrix), -1)).reshape(front.shape)
    return np.moveaxis(product, range(len(wires)), wires).reshape(2**qubits, -1)


def product_of(calls, qubits):
    product = np.eye(2**qubits)
    for call in calls:
        matrix = controlled(matrix_of(GATES[call.name], call.angles), len(call.controls))
        product = applied(matrix.conj().T if call.adjoint else matrix, (*call.controls, *call.wires), product, qubits)
    return product


def equal(a, b, *, up_to_phase=False, tolerance=1e-12):
    overlap = np.vdot(a, b) if up_to_phase else 1
    return abs(overlap) > 0 and np.allclose(a * overlap / abs(overlap), b, rtol=0, atol=tolerance)


def conserved_by(matrix):
    rows, columns = np.nonzero(abs(matrix) > 1e-12)
    change = np.bitwise_count(rows).astype(int) - np.bitwise_count(columns)
    return Conserved(sum([not (change % 2).any(), not change.any(), (rows == columns).all()]))


def rule_gives_slopes(gate, rule, controls):
    """For the expectation value of a random observable in a random state, against autograd."""
    generator, size = torch.Generator().manual_seed(0), 2 ** (gate.wire_count + controls)
    start, observable = (torch.randn(size, n, dtype=torch.complex128, generator=generator) for n in (1, size))

    def value(given):
        state = start
        for factor, angle in zip(gate.factors, given, strict=True):
            constant, cosine, sine = map(torch.from_numpy, (factor.constant, factor.cosine, factor.sine))
            matrix = constant + (factor.rate * angle).cos() * cosine + (factor.rate * angle).sin() * sine
            state = torch.cat([state[: -len(matrix)], matrix @ state[-len(matrix) :]])
        return (state.mH @ observable @ state).real.sum()

    at = torch.tensor(ANGLES[: len(gate.angles)], dtype=torch.float64, requires_grad=True)
    shifted = [sum(weight * value(at + shift * unit) for shift, weight in rule) for unit in torch.eye(len(at)).double()]
    return bool(rule) and torch.allclose(torch.stack(shifted), *torch.autograd.grad(value(at), at), rtol=0, atol=1e-11)


def wrong_fields(gate):
    """The names of the fields that disagree with the matrix."""
    count, own = gate.wire_count, ANGLES[: len(gate.angles)]
    matrix, call = matrix_of(gate), Call(gate.name, tuple(range(count)), own)
    under_control = call._replace(wires=tuple(range(1, count + 1)), controls=(0,))
    if callable(gate.inverse):
        inverse = product_of(substitute(call, gate.inverse), count)
    else:
        inverse = matrix_of(gate, own if gate.is_own_inverse else [-angle for angle in reversed(own)])
    reversal = applied(matrix, range(count)[::-1], np.eye(2**count), count)
    qasm = gate.qasm and gate.qasm.lstrip("c")
    holds = {
        "factors": equal(matrix.conj().T @ matrix, np.eye(2**count)),
        # The optimizer adds the angles of two rotations.
        "angles": len(own) != 1 or equal(matrix @ matrix, matrix_of(gate, [2 * own[0]])),
        "inverse": equal(inverse @ matrix, np.eye(2**count)),
        "conserves": gate.conserves == conserved_by(matrix),
        "shift_rule": not own
        or (rule_gives_slopes(gate, gate.shift_rule, 0) and rule_gives_slopes(gate, gate.controlled_shift_rule, 1)),
        "decompositions": all(
            equal(product_of(substitute(under_control, way), count + 1), controlled(matrix, 1))
            for way in gate.decompositions
        ),
        "up_to_phase": all(
            equal(product_of(substitute(call, way), count), matrix, up_to_phase=True) for way in gate.up_to_phase
        ),
        "is_symmetric": not gate.is_symmetric or equal(reversal, matrix),
        "qasm": not qasm or equal(controlled(QASM_MATRICES[qasm](*own), len(gate.qasm) - len(qasm)), matrix),
        "catalyst": gate.catalyst in (None, CATALYST_NAMES.get(gate.name)),
        # Stim's matrices have single precision.
        "stim": not gate.stim
        or equal(
            stim.Tableau.from_named_gate(gate.stim).to_unitary_matrix(endian="big"),
            matrix,
            up_to_phase=True,
            tolerance=1e-6,
        ),
    }
    return [field for field, is_right in holds.items() if not is_right]


@pytest.mark.parametrize("name", GATES)
def test_every_field_agrees_with_the_matrix(name):
    assert wrong_fields(GATES[name]) == []
    assert getattr(qu, name).__doc__.startswith(GATES[name].title)


@pytest.mark.parametrize(
    ("name", "field", "value"),
    [
        ("h", "factors", (fixed([[1, 1], [1, -1]]),)),
        ("s", "inverse", "self"),
        ("t", "inverse", lambda w: [on("s", w), on("t", w)]),
        ("rxx", "conserves", Conserved.WEIGHT),
        ("swap", "conserves", Conserved.PARITY),
        ("crx", "shift_rule", TWO_TERMS),
        ("rx", "shift_rule", ()),
        ("swap", "decompositions", [lambda a, b: [on("cnot", a, b)]]),
        ("phase", "decompositions", [lambda angle, w: [on("rz", w, by=angle)]]),
        ("x", "up_to_phase", [lambda w: [on("ry", w, by=math.pi)]]),
        ("cnot", "is_symmetric", True),
        ("phase", "qasm", "rz"),
        ("rxx", "catalyst", "IsingYY"),
        ("sx", "stim", "SQRT_X_DAG"),
    ],
)
def test_a_wrong_field_is_found(name, field, value):
    assert field in wrong_fields(dataclasses.replace(GATES[name], **{field: value}))


def test_a_wide_gate_cannot_lack_a_decomposition():
    with pytest.raises(ValueError, match="need a decomposition"):
        Gate("wide", "A matrix on two wires", (fixed(np.eye(4)[[0, 2, 1, 3]] * [1, 1j, 1j, 1]),), "self")


def uses():
    """Each gate, plain and then inverted under a control, with its angles' positions and its wires."""
    for number, gate in enumerate(GATES.values()):
        control, *wires = np.roll([3, 1, 4, 0, 2], number).tolist()[: gate.wire_count + 1]
        slots = tuple((number + k) % 6 for k in range(len(gate.angles)))
        yield from (Call(gate.name, tuple(wires), slots), Call(gate.name, tuple(wires[::-1]), slots, (control,), True))


def every_gate(theta, **register):
    q = spread(qu.alloc(5, **register), theta, 5)
    for use in uses():
        gate = qu.ctrl(qu.adjoint(getattr(qu, use.name)), use.controls) if use.adjoint else getattr(qu, use.name)
        q = gate(q, *(theta[..., slot] for slot in use.angles), *use.wires)
    return q


def by_matrices(theta):
    calls = [use._replace(angles=[float(theta[slot]) for slot in use.angles]) for use in uses()]
    return torch.from_numpy(product_of(calls, 5)) @ qu.state(spread(qu.alloc(5), theta, 5))


def test_all_three_implementations_apply_the_matrices_in_a_batch_with_gradients():
    theta = angles(6, 2)
    found, _ = assert_all_agree(lambda t: qu.state(every_gate(t, batch=2)), theta, gradients=True, tolerance=1e-11)
    assert_close(found, torch.stack(list(map(by_matrices, theta))))


def test_every_gate_shifts_runs_on_a_device_saves_draws_and_exports(tmp_path):
    def program(theta):
        return qu.probs(every_gate(theta))

    theta = angles()
    exported, expected = bridge.export(program, (theta,), gradient="parameter-shift"), with_gradients(program, theta)
    assert_close(with_gradients(exported.compile(), theta), expected, 1e-11)
    assert_close(exported.compile(Recorder(gates=("rz", "sx", "cnot")))(theta), expected[0])
    exported.save(tmp_path / "gates.hlo")
    assert_close(bridge.load(tmp_path / "gates.hlo")(theta), expected[0])
    assert set(qu.draw(exported).before.gates) == set(GATES)
    run = Run(exported.mlir("qasm"), **{f"theta_{k}": float(angle) for k, angle in enumerate(theta)})
    assert_close(torch.from_numpy(run.state.ravel()), by_matrices(theta))
    text = exported.mlir("catalyst")
    assert all(f'quantum.custom "{gate.catalyst}"' in text for gate in GATES.values() if gate.catalyst)


@pytest.mark.parametrize("cnots_are_free", [False, True])
def test_the_pauli_decomposition_of_every_word_of_four_letters(cnots_are_free):
    for number in range(256):
        word = "".join("IXYZ"[number >> shift & 3] for shift in (0, 2, 4, 6))
        arguments = {"angle": 0.7, "word": word, "wires": [1, 2, 3, 4], "controls": [0], "adjoint": False}
        calls = calls_of("pauli_rot", arguments, cnots_are_free=cnots_are_free)
        pauli = functools.reduce(np.kron, map(PAULIS.get, word))
        assert equal(product_of(calls, 5), controlled(math.cos(0.35) * np.eye(16) - 1j * math.sin(0.35) * pauli, 1))
        assert cnots_are_free or sum(call.name == "cnot" for call in calls) == 2 * max(3 - word.count("I"), 0)
