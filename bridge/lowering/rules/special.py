"""Special functions that CHLO or JAX supplies, or that follow from those."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from bridge import hlo
from bridge.hlo import Spec, Tensor
from bridge.lowering.from_jax import call_jax
from bridge.lowering.rules.common import aten, floating, looping, spread, static, wide
from bridge.lowering.table import decomposition, rule
from bridge.support.lazy import LazyModule

if TYPE_CHECKING:
    import jax
    import jax.numpy as jnp
else:
    jax = LazyModule("jax")
    jnp = LazyModule("jax.numpy")


def _in_double(compute: Callable[..., Tensor], out: Spec, *operands: Any) -> Tensor:
    """The float32 forms of these functions are less accurate than PyTorch's."""
    return hlo.convert(hlo.elementwise(compute, [spread(x, out, torch.float64) for x in operands]), out.dtype)


def _from_jax(function: Callable[..., Any]) -> Callable[..., Tensor]:
    return lambda *operands: call_jax(function, *operands)[0]


def _digamma(x: Tensor) -> Tensor:
    return hlo.select(hlo.compare("EQ", x, 0), -1 / x, hlo.unary("chlo.digamma", x))


def _zeta(x: Tensor, q: Tensor) -> Tensor:
    """Hurwitz's zeta function. CHLO's series is accurate for large `q`, so the first terms are summed here."""

    is_pole = hlo.compare("EQ", x, 1) | (~(x < 1) & (q <= 0) & hlo.compare("EQ", q, hlo.unary("floor", q)))
    is_summed = ~is_pole & (x > 1)

    def is_near(shifted: Tensor) -> Tensor:
        return is_summed & (shifted < 16)

    def step(total: Tensor, shifted: Tensor) -> list[Tensor]:
        term = hlo.select(is_near(shifted), hlo.binary("power", shifted, -x), 0)
        return [total + term, shifted + hlo.convert(is_near(shifted), q.dtype)]

    start = [hlo.full(q.shape, 0, q.dtype), q]
    head, far = hlo.while_loop(lambda _, shifted: hlo.reduce("or", is_near(shifted), range(q.ndim)), step, start)
    tail = hlo.elementwise(functools.partial(hlo.binary, "chlo.zeta"), [x, far])
    has_vanished = is_summed & hlo.compare("EQ", hlo.binary("power", far, 1 - x), 0)
    is_undefined = (x < 1) | ((q < 0) & hlo.compare("NE", x, hlo.unary("floor", x)))
    total = hlo.select(is_undefined, math.nan, hlo.select(has_vanished, head, head + tail))
    return hlo.select(is_pole, math.inf, total)


_FUNCTIONS: dict[Any, Callable[..., Tensor]] = {
    aten.lgamma: functools.partial(hlo.unary, "chlo.lgamma"),
    aten.digamma: _digamma,
    aten.erfinv: functools.partial(hlo.unary, "chlo.erf_inv"),
    aten.special_i0e: _from_jax(lambda x: jax.scipy.special.i0e(x)),
    aten.special_i1e: functools.partial(hlo.unary, "chlo.bessel_i1e"),
    aten.special_ndtri: _from_jax(lambda x: jax.scipy.special.ndtri(x)),
}
for _op, _compute in _FUNCTIONS.items():
    rule(_op.default)(functools.partial(_in_double, _compute))


def _regularized_gamma(name: str, a: jax.Array, x: jax.Array) -> jax.Array:
    """JAX's series takes about √a steps, so for large `a` the leading terms of Temme's expansion replace it."""
    is_large, sign, excess = a > 1e5, 1 if name == "igammac" else -1, jnp.where(a == jnp.inf, -1, (x - a) / a)
    eta = jnp.sign(excess) * jnp.sqrt(2 * (excess - jnp.log1p(excess)))
    correction = jnp.where(abs(excess) < 1e-4, excess / 12 - 1 / 3, 1 / excess - 1 / eta)
    far = jax.lax.erfc(sign * eta * jnp.sqrt(a / 2)) / 2
    far += sign * correction * jnp.exp(-a * eta**2 / 2) / jnp.sqrt(2 * jnp.pi * a)
    far = jnp.where(x == jnp.inf, jnp.where(a == jnp.inf, jnp.nan, sign < 0), far)
    near = getattr(jax.lax, name)(jnp.where(is_large, 1, a), x)
    return jnp.where((a == 0) & (x > 0), sign < 0, jnp.where(is_large & (x >= 0), far, near))


def _incomplete_gamma(name: str, out: Spec, a: Tensor, x: Tensor) -> Tensor:
    static(out.shape, f"the shape of aten.{name}")  # It holds a loop, which XLA cannot map over elements.
    return _in_double(_from_jax(functools.partial(_regularized_gamma, name)), out, a, x)


for _name in ("igamma", "igammac"):
    rule(getattr(aten, _name).default)(functools.partial(_incomplete_gamma, _name))


@rule(aten.special_zeta.default)
def _hurwitz_zeta(out: Spec, x: Any, q: Any) -> Tensor:
    return hlo.convert(_zeta(*(spread(spread(v, out), out, torch.float64) for v in (x, q))), out.dtype)


