import re

import pytest
import torch
from torch import nn
from torch.nn import functional

import bridge
from tests.helpers import assert_matches_eager, filecheck

aten = torch.ops.aten


def test_ops_keep_their_operands_and_constants():
    def program(x):
        y = functional.scaled_dot_product_attention(x, x, x, is_causal=True)
        return bridge.cond(y.sum() > 0, lambda: functional.gelu(y, approximate="tanh"), lambda: y), y.max(1).indices

    keep = [aten.scaled_dot_product_attention.default, aten.gelu, "aten.max"]
    compiled = assert_matches_eager(program, torch.rand(1, 3, 4), keep_whole=keep)
    filecheck(
        compiled.mlir("stablehlo"),
        """
        CHECK: stablehlo.composite "aten.scaled_dot_product_attention" %x, %x, %x {{.*}}is_causal = true
        CHECK: stablehlo.if
        CHECK: stablehlo.composite "aten.gelu" {{.*}}approximate = "tanh"
        CHECK: %{{.*}}:2 = stablehlo.composite "aten.max.dim"
        CHECK: func.func private @aten.gelu.0
        """,
    )


def test_modules_by_class_instance_and_name():
    block = nn.Sequential(nn.Linear(4, 4), nn.ReLU(inplace=True))
    model = nn.Sequential(nn.LayerNorm(4), block, block, nn.Linear(4, 4), nn.Tanh())
    compiled = assert_matches_eager(model, torch.randn(2, 4), keep_whole=[nn.LayerNorm, block, "Tanh"])
    checks = """
        CHECK: stablehlo.composite "module.LayerNorm" %input, {{.*}}eps = 1.0{{0*}}e-05
        CHECK-NEXT: stablehlo.composite "module.Sequential"
        CHECK-NEXT: stablehlo.composite "module.Sequential"
        CHECK: stablehlo.dot_general
        CHECK: stablehlo.composite "module.Tanh"
    """
    filecheck(compiled.mlir(), checks)
    exported = torch.export.export(model, (torch.randn(2, 4),))
    assert bridge.export(exported, keep_whole=[nn.Linear]).mlir().count('composite "module.Linear"') == 3


def test_checks_and_draws_work_inside_a_composite():
    model = nn.Sequential(nn.Embedding(3, 64), nn.Dropout(), nn.Dropout())
    whole, plain = bridge.compile(model, keep_whole=[nn.Embedding, nn.Dropout]), bridge.compile(model)
    results = []
    for compiled in (whole, plain):
        torch.manual_seed(1)
        results.append(compiled(torch.tensor([0, 2])))
    assert torch.equal(*results)
    with pytest.raises(IndexError, match="index 3"):
        whole(torch.tensor([0, 3]))


def test_dynamic_composites_run_from_text():
    exported = bridge.export(torch.tanh, (torch.ones(3),), dynamic_shapes=[{0: "n"}], keep_whole=[aten.tanh])
    filecheck(exported.mlir("stablehlo"), "CHECK: stablehlo.composite {{.*}} -> tensor<?xf32>")
    x = torch.randn(5)
    torch.testing.assert_close(bridge.parse(exported.mlir()).compile()(x), x.tanh())


def test_entries_that_name_nothing_are_reported():
    with pytest.warns(bridge.BridgeWarning, match="does not call aten.gelo"):
        bridge.export(torch.sin, (torch.ones(2),), keep_whole=["aten.gelo"])
    with pytest.raises(bridge.BridgeError, match="cannot be kept whole"):
        bridge.compile(torch.sin, keep_whole=[functional.gelu])


def test_an_attribute_too_large_for_the_ir_is_left_out():
    module = torch.nn.Linear(2, 2)
    module.seed = 2**70
    compiled = assert_matches_eager(torch.nn.Sequential(module), torch.ones(2), keep_whole=[torch.nn.Linear])
    assert "in_features = 2" in compiled.mlir()


class Mixer(nn.Module):
    def __init__(self):
        super().__init__()
        self.late, self.unused, self.early = (nn.Parameter(torch.randn(3)) for _ in range(3))
        self.register_buffer("offset", torch.randn(3))

    def forward(self, query, key, mask=None, value=None):
        return (value * self.early + self.offset) * key - query * self.late


def test_a_modules_operands_can_follow_its_signature():
    model = nn.ModuleDict({"mixer": Mixer()})

    def program(a, b):
        return model["mixer"](a, value=b, key=a)

    inputs = torch.randn(3), torch.randn(3)
    compiled = assert_matches_eager(program, *inputs, keep_whole=[Mixer], composite_operands="signature")
    weights = ", ".join(f"%model_mixer_{name}" for name in ("late", "unused", "early", "offset"))
    assert f'composite "module.Mixer" %a, %a, %b, {weights} ' in compiled.mlir()
    assert 'composite "module.Mixer" %b, ' in bridge.export(program, inputs, keep_whole=[Mixer]).mlir()
    gradients = [torch.autograd.grad(f(*inputs).sum(), model["mixer"].early) for f in (compiled, program)]
    torch.testing.assert_close(*gradients)


def test_locations_carry_the_path_of_the_module():
    layers = nn.ModuleList(nn.ModuleDict({"q_proj": nn.Linear(2, 2), "act": nn.GELU()}) for _ in range(2))
    exported = bridge.export(lambda x: layers[1].act(layers[1].q_proj(x)), (torch.ones(2),))
    for text in (exported.mlir("stablehlo", locations=True), exported.differentiate().backward.mlir(locations=True)):
        assert re.search(r'dot_general.*"layers\.1\.q_proj".*test_composites\.py":\d+', text)
        assert re.search(r'multiply.*"layers\.1\.act"', text)
