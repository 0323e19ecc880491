"""Long runs of gates compile as tables, and nothing that users can see shows it."""

import json
import random

import pytest
import torch

import bridge
from bridge import ext
from bridge.ops import dialects
from bridge.runtime import compiler
from dialects import quantum as qu
from dialects.quantum.ir import tables
from dialects.quantum.simulators.statevector.native import state
from tests.dialects.quantum.circuits import angles, assert_close, with_gradients

GATES = 40


def ladder(q, theta, seed=0, count=GATES // 2):
    rng = random.Random(seed)
    for _ in range(count):
        a, b = rng.sample(range(3), 2)
        q = qu.cnot(rng.choice([qu.rx, qu.ry])(q, rng.random() * theta[rng.randrange(6)], a), a, b)
    return q


def circuit(theta, seed=0, count=GATES // 2):
    return qu.expval_z(ladder(qu.alloc(4), theta, seed, count))


def is_packed(exported):
    return "quantum.gates" in exported.packed_for("cpu").mlir()


def count_gates(text, separator="."):
    return sum(text.count(f"quantum{separator}{name}") for name in ("rx", "ry", "cnot"))


def test_the_ir_for_the_kernels_does_not_grow_with_the_gates():
    short, long = (bridge.export(circuit, (angles(), 0, count)).mlir("runtime", elide=4) for count in (20, 500))
    assert short.count("\n") == long.count("\n")


def test_another_circuit_needs_no_xla(monkeypatch):
    theta, compiled = angles(), bridge.compile(circuit)
    with_gradients(lambda theta: compiled(theta, 1), theta)
    monkeypatch.setattr(compiler, "XlaProgram", None)
    for seed, count in ((2, 20), (3, 27)):
        ours, eager = (with_gradients(lambda x: f(x, seed, count), theta) for f in (compiled, circuit))  # noqa: B023
        assert_close(ours, eager)


def test_every_stage_has_an_op_for_each_gate():
    exported = bridge.export(circuit, (angles(),), optimize=True)
    assert is_packed(exported)
    assert count_gates(exported.mlir()) == count_gates(exported.mlir("torch")) == GATES
    assert count_gates(exported.mlir("fx")) == count_gates(str(exported.decomposed())) == GATES
    assert count_gates(str(bridge.backends.graph_of(circuit, (angles(),)))) == GATES
    assert count_gates(exported.differentiate().backward.mlir()) == GATES
    compiled = bridge.compile(circuit)
    compiled(angles().requires_grad_())
    assert count_gates(compiled.mlir()) == count_gates(compiled.backward.mlir()) == GATES


def test_passes_hooks_and_dumps_see_each_gate(monkeypatch, tmp_path):
    seen, theta = [], angles()
    bridge.compile(circuit, passes=[ext.Pass("count", lambda module: seen.append(str(module)))])(theta)
    bridge.compile(circuit, dump_dir=tmp_path)(theta)
    seen += [next(tmp_path.glob(pattern)).read_text() for pattern in ("*-capture.fx", "*-hybrid.mlir")]
    monkeypatch.setattr(dialects, "_dialects", dict(dialects._dialects))
    ext.register_dialect("onlooker", rewrite_graph=lambda graph: seen.append(str(graph)))
    assert_close(bridge.compile(circuit)(theta), circuit(theta))
    assert list(map(count_gates, seen)) == [GATES] * 4


def test_other_targets_methods_and_front_ends_agree(tmp_path):
    class Model(torch.nn.Module):
        def forward(self, theta):
            return circuit(theta)

    theta = angles()
    expected, exported = with_gradients(circuit, theta), bridge.export(circuit, (theta,))
    ways = exported.compile("xla"), bridge.export(torch.export.export(Model(), (theta,))).compile()
    for way in (*ways, torch.compile(lambda x: qu.expval_z(ladder_of(x)), backend="bridge")):
        assert_close(with_gradients(way, theta), expected)
    exported.save(tmp_path / "circuit.hlob")
    assert_close(bridge.load(tmp_path / "circuit.hlob")(theta), expected[0])


_STEPS = []
for _rng in [random.Random(0)] * (GATES // 2):
    _STEPS.append((_rng.sample(range(3), 2), _rng.choice([qu.rx, qu.ry]), _rng.random(), _rng.randrange(6)))


def ladder_of(theta):
    """`ladder`, in Python that Dynamo can follow."""
    q = qu.alloc(4)
    for (a, b), gate, factor, k in _STEPS:
        q = qu.cnot(gate(q, factor * theta[k], a), a, b)
    return q


def reused(theta):
    q = ladder(qu.alloc(4), theta)
    qu.h(q, 0)
    return qu.expval_z(ladder(qu.x(q, 1), theta))  # Here.


def read_too_late(theta):
    q = qu.alloc(4)
    later = ladder(q, theta)
    early = qu.expval_z(q)  # Here.
    return early + qu.expval_z(ladder(later, theta))


def out_of_range(theta):
    q = ladder(qu.alloc(4), theta)
    return qu.expval_z(qu.rx(q, theta[0], 4))  # Here.


def touching_its_control(theta):
    def gates(q):
        return qu.h(ladder(q, theta), 3)  # Here.

    return qu.expval_z(qu.ctrl(gates, 3)(qu.alloc(4)))


def touching_a_run_time_control(theta):
    def gates(q):
        return qu.h(ladder(q, theta), 3)  # Here.

    return qu.expval_z(qu.ctrl(gates, (theta[0] >= 0) * 3)(qu.alloc(4)))


@pytest.mark.parametrize(
    ("program", "message"),
    [
        (reused, "used again after quantum.h"),
        (read_too_late, "used again after quantum.r"),
        (out_of_range, "out of range"),
        (touching_its_control, "used twice"),
        (touching_a_run_time_control, "used twice"),
    ],
)
def test_an_error_names_the_line_of_the_gate(program, message):
    with pytest.raises(bridge.BridgeError, match=message) as caught:
        bridge.compile(program)(angles())
    assert str(caught.value.where).endswith("# Here.")


def test_inverses_cancel_in_a_table_and_keep_a_gradient_of_zero():
    def program(theta):
        q = qu.adjoint(ladder)(ladder(qu.h(qu.alloc(4), 0), theta), theta)
        return qu.expval(q, "XIII")

    theta = angles().requires_grad_()
    exported = bridge.export(program, (theta,))
    with ext.mlir_context():
        (op,) = (op for op in ext.walk(exported._stages.packed.module("optimized")) if op.name == "quantum.gates")
        table = tables.Table.parse(op.attributes["table"].value)
    assert [table.gates[k].name for k in table.order] == ["h"]
    assert_close(torch.autograd.grad(exported.compile()(theta), theta)[0], torch.zeros_like(theta))


@pytest.mark.parametrize("starts_with_angle", [False, True])
def test_fixed_gates_at_the_start_of_a_table_are_undone_for_an_earlier_angle(starts_with_angle):
    def program(theta):
        q = qu.ry(qu.alloc(3), theta[0], 0) if starts_with_angle else qu.alloc(3)
        q = qu.unitary(q, [[0.6, 0.8], [-0.8, 0.6]], 1)  # It ends a table.
        for wire in range(3):
            q = qu.rx(qu.h(q, wire), 0.4, wire)
        return qu.expval_z(ladder(q, theta))

    theta = angles()
    assert is_packed(bridge.export(program, (theta,)))
    assert_close(with_gradients(bridge.compile(program), theta), with_gradients(program, theta))


def test_modules_single_precision_and_integers_in_a_table():
    class Layer(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.weights, self.unused = (torch.nn.Parameter(torch.rand(3, 3)) for _ in range(2))

        def forward(self, q, counts):
            self.unused[0]
            for wire, row in enumerate(self.weights):
                q = qu.cz(qu.rx(qu.rot(q, *(row * 0.5), wire), counts[wire], wire), wire, (wire + 1) % 3)
            return q

    layers, counts = torch.nn.ModuleList(Layer() for _ in range(4)), torch.tensor([1, 2, 3])

    def program(counts):
        q = qu.alloc(3, dtype=torch.complex64)
        for layer in layers:
            q = layer(q, counts)
        return qu.expval(q, "ZXY")

    exported, weights = bridge.export(program, (counts,)), [layer.weights for layer in layers]
    assert is_packed(exported)
    assert len(exported.weights) == 8 == exported.mlir().count("bridge.weight")
    ours, eager = ((y := f(counts), torch.autograd.grad(y, weights)) for f in (exported.compile(), program))
    assert_close(ours, eager, 1e-5)  # Single precision.


def test_a_running_sum_of_angles_may_have_more_levels_than_are_vectorized():
    def program(theta):
        q, total = qu.alloc(1), theta[0]
        for k in range(100):
            total = total + theta[k % 6]
        for _ in range(GATES):
            q = qu.rx(q, total, 0)
        return qu.expval(q, "Z")

    theta = angles() / 100
    assert_close(bridge.compile(program)(theta), program(theta), 1e-11)


@pytest.mark.parametrize(
    "table",
    [
        [[["rx", None, [4], [], False]], [0], [1], [0], []],
        [[["rx", None, [0], [], False]], [0], [1], [6], []],
        [[["rx", None, [0], [], False]], [1], [1], [0], []],
        [[["rx", None, [0], [], False]], [0], [0], [0], []],
        [[["cnot", None, [0, 0], [], False]], [0], [], [], []],
        [[["pauli_rot", "Q", [0], [], False]], [0], [1], [0], []],
        [[["unitary", None, [0], [], False]], [0], [], [], []],
        [],
    ],
)
def test_a_table_that_was_typed_wrong_is_refused(table):
    def typed(table):
        text = bridge.export(
            lambda t: qu.state(torch.ops.quantum.gates(qu.alloc(4), t, t.new_zeros(0, 1), good)), (theta,)
        ).mlir()
        return text.replace(good.replace('"', "\\22"), json.dumps(table).replace('"', "\\22"))

    theta, good = angles(), json.dumps(fine := [[["rx", None, [0], [], False]], [0], [1], [5], []])
    assert_close(bridge.parse(typed(fine)).compile()(theta), qu.state(qu.rx(qu.alloc(4), theta[5], 0)))
    with pytest.raises(bridge.BridgeError, match="quantum.gates"):
        bridge.parse(typed(table))


def test_the_kernels_take_every_step_of_a_table():
    assert tables.MAX_CONTROLS <= state.MAX_CONTROLS
