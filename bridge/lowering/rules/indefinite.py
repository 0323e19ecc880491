"""Bunch and Kaufman's LDL factorization of a symmetric matrix, with LAPACK's pivots and packed form."""

from __future__ import annotations

import torch
from torch import Tensor

from bridge.lowering.rules.common import aten, looping, require
from bridge.lowering.table import decomposition

_THRESHOLD = (1 + 17**0.5) / 8


def _size(x: Tensor) -> Tensor:
    return x.real.abs() + x.imag.abs() if x.is_complex() else x.abs()


def _mirrored(x: Tensor, hermitian: bool) -> Tensor:
    return x.mH if hermitian else x.mT


def _from_lower(a: Tensor, hermitian: bool) -> Tensor:
    diagonal = a.diagonal(0, -2, -1)
    return a.tril(-1) + _mirrored(a.tril(-1), hermitian) + (diagonal.real if hermitian else diagonal).diag_embed()


def _column(a: Tensor, k: Tensor) -> Tensor:
    """`k` has one position for each matrix, in a last dimension of size 1."""
    return a.gather(-1, k.unsqueeze(-1).expand(*a.shape[:-1], 1)).squeeze(-1)


def _rows_swapped(a: Tensor, first: Tensor, second: Tensor) -> Tensor:
    index = torch.arange(a.shape[-2])
    order = torch.where(index == first, second, torch.where(index == second, first, index))
    return a.gather(-2, order.unsqueeze(-1).expand(a.shape))


def _pivot(rest: Tensor, k: Tensor) -> tuple[Tensor, Tensor]:
    """The row to bring up, and whether the pivot is a block of two."""
    index, sizes = torch.arange(rest.shape[-1]), _size(rest)
    own = _column(sizes, k).gather(-1, k)
    largest, row = torch.where(index > k, _column(sizes, k), 0).max(-1, keepdim=True)
    rival = torch.where((index >= k) & (index != row), _column(sizes, row), 0).amax(-1, keepdim=True)
    moves = (own < _THRESHOLD * largest) & (own < _THRESHOLD * largest * (largest / rival))
    return torch.where(moves, row, k), moves & (_column(sizes, row).gather(-1, row) < _THRESHOLD * rival)


@decomposition(aten.linalg_ldl_factor_ex.default)
def _factor(a: Tensor, *, hermitian: bool = False, check_errors: bool = False) -> tuple[Tensor, ...]:
    def step(k: Tensor, rest: Tensor, packed: Tensor, pivots: Tensor) -> tuple[Tensor, ...]:
        """Each matrix has its own next column, and waits at the last one when it is done."""
        index = torch.arange(rest.shape[-1])
        is_going, k = k < rest.shape[-1], k.clamp(max=rest.shape[-1] - 1)
        row, is_block = _pivot(rest, k)
        last = k + is_block
        rest = _rows_swapped(_rows_swapped(rest, last, row).mT, last, row).mT
        left, right = _column(rest, k), torch.where(is_block, _column(rest, last), 0)
        p, q, r, s = (column.gather(-1, at) for at in (k, last) for column in (left, right))
        r, s, is_below = torch.where(is_block, r, 0), torch.where(is_block, s, 1), index > last
        determinant = p * s - q * r
        first = torch.where(is_below & (determinant != 0), (left * s - right * r) / determinant, 0)
        second = torch.where(is_below & is_block, (right * p - left * q) / determinant, 0)
        rest = rest - torch.stack([first, second], -1) @ _mirrored(torch.stack([left, right], -1), hermitian)
        for at, factor, own in ((last, second, right), (k, first, left)):
            is_written = (is_going & (index == at)).unsqueeze(-2)
            packed = torch.where(is_written, torch.where(is_below, factor, own).unsqueeze(-1), packed)
        pivots = torch.where(is_going & (index >= k), torch.where(is_block, -row - 1, row + 1), pivots)
        return last + 1, rest, packed, pivots

    if a.numel() == 0:
        return a.clone(), a.new_zeros(a.shape[:-1], dtype=torch.int32), a.new_zeros(a.shape[:-2], dtype=torch.int32)
    start = torch.zeros(*a.shape[:-2], 1, dtype=torch.int64), _from_lower(a, hermitian), torch.zeros_like(a)
    blank = torch.zeros(a.shape[:-1], dtype=torch.int64)
    _, _, packed, pivots = looping(lambda k, rest, *_: (k < rest.shape[-1]).any(), step, (*start, blank))
    is_zero = (pivots > 0) & (packed.diagonal(0, -2, -1) == 0)
    if check_errors:
        require(~is_zero, "linalg.ldl_factor_ex: the input matrix is singular")
    return packed.tril(), pivots.int(), torch.where(is_zero.any(-1), is_zero.byte().argmax(-1) + 1, 0).int()


@decomposition(aten.linalg_ldl_solve.default)
def _solve(packed: Tensor, pivots: Tensor, b: Tensor, *, hermitian: bool = False) -> Tensor:
    """The eliminations, applied to the identity, give the T for which T A Tᴴ is the block diagonal."""

    def step(k: Tensor, t: Tensor, factors: Tensor, rows: Tensor, places: Tensor) -> tuple[Tensor, ...]:
        t = _rows_swapped(t, *(x.index_select(-1, k) for x in (places, rows)))
        return k + 1, t - factors.index_select(-1, k) * t.index_select(-2, k)

    if packed.numel() == 0:
        return packed @ b
    index, is_paired = torch.arange(packed.shape[-1]), pivots < 0
    require((pivots != 0) & (pivots.abs() <= packed.shape[-1]), "linalg.ldl_solve: a pivot is out of range")
    opens_block = is_paired & (is_paired.cumsum(-1) % 2 == 1)
    in_block = index.unsqueeze(-1) <= (index + opens_block).unsqueeze(-2)
    # A block makes its one swap at its first column.
    rows, places = torch.where(is_paired & ~opens_block, index, pivots.abs() - 1), index + opens_block
    start = torch.zeros(1, dtype=torch.int64), torch.eye(packed.shape[-1], dtype=packed.dtype).expand(packed.shape)
    given = torch.where(in_block, 0, packed), rows, places
    _, t = looping(lambda k, t, *_: (k < t.shape[-1]).any(), step, start, given)
    blocks = _from_lower(torch.where(in_block, packed, 0), hermitian)
    return _mirrored(t, hermitian) @ (torch.linalg.solve_ex(blocks, t).result @ b)
