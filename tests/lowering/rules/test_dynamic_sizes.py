"""Rules on sizes that are known only at run time."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils._pytree import tree_leaves

import bridge


def kernel():
    return torch.linspace(-1, 1, 36, dtype=torch.float64).view(2, 2, 3, 3)


PROGRAMS = {
    "convolution": lambda x: F.conv_transpose2d(F.conv2d(x, kernel(), stride=2, padding=1), kernel(), stride=2),
    "pooling": lambda x: (F.max_pool2d(x, 3, 2, 1, return_indices=True), F.avg_pool2d(x, 3, 2, 1, False, False)),
    "ceil_mode": lambda x: F.max_pool2d(x, 3, 2, ceil_mode=True),
    "adaptive pooling": lambda x: (F.adaptive_avg_pool2d(x, (1, 3)), F.adaptive_max_pool2d(x, 3)),
    "attention": lambda x: F.scaled_dot_product_attention(x, x, x, is_causal=True),
    "normalization": lambda x: (F.group_norm(x, 1), F.gelu(x).softmax(2), x.var((0, 3))),
    "order": lambda x: (x.sort(2), x.topk(2), x.argmax(2), x.median(3), x.cumsum(2), x.cummax(3)),
    "views": lambda x: (x.tril(), x.diagonal(0, 2, 3), x.flip(2).roll(1, 3), x[:, :, 1::2], x.repeat(2, 1, 1, 2)),
    "padding": lambda x: [F.pad(x, (1, 2, 2, 1), mode) for mode in ("constant", "reflect", "replicate")],
    "resizing": lambda x: [F.interpolate(x, scale_factor=2.0, mode=mode) for mode in ("nearest", "bilinear")],
    "indexing": lambda x: (x.gather(2, x.argsort(2)), x.scatter_add(3, x.argsort(3), x), x.masked_scatter(x > 0, x)),
    "special functions": lambda x: (x.asinh(), x.abs().lgamma(), torch.special.i0e(x), x.exp().polygamma(1)),
    "batches of transforms": lambda x: torch.fft.rfft(x, dim=1),
    "batches of matrices": lambda x: torch.linalg.inv(x[..., :2, :2] + 9 * torch.eye(2)),
}


def dynamic_ir(program):
    dynamic = torch.export.Dim.DYNAMIC
    example = torch.zeros(3, 2, 12, 14, dtype=torch.float64)
    return bridge.export(program, (example,), dynamic_shapes=({0: dynamic, 2: dynamic, 3: dynamic},)).mlir("stablehlo")


@pytest.mark.parametrize("name", PROGRAMS)
def test_the_dynamic_ir_runs_at_another_size(name):
    x = torch.randn(2, 2, 11, 9, dtype=torch.float64)
    text = dynamic_ir(PROGRAMS[name])
    assert "tensor<?x2x?x?xf64>" in text
    torch.testing.assert_close(tree_leaves(bridge.parse(text).compile()(x)), tree_leaves(PROGRAMS[name](x)))


@pytest.mark.parametrize(
    ("program", "op"), [(torch.fft.fft, "fft"), (torch.linalg.svdvals, "linalg"), (lambda x: x.igamma(x), "igamma")]
)
def test_a_size_that_must_be_static_is_refused_by_name(program, op):
    with pytest.raises(bridge.BridgeError, match=f"{op}.* cannot be dynamic"):
        dynamic_ir(lambda x: program(x))
