"""Small pieces of StableHLO that the whole simulator uses."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch

from bridge import hlo
from bridge.ext import ir
from dialects.quantum.simulators.simulator import Tensor


def take(x: Tensor, indices: Tensor) -> Tensor:
    """`x[..., indices]`, for a vector of indices."""
    return hlo.take(x, indices, x.ndim - 1)


def repeat(count: hlo.Size, body: Callable[..., Sequence[Tensor]], *carry: Tensor) -> Sequence[Tensor]:
    """A loop over a table keeps XLA's compile time the same for any number of rows."""
    if isinstance(count, int) and count < 2:
        return body(0, *carry) if count else carry
    return hlo.for_loop(count, body, carry)


def overlaps(pairs: Sequence[tuple[Tensor, Tensor]]) -> list[Tensor]:
    """Σ conj(a) b over the last dimension for each pair, in complex128 and in one pass."""
    products, count = [hlo.convert(hlo.conjugate(a) * b, torch.complex128) for a, b in pairs], len(pairs)
    last = products[0].ndim - 1
    return hlo.reduce_many(products, [0] * count, [last], lambda *xs: [xs[k] + xs[count + k] for k in range(count)])


def contract(a: Tensor, a_dim: int, b: Tensor, b_dim: int) -> Tensor:
    """A product of two stacks of matrices, summed over one dimension of each, counted from the end."""
    stack = list(range(a.ndim - 2))
    product = hlo.dot(a, b, ([a.ndim + a_dim], [b.ndim + b_dim]), (stack, stack))
    # An accelerator would otherwise round complex64 factors to ten bits.
    highest = ir.Attribute.parse("#stablehlo<precision HIGHEST>")
    product.value.owner.attributes["precision_config"] = ir.ArrayAttr.get([highest, highest])
    return product
