"""The StableHLO lowering's blocks of gates, against eager PyTorch."""

import random

import pytest
import torch

import bridge
from dialects import quantum as qu
from dialects.quantum.ir.matrices import X
from dialects.quantum.simulators.statevector.stablehlo import blocks
from dialects.quantum.simulators.statevector.stablehlo.fusion import blocks_of
from dialects.quantum.simulators.steps import Step
from tests.dialects.quantum.circuits import angles, assert_close, random_unitary, spread, with_gradients
from tests.helpers import only_in_interop


def tangled(qubits, batch=None):
    """Known wires among some that meet them at run time, a given matrix, and a step too wide for a block."""

    def circuit(theta, wires, matrix):
        q = spread(qu.alloc(qubits, batch=batch), theta, qubits)
        for wire in range(qubits - 1):
            q = qu.rx(qu.crx(q, theta[..., wire % 6], wire, wire + 1), theta[..., 0], wire)
        q = qu.ry(qu.cry(qu.rx(q, theta[..., 1], wires[0]), theta[..., 2], wires[1], wires[0]), theta[..., 3], 2)
        q = qu.ctrl(qu.ry, [6, 0, 3, 4, 1])(qu.unitary(q, matrix, [5]), theta[..., 4], 2)
        return qu.state(qu.rzz(spread(q, theta, qubits), theta[..., 5], 0, qubits - 1))

    return circuit


@pytest.mark.parametrize(
    ("qubits", "batch", "angle_batch"), [(10, 3, (3,)), pytest.param(10, 64, (), marks=only_in_interop)]
)
def test_blocks_and_their_gradients_equal_eager(monkeypatch, qubits, batch, angle_batch):
    monkeypatch.setattr(blocks, "_MAX_ENTRIES", 1 << 8 if angle_batch else 1 << 12)  # Several batches of blocks.
    monkeypatch.setattr(blocks, "_STEPS_PER_PASS", 1)
    circuit = tangled(qubits, batch)
    compiled = bridge.compile(circuit, target="xla")
    for wires in ([2, 7], [8, 2]):
        inputs = angles(6, *angle_batch), torch.tensor(wires), random_unitary(2)
        assert_close(with_gradients(compiled, *inputs), with_gradients(circuit, *inputs))
    assert "dot_general" in compiled.mlir("stablehlo") and "dot_general" in compiled.backward.mlir("stablehlo")


def test_the_ir_does_not_grow_with_the_gates():
    def lines(layers):
        def circuit(theta):
            q = qu.alloc(20)
            for wire in list(range(19)) * layers:
                q = qu.cnot(qu.ry(q, theta[wire % 6], wire), wire, wire + 1)
            return qu.expval_z(q)

        return bridge.export(circuit, (angles(),)).mlir("stablehlo").count("\n")

    assert lines(3) < 1.05 * lines(1)  # A few constants happen to be shared, or not.


def test_blocks_keep_each_wires_order_and_fuse_a_layer_into_few():
    rng = random.Random(0)
    steps = [Step(w[0], tuple(w[1:]), X) for w in (rng.sample(range(9), rng.choice([1, 1, 2, 6])) for _ in range(500))]
    order = [position for block in blocks_of(steps, 4) for position in block]
    for wire in range(9):
        on_wire = [k for k, step in enumerate(steps) if wire in (step.target, *step.controls)]
        assert [k for k in order if k in on_wire] == on_wire
    layer = [Step(w, (), X) for w in range(20) for _ in range(3)] + [Step((w + 1) % 20, (w,), X) for w in range(20)]
    assert len(blocks_of(layer * 10, 5)) <= 50
