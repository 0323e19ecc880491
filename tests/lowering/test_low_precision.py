"""Narrow products, float8 and quantization match eager, and can be recognised in the IR."""

import copy
import re

import pytest
import torch
import torch.ao.quantization.fx._decomposed
from torch import nn
from torch.ao import quantization

import bridge
from tests.helpers import assert_matches_eager

ops = torch.ops.quantized_decomposed
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:Please use quant_min")


def exactly(function, *inputs):
    for target in ("cpu", "xla"):
        compiled = bridge.compile(function, target=target)
        torch.testing.assert_close(compiled(*inputs), function(*inputs), atol=0, rtol=0, equal_nan=True)
        assert not compiled.callbacks
    return compiled


def whole(*shape, dtype):
    return torch.randint(-100, 100, shape).to(dtype)


@pytest.mark.parametrize(
    ("function", "dtype", "signature"),
    [
        (torch.matmul, torch.bfloat16, "bf16 bf16 f32"),
        (lambda a, b: torch.addmm(a[0, :1], a, b.T), torch.bfloat16, "bf16 bf16 f32"),
        (lambda a, b: torch.conv1d(a[None], b[..., None]), torch.bfloat16, "bf16 bf16 f32"),
        (torch._int_mm, torch.int8, "i8 i8 i32"),
        (lambda a, b: a.int() @ b.int().T, torch.int8, "i8 i8 i32"),
    ],
)
def test_products_keep_narrow_operands(function, dtype, signature):
    text = exactly(function, whole(24, 24, dtype=dtype), whole(24, 24, dtype=dtype)).mlir()
    (line,) = re.findall(r"stablehlo\.(?:dot_general|convolution).*", text)
    assert re.findall(r"x(\w+?\d+)>", re.sub(r"\d+x(?=\d)", "", line))[-3:] == signature.split()


@pytest.mark.parametrize("name", ["e4m3fn", "e5m2", "e4m3fnuz", "e5m2fnuz"])
def test_float8_casts(name, tmp_path):
    dtype = getattr(torch, f"float8_{name}")
    x = torch.cat([torch.randn(20000) * 10 ** (torch.rand(20000) * 10 - 5), torch.tensor([464, torch.inf, torch.nan])])
    assert f"f8{name.upper()}" in exactly(lambda x: (x.to(dtype).float(), x.double().to(dtype).half()), x).mlir()
    narrow = x.to(dtype)
    assert bridge.compile(lambda x: x.to(dtype))(x).float().nan_to_num().equal(narrow.float().nan_to_num())
    bridge.export(lambda y: y * narrow.float(), (x,)).save(tmp_path / "f.hlob")
    torch.testing.assert_close(bridge.load(tmp_path / "f.hlob")(x), x * narrow.float(), equal_nan=True)


def test_a_scaled_float8_product():
    a, b = (torch.randn(16, 16).to(torch.float8_e4m3fn) for _ in range(2))
    scales = torch.tensor(0.5), torch.tensor(3.0)
    compiled = assert_matches_eager(lambda a, b: torch._scaled_mm(a, b.T, *scales, out_dtype=torch.float32), a, b)
    assert re.search(r"dot_general.*f8E4M3FN>\) -> tensor<16x16xf32>", compiled.mlir())


