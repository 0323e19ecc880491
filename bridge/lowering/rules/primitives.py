"""`torch.ops.prims`, which PyTorch's decompositions emit, as the ATen ops that they equal."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from bridge.lowering.rules.common import aten, is_integral, prims
from bridge.lowering.table import decomposition

_SAME_NAME = """
    abs acos acosh add asin asinh atan atan2 atanh bitwise_and bitwise_not bitwise_or bitwise_xor cat ceil clone
    conj_physical cos cosh digamma eq erf erfc exp expm1 fill floor fmod ge gt igamma igammac le lgamma log log1p lt
    maximum minimum mul ne neg nextafter pow reciprocal remainder reshape round rsqrt sign signbit sin sinh sqrt sub
    tan tanh trunc where frexp gcd hypot exp2 log2 log10 fmax fmin item scalar_tensor
"""
_OTHER_NAME = {
    "bessel_i0": "i0",
    "bessel_i0e": "special_i0e",
    "bessel_i1": "special_i1",
    "bessel_i1e": "special_i1e",
    "bessel_j0": "special_bessel_j0",
    "bessel_j1": "special_bessel_j1",
    "erf_inv": "erfinv",
    "erfcx": "special_erfcx",
    "ndtri": "special_ndtri",
    "rev": "flip",
    "shift_left": "bitwise_left_shift",
    "shift_right_arithmetic": "bitwise_right_shift",
    "spherical_bessel_j0": "special_spherical_bessel_j0",
    "zeta": "special_zeta",
}
_WRITTEN_OUT: dict[str, Callable[..., Any]] = {
    "_make_token": lambda: torch.zeros(0),  # Effects keep the program's order, so a token carries nothing.
    "_sink_tokens": lambda tokens: None,
    "cbrt": lambda x: x.abs().pow(1 / 3).copysign(x),
    "collapse": torch.flatten,
    "copy_strided": lambda x, stride: x.clone(),
    "device_put": lambda x, *_, **__: x.clone(),
    "div": lambda a, b: torch.div(a, b, rounding_mode="trunc" if is_integral(torch.result_type(a, b)) else None),
    "empty": lambda shape, *_, dtype, **__: torch.zeros(shape, dtype=dtype),
    "empty_permuted": lambda shape, *_, dtype, **__: torch.zeros(shape, dtype=dtype),
    "empty_strided": lambda shape, *_, dtype, **__: torch.zeros(shape, dtype=dtype),
    "full": lambda shape, value, *, dtype, **_: torch.full(shape, value, dtype=dtype),
    "full_like": lambda x, value, *, dtype, **_: torch.full_like(x, value, dtype=dtype),
    "imag": lambda x: torch.view_as_real(x.resolve_conj())[..., 1],
    "isfinite": lambda x: x - x == 0,
    "real": lambda x: torch.view_as_real(x.resolve_conj())[..., 0],
    "svd": torch.linalg.svd,
    "view_of_dtype": aten.view.dtype,
}

for _name, _other in ({name: name for name in _SAME_NAME.split()} | _OTHER_NAME).items():
    decomposition(getattr(prims, _name).default)(getattr(aten, _other))
for _name, _function in _WRITTEN_OUT.items():
    decomposition(getattr(prims, _name).default)(_function)


def _product(x: torch.Tensor, dims: Sequence[int]) -> torch.Tensor:
    return functools.reduce(torch.prod, sorted(dims, reverse=True), x)


def _reduction(reduce: Callable[..., torch.Tensor], x: torch.Tensor, dims: Any, *, output_dtype: Any = None) -> Any:
    """Unlike ATen, prims reduce nothing when `dims` is empty, and keep the dtype."""
    dims = list(range(x.ndim)) if dims is None else dims
    return (reduce(x, dims) if dims else x.clone()).to(output_dtype or x.dtype)


_REDUCTIONS: dict[str, Any] = {"sum": aten.sum, "prod": _product, "amax": aten.amax, "amin": aten.amin}
for _name, _function in _REDUCTIONS.items():
    decomposition(getattr(prims, _name).default)(functools.partial(_reduction, _function))


@decomposition(prims.var.default)
def _variance(x: torch.Tensor, dims: Any, correction: float | None = 1, *, output_dtype: Any = None) -> torch.Tensor:
    return torch.var(x.unsqueeze(-1), [*(range(x.ndim) if dims is None else dims), -1], correction=correction)