def _trigamma(x: torch.Tensor) -> torch.Tensor:
    """Eager reflects with an angle in the result's precision, so its poles below zero are finite."""
    angle, exact = x.to(wide(floating(x))) * math.pi, x.double()
    is_reflected = exact < 0.5
    series = torch.special.zeta(torch.full_like(exact, 2), torch.where(is_reflected, 1 - exact, exact))
    return torch.where(is_reflected, (math.pi / angle.double().sin()) ** 2 - series, series).to(floating(x))


@decomposition(aten.polygamma.default)
def _polygamma(n: int, x: torch.Tensor) -> torch.Tensor:
    if n == 0:
        return x.digamma()
    if n == 1:
        return _trigamma(x)
    exact = x.double()
    return (torch.special.zeta(torch.full_like(exact, n + 1), exact) * (-1) ** (n + 1) * math.gamma(n + 1)).to(
        floating(x)
    )


def _unscaled(scaled: Callable[..., torch.Tensor], x: torch.Tensor) -> torch.Tensor:
    exact = x.double()
    return (scaled(exact) * exact.abs().exp()).to(floating(x))


decomposition(aten.i0.default, aten.special_modified_bessel_i0.default)(functools.partial(_unscaled, torch.special.i0e))
decomposition(aten.special_i1.default, aten.special_modified_bessel_i1.default)(
    functools.partial(_unscaled, torch.special.i1e)
)


@decomposition(aten.special_erfcx.default)
def _scaled_erfc(x: torch.Tensor) -> torch.Tensor:
    """Where erfc is about to underflow, its continued fraction takes over."""
    fraction = exact = x.double()
    for k in range(8, 0, -1):
        fraction = exact + k / 2 / fraction
    return torch.where(exact > 20, math.pi**-0.5 / fraction, (exact * exact).exp() * exact.erfc()).to(floating(x))


@decomposition(aten.special_spherical_bessel_j0.default)
def _spherical_bessel(x: torch.Tensor) -> torch.Tensor:
    x = x.to(floating(x))
    return torch.where(x == 0, 1, torch.where(x.isinf(), 0, x.sin() / x))


_CHEBYSHEV = {"t": lambda x: x, "u": lambda x: x + x, "v": lambda x: x + x - 1, "w": lambda x: x + x + 1}


def _polynomial(first: Callable[..., Any], following: Callable[..., Any], x: torch.Tensor, n: torch.Tensor) -> Any:
    """The member of degree `n` of a family that starts with 1 and `first(x)`, and has a three-term recurrence."""
    dtype = floating(x, n)
    x, degree = torch.broadcast_tensors(x.to(wide(dtype)), n.to(dtype).long())

    def is_going(k: torch.Tensor, latest: torch.Tensor, degree: torch.Tensor) -> torch.Tensor:
        return (degree > k) & ~latest.isnan()

    def step(k: Any, earlier: Any, latest: Any, x: Any, degree: Any) -> list[torch.Tensor]:
        new = following(x, k.to(x.dtype), earlier, latest)
        return [k + 1, latest, torch.where(is_going(k, latest, degree), new, latest)]

    start = torch.ones((), dtype=torch.int64), torch.ones_like(x), first(x)
    *_, last = looping(lambda k, _, latest, x, degree: is_going(k, latest, degree).any(), step, start, (x, degree))
    return torch.where(degree > 0, last, degree >= 0).to(dtype)


def _with_tensors(packet: Any, x: Any, n: Any) -> torch.Tensor:
    dtype = torch.result_type(x, n)
    return packet.default(*(v if isinstance(v, torch.Tensor) else torch.full((), v, dtype=dtype) for v in (x, n)))


def _shifted(packet: Any, x: Any, n: Any) -> torch.Tensor:
    return packet(2 * (x.to(floating(x, n)) if isinstance(x, torch.Tensor) else x) - 1, n).to(floating(x, n))


_FAMILIES: dict[str, tuple[Any, Any]] = {
    **{f"chebyshev_polynomial_{k}": (first, lambda x, k, p, q: (x + x) * q - p) for k, first in _CHEBYSHEV.items()},
    "hermite_polynomial_h": (lambda x: x + x, lambda x, k, p, q: (x + x) * q - (k + k) * p),
    "hermite_polynomial_he": (lambda x: x, lambda x, k, p, q: x * q - k * p),
    "laguerre_polynomial_l": (lambda x: 1 - x, lambda x, k, p, q: ((k + k + (1 - x)) * q - k * p) / (k + 1)),
    "legendre_polynomial_p": (lambda x: x, lambda x, k, p, q: ((k + k + 1) * x * q - k * p) / (k + 1)),
}
for _name, _family in _FAMILIES.items():
    _op = getattr(aten, f"special_{_name}")
    decomposition(_op.default)(functools.partial(_polynomial, *_family))
    decomposition(_op.x_scalar, _op.n_scalar)(functools.partial(_with_tensors, _op))
    if _name.startswith("chebyshev"):
        _twin = getattr(aten, f"special_shifted_{_name}")
        decomposition(_twin.default, _twin.x_scalar, _twin.n_scalar)(functools.partial(_shifted, _op))
