"""OpenQASM and Stim as input. `peers/` compares the importers with Qiskit itself."""

import math

import numpy as np
import pytest
import stim
import torch

import bridge
from bridge import BridgeError
from bridge.cli.main import main
from dialects import quantum as qu
from tests.dialects.quantum.circuits import angles, assert_close, with_gradients
from tests.dialects.quantum.test_gate_records import every_gate

HEAD_2, HEAD_3 = 'OPENQASM 2.0;\ninclude "qelib1.inc";\n', 'OPENQASM 3.0;\ninclude "stdgates.inc";\n'
TELEPORT = f"""{HEAD_2}qreg q[3];
creg a[1]; creg b[1]; creg out[1];
gate pair x, y {{ h x; cx x, y; }}
x q[0];
pair q[1], q[2];
cx q[0], q[1]; h q[0];
measure q[0] -> a[0]; measure q[1] -> b[0];
if (b == 1) x q[2];
if (a == 1) z q[2];
measure q[2] -> out[0];
"""


def run(circuit, **inputs):
    return circuit(qu.alloc(circuit.qubits), **inputs)


def state(text, **inputs):
    return qu.state(run(qu.from_qasm(text), **inputs)[0])


def spelled(bits):
    return {name: "".join(str(int(bit)) for bit in values) for name, values in bits.items()}


def test_teleportation_in_eager_and_compiled():
    circuit = qu.from_qasm(TELEPORT)
    shots = qu.shots(lambda: run(circuit)[1], 64)
    for bits in (shots(), bridge.compile(shots)()):
        assert bits["out"].all()
        assert len(torch.cat([bits["a"], bits["b"]], 1).unique(dim=0)) == 4


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("qubit[3] q; bit[3] c; x q[0]; c = measure q;", "100"),
        ("qubit a; qubit[3] q; bit[3] c; x a; cx a, q; x q[-1]; measure q -> c;", "110"),
        ("qubit[4] q; bit[4] c; for int i in [3:-2:0] x q[i]; c = measure q;", "0101"),
        ("qubit[4] q; bit[4] c; let r = q[{3, 0}] ++ q[1:2]; x r[0:1]; c = measure q;", "1001"),
        ("qubit[3] q; bit[3] c; x q[1]; negctrl @ ctrl @ x q[0], q[1], q[2]; c = measure q;", "011"),
        ("qubit q; bit c; pow(0.5) @ x q; inv @ pow(3) @ sx q; c = measure q;", "1"),
        ("qubit[2] q; bit[2] c; h q[0]; ctrl @ gphase(pi) q[0]; h q[0]; c = measure q;", "10"),
        ('qubit q; bit[4] c = "0011"; c <<= 1; c[0] = !c[3];', "1110"),
        ("qubit q; bit[4] c; uint[4] n = 14; n += n / 4; c = bit[4](n);", "1000"),
        ("qubit[2] q; bit[2] c; x q[1]; c = measure q; if (int[2](c) == 2) x q; c = measure q;", "10"),
        ("qubit q; bit c; int n = 0; while (n < 3) { x q; c = measure q; n += int(c) + 1; }", "0"),
        ("qubit q; bit c; while (!c) { h q; c = measure q; }", "1"),
        ("qubit[2] q; bit c; x q[0]; c = measure q[0]; for int i in [0:int(c)] x q[i]; c = measure q[1];", "1"),
        ("qubit q; bit c; x q; c = measure q; switch (int(c)) { case 0 { } default { x q; } } c = measure q;", "0"),
        (
            "def f(qubit a, int n) -> bit { if (n == 0) return 0; x a; return measure a; } qubit q; bit c = f(q, 1);",
            "1",
        ),
        ("qubit q; bit c; for int i in [0:9] { if (i == 1) continue; if (i == 4) break; x q; } c = measure q;", "1"),
        ("qubit q; bit c; angle[3] t = pi / 2; t <<= 1; rx(t) q; c = measure q;", "1"),
        ("bit c; x $1; c = measure $1;", "1"),
    ],
)
def test_the_language_has_the_specifications_meaning(text, expected):
    circuit = qu.from_qasm(HEAD_3 + text)
    assert spelled(run(circuit)[1]) == {"c": expected}
    if "while" in text or "int(c)" in text:
        assert spelled(bridge.compile(lambda: run(circuit)[1])()) == {"c": expected}


def test_version_2_has_its_own_names_powers_and_division():
    found = state(f"{HEAD_2}qreg input[1]; gate g(angle) in {{ ry(-2^2 * angle + 1/2 + ln(1)) in; }} g(0.1) input;")
    assert_close(found.real, torch.tensor([math.cos(0.05), math.sin(0.05)], dtype=torch.float64))


