"""Random numbers. They follow eager's distributions and its seed, but are not eager's very numbers."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import torch

from bridge import hlo
from bridge.adapters.torch import schema
from bridge.errors import BridgeError
from bridge.hlo import Size, Spec, Tensor
from bridge.lowering.rules.common import aten, prims, require, spread, wide
from bridge.lowering.table import decomposition, rule
from bridge.ops.effects import random_bits, random_uniform


@rule(aten.rand.default, aten.rand_like.default)
def _rand(out: Spec, *_: Any, **__: Any) -> Tensor:
    if out.dtype.is_complex:
        return hlo.make_complex(*(random_uniform(out.shape, out.dtype.to_real()) for _part in range(2)))
    if not out.dtype.is_floating_point:
        raise BridgeError(f"aten.rand cannot draw {out.dtype}", fix="draw floats, or use torch.randint")
    return random_uniform(out.shape, out.dtype)


@rule(aten.randn.default, aten.randn_like.default)
def _randn(out: Spec, *_: Any, **__: Any) -> Tensor:
    """Box and Muller's transform. A complex sample has variance 1 over both parts."""
    real = wide(out.dtype.to_real())
    variance = 0.5 if out.dtype.is_complex else 1.0
    radius = hlo.unary("sqrt", hlo.unary("log", 1 - random_uniform(out.shape, real)) * (-2 * variance))
    angle = random_uniform(out.shape, real) * (2 * math.pi)
    first = radius * hlo.unary("cosine", angle)
    return hlo.convert(
        hlo.make_complex(first, radius * hlo.unary("sine", angle)) if out.dtype.is_complex else first, out.dtype
    )


@rule(aten.randint.low)
def _randint(out: Spec, low: Size, high: Size, *_: Any, **__: Any) -> Tensor:
    def unsigned(x: Tensor) -> Tensor:
        return hlo.bitcast(x, torch.uint64)

    start = spread(low, out, torch.int64)
    offsets = unsigned(random_bits(out.shape)) % unsigned(spread(high, out, torch.int64) - start)
    return hlo.convert(start + hlo.bitcast(offsets, torch.int64), out.dtype)


