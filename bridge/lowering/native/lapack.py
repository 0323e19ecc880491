"""Factorizations by the LAPACK that PyTorch itself is linked with, called from a kernel for each matrix of a batch."""

from __future__ import annotations

import ctypes
import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from bridge import hlo
from bridge import kernels as k
from bridge.adapters.torch import linked_function
from bridge.hlo import Spec, Tensor
from bridge.hlo.shapes import matrix_transpose
from bridge.ir.dtypes import numpy_dtype
from bridge.kernels.control import call_address
from bridge.kernels.process import Global, eager_float_mode, float_mode
from bridge.kernels.threads import thread_count

_PREFIXES = {torch.float32: "s", torch.float64: "d", torch.complex64: "c", torch.complex128: "z"}
_COMPLEX_NAMES = {"syevd": "heevd", "orgqr": "ungqr"}
_BASES = ("potrf", "trsm", "getrf", "geqrf", "orgqr", "syevd", "gesdd", "geev")
_NAMES = [f"{p}{_COMPLEX_NAMES.get(base, base) if p in 'cz' else base}_" for base in _BASES for p in "sdcz"]
_MAX_ARGUMENTS = 20
_MAX_ELEMENTS = 1 << 28  # The sizes of its work arrays must fit 32 bits.
_routines = Global("lapack", (ctypes.c_int64 * (len(_NAMES) + 1))())
_routines.memory[:] = [linked_function(name) or 0 for name in (*_NAMES, "MKL_Set_Num_Threads_Local")]


def has_routines(x: Tensor) -> bool:
    """Whether LAPACK can take this batch of matrices."""
    return (
        x.dtype in _PREFIXES
        and x.ndim > 1
        and 0 < math.prod(x.type.shape[-2:]) < _MAX_ELEMENTS
        and all(_routines.memory[:-1])
    )


def _kernel(frame: k.Frame) -> None:
    """The plan has the routine and the count of matrices, and then a result and a stride, or -1 and a value."""
    plan, routines = frame.operand(0, torch.int64), _routines.pointer()
    with k.when(routines[len(_NAMES)] != 0):  # MKL's setting is not shared between threads.
        call_address(routines[len(_NAMES)], torch.int32, thread_count.pointer()[0].to(torch.int32))
    with float_mode(eager_float_mode.pointer()), k.loop(plan[1]) as matrix:
        arguments = []
        for place in range(2, 2 + 2 * _MAX_ARGUMENTS, 2):
            array = frame.result(k.maximum(plan[place], 0), torch.int8) + matrix * plan[place + 1]
            address = k.select(plan[place] < 0, (plan + place + 1).address, array.address)
            arguments.append(k.select(plan[place] == -2, 1, address))  # Fortran adds the length of each string.
        call_address(routines[plan[0]], None, *arguments)


_LIBRARY = k.Library("bridge_lapack", {"call": _kernel}, sources=[__name__])


@dataclasses.dataclass(frozen=True)
class _Work:
    """A work array. With no `size` it stands for two arguments, the array and the length that the routine asks for."""

    dtype: torch.dtype
    size: int | None = None


def _asked_sizes(address: int, arguments: Sequence[Any]) -> list[int]:
    """LAPACK answers a length of -1 by writing the best one into the array."""
    cells, answers = [], []
    for argument in arguments:
        is_literal = isinstance(argument, int | str)
        dtype = np.int32 if is_literal else numpy_dtype(argument.dtype)
        cells.append(np.array([_literal(argument) if is_literal else 0], dtype))
        if isinstance(argument, _Work) and argument.size is None:
            answers.append(cells[-1])
            cells.append(np.array([-1], np.int32))
    if answers:
        pointers = [cell.ctypes.data for cell in cells] + [1] * (_MAX_ARGUMENTS - len(cells))
        ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * _MAX_ARGUMENTS)(address)(*pointers)
    return [int(answer[0].real * 1.001) + 1 for answer in answers]  # A float32 may have rounded it down.


def _literal(value: int | str) -> int:
    return ord(value) if isinstance(value, str) else value


