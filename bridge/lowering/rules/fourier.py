"""Fourier transforms."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch

from bridge import hlo
from bridge.adapters.mlir import stablehlo
from bridge.hlo import Shape, Spec, Tensor
from bridge.lowering.rules.common import aten, axis, is_empty, prims, spread, static
from bridge.lowering.table import decomposition, rule

Ints = Sequence[int]


def _lengths(shape: Shape, dims: Ints) -> list[int]:
    return static([shape[dim] for dim in dims], "the length of an FFT (torch.fft)")


def _transform(kind: str, x: Tensor, dim: int, length: int) -> Tensor:
    """StableHLO transforms the last dimension, and divides an inverse transform by its length."""
    order = list(range(x.ndim))
    order[dim], order[-1] = order[-1], order[dim]
    x = hlo.transpose(x, order)
    shape = (*x.shape[:-1], length // 2 + 1 if kind == "RFFT" else length)
    result = hlo.tensor_type(shape, x.dtype.to_real() if kind == "IRFFT" else x.dtype.to_complex())
    transformed = hlo.create("fft", result, [x], fft_type=stablehlo.FftTypeAttr.get(kind), fft_length=[length])
    return hlo.transpose(transformed, order)


def _transforms(kinds: Sequence[str], out: Spec, x: Tensor, dims: Ints, signal: Shape, normalization: int) -> Tensor:
    """`normalization` 0, 1 and 2 divide by 1, by the root of the signal's size and by that size."""
    if is_empty(x) or not dims:
        return x if not dims else spread(0, out)
    lengths = _lengths(signal, dims)
    for kind, dim, length in zip(kinds, dims, lengths, strict=True):
        x = _transform(kind, x, axis(dim, x.ndim), length)
    factor = math.prod(lengths) ** (kinds[0].startswith("I") - normalization / 2)
    return x if factor == 1 else x * factor


@rule(aten._fft_c2c.default)
def _complex_to_complex(out: Spec, x: Tensor, dims: Ints, normalization: int, forward: bool) -> Tensor:
    return _transforms(["FFT" if forward else "IFFT"] * len(dims), out, x, dims, x.shape, normalization)


@rule(aten._fft_r2c.default)
def _real_to_complex(out: Spec, x: Tensor, dims: Ints, normalization: int, onesided: bool) -> Tensor:
    if not onesided:
        return _complex_to_complex(out, hlo.convert(x, out.dtype), dims, normalization, True)
    return _transforms(["RFFT", *["FFT"] * (len(dims) - 1)], out, x, dims[::-1], x.shape, normalization)


@rule(aten._fft_c2r.default)
def _complex_to_real(out: Spec, x: Tensor, dims: Ints, normalization: int, length: int) -> Tensor:
    (length,) = _lengths(out.shape, dims[-1:])
    half = hlo.narrow(x, axis(dims[-1], x.ndim), 0, length // 2 + 1)
    return _transforms([*["IFFT"] * (len(dims) - 1), "IRFFT"], out, half, dims, out.shape, normalization)


decomposition(prims.fft_c2c.default)(lambda x, *, dim, forward: aten._fft_c2c(x, dim, 0, forward))
decomposition(prims.fft_r2c.default)(lambda x, *, dim, onesided: aten._fft_r2c(x, dim, 0, onesided))
decomposition(prims.fft_c2r.default)(lambda x, *, dim, last_dim_size: aten._fft_c2r(x, dim, 0, last_dim_size))


@decomposition(aten.fft_fftfreq.default)
def _frequencies(n: int, d: float = 1.0, *, dtype: torch.dtype | None = None, **_: Any) -> torch.Tensor:
    steps = torch.arange(n)
    return torch.where(steps < (n + 1) // 2, steps, steps - n).to(dtype or torch.get_default_dtype()) * (1 / (n * d))


@decomposition(aten.fft_rfftfreq.default)
def _real_frequencies(n: int, d: float = 1.0, *, dtype: torch.dtype | None = None, **_: Any) -> torch.Tensor:
    return torch.arange(n // 2 + 1, dtype=dtype or torch.get_default_dtype()) * (1 / (n * d))


def _window_ramp(length: int, periodic: bool) -> torch.Tensor:
    """From -1 to 1 across the window."""
    span = length if periodic else length - 1
    steps = torch.arange(length, dtype=torch.float64)
    return steps * 2 / span - 1


_WINDOWS: dict[str, Any] = {
    "bartlett": lambda t: 1 - t.abs(),
    "blackman": lambda t: 0.42 + 0.5 * (math.pi * t).cos() + 0.08 * (2 * math.pi * t).cos(),
    "hamming": lambda t, alpha=0.54, beta=0.46: alpha + beta * (math.pi * t).cos(),
    "kaiser": lambda t, beta=12.0: (beta * (1 - t * t).clamp(min=0).sqrt()).i0() / torch.full_like(t, beta).i0(),
}


def _enter_window(packet: Any, shape: Any) -> None:
    @decomposition(*(getattr(packet, name) for name in packet.overloads() if not name.endswith("out")))
    def window(length: int, periodic: bool = True, *parameters: float, dtype: Any = None, **_: Any) -> torch.Tensor:
        values = torch.ones(1) if length == 1 else shape(_window_ramp(length, periodic), *parameters)
        return values.to(dtype or torch.get_default_dtype())


for _name, _shape in _WINDOWS.items():
    _enter_window(getattr(aten, f"{_name}_window"), _shape)
