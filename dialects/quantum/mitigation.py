"""Zero-noise extrapolation."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from bridge import BridgeError, ext
from dialects.quantum import noise
from dialects.quantum.arguments import Register
from dialects.quantum.functions import adjoint, barrier


def fold(fn: Callable[..., Register], scale: int) -> Callable[..., Register]:
    """Return `fn(q, *args)` with `scale` times its noise: it is followed by pairs of its inverse and itself.

    Barriers keep the passes from cancelling those. Channels in `fn`, and those of a noise model, follow their gates in
    the inverse too. A `scale` that is not an odd number from 1 up raises a `BridgeError`.
    """
    if scale < 1 or scale % 2 != 1:
        raise BridgeError(f"a circuit cannot be folded to the scale {scale}", fix="use 1, 3, 5, ...")

    def folded(q: Register, *args: Any, **kwargs: Any) -> Register:
        q = fn(q, *args, **kwargs)
        for _ in range(int(scale) // 2):
            q = barrier(noise.keeping_channels(adjoint(fn), barrier(q), *args, **kwargs))
            q = fn(q, *args, **kwargs)
        return q

    return folded


def zne(run: Callable[[Any], Any], scales: Sequence[float] = (1, 3, 5)) -> Any:
    """Return `run(scale)` extrapolated to the scale 0, by the polynomial through its values at `scales`.

    `run` returns a tensor or a pytree of them. Fewer than two scales, or equal ones, raise a `BridgeError`.
    """
    if not 1 < len(scales) == len(set(scales)):
        raise BridgeError(f"nothing can be extrapolated from the scales {scales}", fix="give two or more that differ")
    weights = [math.prod(other / (other - scale) for other in scales if other != scale) for scale in scales]
    return ext.pytree.tree_map(lambda *ys: sum(map(lambda w, y: w * y, weights, ys)), *map(run, scales))