def _call(base: str, *arguments: Any) -> list[Tensor]:
    """Call a routine, and return its arrays but for those to work in.

    A `Tensor` is a batch of arrays that it may overwrite, a `Spec` is one result, and an int or a letter is a constant.
    LAPACK reads a matrix by columns, so callers transpose it.
    """
    first = next(x for x in arguments if isinstance(x, Tensor))
    batch, position = first.shape[:-2], 4 * _BASES.index(base) + list(_PREFIXES).index(first.dtype)
    sizes, count = iter(_asked_sizes(_routines.memory[position], arguments)), math.prod(batch)
    plan, types, operands, in_place, kept = [[position, count]], [], [], {}, []  # type: ignore[var-annotated]
    for argument in arguments:
        if isinstance(argument, int | str):
            plan.append([-1, _literal(argument)])
        elif isinstance(argument, _Work):
            size = argument.size or next(sizes)
            plan += [[len(types), 0], *([] if argument.size else [[-1, size]])]  # type: ignore[list-item]
            types.append(hlo.tensor_type([size], argument.dtype))
        else:
            shape = argument.shape if isinstance(argument, Tensor) else (*batch, *argument.shape)
            plan.append([len(types), math.prod(shape[len(batch) :]) * argument.dtype.itemsize])
            if isinstance(argument, Tensor):
                operands.append(argument)
                in_place[len(types)] = len(operands)
            kept.append(len(types))
            types.append(hlo.tensor_type(shape, argument.dtype))
    plan += [[-2, 0]] * (_MAX_ARGUMENTS + 1 - len(plan))
    results = hlo.custom_call(_LIBRARY.target("call"), types, [hlo.constant(plan), *operands], in_place=in_place)
    return [results[j] for j in kept]


_INFO = Spec((), torch.int32)


def _for_each_matrix(flag: Tensor, x: Tensor) -> Tensor:
    return hlo.broadcast_in_dim(flag, x.shape, range(flag.ndim))


def _iterative(routine: Callable[..., list[Tensor]]) -> Callable[..., list[Tensor]]:
    """Keep numbers that are not finite from a routine that may hang on them. They, and a failure, give NaN."""

    @functools.wraps(routine)
    def run(a: Tensor, **options: Any) -> list[Tensor]:
        is_finite = hlo.reduce("and", hlo.unary("is_finite", hlo.unary("abs", a)), [a.ndim - 2, a.ndim - 1])
        *results, info = routine(hlo.select(_for_each_matrix(is_finite, a), a, 0), **options)
        is_right = is_finite & hlo.compare("EQ", info, 0)
        return [hlo.select(_for_each_matrix(is_right, x), x, math.nan) for x in results]

    return run


def _lower(a: Tensor) -> Tensor:
    return hlo.select(hlo.iota(a.shape, a.ndim - 2) >= hlo.iota(a.shape, a.ndim - 1), a, 0)


def _side(a: Tensor) -> int:
    """The order of a square matrix. The smaller size of any other keeps LAPACK inside its memory."""
    return min(a.type.shape[-2:])


def cholesky(a: Tensor) -> list[Tensor]:
    factor, info = _call("potrf", "L", _side(a), matrix_transpose(a), a.shape[-2], _INFO)
    return [_lower(matrix_transpose(factor)), info]


def solve_triangular(a: Tensor, b: Tensor, *, upper: bool, unit: bool) -> list[Tensor] | None:
    *batch, rows, columns = b.shape
    if (a.shape, a.dtype) != ((*batch, rows, rows), b.dtype):
        return None
    # Read by columns, both are transposed, so the matrix goes on the right.
    letters, one = ("R", "L" if upper else "U", "N", "U" if unit else "N"), hlo.full((*batch, 1, 1), 1, a.dtype)
    return _call("trsm", *letters, columns, rows, one, a, rows, b, columns)[2:]


def lu(a: Tensor) -> list[Tensor]:
    rows, columns = a.shape[-2:]
    factors, pivots, info = _call(
        "getrf", rows, columns, matrix_transpose(a), rows, Spec((_side(a),), torch.int32), _INFO
    )
    return [matrix_transpose(factors), pivots, info]


