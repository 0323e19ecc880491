import math

import pytest
import torch

import bridge
from dialects import quantum as qu
from tests.dialects.quantum.circuits import angles, assert_all_agree, spread
from tests.helpers import filecheck


def optimized(circuit, *inputs):
    assert_all_agree(circuit, *inputs)
    return bridge.export(circuit, inputs).mlir("optimized")


def test_inverses_cancel_across_other_wires_and_inside_one_another():
    def circuit(x):
        q = qu.cz(qu.h(qu.ry(qu.alloc(3), x, 0), 0), 0, 1)
        q = qu.adjoint(qu.rot)(qu.t(qu.rot(q, x, x, x, 1), 2), x, x, x, 1)
        return qu.state(qu.h(qu.cz(q, 1, 0), 0))

    checks = """
        CHECK:      quantum.alloc
        CHECK-NEXT: quantum.ry
        CHECK-NEXT: quantum.t
        CHECK-NEXT: quantum.state
    """
    filecheck(optimized(circuit, torch.tensor(0.3).double()), checks)


def test_rotations_merge_with_their_directions():
    def circuit(a, b):
        return qu.expval(qu.adjoint(qu.ry)(qu.ry(qu.alloc(1), a, 0), b, 0), "X")

    a, b = torch.tensor([0.9, 0.4], dtype=torch.float64)
    checks = """
        CHECK:      %[[B:.*]] = stablehlo.negate %b
        CHECK-NEXT: %[[SUM:.*]] = stablehlo.add %a, %[[B]]
        CHECK-NEXT: "quantum.ry"(%{{.*}}, %[[SUM]]) {wires = [0]}
        CHECK-NEXT: quantum.expval
    """
    filecheck(optimized(circuit, a, b), checks)
    assert bridge.compile(circuit)(a, b).item() == pytest.approx(math.sin(0.5), abs=1e-12)


def test_what_must_not_cancel_or_merge():
    def circuit(theta):
        q = qu.cnot(qu.cnot(spread(qu.alloc(3), theta, 3), 0, 1), 1, 0)
        q = qu.h(qu.cnot(qu.h(qu.s(qu.s(q, 2), 2), 0), 0, 2), 0)
        q = qu.x(q, 1)
        seen = qu.expval(q, "IZI")
        q = qu.ctrl(qu.rx, 0)(qu.rx(qu.x(q, 1), theta[0], 2), theta[1], 2)
        return seen, qu.state(q)

    drawing = qu.draw(bridge.export(circuit, (angles(),)))
    assert drawing.after == drawing.before
    assert_all_agree(circuit, angles())


@pytest.mark.parametrize("target", ["cpu", "xla"])
def test_nothing_cancels_across_a_wire_known_only_at_run_time(target):
    compiled = bridge.compile(lambda w: qu.expval(qu.h(qu.z(qu.h(qu.alloc(2), 0), w), 0), "ZI"), target=target)
    assert [compiled(torch.tensor(w)).item() for w in (0, 1)] == pytest.approx([-1, 1], abs=1e-12)


def test_general_rotations_do_not_add():
    found = assert_all_agree(lambda: qu.expval(qu.rot(qu.rot(qu.alloc(1), 0.3, 0.8, 1.1, 0), 0.7, 0.5, 0.2, 0), "Z"))
    assert found.item() == pytest.approx(0.68956, abs=1e-5)  # The reference has five digits.


def test_a_full_turn_under_a_control_keeps_its_sign():
    def full_turn(q):
        return qu.rx(qu.rx(q, math.pi, 1), math.pi, 1)

    found = assert_all_agree(lambda: qu.expval(qu.ctrl(full_turn, 0)(qu.h(qu.alloc(2), 0)), "XI"))
    assert found.item() == pytest.approx(-1, abs=1e-12)


def test_a_run_of_gates_is_one_call_with_the_state_in_place():
    exported = bridge.export(
        lambda theta: qu.expval(qu.cnot(spread(qu.alloc(5), theta, 5), 0, 1), "ZZIII"), (angles(),)
    )
    checks = """
        CHECK:     custom_call @quantum_allocate
        CHECK:     custom_call @quantum_apply{{.*}}output_operand_aliases
        CHECK-NOT: custom_call @quantum_apply
        CHECK:     custom_call @quantum_paulis{{.*}}output_operand_aliases
        CHECK-NOT: custom_call
    """
    filecheck(exported.mlir("runtime"), checks)
    filecheck(
        exported.mlir("kernels"), "CHECK: func.func @handle_run\nCHECK: arith.mulf {{.*}} : vector<{{[0-9]+}}xf64>"
    )
    assert "custom_call" not in exported.mlir("stablehlo")


def test_the_ir_runs_after_an_edit_by_hand():
    text = str(bridge.export(lambda: qu.probs(qu.x(qu.alloc(2), 0))))
    assert bridge.parse(text).mlir() == text
    assert bridge.parse(text.replace("wires = [0]", "wires = [1]")).compile()().tolist() == [0, 1, 0, 0]
    for edit, complaint in [
        (("wires = [0]", "wires = [2]"), "wire 2 is out of range"),
        (("<2 : i64", "<3 : i64"), "has type"),
    ]:
        with pytest.raises(bridge.BridgeError, match=complaint):
            bridge.parse(text.replace(*edit))
