"""Eigenvalues and eigenvectors of a general matrix, as JAX loops: the shifted QR algorithm, in complex128."""

from __future__ import annotations

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

_EPSILON = float(np.finfo(np.float64).eps)
_MAX_STEPS_PER_VALUE = 60
_BALANCING_SWEEPS = 8
Pair = tuple[Array, Array]


def _balanced(a: Array) -> Pair:
    """A similar matrix whose rows and columns have like norms, and the powers of two that scale it."""
    index = jnp.arange(len(a))

    def step(count: Array, state: Pair) -> Pair:
        a, scales = state
        k = count % len(a)
        column, row = (jnp.where(index == k, 0, abs(line)).sum() for line in (a[:, k], a[k]))
        power = jnp.where((column > 0) & (row > 0), jnp.round((jnp.log2(row) - jnp.log2(column)) / 2), 0)
        factors = jnp.where(index == k, 2.0**power, 1)
        return a * factors / factors[:, None], scales * factors

    return lax.fori_loop(0, _BALANCING_SWEEPS * len(a), step, (a, jnp.ones(len(a))))


def _rotated(state: Pair, k: Array, x: Array, y: Array) -> Pair:
    """Both sides of the matrix, and the basis, after the rotation in the plane k, k + 1 that takes (x, y) to (r, 0)."""
    norm = jnp.hypot(abs(x), abs(y))
    c, s = jnp.where(y == 0, 1, x / norm), jnp.where(y == 0, 0, y / norm)

    def mixed(matrix: Array, axis: int, c: Array, s: Array) -> Array:
        first, second = (lax.dynamic_slice_in_dim(matrix, k + offset, 1, axis) for offset in (0, 1))
        lines = jnp.concatenate([c * first + s * second, c.conj() * second - s.conj() * first], axis)
        return lax.dynamic_update_slice_in_dim(matrix, lines, k, axis)

    return mixed(mixed(state[0], 0, c.conj(), s.conj()), 1, c, s), mixed(state[1], 1, c, s)


def _hessenberg(a: Array) -> Pair:
    def clear(column: Array, state: Pair) -> Pair:
        def step(count: Array, state: Pair) -> Pair:
            k = len(a) - 2 - count
            return _rotated(state, k, state[0][k, column], state[0][k + 1, column])

        return lax.fori_loop(0, len(a) - 2 - column, step, state)

    return lax.fori_loop(0, len(a) - 2, clear, (a, jnp.eye(len(a), dtype=a.dtype)))


def _schur(a: Array) -> tuple[Array, Array, Array]:
    """The triangular form of a matrix whose largest element is 1, its basis, and whether the iteration converged."""
    index = jnp.arange(len(a))

    def deflated(h: Array) -> Array:
        below, sizes = abs(h.diagonal(-1)), abs(h.diagonal())
        is_small = below <= _EPSILON * jnp.maximum(sizes[1:] + sizes[:-1], _EPSILON)
        return jnp.where((index[:, None] > index + 1) | jnp.diag(is_small, -1), 0, h)

    def step(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        h, basis, count = state
        is_coupled = jnp.pad(h.diagonal(-1) != 0, (1, 0))
        last = jnp.where(is_coupled, index, 0).max()
        first = jnp.where(~is_coupled & (index < last), index, 0).max()
        # Wilkinson's shift, and now and then another, since that one leaves a permutation matrix as it is.
        half, product = (h[last - 1, last - 1] - h[last, last]) / 2, h[last - 1, last] * h[last, last - 1]
        root = jnp.sqrt(half * half + product)
        larger = jnp.where(abs(half + root) >= abs(half - root), half + root, half - root)
        offset = jnp.where(count % 10 == 9, 0.75 * abs(h[last, last - 1]), -product / jnp.where(larger == 0, 1, larger))
        shift = h[last, last] + offset

        def chase(k: Array, pair: Pair) -> Pair:
            column = jnp.maximum(k - 1, first)
            return _rotated(pair, k, pair[0][k, column] - jnp.where(k == first, shift, 0), pair[0][k + 1, column])

        h, basis = lax.fori_loop(first, last, chase, (h, basis))
        return deflated(h), basis, count + 1

    def is_going(state: tuple[Array, Array, Array]) -> Array:
        return (state[0].diagonal(-1) != 0).any() & (state[2] < _MAX_STEPS_PER_VALUE * len(a))

    h, basis = _hessenberg(a)
    h, basis, _ = lax.while_loop(is_going, step, (deflated(h), basis, jnp.array(0)))
    return h, basis, (h.diagonal(-1) == 0).all()


def _triangular_vectors(t: Array) -> Array:
    index, values = jnp.arange(len(t)), t.diagonal()

    def step(count: Array, vectors: Array) -> Array:
        k = len(t) - 1 - count
        gaps, floor = values - values[k], _EPSILON * jnp.maximum(abs(values), _EPSILON)
        row = jnp.where(index > k, t[k], 0) @ vectors / jnp.where(abs(gaps) < floor, floor, gaps)
        vectors = vectors.at[k].set(jnp.where(index > k, row, vectors[k]))
        return vectors / jnp.maximum(abs(vectors[k]), 1)  # A repeated value would make them overflow.

    return lax.fori_loop(0, len(t), step, jnp.eye(len(t), dtype=t.dtype))


def _made_real(values: Array) -> Array:
    """Of a real matrix's values, one that lies nearer its own conjugate than any other does is real."""
    distances = abs(values[:, None] - values.conj())
    is_real = (distances.diagonal() <= distances.min(1)) | (abs(values.imag) <= 4 * _EPSILON * abs(values).max())
    partners = (values + values[distances.argmin(1)].conj()) / 2
    return jnp.where(is_real, values.real, partners)


def eig(a: Array) -> tuple[Array, Array, Array]:
    """The values, vectors of unit length whose largest element is real, and whether the iteration converged."""
    balanced, scales = _balanced(a.astype(jnp.complex128))
    size = jnp.where(abs(balanced).max() > 0, abs(balanced).max(), 1)
    t, basis, has_converged = _schur(balanced / size) if len(a) > 1 else (balanced / size, jnp.eye(1), jnp.array(True))
    values = t.diagonal() if jnp.iscomplexobj(a) else _made_real(t.diagonal())
    vectors = scales[:, None] * (basis @ _triangular_vectors(t))
    vectors /= vectors[abs(vectors).argmax(0), jnp.arange(len(a))]
    dtype = jnp.promote_types(a.dtype, jnp.complex64)
    return (values * size).astype(dtype), (vectors / jnp.linalg.norm(vectors, axis=0)).astype(dtype), has_converged