def test_inputs_train_in_a_batch():
    circuit = qu.from_qasm(f"{HEAD_3}input float θ; input int w; qubit[2] q; ry(2 * θ) q[w];")

    def program(theta):
        return qu.expval(circuit(qu.alloc(2, batch=3), θ=theta, w=1)[0], "IZ")

    theta = angles(3)
    assert_close(with_gradients(bridge.compile(program), theta), with_gradients(lambda x: (2 * x).cos(), theta))
    with pytest.raises(BridgeError, match="takes θ, w, but got none"):
        run(circuit)
    with pytest.raises(BridgeError, match="out of range"):
        run(circuit, θ=0.1, w=2)


def test_our_own_stages_read_back():
    theta = angles()
    exported = bridge.export(lambda theta: qu.measure(qu.swap(every_gate(theta), 0, 4), 0)[1], (theta,))
    expected = qu.state(qu.swap(every_gate(theta), 0, 4))
    unmeasured = lambda text: text.rpartition(";")[0].rpartition(";")[0] + ";"  # noqa: E731
    assert_close(state(unmeasured(exported.mlir("qasm")), **{f"theta_{k}": x for k, x in enumerate(theta)}), expected)
    overlap = torch.vdot(state(unmeasured(exported.bind(theta).mlir("qasm2"))), expected)
    assert overlap.abs().item() == pytest.approx(1, abs=1e-12)


@pytest.mark.parametrize("stage", ["qasm", "qasm2"])
def test_feedback_and_loops_read_back(stage):
    def program():
        q, a = qu.measure(qu.h(qu.alloc(4), 0), 0)
        q, b = qu.measure(qu.h(q, 1), 1)
        q = bridge.cond(a ^ b, lambda q: qu.x(q, 2), lambda q: qu.x(q, 3), (q,))
        return qu.probs(bridge.for_loop(2, lambda i, q: qu.cnot(q, i, 2), q))

    circuit = qu.from_qasm(bridge.export(program).mlir(stage))
    for bits in qu.shots(lambda: run(circuit)[1]["readout"], 12)():
        assert bits[2:].tolist() == [False, bool(bits[0] == bits[1])]


def test_what_version_2_cannot_say_is_refused_by_name():
    with pytest.raises(BridgeError, match=r"OpenQASM 2 cannot express an input(.|\n)*bind"):
        bridge.export(lambda x: qu.probs(qu.rx(qu.alloc(1), x, 0)), (torch.tensor(0.1),)).mlir("qasm2")
    circuit = qu.from_qasm(f"{HEAD_3}qubit q; bit c; while (!c) {{ h q; c = measure q; }}")
    with pytest.raises(BridgeError, match="OpenQASM 2 cannot express"):
        bridge.export(lambda: run(circuit)[1]).mlir("qasm2")


@pytest.mark.parametrize("end", ["\r\n", "\r"])
def test_line_ends_a_byte_order_mark_and_comments_change_nothing(end):
    text = f"{HEAD_2}qreg q[2];\nh q[0];\ncx q[0], q[1];\n"
    noisy = "\ufeff// é ^ {\n" + text.replace(";\n", '; /* x q;\n // */ // "\n')
    assert_close(state(noisy.replace("\n", end)), state(text), 0)
    circuit = qu.from_stim("\ufeff# {\nX 0 # M 0\nM 0\n".replace("\n", end))
    assert spelled(run(circuit)[1])["measurements"] == "1"


BOMB = "gate g0 a { x a; } " + " ".join(f"gate g{k + 1} a {{ g{k} a; g{k} a; }}" for k in range(30))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("h q[0] h q[1];", "not valid OpenQASM"),
        ("h q[0]; @", "not valid OpenQASM"),
        ("measure q -> missing;", "missing is not declared"),
        ("foo q[0];", "foo is not defined"),
        ("h q[2];", "index 2 is out of range"),
        ("cx q[0], q[0];", "one qubit twice"),
        ("rx q[0];", "takes 1 parameters"),
        ("rx(1.0 / 0) q[0];", "no real number"),
        ("rx(arccos(3 / 5)) q[0];", "3 / 5 is 0 in OpenQASM 3"),
        ("qubit[3] r; cx q, r;", "different sizes"),
        ("qubit q;", "declared twice"),
        ("bit[3] c = measure q;", "2 bits are given for 3"),
        ('include "mine.inc";', "include of mine.inc"),
        ("extern f(int) -> int;", "extern is not supported"),
        ("duration d = 10ns;", "DurationLiteral"),
        ("while (true) { bit c = measure q[0]; if (c) break; }", "break under a condition"),
        ("def f() { f(); } f();", "nests more than"),
        (f"rx({'(' * 50}1{')' * 50}) q[0];", "nests more than"),
        (f"{BOMB} g30 q[0];", "expands to more than"),
        ("for int i in [0:99999] for int j in [0:99] x q[0];", "expands to more than"),
        ("pow(1e12) @ h q[0];", "expands to more than"),
        ("qubit[1000000000] r;", "cannot have"),
    ],
)
def test_a_mistake_or_a_limit_is_named_with_its_line(text, message):
    with pytest.raises(BridgeError, match=message) as caught:
        qu.from_qasm(f"{HEAD_3}/* two\nlines */ qubit[2] q;\n{text}", file="my.qasm")
    assert caught.value.where == ("my.qasm", 5)