def _drawing(*targets: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Enter a decomposition, without the keywords that place a tensor in memory."""

    def enter(draw: Callable[..., Any]) -> Callable[..., Any]:
        def run(target: Any, *args: Any, generator: Any = None, **kwargs: Any) -> Any:
            names = [argument.name for argument in schema(target).arguments]
            if args and names[len(args) - 1] == "generator":
                args, generator = args[:-1], args[-1]
            if generator is not None:
                cause = f"{target} is given a generator, but a compiled program draws from PyTorch's default one"
                raise BridgeError(cause, fix="leave it out, and call torch.manual_seed")
            unused = ("layout", "device", "pin_memory", "memory_format", "requires_grad", "stride")
            return draw(*args, **{key: value for key, value in kwargs.items() if key not in unused})

        for target in targets:
            decomposition(target)(functools.partial(run, target))
        return draw

    return enter


_drawing(aten.rand.generator)(torch.rand)
_drawing(aten.randn.generator)(torch.randn)
_drawing(aten.rand_like.generator)(torch.rand_like)
_drawing(aten.randn_like.generator)(torch.randn_like)


@_drawing(aten.randint.default, aten.randint.generator, aten.randint.low_generator)
def _integers(*bounds_and_size: Any, dtype: torch.dtype | None = None) -> torch.Tensor:
    return aten.randint.low(*(0, *bounds_and_size)[-3:], dtype=dtype or torch.int64)


@_drawing(*(getattr(aten.randint_like, name) for name in ("default", "generator", "low_dtype", "low_generator_dtype")))
def _integers_like(x: torch.Tensor, *bounds: int, dtype: torch.dtype | None = None) -> torch.Tensor:
    return _integers(*bounds, x.shape, dtype=dtype or x.dtype)


@_drawing(aten.random.default, aten.random.to, getattr(aten.random, "from"))
def _random(x: torch.Tensor, *bounds: Any) -> torch.Tensor:
    if x.dtype is torch.bool:
        limit = 2
    elif x.is_floating_point():
        limit = round(2 / torch.finfo(x.dtype).eps) + 1
    else:
        limit = min(torch.iinfo(x.dtype).max + 1, torch.iinfo(torch.int64).max)
    return _integers_like(x, *(limit if bound is None else bound for bound in bounds or [None]))


@_drawing(aten.randperm.default, aten.randperm.generator)
def _permutation(count: int, dtype: torch.dtype | None = None) -> torch.Tensor:
    return torch.rand(count, dtype=torch.float64).argsort().to(dtype or torch.int64)


@_drawing(prims.uniform.default)
def _uniform(shape: Any, *, low: float, high: float, dtype: torch.dtype) -> torch.Tensor:
    return torch.rand(shape, dtype=dtype) * (high - low) + (complex(low, low) if dtype.is_complex else low)


@_drawing(prims.normal.default)
def _normal(shape: Any, *, mean: float, std: float, dtype: torch.dtype) -> torch.Tensor:
    return torch.randn(shape, dtype=dtype) * std + mean


@_drawing(aten.normal_functional.default)
def _normal_like(x: torch.Tensor, mean: float = 0.0, std: float = 1.0) -> torch.Tensor:
    return _normal(x.shape, mean=mean, std=std, dtype=x.dtype)


@_drawing(aten.bernoulli.default, aten.bernoulli.p, aten.bernoulli.Tensor)
def _bernoulli(x: torch.Tensor, p: Any = None) -> torch.Tensor:
    p = x if p is None else p
    if isinstance(p, torch.Tensor):
        require((p >= 0) & (p <= 1), "bernoulli needs probabilities between 0 and 1")
    return (torch.rand(x.shape, dtype=torch.promote_types(x.dtype, torch.float32)) < p).to(x.dtype)


@_drawing(aten.geometric.default)
def _geometric(x: torch.Tensor, p: float) -> torch.Tensor:
    return ((-torch.rand(x.shape, dtype=torch.float64)).log1p() / math.log1p(-p)).floor().add(1).to(x.dtype)


@_drawing(aten.multinomial.default)
def _multinomial(weights: torch.Tensor, count: int, replacement: bool = False) -> torch.Tensor:
    weights = weights.double()
    require((weights >= 0) & weights.isfinite(), "probability tensor contains either inf, nan or element < 0")
    require(weights.sum(-1) > 0, "invalid multinomial distribution (sum of probabilities <= 0)")
    if replacement and count > 1:
        totals = weights.cumsum(-1)
        draws = torch.rand((*weights.shape[:-1], count), dtype=torch.float64) * totals[..., -1:]
        return torch.searchsorted(totals, draws, right=True)
    # Each category's clock rings after an exponential wait, and the earliest are drawn.
    waits = -torch.rand_like(weights).log() / weights
    return waits.topk(count, largest=False).indices


@_drawing(aten.rrelu.default)
def _random_relu(x: torch.Tensor, lower: float = 1 / 8, upper: float = 1 / 3, training: bool = False) -> Any:
    slope = _uniform(x.shape, low=lower, high=upper, dtype=x.dtype) if training else (lower + upper) / 2
    return torch.where(x > 0, x, x * slope)


_ATTEMPTS = 24
"""Rejection sampling draws this many candidates at once. All fail with a chance below 1e-13."""


def _first_accepted(candidates: torch.Tensor, accepted: torch.Tensor) -> torch.Tensor:
    return candidates.gather(0, accepted.byte().argmax(0, keepdim=True)).squeeze(0)


@_drawing(aten._standard_gamma.default)
def _gamma(concentration: torch.Tensor) -> torch.Tensor:
    """Marsaglia and Tsang's method, for a concentration raised by 1 and a power of a uniform draw that undoes it."""
    shape, d = (_ATTEMPTS, *concentration.shape), concentration.double() + 2 / 3
    normal, uniform = torch.randn(shape, dtype=d.dtype), torch.rand(shape, dtype=d.dtype)
    v = (1 + normal / (9 * d).sqrt()) ** 3
    raised = _first_accepted(d * v, uniform.log() < normal * normal / 2 + d * (1 - v + v.log()))
    draw = raised * torch.rand_like(d) ** (1 / concentration.double())
    return draw.clamp(min=torch.finfo(concentration.dtype).tiny).to(concentration.dtype)


@decomposition(aten._standard_gamma_grad.default)
def _gamma_slope(concentration: torch.Tensor, draw: torch.Tensor) -> torch.Tensor:
    """How a draw moves with the concentration at a fixed quantile. The central difference is good to about 1e-7."""
    a, z = concentration.double(), draw.double()
    step = 1e-4 * torch.minimum(a, a.sqrt())
    near = torch.stack([a - step, a + step])
    before, after = torch.where(z < a, -torch.igamma(near, z), torch.igammac(near, z))
    return ((after - before) / (2 * step) * z / (a * z.log() - z - a.lgamma()).exp()).to(concentration.dtype)


@_drawing(aten._sample_dirichlet.default)
def _dirichlet(concentration: torch.Tensor) -> torch.Tensor:
    draws, limits = _gamma(concentration.double()), torch.finfo(concentration.dtype)
    return (draws / draws.sum(-1, keepdim=True)).to(concentration.dtype).clamp(limits.tiny, 1 - limits.eps / 2)


@_drawing(aten.poisson.default)
def _poisson(rates: torch.Tensor) -> torch.Tensor:
    """The distribution function is inverted for rates below 10, and Hörmann's transformed rejection does the rest."""
    require(rates >= 0, "invalid Poisson rate, expected rate to be non-negative")
    rate, shape = rates.double(), (_ATTEMPTS, *rates.shape)

    def log_chance(count: torch.Tensor) -> torch.Tensor:
        return count.xlogy(rate) - rate - (count + 1).lgamma()

    counts = torch.arange(48, dtype=rate.dtype).view(-1, *[1] * rate.ndim)
    small = (log_chance(counts).exp().cumsum(0) <= torch.rand_like(rate)).sum(0)
    u, v = torch.rand(shape, dtype=rate.dtype) - 0.5, torch.rand(shape, dtype=rate.dtype)
    margin, b = 0.5 - u.abs(), 0.931 + 2.53 * rate.sqrt()
    a = 0.02483 * b - 0.059
    candidates = ((2 * a / margin + b) * u + rate + 0.43).floor()
    height = v * (1.1239 + 1.1328 / (b - 3.4)) / (a / (margin * margin) + b)
    large = _first_accepted(candidates, (candidates >= 0) & (height.log() <= log_chance(candidates)))
    return torch.where(rate < 10, small, large).to(rates.dtype)


@_drawing(aten.binomial.default)
def _binomial(counts: torch.Tensor, chances: torch.Tensor) -> torch.Tensor:
    """As for Poisson's: inversion where the rarer outcome has a mean below 10, and else Hörmann's rejection."""
    n, given = torch.broadcast_tensors(counts.double().clamp(min=0), chances.double().clamp(0, 1))
    p, shape = torch.minimum(given, 1 - given), (_ATTEMPTS * 2, *n.shape)

    def log_chance(k: torch.Tensor) -> torch.Tensor:
        ways = (n + 1).lgamma() - (k + 1).lgamma() - (n - k + 1).lgamma()
        return torch.where((k >= 0) & (k <= n), ways + k.xlogy(p) + (n - k) * (-p).log1p(), -math.inf)

    steps = torch.arange(48, dtype=n.dtype).view(-1, *[1] * n.ndim)
    small = torch.minimum((log_chance(steps).exp().cumsum(0) <= torch.rand_like(n)).sum(0), n)
    u, v = torch.rand(shape, dtype=n.dtype) - 0.5, torch.rand(shape, dtype=n.dtype)
    margin, deviation = 0.5 - u.abs(), (n * p * (1 - p)).sqrt()
    b = 1.15 + 2.53 * deviation
    a = 0.0248 * b + 0.01 * p - 0.0873
    candidates = ((2 * a / margin + b) * u + n * p + 0.5).floor()
    height = v * (2.83 + 5.1 / b) * deviation / (a / (margin * margin) + b)
    large = _first_accepted(candidates, height.log() <= log_chance(candidates) - log_chance(((n + 1) * p).floor()))
    rarer = torch.where(n * p < 10, small, large)
    return torch.where(given > 0.5, n - rarer, rarer).to(counts.dtype)
