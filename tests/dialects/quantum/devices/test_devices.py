import numpy as np
import pytest
import torch

import bridge
from bridge import BridgeError
from dialects import quantum as qu
from dialects.quantum.devices import Device, Recorder, Stim, decompose_into
from dialects.quantum.ir.gates import GATES
from dialects.quantum.ir.records import Call
from dialects.quantum.transforms.decompose import decomposed
from tests.dialects.quantum.interop.circuits import ANGLES, CASES, f64, h2_energy

CLIFFORD = ["h", "x", "y", "z", "s", "sx", "cnot", "cz", "swap"]
UNIVERSAL = [("rz", "sx", "cnot"), ("rx", "ry", "cz"), ("rot", "rxx"), ("h", "phase", "ryy"), ("h", "rx", "crz")]


def unitary_of(calls, qubits):
    """By the eager ops, with each basis state as one member of a batch."""
    q = torch.ops.quantum.load(torch.eye(2**qubits, dtype=torch.complex128))
    for call in calls:
        gate = getattr(torch.ops.quantum, call.name)
        q = gate(q, *map(f64, call.angles), call.wires, call.controls, call.adjoint)
    return qu.state(q).numpy()


def assert_equal_up_to_phase(got, want):
    overlap = np.vdot(got, want)
    np.testing.assert_allclose(got * overlap / abs(overlap), want, rtol=0, atol=1e-12)


@pytest.mark.parametrize(
    ("gates", "names", "controls"),
    [
        *((gates, GATES, 0) for gates in UNIVERSAL),
        (tuple(GATES), GATES, 1),
        (tuple(GATES), ["h", "t", "rz", "toffoli"], 2),
        (("h", "t", "cz"), [*CLIFFORD, "t", "toffoli", "cswap"], 0),
        (("sx", "s", "cnot"), CLIFFORD, 0),
    ],
)
def test_decompositions_equal_their_gates(gates, names, controls):
    for gate in map(GATES.get, names):
        for adjoint in {False, not gate.is_own_inverse}:
            count = gate.wire_count + controls
            wires, angles = tuple(reversed(range(count))), (0.7, -1.9, 2.3)[: len(gate.angles)]
            call = Call(gate.name, wires[controls:], angles, wires[:controls], adjoint)
            parts = decomposed(call, frozenset(gates))
            assert all(part.name in gates and not part.controls and not part.adjoint for part in parts)
            assert_equal_up_to_phase(unitary_of(parts, count), unitary_of([call], count))


def test_the_pass_on_its_own():
    def program(angles):
        q = qu.ctrl(qu.adjoint(qu.rot), 0)(qu.h(qu.h(qu.alloc(3), 0), 2), *angles, 1)
        return qu.state(qu.ctrl(qu.pauli_rot, 2)(qu.pauli_rot(q, angles[0], "YXZ", [2, 0, 1]), angles[1], "I", 0))

    compiled = bridge.compile(program, passes=[decompose_into(["rot", "cnot"])], optimize=False)
    assert_equal_up_to_phase(compiled(ANGLES).numpy(), program(ANGLES).numpy())
    left = {name for name in GATES if f'"quantum.{name}"' in compiled.mlir("optimized")}
    assert left == {"rot", "cnot"}


@pytest.mark.parametrize("name", ["teleport", "layers", "until_success", "h2"])
def test_programs_give_our_results_on_a_small_gate_set(name):
    program, *args = CASES.get(name, (h2_energy, f64(0.4)))
    device = Recorder(gates=UNIVERSAL[0])
    compiled = bridge.compile(program, target=device)
    for _ in range(4):
        torch.testing.assert_close(compiled(*args), program(*args), rtol=0, atol=1e-12)
    assert {call[0] for call in device.calls} <= {*UNIVERSAL[0], "allocate", "measure", "probs", "expval"}


def test_the_recorder_sees_each_call_in_order():
    def program(theta, wire):
        q, bit = qu.measure(qu.x(qu.rz(qu.alloc(2), theta * 2, 0), wire), wire, reset=True)
        return bit, qu.expval(bridge.cond(bit, lambda q: qu.cnot(q, 1, 0), None, (q,)), "ZI")

    compiled = bridge.compile(program, target=(device := Recorder()))
    assert [x.item() for x in compiled(f64(0.25), torch.tensor(1))] == [True, pytest.approx(1, abs=1e-15)]
    flip = ("x", (1,), ())
    assert device.calls == [
        *(("allocate", 2), ("rz", (0,), (0.5,)), flip, ("measure", 1, True), flip),
        *(("cnot", (1, 0), ()), ("expval", "ZI")),
    ]
    device.calls.clear()
    with pytest.raises(BridgeError, match="wire 2 is out of range"):
        compiled(f64(0.25), torch.tensor(2))
    assert not any(call[0] in ("x", "measure") for call in device.calls)