def test_a_circuit_is_guarded_whole():
    def program():
        return qu.probs(run(circuit)[0])

    compiled = bridge.compile(program)
    for flips in (1, 2):
        circuit = qu.from_qasm(f"{HEAD_2}qreg q[1];" + "x q;" * flips)
        assert compiled()[flips % 2] == 1


def test_a_text_past_the_size_limit_is_refused():
    with pytest.raises(BridgeError, match="more than 8,000,000 characters"):
        qu.from_qasm("h q;" * 2_000_001)


def test_every_unitary_of_stim_has_stims_matrix():
    for name, gate in stim.gate_data().items():
        if gate.is_unitary:
            targets = "X0*Y1" if gate.takes_pauli_targets else "1 0"
            circuit = stim.Circuit(f"H 0\nS 0\nCX 0 1\nH_YZ 0\n{name} {targets}")
            expected = torch.from_numpy(circuit.to_tableau().to_state_vector(endian="big")).to(torch.complex128)
            overlap = torch.vdot(qu.state(run(qu.from_stim(circuit))[0]), expected).abs()
            assert overlap.item() == pytest.approx(1, abs=1e-6), name  # Stim's states have single precision.


CERTAIN = """
RX 0
RY 1
Z_ERROR(1) 0
MX 0
MY !1
MRY 1
MPP X0*Y1 !X0
MPAD 1 0
CX rec[-2] 2
M(1) 2
DETECTOR rec[-1] rec[-8]
REPEAT 3 {
    Y_ERROR(1) 3
    E(1) X4 Z0
    MZZ 3 5
    XCZ 5 rec[-1]
    DETECTOR rec[-1] rec[-2]
}
PAULI_CHANNEL_1(1, 0, 0) 4
MR 4 5
OBSERVABLE_INCLUDE(1) rec[-1] rec[-2]
"""


def test_stims_measurements_noise_feedback_and_detectors():
    reference, circuit = stim.Circuit(CERTAIN), qu.from_stim(CERTAIN)
    events, flips = reference.compile_detector_sampler().sample(1, separate_observables=True)
    expected = {"measurements": reference.compile_sampler().sample(1), "detectors": events, "observables": flips}
    for bits in (run(circuit)[1], *(bridge.compile(lambda: run(circuit)[1], target=x)() for x in ("cpu", "stim"))):
        assert all(np.array_equal(bits[name], expected[name][0]) for name in expected)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("FOO 0", "FOO"),
        ("CX 0", "even number"),
        ("HERALDED_ERASE(0.1) 0", "HERALDED_ERASE is not supported"),
        ("DETECTOR rec[-2]", "past the first measurement"),
    ],
)
def test_a_mistake_in_stim_is_named_with_its_line(text, message):
    with pytest.raises(BridgeError, match=message) as caught:
        qu.from_stim(f"# A comment\nM 0\n{text}\nH 0\n")
    assert caught.value.where.line == 3


def test_a_stim_circuit_that_expands_too_far_is_refused():
    with pytest.raises(BridgeError, match="expands to more than"):
        qu.from_stim("REPEAT 100000 {\nREPEAT 100000 {\nM 0\n}\n}")


def test_the_command_line_runs_exports_and_draws_both_kinds_of_file(tmp_path, capsys):
    def printed(*arguments, status=0):
        assert main(list(map(str, arguments))) == status
        return "".join(capsys.readouterr())

    (teleport := tmp_path / "teleport.QASM").write_text(TELEPORT, encoding="utf-16")
    (turn := tmp_path / "turn.qasm").write_text(f"{HEAD_3}input float t; qubit q; ry(t) q;")
    (wide := tmp_path / "wide.stim").write_text("X 99\nCX 99 0\nM 0 1")
    assert "['out']['counts']: i64[2] [ 0, 50]" in printed("run", teleport, "--shots", 50)
    assert f"{math.cos(0.15) ** 2:.13f}"[:-1] in printed("run", turn, "--input", 0.3)
    assert "if (m0 == 1) z q[2];" in printed("export", teleport, "--stage", "qasm2")
    assert "M→m0" in printed("draw", wide)
    assert "[ True, False]" in printed("run", wide, "--target", "stim")
    turn.write_text(f"{HEAD_3}qubit q;\nry(t) q;")
    assert f"t is not declared\n  at {turn}:4: ry(t) q;" in printed("run", turn, status=1)
