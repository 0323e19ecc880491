import pytest
import torch
from torch.testing import assert_close

import bridge
from tests.backends.test_backends import register, table, with_compiler
from tests.helpers import assert_matches_eager, blamed_code, filecheck

X = torch.tensor([0.5, -1.5], dtype=torch.float64)
BRANCHES = [torch.sin, lambda x: x, lambda x: x * x]
INDICES = torch.arange(3)


def choose(k, x):
    return bridge.switch(k, BRANCHES, (x,))


def value_and_gradient(program, k):
    x = X.clone().requires_grad_()
    return (y := program(k, x)), torch.autograd.grad(y.exp().sum(), x)


def assert_chooses(program):
    for k in INDICES:
        assert_close(program(k, X), BRANCHES[k](X))
    for k in (-1, 3, 2**32):
        with pytest.raises(IndexError, match=f"switch has no branch {k}: its index must be from 0 to 2"):
            program(torch.tensor(k), X)


TARGETS = {
    "eager": lambda: choose,
    "cpu": lambda: bridge.compile(choose),
    "xla": lambda: bridge.compile(choose, target="xla"),
    "primitives": lambda: bridge.compile(choose, target=register(primitives=table())),
}


@pytest.mark.parametrize("target", TARGETS)
def test_values_gradients_and_the_range(target):
    assert_chooses(program := TARGETS[target]())
    for k in INDICES:
        assert_close(value_and_gradient(program, k), value_and_gradient(lambda k, x: BRANCHES[k](x), k))


def test_every_stage_takes_it_or_refuses_it_by_name(tmp_path):
    exported = bridge.export(choose, (INDICES[0], X))
    ops = {"fx": "bridge_switch", "hybrid": "scf.index_switch", "optimized": "scf.index_switch"}
    for stage, op in (ops | dict.fromkeys(["runtime", "stablehlo"], "stablehlo.case")).items():
        assert op in exported.mlir(stage)
    for stage in ("hybrid", "stablehlo"):
        assert_chooses(bridge.parse(exported.mlir(stage)).compile())
    exported.save(tmp_path / "switch.hlob")
    assert_chooses(bridge.load(tmp_path / "switch.hlob"))
    assert_chooses(exported.compile(with_compiler()))
    assert_chooses(bridge.compile(choose, passes=["canonicalize"]))
    with pytest.raises(bridge.BridgeError, match="the Torch dialect has no switch") as caught:
        exported.mlir("torch")
    assert "bridge.switch" in blamed_code(caught.value)


def test_pytorchs_own_tracers_get_conds():
    assert_chooses(torch.compile(choose, backend="bridge", fullgraph=True))

    class Choose(torch.nn.Module):
        def forward(self, k, x):
            return choose(k, x)

    assert_chooses(bridge.compile(torch.export.export(Choose(), (torch.tensor(0), X.clone()))))


def test_nested_with_mutation_and_pytrees():
    def program(k, x):
        seen = torch.zeros(3, dtype=x.dtype)

        def inner(y):
            seen[1] += y.sum()
            return {"y": bridge.cond(y.sum() > 0, lambda: choose(k, y), lambda: -y)}

        def loop(y):
            return {"y": bridge.for_loop(2, lambda i, z: choose(i * 2, z), y)}

        y = bridge.for_loop(4, lambda i, y: bridge.switch((i + k) % 2, [inner, loop], (y,))["y"], x)
        return y + seen.sum()

    compiled = bridge.compile(program)
    for k in INDICES:
        assert_close(value_and_gradient(compiled, k), value_and_gradient(program, k))


def test_dynamic_sizes_one_branch_and_other_integers():
    def program(k, x):
        return bridge.switch(k, [lambda: x * x.shape[0], lambda: x.flip(0)]) + bridge.switch(k * 0, [lambda: x])

    k = torch.ones(1, dtype=torch.uint8)
    exported = bridge.export(program, (k, torch.ones(5)), dynamic_shapes=[None, {0: "n"}])
    filecheck(exported.mlir("stablehlo"), "CHECK: stablehlo.case\nCHECK: tensor<?xf32>")
    for index in (k, k * 0):
        assert_close(exported.compile()(index, torch.arange(3.0)), program(index, torch.arange(3.0)))
    assert_matches_eager(lambda x: choose(2, x), X)


@pytest.mark.parametrize(
    ("program", "message"),
    [
        (lambda k: bridge.switch(k / 2, BRANCHES, (X,)), r"the index is f32\[\]"),
        (lambda k: bridge.switch(k, [], (X,)), "list of functions"),
        (lambda k: bridge.switch(k, BRANCHES, X), "must be a tuple"),
        (lambda k: bridge.switch(3, BRANCHES, (X,)), "no branch 3"),
        (lambda k: bridge.switch(k, [*BRANCHES, torch.sum], (X,)), r"f64\[2\] and the other f64\[\]"),
    ],
)
def test_mistakes_name_the_line(program, message):
    with pytest.raises(bridge.BridgeError, match=message) as caught:
        bridge.export(program, (INDICES[0],))
    assert "lambda k:" in blamed_code(caught.value)
