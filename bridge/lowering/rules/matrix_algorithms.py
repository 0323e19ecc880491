"""Factorizations of one matrix, as JAX loops. JAX's own call LAPACK, which StableHLO alone cannot."""

from __future__ import annotations

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

_MAX_SWEEPS = 40
_TAYLOR_TERMS = 16


def _first_failure(failed: Array) -> Array:
    """LAPACK's `info`: the first position, counted from 1, or 0 for none."""
    return jnp.where(failed.any(), failed.argmax() + 1, 0).astype(jnp.int32)


def cholesky(a: Array) -> tuple[Array, Array]:
    """The lower factor, from the lower triangle."""
    index = jnp.arange(len(a))

    def step(k: Array, factor: Array) -> Array:
        column = a[:, k] - factor @ factor[k].conj()
        root = jnp.sqrt(column[k].real)
        return factor.at[:, k].set(jnp.where(index > k, column / root, jnp.where(index == k, root, 0)))

    factor = lax.fori_loop(0, len(a), step, jnp.zeros_like(a))
    return factor, _first_failure(~(factor.diagonal().real > 0))


def solve_triangular(a: Array, b: Array, *, upper: bool, unit: bool) -> Array:
    index = jnp.arange(len(a))

    def step(count: Array, x: Array) -> Array:
        k = len(a) - 1 - count if upper else count
        row = x[k] if unit else x[k] / a[k, k]
        is_unsolved = index < k if upper else index > k
        return jnp.where(is_unsolved[:, None], x - jnp.outer(a[:, k], row), x).at[k].set(row)

    return lax.fori_loop(0, len(a), step, b)


def _swapped(x: Array, i: Array, j: Array) -> Array:
    return x.at[i].set(x[j]).at[j].set(x[i])


