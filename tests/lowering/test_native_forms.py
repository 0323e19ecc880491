"""The `cpu` target's kernels and LAPACK calls give eager's results, and the `stablehlo` stage has none of them."""

import math
import random

import pytest
import torch
from torch import linalg
from torch.nn import functional

import bridge
from tests.helpers import seeds


def check(function, *inputs, kernel, tolerance=None):
    compiled = bridge.compile(function)
    close = {} if tolerance is None else {"atol": tolerance, "rtol": tolerance}
    torch.testing.assert_close(compiled(*inputs), function(*inputs), equal_nan=True, **close)
    assert f"bridge_{kernel}" in compiled.mlir("runtime") and not compiled.callbacks
    assert "custom_call" not in compiled.mlir("stablehlo") and "composite" not in compiled.mlir("stablehlo")


def whole(*shape, dtype=torch.float32):
    """Small whole numbers, whose sums are exact in any order."""
    return torch.randint(-4, 5, shape).to(dtype)


PRODUCTS = {
    "plain": (lambda a, b: a @ b, (37, 300), (300, 145)),
    "more rows": (lambda a, b: a.T @ b.T, (520, 151), (9, 520)),
    "linear": (functional.linear, (2, 7, 96), (130, 96)),
    "one row": (functional.linear, (1, 512), (133, 512)),
    "one row, by columns": (lambda a, b: a @ b, (3, 301), (301, 80)),
    "one column": (torch.mv, (301, 300), (300,)),
    "heads": (lambda a, b: a.transpose(1, 2) @ b.permute(0, 2, 3, 1), (1, 33, 3, 20), (1, 41, 3, 20)),
    "shared": (lambda a, b: torch.bmm(a, b.expand(5, -1, -1)), (5, 20, 31), (31, 40)),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
@pytest.mark.parametrize("name", PRODUCTS)
def test_products(name, dtype):
    function, *shapes = PRODUCTS[name]
    check(function, *(whole(*shape, dtype=dtype) for shape in shapes), kernel="contraction")


@pytest.mark.parametrize("seed", seeds(8))
def test_convolutions_and_their_gradients(seed):
    choose, rank = random.Random(seed).choice, 1 + seed % 3
    groups, inputs, outputs = [(1, 9, 14), (2, 10, 18), (24, 24, 24), (12, 12, 24)][seed % 4]
    sizes, window = [[700], [29, 26], [9, 10, 11]][rank - 1], [choose([2, 3]) for _ in range(rank)]
    geometry = [[choose(values) for _ in range(rank)] for values in ([1, 1, 2], [0, 1, 2], [1, 2])]
    is_transposed = seed % 5 == 4
    weight = whole(*((inputs, outputs // groups) if is_transposed else (outputs, inputs // groups)), *window)

    def convolve(x, weight):
        return torch.convolution(x, weight, None, *geometry, is_transposed, [0] * rank, groups)

    def with_gradients(x, weight):
        y, pull_back = torch.func.vjp(convolve, x, weight)
        return y, pull_back(y.sign())

    check(with_gradients, whole(8, inputs, *sizes), weight, kernel="contraction")


FACTORIZATIONS = {
    "cholesky": lambda a: linalg.cholesky(a @ a.mH, upper=True),
    "solve": lambda a: linalg.solve(a[..., :5, :5], a[..., :5, :3]),
    "triangular": lambda a: linalg.solve_triangular(a[..., :5, :5], a[..., :3, :5], upper=False, left=False),
    "lu": lambda a: tuple(linalg.lu_factor(a)),
    "qr": lambda a: (*linalg.qr(a), *linalg.qr(a.mT, mode="complete")),
    "eigh": lambda a: (linalg.eigvalsh(a[..., :5], "U"), linalg.eigh(a[..., :5]).eigenvectors.abs()),
    "svd": lambda a: (linalg.svdvals(a), linalg.svd(a).U.abs(), linalg.svd(a.mT, full_matrices=False).U.abs()),
    "eig": lambda a: tuple(linalg.eig(a[..., :5])),
}


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
@pytest.mark.parametrize("name", FACTORIZATIONS)
def test_factorizations(name, dtype):
    check(FACTORIZATIONS[name], torch.randn(2, 5, 7, dtype=dtype), kernel="lapack")


def test_lapack_never_sees_what_is_not_finite():
    a = torch.stack([torch.eye(4), torch.full((4, 4), math.inf)])
    assert bridge.compile(linalg.eigvalsh)(a).isnan().tolist() == [[False] * 4, [True] * 4]
    with pytest.raises(bridge.BridgeError, match="non-finite"):
        bridge.compile(linalg.svdvals)(a)


def with_ties(*shape, dtype):
    x = (torch.randn(shape) * 30).round().to(dtype)
    if dtype.is_floating_point:
        x.view(-1)[::7] *= -0.0
        x.view(-1)[5::201], x.view(-1)[9::301], x.view(-1)[3::401] = math.nan, -math.inf, -math.nan
    return x


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16, torch.int64, torch.int8])
def test_sorts(dtype):
    def sorts(x):
        ordered = [tuple(x.sort(stable=True, dim=dim, descending=dim == 0)) for dim in (0, 1)]
        return ordered, x.topk(7).values, x.sort(stable=True, descending=True).indices[:, 1:5]

    check(sorts, with_ties(9, 333, dtype=dtype), kernel="sort")


@pytest.mark.parametrize("dtype", [torch.float32, torch.int64])
def test_scans(dtype):
    def scans(x):
        return x.cumsum(1), x.clamp(-1, 1).cumprod(0), tuple(x.cummax(0)), tuple(x.cummin(1))

    check(scans, with_ties(130, 131, dtype=dtype), kernel="scan")


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_trigonometry(dtype):
    check(
        lambda x: (x.sin(), x.cos(), x.tan(), x.atan2(x.T), x % x.T, x.fmod(0.3)),
        with_ties(257, 257, dtype=dtype),
        kernel="Sleef",
    )


@pytest.mark.parametrize("dim", [0, 1, 2])
def test_scatters(dim):
    def scatters(x, index, source):
        reduced = [x.scatter_reduce(dim, index, source, how) for how in ("sum", "prod", "amax", "amin")]
        return reduced, x.scatter(dim, index, 2.0), x.scatter_add(dim, index[:, :-1, :-1], source)

    x, shape = with_ties(30, 30, 30, dtype=torch.float64), [40 if k == dim else 30 for k in range(3)]
    check(scatters, x, torch.randint(30, shape), with_ties(*shape, dtype=torch.float64), kernel="scatter")


def test_a_saved_program_keeps_its_routines(tmp_path):
    def function(a):
        return linalg.svdvals(a), a.sort().values

    a = torch.randn(40, 40, dtype=torch.float64)
    bridge.export(function, (a,)).save(tmp_path / "f.hlob")
    loaded = bridge.load(tmp_path / "f.hlob")
    torch.testing.assert_close(loaded(a), function(a))
    assert all(name in loaded.mlir("runtime") for name in ("bridge_lapack", "bridge_sort"))


def test_a_composite_that_does_not_fit_its_name_runs_as_its_decomposition():
    text = """func.func @main(%a: tensor<2x3xf32>) -> tensor<2x3xf32> {
      %0 = stablehlo.composite "bridge.lu" %a {decomposition = @f} : (tensor<2x3xf32>) -> tensor<2x3xf32>
      return %0 : tensor<2x3xf32> }
    func.func private @f(%a: tensor<2x3xf32>) -> tensor<2x3xf32> {
      %0 = stablehlo.negate %a : tensor<2x3xf32>
      return %0 : tensor<2x3xf32> }"""
    assert bridge.parse(text).compile()(torch.ones(2, 3)).sum() == -6