def householder(a: Tensor) -> list[Tensor]:
    rows, columns = a.shape[-2:]
    packed, taus, _ = _call(
        "geqrf", rows, columns, matrix_transpose(a), rows, Spec((_side(a),), a.dtype), _Work(a.dtype), _INFO
    )
    return [matrix_transpose(packed), taus]


def householder_product(a: Tensor, taus: Tensor) -> list[Tensor] | None:
    *batch, rows, columns = a.type.shape
    if (taus.shape[:-1], taus.dtype) != (tuple(batch), a.dtype) or not rows >= columns >= taus.type.shape[-1]:
        return None
    return [
        matrix_transpose(
            _call("orgqr", rows, columns, taus.shape[-1], matrix_transpose(a), rows, taus, _Work(a.dtype), _INFO)[0]
        )
    ]


@_iterative
def _eigh(a: Tensor, *, vectors: bool) -> list[Tensor]:
    real, size = a.dtype.to_real(), _side(a)
    work = _Work(a.dtype), *[_Work(real)] * a.dtype.is_complex, _Work(torch.int32)
    basis, values, info = _call(
        "syevd", "V" if vectors else "N", "L", size, matrix_transpose(a), a.shape[-2], Spec((size,), real), *work, _INFO
    )
    return [values, *[matrix_transpose(basis)] * vectors, info]


def eigh(a: Tensor, *, vectors: bool) -> list[Tensor]:
    return _eigh(_lower(a), vectors=vectors)


@_iterative
def svd(a: Tensor, *, full: bool, vectors: bool) -> list[Tensor]:
    (rows, columns), size, real = a.type.shape[-2:], _side(a), a.dtype.to_real()
    left, right = (
        (((rows, rows), (columns, columns)) if full else ((size, rows), (columns, size))) if vectors else [(1, 1)] * 2
    )
    real_work = [_Work(real, size * (5 * size + 2 * max(rows, columns) + 7))] * a.dtype.is_complex
    _, values, u, vh, info = _call(
        "gesdd",
        ("A" if full else "S") if vectors else "N",
        *(rows, columns, matrix_transpose(a), rows, Spec((size,), real)),
        *(Spec(left, a.dtype), left[1], Spec(right, a.dtype), right[1]),
        *(_Work(a.dtype), *real_work, _Work(torch.int32, 8 * size), _INFO),
    )
    return [matrix_transpose(u), values, matrix_transpose(vh), info] if vectors else [values, info]


@_iterative
def _eig(a: Tensor) -> list[Tensor]:
    size, last = _side(a), a.ndim - 1
    values = [Spec((size,), a.dtype)] * (1 if a.dtype.is_complex else 2)
    bases = Spec((1,), a.dtype), 1, Spec((size, size), a.dtype), size
    work = _Work(a.dtype), *[_Work(a.dtype.to_real(), 2 * size)] * a.dtype.is_complex
    _, *parts, _, basis, info = _call(
        "geev", "N", "V", size, matrix_transpose(a), a.shape[-2], *values, *bases, *work, _INFO
    )
    basis = matrix_transpose(basis)
    if a.dtype.is_complex:
        return [*parts, basis, info]
    # A pair of conjugate vectors is stored as its real part and then its imaginary one.
    sign, zeros = hlo.broadcast_in_dim(parts[1], basis.shape, [*range(last - 1), last]), [0] * last
    earlier, later = (hlo.pad(basis, 0, [*zeros, shift], [*zeros, -shift]) for shift in (1, -1))
    imaginary = hlo.select(sign > 0, later, hlo.select(sign < 0, -basis, 0))
    return [hlo.make_complex(*parts), hlo.make_complex(hlo.select(sign < 0, earlier, basis), imaginary), info]


def eig(a: Tensor) -> list[Tensor]:
    values, basis = _eig(a)
    return [values, basis, hlo.reduce("and", hlo.compare("EQ", values, values), [values.ndim - 1])]
