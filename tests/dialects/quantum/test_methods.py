"""A method of simulation needs nothing but its own `Method`. The one here follows a basis state."""

import pytest
import torch

import bridge
from bridge import ext, hlo
from dialects import quantum as qu
from dialects.quantum.ir.register import Layout
from dialects.quantum.simulators import methods
from tests.helpers import filecheck


def obstacle(layout, life):
    return next((name for name, _ in life if name not in ("alloc", "x", "cnot", "expval_z")), None)


def lower(module, layouts, native):
    bits, done = {}, []
    for op in ext.walk(module):
        register = op.name.startswith("quantum.") and (op.result if op.name == "quantum.alloc" else op.operands[0])
        if register and Layout.of_type(register.type) in layouts:
            ones, wires = bits.get(register, frozenset()), ext.arguments_of(op).get("wires")
            if op.name == "quantum.expval_z":
                with ext.before(op):
                    op.result.replace_all_uses_with(hlo.constant([1.0 - 2 * (w in ones) for w in wires]).value)
            else:
                bits[op.result] = ones ^ {wires[-1]} if wires and ones >= set(wires[:-1]) else ones
            done.append(op)
    for op in reversed(done):
        op.erase()


SAVED = ext.OpaqueGradient(torch.clone, torch.clone, torch.zeros_like, torch.add)


@pytest.fixture(autouse=True)
def _basis_method(monkeypatch):
    method = methods.Method("basis", obstacle, lambda layout, life: len(life), lower, gradient=SAVED)
    monkeypatch.setattr(methods, "METHODS", [*methods.METHODS, method])


def program(angle):
    wide = qu.cnot(qu.cnot(qu.x(qu.alloc(60), 0), 0, 59), 1, 2)
    return qu.expval_z(wide, [0, 2, 59]) * qu.expval(qu.ry(qu.alloc(1), angle, 0), "Z")


def test_each_register_gets_the_cheapest_method_that_applies():
    angle = torch.tensor(0.7, dtype=torch.float64)
    exported = bridge.export(program, (angle,))
    for compiled in (exported.compile(), bridge.parse(exported.mlir()).compile("xla")):
        torch.testing.assert_close(compiled(angle), torch.tensor([-1, 1, -1]) * angle.cos())
    forms = [node.meta["opaque_gradient"] for node in exported.decomposed().nodes if "alloc" in str(node.target)]
    assert forms == [SAVED, None]


def test_one_other_gate_leads_to_the_dense_method():
    with pytest.raises(bridge.BridgeError, match="60 qubits needs"):
        bridge.compile(lambda: qu.expval_z(qu.h(qu.alloc(60), 0)))()


def test_the_loop_of_shots_is_marked():
    shot = qu.shots(lambda: qu.measure(bridge.for_loop(2, lambda i, q: qu.h(q, 0), qu.alloc(1)), 0)[1], 7)
    text = bridge.export(lambda: bridge.for_loop(2, lambda i, x: shot(), shot()), ()).mlir()
    filecheck(text, "CHECK: scf.for\nCHECK: scf.for\nCHECK: quantum.measure\nCHECK: {quantum.shots = 7 : i64}")
    assert text.count("quantum.shots") == 2
