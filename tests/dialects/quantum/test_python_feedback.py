"""Python's own control flow around circuits."""

import pytest
import torch

import bridge
from dialects import quantum as qu
from tests.dialects.quantum.circuits import angles, assert_all_agree
from tests.helpers import filecheck

EDGES = [(0, 1), (1, 2), (2, 0)]


def correct(angle):
    q, m = qu.measure(qu.cnot(qu.ry(qu.alloc(2), angle, 0), 0, 1), 0)
    if m:
        q = qu.x(q, 1)
    return qu.expval(q, "IZ")


def test_feedback_is_a_branch_in_every_format():
    angle = torch.tensor(1.5, dtype=torch.float64)
    compiled = bridge.compile(correct)
    assert [compiled(angle).item() for _ in range(8)] == pytest.approx([1] * 8, rel=1e-14)
    filecheck(compiled.mlir(), "CHECK: quantum.measure\nCHECK: scf.if\nCHECK: quantum.x")
    filecheck(compiled.mlir("qasm"), "CHECK: measure\nCHECK: if (\nCHECK-NEXT: x q[1];")
    filecheck(compiled.mlir("catalyst"), "CHECK: quantum.measure\nCHECK: scf.if\nCHECK: PauliX")


def until_success(limit):
    q = qu.alloc(2)
    for attempt in range(limit):
        q, success = qu.measure(qu.cnot(qu.h(q, 0), 0, 1), 0, reset=True)
        if success:
            return qu.expval(q, "IZ"), attempt
    return qu.expval(q, "IZ"), -1


def test_a_loop_returns_early_with_its_register():
    compiled = bridge.compile(until_success)
    found = [compiled(torch.tensor(3)) for _ in range(100)]
    assert {(round(z.item(), 12), attempt) for z, attempt in found} == {(-1, 0), (-1, 1), (-1, 2), (1, -1)}


def layer(q, theta, count):
    for i in range(count):
        q = qu.crx(qu.ry(q, theta[i] * 2**-i, i), theta[i + 3], *EDGES[i])
    return q


def test_edges_adjoint_and_ctrl_over_a_run_time_count():
    def circuit(theta, count):
        q = qu.ctrl(qu.adjoint(layer), 3)(layer(qu.h(qu.alloc(4), 3), theta.flip(0), count), theta, count)
        return qu.state(q)

    for count in (1, 3):
        assert_all_agree(circuit, angles(), torch.tensor(count), gradients=True)


def test_a_register_that_one_path_consumes_is_reported():
    def circuit(flag):
        q = qu.alloc(1)
        if flag:
            qu.x(q, 0)
        return qu.probs(q)

    with pytest.raises(bridge.BridgeError, match="used again"):
        bridge.compile(circuit)(torch.tensor(True))
