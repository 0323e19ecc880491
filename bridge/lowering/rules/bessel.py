"""Bessel functions and Airy's, in float64: a power series near zero, and Hankel's integral beyond."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch

from bridge.lowering.rules.common import aten, floating
from bridge.lowering.table import decomposition
from bridge.support.lazy import LazyModule

if TYPE_CHECKING:
    from scipy import special
else:
    special = LazyModule("scipy.special")

# Enough for float64 on each side of the points at which the methods change over.
_TERMS, _NODES = 20, 40


def _series(z: torch.Tensor, coefficients: Sequence[float]) -> torch.Tensor:
    return functools.reduce(lambda total, c: total * z + float(c), reversed(coefficients), torch.zeros_like(z))


def _regular(order: float, z: torch.Tensor) -> torch.Tensor:
    """The series of J, for z = -x²/4, or of I, for z = x²/4, without its factor (x/2)^order."""
    return _series(z, [1 / (math.factorial(k) * math.gamma(k + order + 1)) for k in range(_TERMS)])


def _singular(order: int, x: torch.Tensor, sign: int) -> torch.Tensor:
    """The series that Y (`sign` -1) and K (`sign` 1) are multiples of, for orders 0 and 1."""
    z, digamma = sign * x * x / 4, special.digamma
    terms = [
        (digamma(k + 1) + digamma(k + order + 1)) / (2 * math.factorial(k) * math.factorial(k + order))
        for k in range(_TERMS)
    ]
    total = (x / 2).log() * _regular(order, z) - _series(z, terms)
    return torch.where(x == 0, sign * math.inf, total * x / 2 + sign / x) if order else total


def _integral(order: float, step: torch.Tensor) -> torch.Tensor:
    """The mean of (1 + u·step)^(order - ½) over the gamma distribution of shape order + ½."""
    nodes, weights = map(torch.tensor, special.roots_genlaguerre(_NODES, order - 0.5))
    return (((1 + nodes * step.unsqueeze(-1)).log() * (order - 0.5)).exp() * weights).sum(-1) / math.gamma(order + 0.5)


def _hankel(order: float, x: torch.Tensor) -> torch.Tensor:
    """J + iY, for x above 4."""
    phase = (order / 2 + 0.25) * math.pi
    wave = torch.complex(x.cos(), x.sin()) * complex(math.cos(phase), -math.sin(phase))
    return (2 / math.pi / x).sqrt() * wave * _integral(order, 0.5j / x)


def _scaled_far_k(order: float, x: torch.Tensor) -> torch.Tensor:
    """K·exp(x), for x above 2."""
    return (math.pi / 2 / x).sqrt() * _integral(order, 0.5 / x)


def _j(order: int, x: torch.Tensor) -> torch.Tensor:
    near, far = _regular(order, -x * x / 4), _hankel(order, x.abs()).real
    return torch.where(x.abs() < 4, near * (x / 2) ** order, far * x.sign() ** order)


def _y(order: int, x: torch.Tensor) -> torch.Tensor:
    return torch.where(x < 4, _singular(order, x, -1) * (2 / math.pi), _hankel(order, x).imag)


def _k(order: int, x: torch.Tensor) -> torch.Tensor:
    return torch.where(x < 2, _singular(order, x, 1) * (2 * order - 1), _scaled_far_k(order, x) * (-x).exp())


def _scaled_k(order: int, x: torch.Tensor) -> torch.Tensor:
    return torch.where(x < 2, _singular(order, x, 1) * (2 * order - 1) * x.exp(), _scaled_far_k(order, x))


def _airy(x: torch.Tensor) -> torch.Tensor:
    cube, argument, scale = x * x * x / 9, x.abs() ** 1.5 * (2 / 3), (x.abs() / 3).sqrt()
    near = _regular(-1 / 3, cube) * 3 ** (-2 / 3) - x * _regular(1 / 3, cube) * 3 ** (-4 / 3)
    right = scale / math.pi * _scaled_far_k(1 / 3, argument) * (-argument).exp()
    left = scale * (_hankel(1 / 3, argument) * complex(math.sqrt(3) / 2, 0.5)).real
    return torch.where(x > 2.1, right, torch.where(x < -3.4, left, near))


@decomposition(aten.special_airy_ai.default)
def _airy_ai(x: torch.Tensor) -> torch.Tensor:
    return _airy(x.double()).to(floating(x))


def _in_double(function: functools.partial[torch.Tensor], x: torch.Tensor) -> torch.Tensor:
    return function(x.double()).to(floating(x))


_KINDS = {"bessel_j": _j, "bessel_y": _y, "modified_bessel_k": _k, "scaled_modified_bessel_k": _scaled_k}
for _name, _function in _KINDS.items():
    for _order in (0, 1):
        _op = getattr(aten, f"special_{_name}{_order}").default
        decomposition(_op)(functools.partial(_in_double, functools.partial(_function, _order)))
