"""The primitives of linear algebra, each an algorithm on one matrix mapped over a batch."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch

from bridge import hlo
from bridge.errors import BridgeError
from bridge.hlo import Shape, Spec, Tensor
from bridge.hlo.shapes import matrix_transpose
from bridge.ir.dtypes import numpy_dtype
from bridge.lowering.from_jax import call_jax
from bridge.lowering.routines import routine
from bridge.lowering.rules.common import aten, is_empty, spread, static
from bridge.lowering.table import rule
from bridge.ops.effects import check
from bridge.support.lazy import LazyModule

if TYPE_CHECKING:
    import jax

    from bridge.lowering.rules import eigenvalues
    from bridge.lowering.rules import matrix_algorithms as algorithms
else:
    jax = LazyModule("jax")
    eigenvalues = LazyModule("bridge.lowering.rules.eigenvalues")
    algorithms = LazyModule("bridge.lowering.rules.matrix_algorithms")


def _mapped(function: Callable[..., Any], batch: Shape, out: Sequence[Spec], *operands: Tensor) -> list[Tensor]:
    """`function` for each index of `batch`, with which the shape of every operand and result starts."""
    if is_empty(operands[0]) or any(0 in spec.type.shape for spec in out):
        return [spread(0, spec) for spec in out]
    count = hlo.numel(batch)

    def flat(shape: Shape) -> Shape:
        return count, *static(shape[len(batch) :], "the size of a matrix that torch.linalg factors or solves with")

    rows = [hlo.reshape(x, flat(x.shape)) for x in operands]

    def one(index: Tensor, *results: Tensor) -> list[Tensor]:
        found = call_jax(function, *(hlo.pick(x, 0, index) for x in rows))
        pairs = zip(results, found, strict=True)
        return [hlo.update_slice(old, hlo.unsqueeze(new, 0), [index, *[0] * new.ndim]) for old, new in pairs]

    with jax.default_matmul_precision("highest"):
        if isinstance(count, int):
            results = call_jax(jax.vmap(function), *rows)
        else:
            results = hlo.for_loop(count, one, [hlo.full(flat(spec.shape), 0, spec.dtype) for spec in out])
    return [hlo.reshape(result, spec.shape) for result, spec in zip(results, out, strict=True)]


def _routine(
    name: str, function: Callable[..., Any], out: Sequence[Spec], *operands: Tensor, **constants: bool
) -> list[Tensor]:
    """`_mapped` over the batch of matrices that comes first, as the composite that `cpu` gives to LAPACK."""
    return routine(name, functools.partial(_mapped, function, operands[0].shape[:-2], out), *operands, **constants)


def _adjoint(x: Tensor) -> Tensor:
    return hlo.conjugate(matrix_transpose(x))


def _identity(out: Spec) -> Tensor:
    rows, columns = (hlo.iota(out.shape, len(out.shape) - back) for back in (2, 1))
    return hlo.convert(hlo.compare("EQ", rows, columns), out.dtype)


def _require_finite(name: str, x: Tensor) -> None:
    check(hlo.unary("is_finite", hlo.unary("abs", x)), f"{name}: the input matrix contained non-finite values")


@rule(aten.linalg_cholesky_ex.default)
def _cholesky(out: Sequence[Spec], a: Tensor, *, upper: bool, check_errors: bool) -> list[Tensor]:
    factor, info = _routine("cholesky", algorithms.cholesky, out, _adjoint(a) if upper else a)
    if check_errors:
        check(info <= 0, "linalg.cholesky_ex: the leading minor of order {} is not positive-definite", value=info)
    return [_adjoint(factor) if upper else factor, info]


@rule(aten.linalg_solve_triangular.default)
def _solve_triangular(out: Spec, a: Tensor, b: Tensor, *, upper: bool, left: bool, unitriangular: bool) -> Tensor:
    batch = out.shape[:-2]
    a, b = hlo.full((*batch, *a.shape[-2:]), a, out.dtype), spread(b, out)
    if not left:
        a, b, upper = matrix_transpose(a), matrix_transpose(b), not upper
    solve = functools.partial(algorithms.solve_triangular, upper=upper, unit=unitriangular)
    (x,) = _routine("solve_triangular", solve, [Spec(b.shape, b.dtype)], a, b, upper=upper, unit=unitriangular)
    return x if left else matrix_transpose(x)


@rule(aten.linalg_lu_factor_ex.default)
def _lu(out: Sequence[Spec], a: Tensor, *, pivot: bool, check_errors: bool) -> list[Tensor]:
    if not pivot:
        raise BridgeError("linalg.lu_factor without pivoting does not exist on the CPU", fix="pass pivot=True")
    factors, pivots, info = _routine("lu", algorithms.lu, out, a)
    if check_errors:
        check(info <= 0, "linalg.lu_factor_ex: pivot {} is zero", value=info)
    return [factors, pivots, info]


@rule(aten.lu_unpack.default)
def _unpack_lu(out: Sequence[Spec], factors: Tensor, pivots: Tensor, data: bool, permutes: bool) -> list[Tensor]:
    p, lower, upper = (spread(0, spec) for spec in out)
    if permutes and is_empty(pivots):
        p = _identity(out[0])
    elif permutes:
        size = factors.shape[-2]
        is_inside = (pivots >= 1) & (pivots <= hlo.as_tensor(size, pivots.dtype))
        check(is_inside, "pivot {} is out of range", value=pivots)
        permutation = functools.partial(algorithms.permutation, size=size, dtype=numpy_dtype(p.dtype))  # type: ignore[arg-type]
        (p,) = _mapped(permutation, pivots.shape[:-1], out[:1], hlo.select(is_inside, pivots, 1))
    if data:
        rank = factors.ndim
        is_below = hlo.iota(factors.shape, rank - 2) > hlo.iota(factors.shape, rank - 1)
        lower = hlo.slice(hlo.select(is_below, factors, 0), [0] * rank, out[1].shape) + _identity(out[1])
        upper = hlo.slice(hlo.select(is_below, 0, factors), [0] * rank, out[2].shape)
    return [p, lower, upper]


@rule(aten.geqrf.default)
def _householder(out: Sequence[Spec], a: Tensor) -> list[Tensor]:
    return _routine("householder", algorithms.householder, out, a)


@rule(aten.linalg_householder_product.default)
def _householder_product(out: Spec, a: Tensor, taus: Tensor) -> Tensor:
    return _routine("householder_product", algorithms.householder_product, [out], a, taus)[0]


@rule(aten._linalg_eigh.default)
def _eigh(out: Sequence[Spec], a: Tensor, triangle: str, with_vectors: bool) -> list[Tensor]:
    count, lower = 1 + with_vectors, _adjoint(a) if triangle.upper() == "U" else a
    found = _routine("eigh", lambda x: algorithms.eigh(x)[:count], out[:count], lower, vectors=with_vectors)
    return found if with_vectors else [*found, spread(0, out[1])]


@rule(aten.linalg_eig.default)
def _eig(out: Sequence[Spec], a: Tensor) -> list[Tensor]:
    _require_finite("linalg.eig", a)
    *results, has_converged = _routine("eig", eigenvalues.eig, [*out, Spec(a.shape[:-2], torch.bool)], a)
    if not is_empty(a):
        check(has_converged, "linalg.eig: the algorithm failed to converge")
    return results


@rule(aten._linalg_svd.default)
def _svd(out: Sequence[Spec], a: Tensor, full: bool, with_vectors: bool, **_: Any) -> list[Tensor]:
    _require_finite("linalg.svd", a)
    if not with_vectors:
        (values,) = _routine("svd", lambda x: algorithms.svd(x, full=False)[1], out[1:2], a, full=False, vectors=False)
        return [spread(0, out[0]), values, spread(0, out[2])]
    if is_empty(a):
        return [_identity(out[0]), spread(0, out[1]), _identity(out[2])]
    return _routine("svd", functools.partial(algorithms.svd, full=full), out, a, full=full, vectors=True)


@rule(aten.linalg_matrix_exp.default)
def _exponential(out: Spec, a: Tensor) -> Tensor:
    return _mapped(algorithms.exponential, a.shape[:-2], [out], a)[0]
