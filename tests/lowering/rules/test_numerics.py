"""Linear algebra and special functions, on inputs that PyTorch's samples leave out."""

import pytest
import scipy.special
import torch
from torch import linalg

import bridge
from tests.helpers import assert_matches_eager

REFERENCES = {
    "bessel_j0": scipy.special.j0,
    "bessel_j1": scipy.special.j1,
    "bessel_y0": scipy.special.y0,
    "bessel_y1": scipy.special.y1,
    "modified_bessel_k0": scipy.special.k0,
    "scaled_modified_bessel_k1": scipy.special.k1e,
    "airy_ai": lambda x: scipy.special.airy(x)[0],
    "erfcx": scipy.special.erfcx,
}


@pytest.mark.parametrize("name", REFERENCES)
def test_special_functions_keep_float64s_precision(name):
    """SciPy is the reference, since eager's Bessel functions have only about seven digits."""
    x = torch.arange(-800, 3200, dtype=torch.float64) / 80
    found = bridge.compile(getattr(torch.special, name))(x)
    torch.testing.assert_close(found, torch.tensor(REFERENCES[name](x.numpy())), rtol=1e-12, atol=1e-13, equal_nan=True)


def test_spectra_of_matrices_with_repeated_and_zero_values():
    def spectra(a):
        (u, s, vh), (w, v) = linalg.svd(a), linalg.eigh(a + a.mH)
        return s, w, u * s[:, None] @ vh, u.mH @ u, v * w[:, None] @ v.mH, v.mH @ v

    thin = torch.randn(24, 3, dtype=torch.complex128)
    square = [
        thin @ thin.mH,
        torch.eye(24),
        torch.zeros(24, 24),
        torch.ones(24, 24),
        torch.randn(24, 24, dtype=torch.complex128),
    ]
    assert_matches_eager(spectra, torch.stack(square))


@pytest.mark.parametrize(
    ("function", "message"),
    [(linalg.inv, "singular"), (linalg.cholesky, "positive-definite"), (lambda a: linalg.svdvals(a / 0), "non-finite")],
)
def test_a_matrix_that_eager_rejects_raises(function, message):
    with pytest.raises(bridge.BridgeError, match=message):
        bridge.compile(function)(torch.ones(2, 2))


def test_linear_algebra_needs_no_custom_call():
    def program(a):
        return linalg.solve(a, a), linalg.qr(a), linalg.svd(a), linalg.eigh(a), linalg.cholesky(a)

    assert "custom_call" not in bridge.export(program, (torch.eye(3),)).mlir("stablehlo")


def test_gamma_functions_at_extreme_arguments():
    values = torch.tensor([0, 1e-9, 0.5, 30, 2e5, 2.001e5, 1e20, torch.inf], dtype=torch.float64)
    assert_matches_eager(lambda a, x: (a.igamma(x), a.igammac(x), x.polygamma(1)), values[:, None], values)


def test_eigenpairs_of_awkward_matrices():
    eye, scales = torch.eye(5, dtype=torch.float64), 1e3 ** torch.arange(5).double()
    dense = torch.randn(5, 5, dtype=torch.float64)
    a = torch.stack([eye * 0, eye, eye.roll(1, 0), dense, dense + dense.T, dense - dense.T, eye * 0 + 1])
    a = torch.cat([a, (dense * scales / scales[:, None])[None], torch.ones_like(eye).triu()[None]])
    values, vectors = bridge.compile(torch.linalg.eig)(a)
    distances = (values[..., None] - torch.linalg.eigvals(a)[:, None]).abs()
    assert max(distances.amin(1).max(), distances.amin(2).max()) < 1e-13
    torch.testing.assert_close(a.cdouble() @ vectors, vectors * values[:, None], rtol=1e-11, atol=1e-13)
    torch.testing.assert_close(torch.linalg.vector_norm(vectors, dim=1), torch.ones(9, 5).double())
    assert (values[3].imag == 0).sum() == (torch.linalg.eigvals(dense).imag == 0).sum()


def test_ldl_chooses_lapacks_pivots_for_indefinite_matrices():
    def program(a, b):
        packed, pivots = linalg.ldl_factor(a, hermitian=True)
        return packed, pivots, linalg.ldl_solve(packed, pivots, b, hermitian=True)

    a, b = torch.randn(2, 8, 6, 6, dtype=torch.complex128)
    assert (program(a + a.mH, b)[1] < 0).any()
    assert_matches_eager(program, a + a.mH, b)


@pytest.mark.filterwarnings("ignore:torch.range")
def test_rare_overloads():
    def program(x, k):
        numbers = torch.bitwise_xor(5, k), torch.bitwise_left_shift(3, k), torch.special.zeta(2.5, x), torch.range(1, 4)
        cut = torch.range(-2.5, 5, 1.5, dtype=torch.int32)
        return numbers, cut, x.clone().fill_diagonal_(7, wrap=True), x.polygamma_(1)

    assert_matches_eager(program, torch.rand(7, 2) + 1, torch.arange(4, dtype=torch.uint8))


@pytest.mark.skipif(torch.backends.cpu.get_cpu_capability() == "DEFAULT", reason="eager rounds twice without FMA")
def test_evenly_spaced_values_become_eagers_indices():
    def program(end):
        calls = [(4.3, -3, 50), (0, end, 28), (-14, 190, 37), (0, 10**9 + 7, 11), (-0.7, 2, 1), (3, 4, 0)]
        dtypes = torch.int64, torch.float32, torch.float64
        powers = [torch.logspace(0.7, end, steps, dtype=torch.int64) for steps in (1, 10)]
        return powers, [torch.linspace(*call, dtype=dtype) for call in calls for dtype in dtypes]

    assert_matches_eager(program, torch.tensor(9.5), rtol=0, atol=0)


def test_trigamma_at_and_between_its_poles():
    whole = torch.arange(-5, 3)
    assert_matches_eager(lambda *xs: [x.polygamma(1) for x in xs], whole, whole / 3, whole.double() / 3)
