"""The ops that neural networks are made of, forward and backward."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.fx.experimental.proxy_tensor import make_fx

import bridge
from tests.helpers import assert_matches_eager

LAYERS = {
    "convolution": (
        lambda x, w, b: F.conv2d(x, w, b, stride=(2, 3), padding=(1, 2), dilation=(2, 1), groups=2),
        [(2, 4, 8, 9), (6, 2, 3, 2), (6,)],
    ),
    "transposed convolution": (
        lambda x, w: F.conv_transpose1d(x, w, stride=2, padding=3, output_padding=2, dilation=3, groups=2),
        [(2, 4, 5), (4, 3, 2)],
    ),
    "max pooling": (lambda x: F.max_pool2d(x, 3, 2, 1, ceil_mode=True), [(2, 3, 6, 7)]),
    "average pooling": (lambda x: F.avg_pool2d(x, 3, 2, 1, True, False), [(2, 3, 6, 7)]),
    "average pooling in 3d": (lambda x: F.avg_pool3d(x, 2, 3), [(1, 2, 6, 7, 5)]),
    "global pooling": (lambda x: F.adaptive_avg_pool2d(x, 1), [(2, 3, 4, 5)]),
    "batch norm": (lambda x, w, b: F.batch_norm(x, None, None, w, b, True), [(4, 3, 5), (3,), (3,)]),
    "batch norm in eval": (lambda x, w: F.batch_norm(x, w.detach(), w.detach().exp(), w), [(4, 3, 5), (3,)]),
    "layer norm": (lambda x, w, b: F.layer_norm(x, (5,), w, b), [(4, 5), (5,), (5,)]),
    "group norm": (lambda x, w, b: F.group_norm(x, 2, w, b), [(2, 4, 5), (4,), (4,)]),
    "causal attention": (
        lambda q, k, v: F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True),
        [(2, 4, 3, 8), (2, 2, 5, 8), (2, 2, 5, 8)],
    ),
    "activations": (lambda x: F.gelu(x).tanh().relu() + F.silu(x).softmax(-1) + x.sigmoid(), [(3, 4)]),
    "cross entropy": (lambda x: F.cross_entropy(x, torch.tensor([1, -100, 3])), [(3, 4)]),
    "embedding": (lambda w: F.embedding(torch.tensor([[1, 0, 1]]), w, padding_idx=0), [(3, 4)]),
    "views": (lambda x: x[1, 1:].sum() + x.diagonal(1).sum() + x.tril().unfold(1, 2, 1), [(3, 4)]),
    "adaptive pooling": (lambda x: F.adaptive_avg_pool2d(x, (3, 2)) * F.adaptive_max_pool2d(x, (3, 2)), [(1, 2, 5, 7)]),
    "resizing": (lambda x: F.interpolate(F.pad(x, [1] * 4, "replicate"), (3, 9), mode="bilinear"), [(1, 2, 4, 5)]),
    "antialiasing": (lambda x: F.interpolate(x, (3, 9), mode="bicubic", antialias=True), [(1, 2, 7, 5)]),
    "grid sampling": (lambda x, grid: F.grid_sample(x, grid, align_corners=False), [(1, 2, 4, 5), (1, 3, 2, 2)]),
    "embedding bag": (
        lambda w, s: F.embedding_bag(
            torch.tensor([1, 0, 1]), w, torch.tensor([0, 2]), mode="sum", per_sample_weights=s
        ),
        [(3, 4), (3,)],
    ),
    "rolling": (lambda x: x.roll((1, 2, -1), (0, 1, 2)), [(2, 3, 4)]),
    "order": (lambda x: x.sort(0).values.cumsum(1).topk(2).values, [(3, 4)]),
}


@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_and_the_ops_of_its_gradient_match_eager(name):
    layer, shapes = LAYERS[name]
    inputs = [torch.randn(shape, dtype=torch.float64) for shape in shapes]

    def with_gradients(*leaves):
        result = layer(*leaves)
        return result, torch.autograd.grad(result.sin().sum(), leaves)

    both = make_fx(with_gradients)(*(x.clone().requires_grad_() for x in inputs))
    assert_matches_eager(lambda *leaves: (layer(*leaves), both(*leaves)), *inputs)


def test_a_query_that_sees_no_key_gives_zeros():
    mask = torch.tensor([[0.0, -math.inf], [-math.inf, -math.inf]])
    assert_matches_eager(F.scaled_dot_product_attention, *torch.randn(3, 1, 1, 2, 4), mask)


def test_recurrent_layers():
    for layer in (torch.nn.LSTM(3, 4, bidirectional=True), torch.nn.GRU(3, 4)):
        assert_matches_eager(layer, torch.randn(2, 1, 3))


def test_training_an_lstm():
    layer, x = torch.nn.LSTM(3, 4, bidirectional=True), torch.randn(2, 2, 3, requires_grad=True)
    results = layer(x), bridge.compile(layer)(x)
    leaves = [x, *layer.parameters()]
    torch.testing.assert_close(*(torch.autograd.grad(y.sin().sum() + c.sum(), leaves) for y, (_, c) in results))


def determinants(a, rows):
    return torch.linalg.det(a) + torch.linalg.det(a.mT) * 2 + torch.linalg.slogdet(a + rows[0])[1]


def masked_writes(a, rows):
    a, mask = a.clone(), torch.tensor([True, False, True])
    a[mask] = rows
    a[:, ~mask] = rows[0, 0]
    return a.index_fill(0, torch.tensor([1, 1]), rows[1, 1])


@pytest.mark.parametrize("program", [determinants, masked_writes])
def test_gradients_whose_formulas_depend_on_layout_or_on_data(program):
    leaves = [torch.randn(rows, 3, dtype=torch.float64, requires_grad=True) for rows in (3, 2)]
    results = program(*leaves), bridge.compile(program)(*leaves)
    torch.testing.assert_close(*(torch.autograd.grad(y.sin().sum(), leaves) for y in results))


def test_byte_images_are_resized_to_the_bit():
    def program(image):
        modes = [(mode, smooth) for mode in ("bilinear", "bicubic") for smooth in (False, True)]
        resized = [F.interpolate(image, (5, 17), mode=mode, antialias=smooth) for mode, smooth in modes]
        return resized, F.interpolate(image, scale_factor=1.7, mode="bilinear", align_corners=True)

    assert_matches_eager(program, torch.randint(256, (1, 3, 12, 9), dtype=torch.uint8))
