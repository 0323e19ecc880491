import json
import math
from pathlib import Path

import pytest
import torch

from dialects import quantum as qu
from dialects.quantum.ir.gates import GATES
from tests.dialects.quantum.circuits import angles, assert_all_agree, assert_close, random_unitary, spread

PENNYLANE = json.loads((Path(__file__).parent / "pennylane.json").read_text())


def complex_tensor(pairs):
    return torch.view_as_complex(torch.tensor(pairs, dtype=torch.float64))


def test_every_gate_has_pennylanes_matrix():
    def matrices():
        found = []
        for gate in PENNYLANE["gates"]:
            wires = range(len(gate["wires"]))
            basis = qu.prepare(qu.alloc(len(wires), batch=2 ** len(wires)), torch.eye(2 ** len(wires)), wires)
            found.append(qu.state(getattr(qu, gate["name"])(basis, *gate["angles"], *wires)).T)
        return found

    assert [gate["name"] for gate in PENNYLANE["gates"]] == list(GATES)
    assert_close(assert_all_agree(matrices), [complex_tensor(gate["matrix"]) for gate in PENNYLANE["gates"]])


@pytest.mark.parametrize("circuit", PENNYLANE["circuits"])
def test_circuits_with_modifiers_give_pennylanes_state(circuit):
    def run():
        q = qu.alloc(4)
        for step in circuit["steps"]:
            gate = getattr(qu, step["name"])
            gate = qu.adjoint(gate) if step["adjoint"] else gate
            q = (qu.ctrl(gate, step["controls"]) if step["controls"] else gate)(q, *step["angles"], *step["wires"])
        return qu.state(q)

    assert_close(assert_all_agree(run), complex_tensor(circuit["state"]))


def test_layers_give_pennylanes_state():
    weights = torch.arange(36.0, dtype=torch.float64).sin().view(3, 4, 3)
    strong, basic = qu.nn.StronglyEntanglingLayers(4, 3), qu.nn.BasicEntanglingLayers(4, 3)
    strong.weight.data, basic.weight.data = weights, weights[:, :, 1]
    layers = torch.nn.Sequential(qu.nn.AngleEmbedding(4), strong, basic)
    with torch.no_grad():
        found = assert_all_agree(
            lambda x: qu.state(qu.pauli_rot(layers(x), 0.7, "YXIZ", [2, 0, 1, 3])), weights[0, :, 0]
        )
    assert_close(found, complex_tensor(PENNYLANE["layers"]))


def test_every_pauli_word_of_three_letters_under_a_control():
    def run(theta):
        q = spread(qu.alloc(4), theta, 4)
        for number in range(64):
            word = "".join("IXYZ"[number >> shift & 3] for shift in (0, 2, 4))
            q = qu.ctrl(qu.pauli_rot, 1)(q, 0.1 * number, word, [3, 0, 2])
        return qu.state(q)

    assert_all_agree(run, angles())


def test_wire_zero_is_the_most_significant_bit():
    found = assert_all_agree(lambda: qu.probs(qu.x(qu.alloc(3), 0), [2, 0, 1]))
    assert found.tolist() == [0, 0, 1, 0, 0, 0, 0, 0]


def test_a_matrix_acts_on_its_wires_in_order():
    matrix = random_unitary(4)

    def run(theta):
        q = spread(qu.alloc(3), theta, 3)
        return qu.state(q), qu.state(qu.unitary(q, matrix, [2, 0]))

    before, after = assert_all_agree(run, angles())
    assert_close(after, torch.einsum("cazx,xbz->abc", matrix.view(2, 2, 2, 2), before.view(2, 2, 2)).flatten())


def test_wires_known_only_at_run_time():
    def run(theta, wires):
        a, b, c = wires.unbind()
        q = qu.toffoli(qu.rzz(spread(qu.alloc(4), theta, 4), theta[0], a, b), c, 3, a)
        q = qu.ctrl(qu.unitary, c)(qu.ctrl(qu.swap, [a])(q, b, 3), random_matrix, [b, a])
        q, _ = qu.measure(q, b, postselect=1, reset=True)
        q = qu.prepare(q, [0.6, 0.8j], [b])
        return qu.state(q), qu.probs(q, [c, a]), qu.expval_z(q, wires)

    random_matrix = random_unitary(4)
    assert_all_agree(run, angles(), torch.tensor([2, 0, 1]), gradients=True, tolerance=1e-11)


def test_many_controls():
    def run(theta):
        q = spread(qu.alloc(7), theta, 7)
        for count in (3, 4, 5, 6):
            q = qu.ctrl(qu.x, range(count))(qu.ctrl(qu.ry, range(7 - count, 7))(q, theta[count - 1], 0), 6)
        return qu.state(q)

    assert_all_agree(run, angles(), gradients=True, tolerance=1e-11)


def test_clones_and_several_registers():
    def run(theta):
        q, other = qu.ry(qu.alloc(2), theta[0], 0), qu.alloc(1, dtype=torch.complex128)
        copy = qu.rx(q.clone(), theta[1], 0)
        other = qu.ry(other, qu.expval(copy, "ZI"), 0)
        return qu.expval(qu.ry(q, theta[2], 0), "ZI"), qu.expval(other, "Z")

    theta = angles()
    (first, second), _ = assert_all_agree(run, theta, gradients=True)
    assert_close(first, (theta[0] + theta[2]).cos())
    assert_close(second, (theta[0].cos() * theta[1].cos()).cos())


def test_variance():
    found = assert_all_agree(
        lambda x: qu.var(qu.ry(qu.alloc(1), x, 0), [("Z", 2.0), ("I", 5.0)]), torch.tensor(0.4).double()
    )
    assert found.item() == pytest.approx(4 * math.sin(torch.tensor(0.4).item()) ** 2, abs=1e-12)


def test_a_batch_is_its_members_one_by_one():
    matrices = torch.stack([random_unitary(2, seed) for seed in range(3)])

    def run(theta, matrix, batch=None):
        q = qu.unitary(qu.cnot(spread(qu.alloc(3, batch=batch), theta, 3), 0, 2), matrix, [1])
        q, _ = qu.measure(qu.rx(q, 0.5, 1), 2, postselect=0)
        return qu.state(q), qu.probs(q), qu.var(q, [("XZI", theta[..., 0]), ("IYY", 0.5)]), qu.expval_z(q)

    theta = angles(6, 3)
    batched, _ = assert_all_agree(lambda t, m: run(t, m, 3), theta, matrices, gradients=True, tolerance=1e-11)
    singles = [run(*member) for member in zip(theta, matrices, strict=True)]
    assert_close(batched, tuple(map(torch.stack, zip(*singles, strict=True))))