@pytest.mark.parametrize("make", [Recorder, Stim])
def test_readouts_and_seeds(make):
    def program():
        q = qu.adjoint(qu.s)(qu.sx(qu.cnot(qu.h(qu.x(qu.alloc(4), 0), 1), 1, 2), 3), 3)
        q = qu.cz(qu.swap(qu.y(qu.z(q, 1), 2), 1, 3), 0, 3)
        exact = qu.probs(q, [3, 0, 2]), qu.expval(q, [("ZXII", 0.5), ("IIYY", 2.0), ("IYII", 3.0)]), qu.expval_z(q)
        return exact, qu.counts(q, 9, [0]), qu.probs(q, [0], shots=4), qu.sample(q, 64, [2, 0, 3])

    compiled, runs = bridge.compile(program, target=make()), []
    for seed in (1, 1, 2):
        torch.manual_seed(seed)
        *fixed, bits = compiled()
        torch.testing.assert_close(fixed, list(program()[:3]), rtol=0, atol=1e-12)
        assert {tuple(row) for row in bits.tolist()} == {(0, 1, 1), (1, 1, 0)}
        runs.append(bits.tolist())
    assert runs[0] == runs[1] != runs[2]


def test_stim_corrects_a_repetition_code_of_101_qubits():
    """51 data qubits hold a cat state, with a check qubit between each two."""

    def program(errors):
        q = bridge.for_loop(50, lambda i, q: qu.cnot(q, 0, 2 * i + 2), qu.h(qu.alloc(101), 0))
        q = bridge.for_loop(51, lambda i, q: bridge.cond(errors[i], lambda q: qu.x(q, 2 * i), None, (q,)), q)

        def check(i, carry):
            q, differs = carry
            q = qu.cnot(qu.cnot(q, 2 * i, 2 * i + 1), 2 * i + 2, 2 * i + 1)
            q, bit = qu.measure(q, 2 * i + 1, reset=True)
            return q, torch.where(torch.arange(51) > i, differs ^ bit, differs)

        q, differs = bridge.for_loop(50, check, (q, torch.zeros(51, dtype=torch.bool)))
        flips = differs ^ (differs.sum() > 25)
        q = bridge.for_loop(51, lambda i, q: bridge.cond(flips[i], lambda q: qu.x(q, 2 * i), None, (q,)), q)
        return flips, qu.expval(q, "XI" * 50 + "X"), qu.sample(q, 20, range(0, 101, 2))

    compiled = bridge.compile(program, target=Stim())
    for count in (0, 7, 25):
        errors = torch.randperm(51) < count
        flips, coherence, bits = compiled(errors)
        assert flips.equal(errors) and coherence == 1 and set(bits.sum(1).tolist()) == {0, 51}


def test_gradients_come_by_parameter_shift():
    def program(x):
        return qu.expval(qu.ry(qu.ry(qu.alloc(1), x, 0), x, 0), "Z")

    x = f64(0.3).requires_grad_()
    bridge.compile(program, target=Recorder(), gradient="parameter-shift")(x).backward()
    assert x.grad.item() == pytest.approx(-2 * np.sin(0.6), abs=1e-12)
    with pytest.raises(BridgeError, match="parameter-shift"):
        bridge.compile(program, target=Recorder())(x).backward()


class Bare(Device):
    gates = ("x", "h")

    def allocate(self, qubits, seed):
        pass

    def gate(self, name, wires, angles):
        if name == "h":
            raise OSError("the laser is off")

    def measure(self, wire):
        return 0.5


REFUSED = {
    "t cannot be written in the gates h, x": lambda: qu.measure(qu.t(qu.alloc(1), 0), 0)[1],
    "cannot run probs": lambda: qu.probs(qu.alloc(1)),
    "cannot run postselect": lambda: qu.measure(qu.alloc(1), 0, postselect=0)[1],
    "cannot run a batch": lambda: qu.measure(qu.alloc(1, batch=2), 0)[1],
    "cannot run clone": lambda: (qu.measure((q := qu.alloc(1)).clone(), 0)[1], qu.measure(q, 0)[1]),
    "one register at a time": lambda: [qu.measure(q, 0)[1] for q in (qu.alloc(1), qu.alloc(2))],
    "measure returned 0.5": lambda: qu.measure(qu.alloc(1), 0)[1],
    "the laser is off": lambda: qu.measure(qu.h(qu.alloc(1), 0), 0)[1],
}


@pytest.mark.parametrize("message", REFUSED)
def test_faults_are_named(message):
    with pytest.raises(BridgeError, match=message) as caught:
        bridge.compile(REFUSED[message], target=Bare())()
    assert caught.value.where.file == __file__