class Quantized(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("weight", whole(5, 6, dtype=torch.int8))
        self.register_buffer("scales", torch.rand(5) / 7 + 0.01)
        self.register_buffer("zeros", whole(5, dtype=torch.int32) // 10)

    def forward(self, x):
        tensor, channels = (0.02, 3, 0, 255, torch.uint8), (self.scales, self.zeros, 0, -127, 127, torch.int8)
        q = ops.quantize_per_tensor(x, *tensor)
        dynamic = self.scales[0].double(), self.zeros[0], -128, 127, torch.int8
        return (
            q,
            ops.dequantize_per_tensor(q, *tensor),
            ops.dequantize_per_channel(self.weight, *channels),
            ops.quantize_per_channel(x, *channels),
            ops.dequantize_per_tensor.tensor(ops.quantize_per_tensor.tensor(x, *dynamic), *dynamic),
            torch.fake_quantize_per_tensor_affine(x, 0.1, 1, -8, 7),
            torch.fake_quantize_per_channel_affine(x, self.scales, self.zeros, 0, -16, 15),
        )


def with_ties():
    return torch.cat([torch.randn(5, 500) * 3, torch.arange(-250, 250).expand(5, -1) * 0.01], 1)


def test_scales_in_double_precision():
    channels = torch.rand(5, dtype=torch.float64) / 9, torch.arange(5), 0, 0, 255, torch.uint8
    exactly(lambda x: ops.dequantize_per_channel(ops.quantize_per_channel(x, *channels), *channels), with_ties())


def test_quantization_is_types_or_composites_and_reads_back():
    model, x = Quantized(), with_ties()
    exactly(model, x)
    exported = bridge.export(model, (x,))
    plain, inlined = exported.mlir(), exported.mlir(inline_weights=True)
    assert "!quant.uniform<u8:f32, 2.000000e-02:3>" in plain and "!quant.uniform<i8<-8:7>:f32, " in plain
    assert 'composite "quantized_decomposed.dequantize_per_channel" %weight, %scales, %zeros' in plain
    assert 'composite "aten.fake_quantize_per_channel_affine"' in plain
    assert "!quant.uniform<i8<-127:127>:f32:0, {" in inlined and "per_channel" not in inlined
    torch.testing.assert_close(bridge.parse(inlined).compile()(x), model(x), atol=0, rtol=0)


def test_fake_quantization_passes_gradients_inside_its_range():
    model, x = Quantized(), with_ties().requires_grad_()
    ours, eager = (torch.autograd.grad(sum(f(x)[-2:]).square().sum(), x) for f in (bridge.compile(model), model))
    torch.testing.assert_close(ours, eager)


@pytest.mark.parametrize("version", [1, 0])
def test_quantization_aware_training(version):
    model = nn.Sequential(quantization.QuantStub(), nn.Conv2d(2, 4, 3), nn.ReLU(), nn.Flatten(), nn.Linear(16, 3))
    model.qconfig = quantization.get_default_qat_qconfig(version=version)
    model = quantization.prepare_qat(model.train())
    twin, compiled = copy.deepcopy(model), bridge.compile(model)
    for step in range(4):
        if step == 3:
            nn.ModuleList([model, twin]).apply(quantization.disable_observer)
        x = torch.randn(3, 2, 4, 4) * (step + 1)
        torch.testing.assert_close(ours := compiled(x), eager := twin(x))
        (ours.square().sum() + eager.square().sum()).backward()
        torch.testing.assert_close(model.state_dict(), twin.state_dict())
    torch.testing.assert_close(*([p.grad for p in each.parameters()] for each in (model, twin)))
    assert not compiled.callbacks and "fake_quantize_per_channel" in compiled.mlir()


@pytest.mark.parametrize("is_symmetric", [False, True])
@pytest.mark.parametrize("limits", [(0, 255), (-128, 127), (0, 127), (-127, 127)])
def test_the_fused_observer_chooses_eagers_parameters(limits, is_symmetric):
    x = torch.randn(40, 3) * 10 ** torch.linspace(-6, 2, 40)[:, None]
    x[0] = 0
    state = torch.full((40,), torch.inf), torch.full((40,), -torch.inf), torch.ones(40), torch.zeros(40).int()

    def observe(x, *state):
        on, state = torch.ones(1).long(), [part.clone() for part in state]
        return torch.fused_moving_avg_obs_fake_quant(x, on, on, *state, 0.01, *limits, 0, True, is_symmetric), state

    assert_matches_eager(observe, x, *state)
    program = torch.export.export(type("M", (nn.Module,), {"forward": staticmethod(observe)})(), (x, *state))
    torch.testing.assert_close(bridge.compile(program)(x, *state), observe(x, *state))
