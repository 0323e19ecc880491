"""Elementwise ops that are written with others."""

from __future__ import annotations

import functools
import math
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_or_false

from bridge.lowering.rules.common import as_tensor, aten, floating, is_integral, looping, wide
from bridge.lowering.table import decomposition

_INTEGER_OF_WIDTH = {2: torch.int16, 4: torch.int32, 8: torch.int64}

decomposition(aten.__lshift__.Scalar, aten.__lshift__.Tensor)(torch.bitwise_left_shift)
decomposition(aten.__rshift__.Scalar, aten.__rshift__.Tensor)(torch.bitwise_right_shift)
decomposition(aten._neg_view.default)(torch.neg)
decomposition(aten._is_all_true.default)(torch.all)
decomposition(aten._is_any_true.default)(torch.any)


def _with_number_as_tensor(function: Any, a: Any, b: Any) -> Tensor:
    dtype = torch.result_type(a, b)
    return function(as_tensor(a, dtype), as_tensor(b, dtype))


for _name in ("and", "or", "xor", "left_shift", "right_shift"):
    _packet = getattr(aten, f"bitwise_{_name}")
    decomposition(_packet.Scalar_Tensor)(functools.partial(_with_number_as_tensor, _packet.Tensor))
decomposition(aten.special_zeta.self_scalar, aten.special_zeta.other_scalar)(
    functools.partial(_with_number_as_tensor, aten.special_zeta.default)
)


@decomposition(aten.signbit.default)
def _sign_bit(x: Tensor) -> Tensor:
    return (x.view(_INTEGER_OF_WIDTH[x.itemsize]) if x.is_floating_point() else x) < 0


@decomposition(aten.exp2.default)
def _exp2(x: Tensor) -> Tensor:
    return (x * math.log(2)).exp() if x.is_complex() else torch.pow(2.0, x.to(floating(x)))


def _logarithm(base: float, x: Tensor) -> Tensor:
    """Exact at the powers of `base`, as in eager, since programs take its floor."""
    if x.is_complex():
        return x.log() / math.log(base)
    exact = x.double()
    estimate = exact.log() / math.log(base)
    return torch.where(base ** estimate.round() == exact, estimate.round(), estimate).to(floating(x))


decomposition(aten.log2.default)(functools.partial(_logarithm, 2.0))
decomposition(aten.log10.default)(functools.partial(_logarithm, 10.0))


@decomposition(aten.frexp.Tensor)
def _frexp(x: Tensor) -> tuple[Tensor, Tensor]:
    bits, is_ordinary = x.double().view(torch.int64), x.isfinite() & (x != 0)
    exponent = torch.where(is_ordinary, ((bits >> 52) & 0x7FF) - 1022, 0)
    return (bits - (exponent << 52)).view(torch.float64).to(x.dtype), exponent.int()


@decomposition(aten.hypot.default)
def _hypot(a: Tensor, b: Tensor) -> Tensor:
    length = torch.complex(*torch.broadcast_tensors(a.double(), b.double())).abs()
    return torch.where(a.isinf() | b.isinf(), math.inf, length).to(torch.result_type(a, b))


@decomposition(aten.gcd.default)
def _greatest_common_divisor(a: Tensor, b: Tensor) -> Tensor:
    def step(a: Tensor, b: Tensor) -> list[Tensor]:
        return [torch.where(b == 0, a, b), a.fmod(torch.where(b == 0, 1, b))]

    dtype = torch.result_type(a, b)
    return looping(lambda _, b: b.any().bool(), step, torch.broadcast_tensors(a.to(dtype), b.to(dtype)))[0].abs()


@decomposition(aten.sign.default)
def _sign(x: Tensor) -> Tensor:
    """PyTorch's sign of NaN is 0."""
    return x.clone() if x.dtype is torch.bool else (x > 0).to(x.dtype) - (x < 0).to(x.dtype)


@decomposition(aten.fmax.default)
def _fmax(a: Tensor, b: Tensor) -> Tensor:
    return torch.where((a > b) | (b != b), a, b)


@decomposition(aten.fmin.default)
def _fmin(a: Tensor, b: Tensor) -> Tensor:
    return torch.where((a < b) | (b != b), a, b)


@decomposition(aten.angle.default)
def _angle(x: Tensor) -> Tensor:
    if x.is_complex():
        return torch.atan2(x.imag, x.real)
    return torch.where(x != x, x, (x < 0).to(floating(x)) * math.pi)


@decomposition(aten.polar.default)
def _polar(radius: Tensor, angle: Tensor) -> Tensor:
    return torch.complex(radius * angle.cos(), radius * angle.sin())


@decomposition(aten.hardshrink_backward.default, aten.softshrink_backward.default)
def _shrink_backward(grad: Tensor, x: Tensor, threshold: float) -> Tensor:
    return torch.where(x.abs() <= threshold, 0, grad)


@decomposition(aten.hash_tensor.default)
def _hash(x: Tensor, dim: Any = (), *, keepdim: bool = False, mode: int = 0) -> Tensor:
    bits = x.long() if is_integral(x.dtype) else x.double().view(torch.int64)
    dims = sorted(k % x.ndim for k in dim or range(x.ndim)) if x.ndim else []
    hashed = torch.ops.prims.xor_sum(bits, dims).view(torch.uint64)
    return functools.reduce(torch.unsqueeze, dims if keepdim else [], hashed)


@decomposition(aten.addbmm.default)
def _add_summed_products(x: Tensor, a: Tensor, b: Tensor, *, beta: Any = 1, alpha: Any = 1) -> Tensor:
    return torch.addmm(x, a.transpose(0, 1).flatten(1), b.flatten(0, 1), beta=beta, alpha=alpha)


@decomposition(aten._int_mm.default)
def _integer_product(a: Tensor, b: Tensor) -> Tensor:
    return a.int() @ b.int()


@decomposition(aten._trilinear.default)
def _trilinear(a: Tensor, b: Tensor, c: Tensor, *dims: Any) -> Tensor:
    """`dims` lists the dimensions that each operand lacks, and then those to sum."""
    letters = [chr(ord("a") + k) for k in range(a.ndim + len(dims[0]))]
    *inputs, result = ("".join(name for k, name in enumerate(letters) if k not in absent) for absent in dims[:4])
    return torch.einsum(f"{','.join(inputs)}->{result}", a, b, c)


@decomposition(aten.cdist.default)
def _distances_of_nothing(a: Tensor, b: Tensor, *_: Any) -> Any:
    return a @ b.mT if guard_or_false(a.numel() * b.numel() == 0) else NotImplemented


@decomposition(aten._cdist_forward.default)
def _distances(a: Tensor, b: Tensor, p: float, compute_mode: int | None) -> Tensor:
    if a.shape[-1] == 0:
        return a @ b.mT
    return torch.linalg.vector_norm(a.unsqueeze(-2) - b.unsqueeze(-3), p, -1)


@decomposition(aten._pdist_forward.default)
def _pairwise_distances(x: Tensor, p: float = 2.0) -> Tensor:
    first, second = torch.triu_indices(x.shape[0], x.shape[0], 1)
    return _distances(x[first].unsqueeze(1), x[second].unsqueeze(1), p, None).flatten()


@decomposition(aten.linalg__powsum.default)
def _sum_of_powers(x: Tensor, order: Any = 2, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Tensor:
    sizes = x.to(dtype or x.dtype).abs()
    return (sizes.to(wide(sizes.dtype)) ** order).sum(dim, keepdim).to(sizes.dtype)
