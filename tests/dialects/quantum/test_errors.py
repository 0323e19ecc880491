import pytest
import torch

import bridge
from bridge import BridgeError
from dialects import quantum as qu
from tests.dialects.quantum.circuits import every_way
from tests.helpers import blamed_code


def forgets_to_assign():
    q = qu.alloc(2)
    qu.h(q, 0)
    return qu.expval(q, "ZI")


def reuses_after_a_branch():
    q = qu.alloc(1)
    other = bridge.cond(torch.ones(()).sin() > 0, lambda q: qu.x(q, 0), None, (q,))
    return qu.expval(q, "Z") + qu.expval(other, "Z")


def consumes_on_every_trip():
    q = qu.alloc(1)
    return bridge.for_loop(2, lambda i, total: total + qu.expval(qu.x(q, 0), "Z"), torch.zeros((), dtype=torch.float64))


MISTAKES = {
    "wire 2 is out of range": lambda: qu.state(qu.h(qu.alloc(2), 2)),
    "wire -1 is out of range": lambda: qu.state(qu.measure(qu.alloc(2), -1)[0]),
    "wire 1 is used twice": lambda: qu.state(qu.cnot(qu.alloc(2), 1, 1)),
    "wire 0 is used twice": lambda: qu.state(qu.ctrl(qu.x, 0)(qu.alloc(2), 0)),
    "must be one integer": lambda: qu.state(qu.h(qu.alloc(2), 0.5)),
    "has 3 letters for 2 wires": lambda: qu.expval(qu.alloc(2), "ZZZ"),
    "has 1 letters for 2 wires": lambda: qu.state(qu.pauli_rot(qu.alloc(2), 0.1, "X", [0, 1])),
    "not a Pauli word": lambda: qu.expval(qu.alloc(2), "zQ"),
    "not an observable": lambda: qu.expval(qu.alloc(1), [(0.5, "Z")]),
    r"has shape \(3,\)(?s:.*)batch size": lambda: qu.state(qu.rx(qu.alloc(1, batch=2), torch.ones(3), 0)),
    r"alloc\(n, batch=size\)": lambda: qu.state(qu.rx(qu.alloc(1), torch.ones(3), 0)),
    "not unitary": lambda: qu.state(qu.unitary(qu.alloc(1), [[1, 1], [0, 1]], [0])),
    "the matrix for 2 wires": lambda: qu.state(qu.unitary(qu.alloc(2), torch.eye(2), [0, 1])),
    "not normalised": lambda: qu.state(qu.prepare(qu.alloc(1), [1, 1], [0])),
    "zero state": lambda: qu.state(qu.prepare(qu.h(qu.alloc(1), 0), [0, 1], [0])),
    "impossible outcome": lambda: qu.state(qu.measure(qu.h(qu.h(qu.alloc(1), 0), 0), 0, postselect=1)[0]),
    "measure cannot be inside adjoint": lambda: qu.state(qu.adjoint(lambda q: qu.measure(q, 0)[0])(qu.alloc(1))),
    "a tuple is not a register": lambda: qu.state(qu.measure(qu.alloc(1), 0)),
    "at least one qubit": lambda: qu.state(qu.alloc(0)),
    r"38 qubits needs \d+ TiB, but this machine has": lambda: qu.sample(qu.alloc(38), 1),
    r"100 qubits needs 2\^104 bytes": lambda: qu.sample(qu.alloc(100), 1),
    r"used again after quantum.h on line(?s:.*)q.clone\(\)": forgets_to_assign,
    "used again after (quantum.x|a loop or a branch)": reuses_after_a_branch,
    "used again|on every trip": consumes_on_every_trip,
}


@pytest.mark.parametrize("target", [None, "xla", "cpu"])
@pytest.mark.parametrize("complaint", MISTAKES)
def test_mistakes_are_named_with_the_users_line(complaint, target):
    program = MISTAKES[complaint]
    with pytest.raises(BridgeError, match=complaint) as caught:
        (bridge.compile(program, target=target) if target else program)()
    assert caught.value.where.file == __file__
    assert "qu." in blamed_code(caught.value)


def test_a_mistake_inside_torch_cond_keeps_its_message():
    def run(flag):
        return qu.state(torch.cond(flag, lambda q: qu.x(q, 7), lambda q: q.clone(), (qu.alloc(2),)))

    with pytest.raises(BridgeError, match="wire 7 is out of range") as caught:
        bridge.export(run, (torch.tensor(True),))
    assert "qu.x(q, 7)" in blamed_code(caught.value)


def test_bad_wires_at_run_time_raise_and_the_next_call_works():
    def run(a, b):
        q = qu.unitary(qu.crx(qu.cnot(qu.x(qu.alloc(13), a), a, b), 0.0, b, a), torch.eye(4), [a, b])
        return qu.probs(qu.measure(q, b)[0], [a, b])

    for way in every_way(run, torch.tensor(0), torch.tensor(1)):
        for a, b, complaint in [
            (0, 13, "wire 13 is out"),
            (-(2**62), 1, "is out of range"),
            (5, 5, "wire 5 is used twice"),
        ]:
            with pytest.raises(BridgeError, match=complaint):
                way(torch.tensor(a), torch.tensor(b))
        assert way(torch.tensor(12), torch.tensor(3)).tolist() == [0, 0, 0, 1]


def test_a_hundred_qubits_export():
    def ghz():
        q = bridge.for_loop(99, lambda i, q: qu.cnot(q, i, i + 1), qu.h(qu.alloc(100), 0))
        return qu.measure(q, 99)[1], qu.sample(qu.alloc(100), 3)

    assert "!quantum.register<100 : i64, complex<f64>>" in bridge.export(ghz).mlir("optimized")


def test_a_register_stays_private():
    with pytest.raises(BridgeError, match="contents are private"):
        bridge.export(lambda: qu.alloc(2).sum())
