"""Solvers, inverses and determinants, written with the factorizations."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, linalg

from bridge.lowering.rules.common import aten, require
from bridge.lowering.table import decomposition


@decomposition(aten._linalg_check_errors.default)
def _check_errors(info: Tensor, name: str, *, is_matrix: bool) -> None:
    require(info == 0, f"{name}: the input matrix is {'not positive-definite' if 'cholesky' in name else 'singular'}")


def _identity_like(a: Tensor) -> Tensor:
    return torch.eye(a.shape[-1], dtype=a.dtype).expand(a.shape)


@decomposition(*[aten.cholesky.default] if hasattr(aten, "cholesky") else [])  # PyTorch 2.14 has dropped it.
def _cholesky(a: Tensor, upper: bool = False) -> Tensor:
    return linalg.cholesky(a, upper=upper)


@decomposition(aten.cholesky_solve.default)
def _cholesky_solve(b: Tensor, factor: Tensor, upper: bool = False) -> Tensor:
    lower = factor.mH if upper else factor
    return linalg.solve_triangular(lower.mH, linalg.solve_triangular(lower, b, upper=False), upper=True)


@decomposition(aten.cholesky_inverse.default)
def _cholesky_inverse(factor: Tensor, upper: bool = False) -> Tensor:
    require(factor.diagonal(0, -2, -1) != 0, "cholesky_inverse: a diagonal element is zero")
    return _cholesky_solve(_identity_like(factor), factor, upper)


@decomposition(aten.triangular_solve.default)
def _triangular_solve(b: Tensor, a: Tensor, upper: bool = True, transpose: bool = False, unit: bool = False) -> Any:
    x = linalg.solve_triangular(a.mT if transpose else a, b, upper=upper != transpose, unitriangular=unit)
    return x, a.expand(*x.shape[:-2], *a.shape[-2:]).clone()


@decomposition(aten.linalg_lu.default)
def _lu(a: Tensor, *, pivot: bool = True) -> Any:
    return tuple(torch.lu_unpack(*linalg.lu_factor_ex(a, pivot=pivot)[:2]))


@decomposition(aten.linalg_lu_solve.default)
def _lu_solve(factors: Tensor, pivots: Tensor, b: Tensor, *, left: bool = True, adjoint: bool = False) -> Tensor:
    if not left:
        return _lu_solve(factors, pivots, b.mH, adjoint=not adjoint).mH.resolve_conj()
    batch = torch.broadcast_shapes(factors.shape[:-2], b.shape[:-2])
    b = b.expand(*batch, *b.shape[-2:])
    if b.numel() == 0:
        return b.clone()
    p = torch.lu_unpack(factors, pivots, unpack_data=False)[0].real
    rows = p.argmax(-1 if adjoint else -2).unsqueeze(-1).expand(b.shape)
    if adjoint:
        halfway = linalg.solve_triangular(factors.mH, b, upper=False)
        return linalg.solve_triangular(factors.mH, halfway, upper=True, unitriangular=True).gather(-2, rows)
    halfway = linalg.solve_triangular(factors, b.gather(-2, rows), upper=False, unitriangular=True)
    return linalg.solve_triangular(factors, halfway, upper=True)


def _is_vector(a: Tensor, b: Tensor) -> bool:
    return b.ndim == 1 or (b.ndim == a.ndim - 1 and b.shape == a.shape[:-1])


@decomposition(aten._linalg_solve_ex.default)
def _solve(a: Tensor, b: Tensor, *, left: bool = True, check_errors: bool = False) -> tuple[Tensor, ...]:
    factors, pivots, info = linalg.lu_factor_ex(a, check_errors=check_errors)
    x = _lu_solve(factors, pivots, b.unsqueeze(-1) if _is_vector(a, b) else b, left=left)
    return x.squeeze(-1) if _is_vector(a, b) else x, factors, pivots, info


@decomposition(aten.linalg_inv_ex.default)
def _inverse(a: Tensor, *, check_errors: bool = False) -> tuple[Tensor, Tensor]:
    x, *_, info = _solve(a, _identity_like(a), check_errors=check_errors)
    return x, info


def _signed_diagonal(a: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Numbers whose product is the determinant, then the LU factorization."""
    # Eager factors the transpose of a contiguous real matrix, and its gradient formulas count on that.
    factors, pivots, _ = linalg.lu_factor_ex(a.mT if a.is_contiguous() and not a.is_complex() else a)
    diagonal = factors.diagonal(0, -2, -1)
    return torch.where(pivots == torch.arange(1, a.shape[-1] + 1), diagonal, -diagonal), factors, pivots


@decomposition(aten._linalg_det.default)
def _determinant(a: Tensor) -> tuple[Tensor, ...]:
    diagonal, *factorization = _signed_diagonal(a)
    return diagonal.prod(-1), *factorization


@decomposition(aten._linalg_slogdet.default)
def _log_determinant(a: Tensor) -> tuple[Tensor, ...]:
    diagonal, *factorization = _signed_diagonal(a)
    return diagonal.sgn().prod(-1), diagonal.abs().log().sum(-1), *factorization


@decomposition(aten.linalg_eigvals.default, aten._linalg_eigvals.default)
def _eigenvalues(a: Tensor) -> Tensor:
    return linalg.eig(a).eigenvalues


def _orthogonal(packed: Tensor, taus: Tensor, columns: int) -> Tensor:
    return linalg.householder_product(aten.constant_pad_nd(packed, [0, columns - packed.shape[-1]]), taus)


@decomposition(aten.linalg_qr.default)
def _qr(a: Tensor, mode: str = "reduced") -> tuple[Tensor, Tensor]:
    packed, taus = torch.geqrf(a)
    size = a.shape[-2] if mode == "complete" else taus.shape[-1]
    return a.new_empty(0) if mode == "r" else _orthogonal(packed, taus, size), packed[..., :size, :].triu()


@decomposition(aten.ormqr.default)
def _multiply_by_q(packed: Tensor, taus: Tensor, other: Tensor, left: bool = True, transpose: bool = False) -> Tensor:
    q = _orthogonal(packed, taus, packed.shape[-2])
    q = q.mH if transpose else q
    return q @ other if left else other @ q


@decomposition(aten.linalg_pinv.atol_rtol_tensor)
def _pseudoinverse(a: Tensor, *, atol: Any = None, rtol: Any = None, hermitian: bool = False) -> Tensor:
    if a.numel() == 0:
        return a.mT.clone()
    if hermitian:
        values, u = linalg.eigh(a)
        vh = u.mH
    else:
        u, values, vh = linalg.svd(a, full_matrices=False)
    atol = torch.zeros((), dtype=torch.float64) if atol is None else atol
    rtol = torch.where(atol > 0, 0, torch.finfo(a.dtype).eps * max(a.shape[-2:])) if rtol is None else rtol
    floor = torch.maximum(atol.unsqueeze(-1), rtol.unsqueeze(-1) * values.abs().amax(-1, keepdim=True))
    return (vh.mH * torch.where(values.abs() > floor, 1 / values, 0).unsqueeze(-2)) @ u.mH