def lu(a: Array) -> tuple[Array, Array, Array]:
    """Both factors in one matrix, the pivots counted from 1, and `info`."""
    rows, columns = map(jnp.arange, a.shape)

    def step(k: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        a, pivots = state
        pivot = jnp.where(rows >= k, abs(a[:, k].real) + abs(a[:, k].imag), -1).argmax()
        a = _swapped(a, k, pivot)
        column = jnp.where((rows > k) & (a[k, k] != 0), a[:, k] / a[k, k], a[:, k])
        a = jnp.where((rows > k)[:, None] & (columns > k), a - jnp.outer(column, a[k]), a)
        return a.at[:, k].set(column), pivots.at[k].set(pivot.astype(jnp.int32) + 1)

    a, pivots = lax.fori_loop(0, min(a.shape), step, (a, jnp.zeros(min(a.shape), jnp.int32)))
    return a, pivots, _first_failure(a.diagonal() == 0)


def permutation(pivots: Array, *, size: int, dtype: Any) -> Array:
    """The matrix P of A = PLU."""
    order = lax.fori_loop(0, len(pivots), lambda k, order: _swapped(order, k, pivots[k] - 1), jnp.arange(size))
    return (jnp.arange(size)[:, None] == order).astype(dtype)


def _norm(x: Array) -> Array:
    largest = abs(x).max()
    return jnp.where(largest > 0, largest * jnp.linalg.norm(x / largest), largest)


def _reflector(a: Array, k: Array) -> Array:
    rows = jnp.arange(len(a))
    return jnp.where(rows > k, a[:, k], rows == k)


def householder(a: Array) -> tuple[Array, Array]:
    """The QR factorization in LAPACK's packed form, with its signs."""
    rows, columns = map(jnp.arange, a.shape)

    def step(k: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        a, taus = state
        head, tail = a[k, k], jnp.where(rows > k, a[:, k], 0)
        is_done = (tail == 0).all() & (head.imag == 0)
        beta = jnp.where(is_done, head.real, -jnp.copysign(_norm(tail.at[k].set(head)), head.real))
        tau = jnp.where(is_done, 0, (beta - head) / beta)
        a = a.at[:, k].set(jnp.where((rows > k) & ~is_done, tail / (head - beta), a[:, k])).at[k, k].set(beta)
        v = _reflector(a, k)
        return jnp.where(columns > k, a - tau.conj() * jnp.outer(v, v.conj() @ a), a), taus.at[k].set(tau)

    return lax.fori_loop(0, min(a.shape), step, (a, jnp.zeros(min(a.shape), a.dtype)))


def householder_product(a: Array, taus: Array) -> Array:
    def step(count: Array, q: Array) -> Array:
        k = len(taus) - 1 - count
        v = _reflector(a, k)
        return q - taus[k] * jnp.outer(v, v.conj() @ q)

    start = jnp.eye(len(a), a.shape[1], dtype=a.dtype)
    return lax.fori_loop(0, len(taus), step, start) if len(taus) else start


def _double(a: Array) -> Array:
    return a.astype(jnp.promote_types(a.dtype, jnp.float64))


def _normalized(a: Array) -> tuple[Array, Array]:
    """In float64, with its largest element scaled to 1, so that squares neither overflow nor vanish."""
    a = _double(a)
    scale = jnp.where(abs(a).max() > 0, abs(a).max(), 1)
    return a / scale, scale


def _rotation(own: Array, other: Array, coupling: Array, is_first: Array, is_active: Array) -> tuple[Array, Array]:
    """For each column, the weights of itself and of its partner that make their `coupling` vanish."""
    gap = other - own
    direction = jnp.where((gap > 0) | ((gap == 0) & is_first), 1, -1)
    tangent = jnp.where(is_active, direction * 2 * coupling.conj() / (abs(gap) + jnp.hypot(gap, 2 * abs(coupling))), 0)
    cosine = lax.rsqrt(1 + abs(tangent) ** 2)
    return cosine, -cosine * tangent


def _sweeps(rotate: Any, a: Array) -> tuple[Array, Array]:
    """Jacobi's method. In round r, columns i and r - i are partners, so that a sweep pairs every two."""
    size = a.shape[1]
    index = jnp.arange(size)

    def one_round(r: Array, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        a, v, moved = state
        partner = (r - index) % size
        a, (own, other) = rotate(a, index, partner)
        return a, v * own + v[:, partner] * other, moved | (abs(other) > 0).any()

    def sweep(state: tuple[Array, Array, Array, Array]) -> tuple[Array, ...]:
        return *lax.fori_loop(0, size, one_round, (*state[:2], jnp.array(False))), state[3] + 1

    start: Any = (a, jnp.eye(size, dtype=a.dtype), jnp.array(True), jnp.array(0))
    return lax.while_loop(lambda state: state[2] & (state[3] < _MAX_SWEEPS), sweep, start)[:2]


def eigh(a: Array) -> tuple[Array, Array]:
    """Rising eigenvalues and their vectors, from the lower triangle."""

    def rotate(a: Array, index: Array, partner: Array) -> tuple[Array, tuple[Array, Array]]:
        is_first, diagonal = index < partner, a.diagonal().real
        coupling = jnp.where(is_first, a[index, partner], a[partner, index].conj())
        is_active = (index != partner) & (abs(coupling) > np.finfo(np.float64).eps / 4)
        own, other = _rotation(diagonal, diagonal[partner], coupling, is_first, is_active)
        a = a * own + a[:, partner] * other
        return a * own[:, None] + a[partner] * other.conj()[:, None], (own, other)

    below = jnp.tril(a, -1)
    full, scale = _normalized(below + below.conj().T + jnp.diag(a.diagonal().real))
    full, vectors = _sweeps(rotate, full)
    values = full.diagonal().real * scale
    order = values.argsort()
    return values[order].astype(a.real.dtype), vectors[:, order].astype(a.dtype)


def svd(a: Array, *, full: bool) -> tuple[Array, Array, Array]:
    if a.shape[0] < a.shape[1]:
        u, values, vh = svd(a.T, full=full)
        return vh.T, values, u.T
    epsilon = np.finfo(np.float64).eps

    def rotate(a: Array, index: Array, partner: Array) -> tuple[Array, tuple[Array, Array]]:
        is_first, squares, products = index < partner, (abs(a) ** 2).sum(0), (a.conj() * a[:, partner]).sum(0)
        coupling = jnp.where(is_first, products, products[partner].conj())
        floor = jnp.maximum(epsilon * jnp.sqrt(len(a) * squares * squares[partner]), epsilon**4)
        own, other = _rotation(
            squares, squares[partner], coupling, is_first, (index != partner) & (abs(coupling) > floor)
        )
        return a * own + a[:, partner] * other, (own, other)

    columns, scale = _normalized(a)
    columns, v = _sweeps(rotate, columns)
    values = jnp.linalg.norm(columns, axis=0)
    order = (-values).argsort()
    # The columns are orthogonal now. QR gives them unit length, and completes the basis where some are zero.
    packed, taus = householder(columns[:, order])
    missing = len(a) - a.shape[1] if full else 0
    signs = jnp.pad(jnp.where(packed.diagonal().real < 0, -1, 1), (0, missing), constant_values=1)
    u = householder_product(jnp.pad(packed, ((0, 0), (0, missing))), taus) * signs
    return u.astype(a.dtype), (values[order] * scale).astype(a.real.dtype), v[:, order].conj().T.astype(a.dtype)


def exponential(a: Array) -> Array:
    """Taylor's series of a matrix scaled to a norm below ½, squared as often as it was halved."""
    exact, identity = _double(a), jnp.eye(len(a))
    norm = abs(exact).sum(0).max()
    halvings = jnp.where(jnp.isfinite(norm), jnp.ceil(jnp.log2(jnp.maximum(2 * norm, 1))), 0)
    small = exact * 0.5**halvings
    series = lax.fori_loop(
        0, _TAYLOR_TERMS, lambda k, x: identity + small @ x / (_TAYLOR_TERMS - k), identity + 0 * small
    )
    return lax.fori_loop(0, halvings.astype(jnp.int32), lambda _, x: x @ x, series).astype(a.dtype)
