import json

import numpy as np
import pytest
import torch

import bridge
from bridge import BridgeError
from bridge.cli.main import main
from dialects import quantum as qu
from tests.dialects.quantum.interop.circuits import ANGLES, CASES, f64, h2_energy, random_circuit
from tests.dialects.quantum.interop.qasm_reader import Run
from tests.dialects.quantum.interop.tools import needs, run_script
from tests.helpers import blamed_code

INPUTS = {
    "teleport": {"theta": 0.9},
    "ladder": {"theta": 1.1},
    "repeated": {"angles_0": 0.5, "angles_1": 0.2},
    "until_success": {"theta": 1.3},
    "parity_feedback": {"theta": 1.6},
}
KEPT = {
    "teleport": ["input float[64] theta;", "= measure q[0];\nreset q[0];", "if (m"],
    "ladder": ["for int i in [0:2]", "q[i], q[(i + 1)]"],
    "repeated": ["for int i in [0:2]"],
    "until_success": ["while (!m"],
    "parity_feedback": ["} else {"],
}


def assert_close(got, want):
    np.testing.assert_allclose(got, want, rtol=0, atol=1e-12)


@pytest.mark.parametrize("name", CASES)
def test_programs_keep_their_structure_and_their_meaning(name):
    program, *args = CASES[name]
    exported, want = bridge.export(program, args), program(*args)
    bound = exported.bind(*args).mlir("qasm")
    assert "input" not in bound
    for seed in range(6):
        assert_close(Run(bound, seed).probs, want)
    if name in INPUTS:
        text = exported.mlir("qasm")
        assert all(part in text for part in KEPT[name]), text
        for seed in range(6):
            assert_close(Run(text, seed, **INPUTS[name]).probs, want)


@pytest.mark.parametrize("seed", range(2))
def test_gates_are_exact_with_their_global_phase(seed):
    text = bridge.export(random_circuit(seed), (ANGLES,)).mlir("qasm")
    got = Run(text, **{f"angles_{k}": float(angle) for k, angle in enumerate(ANGLES)})
    assert_close(got.state.ravel(), random_circuit(seed, qu.state)(ANGLES))


def test_classical_values_flow_through_branches_and_loops():
    def program(x, weights, count):
        def swap(i, carry):
            q, a, b = carry
            return qu.rx(qu.ry(q, a, 1), i / (count + 1).double(), 1), b, a + b

        a, b = (weights @ x.sin()).unbind()
        q, bit = qu.measure(qu.x(qu.alloc(2), 0), 0)
        q, a = bridge.cond(bit & (a > b), lambda q, a: (qu.h(q, 1), a * 2), None, (q, a))
        q, a, b = bridge.for_loop(count, swap, (q, a, b + x.sum()))
        return qu.probs(qu.ry(q, torch.where(bit, a, b) + bit, 0))

    args = f64([0.3, 0.9]), f64([[1, 2], [-3, 0.5]]), torch.tensor(3)
    inputs = {"x_0": 0.3, "x_1": 0.9, "count": 3}
    inputs |= {f"weights_{i}_{j}": args[1][i, j].item() for i in (0, 1) for j in (0, 1)}
    assert_close(Run(bridge.export(program, args).mlir("qasm"), **inputs).probs, program(*args))


def test_an_observable_is_measured_in_its_basis_and_names_stay_names():
    def program(x, q):
        return qu.expval(qu.rx(qu.cnot(qu.ry(qu.alloc(2), x, 0), 0, 1), q["a;\nb"], 1), "XY")

    args = f64(0.4), {"a;\nb": f64(1.2)}
    run = Run(bridge.export(program, args).mlir("qasm"), x_=0.4, q_a_nb=1.2)
    assert_close(run.probs @ [1, -1, -1, 1], program(*args))


def test_the_command_line_binds_values(capsys):
    command = ["export", "tests.dialects.quantum.interop.circuits:teleport", "--stage", "qasm", "--bind", "--input"]
    assert main([*command, "0.5"]) == 0
    assert "ry(0.5) q[0];" in capsys.readouterr().out
    assert main([*command, "f32[]"]) == 1


REFUSED = {
    "state": lambda x: qu.state(qu.alloc(1)),
    "unitary": lambda x: qu.probs(qu.unitary(qu.alloc(1), x * torch.eye(2), 0)),
    "postselect": lambda x: qu.measure(qu.alloc(1), 0, postselect=0)[1],
    "a batch": lambda x: qu.probs(qu.alloc(1, batch=2)),
    "a second register": lambda x: (qu.probs(qu.alloc(1)), qu.probs(qu.alloc(2))),
    "stablehlo.tanh": lambda x: qu.probs(qu.rx(qu.alloc(1), x.tanh(), 0)),
    "random numbers": lambda x: qu.probs(qu.rx(qu.alloc(1), torch.rand(()), 0)),
    "a computation on the result of expval": lambda x: qu.expval(qu.alloc(1), "Z") * x,
    "h after a readout": lambda x: (qu.probs(q := qu.alloc(1)), qu.probs(qu.h(q, 0))),
    "expval that reads wire": h2_energy,
}


@pytest.mark.parametrize("what", REFUSED)
def test_what_qasm_cannot_say_is_refused_by_name(what):
    with pytest.raises(BridgeError, match=f"OpenQASM 3 cannot express {what}") as caught:
        bridge.export(REFUSED[what], (f64(0.1),)).mlir("qasm")
    assert "qu." in blamed_code(caught.value)


def test_a_kept_loop_is_checked_for_every_trip():
    exported = bridge.export(
        lambda x: qu.probs(bridge.for_loop(3, lambda i, q: qu.rx(q, x, i), qu.alloc(2))), (f64(1),)
    )
    with pytest.raises(BridgeError, match="wire 2 is out of range"):
        exported.mlir("qasm")


ON_AER = CASES | {f"random{seed}": (random_circuit(seed), ANGLES) for seed in range(3)}
# Qiskit takes no loop counter as a wire, so `ladder` needs its values.
AER_RUNS = [*((name, True) for name in ON_AER), *((name, False) for name in INPUTS if name != "ladder")]


@needs("QISKIT_PYTHON")
@pytest.mark.parametrize(("name", "is_bound"), AER_RUNS)
def test_aer_gives_our_distribution(name, is_bound, tmp_path):
    (program, *args), shots = ON_AER[name], 20_000
    exported = bridge.export(program, args)
    (exported.bind(*args) if is_bound else exported).write_mlir(tmp_path / "p.qasm", "qasm")
    inputs = [] if is_bound else [f"{key}={value}" for key, value in INPUTS[name].items()]
    done = run_script("QISKIT_PYTHON", "run_qiskit.py", "p.qasm", shots, *inputs, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    want = program(*args).numpy().clip(0, 1)
    got = np.zeros_like(want)
    for bits, count in json.loads(done.stdout).items():
        got[int(bits, 2)] = count / shots
    # Five standard deviations of sampling noise, which is nothing for an impossible outcome.
    assert (abs(got - want) <= 5 * np.sqrt(want * (1 - want) / shots) + 1e-9).all(), (got, want)
