"""PyTorch's conventions that many rules share."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from bridge import hlo
from bridge.adapters.torch import below_autograd
from bridge.errors import BridgeError

aten = torch.ops.aten
prims = torch.ops.prims


def wide(dtype: torch.dtype) -> torch.dtype:
    """PyTorch computes narrow floats in 32 bits, and rounds once."""
    return torch.float32 if dtype.is_floating_point and dtype.itemsize < 4 else dtype


def is_integral(dtype: torch.dtype) -> bool:
    return not (dtype.is_floating_point or dtype.is_complex)


def promoted(a: hlo.Operand, b: hlo.Operand) -> torch.dtype:
    def stand_in(x: hlo.Operand) -> Any:
        if isinstance(x, hlo.Scalar):
            return torch.zeros((), dtype=x.dtype).item()
        return torch.empty([1] * min(x.ndim, 1), dtype=x.dtype, device="meta") if isinstance(x, hlo.Tensor) else x

    return torch.result_type(stand_in(a), stand_in(b))


def spread(x: hlo.Operand, out: hlo.Spec, dtype: torch.dtype | None = None) -> hlo.Tensor:
    """An operand in the result's shape, and in its dtype unless another is given."""
    return hlo.full(out.shape, x, dtype or out.dtype)


def axis(dim: int, rank: int) -> int:
    """A dimension counted from the front. PyTorch lets a 0-d tensor have dimension 0."""
    return dim % max(rank, 1)


def axes(dims: int | Sequence[int] | None, rank: int) -> list[int]:
    """The dimensions to reduce, where none means all."""
    listed = [dims] if isinstance(dims, int) else dims or range(rank)
    return sorted(axis(dim, rank) for dim in listed) if rank else []


def at_least_1d(x: hlo.Tensor) -> hlo.Tensor:
    return x if x.ndim else hlo.reshape(x, [1])


def is_empty(*tensors: hlo.Tensor) -> bool:
    return any(0 in tensor.type.shape for tensor in tensors)


def is_nan(x: hlo.Tensor) -> hlo.Tensor:
    return hlo.compare("NE", x, x)


def static(sizes: Sequence[Any], what: str) -> list[int]:
    """Sizes, of the IR or of capture, that must be known while compiling. `what` names them in the error."""
    if not all(isinstance(size, int) for size in sizes):
        raise BridgeError(f"{what} cannot be dynamic", fix="leave those dimensions out of dynamic_shapes")
    return list(sizes)


def per_dimension(values: Sequence[Any] | int, rank: int) -> list[Any]:
    """PyTorch lets one value stand for every spatial dimension."""
    listed = [values] if isinstance(values, int) else list(values)
    return listed * rank if len(listed) == 1 else listed


def floating(x: Any, other: Any = None) -> torch.dtype:
    """The dtype of a function of real numbers, which takes integers as the default float."""
    dtype = x.dtype if other is None else torch.result_type(x, other)
    return torch.get_default_dtype() if is_integral(dtype) else dtype


def as_tensor(x: Any, dtype: torch.dtype) -> torch.Tensor:
    """In a decomposition: an operand that may be a number."""
    return x.to(dtype) if isinstance(x, torch.Tensor) else torch.scalar_tensor(x, dtype=dtype)


def resized_dimensions(
    x: torch.Tensor, counts: Sequence[int], align_corners: bool, factors: Sequence[Any], what: str
) -> list[tuple[int, int, int, float]]:
    """Each dimension of an image that changes, with its old length, its new one, and the old pixels per new one."""
    sizes, changed = static([*x.shape[2:], *counts], what), []
    for dim, length, count, factor in zip((2, 3), sizes[:2], sizes[2:], (*factors, None, None), strict=False):
        if length == count:
            continue
        if align_corners:
            scale = (length - 1) / (count - 1) if count > 1 else 0
        else:
            scale = 1 / factor if factor else length / count
        changed.append((dim, length, count, scale))
    return changed


def require(holds: torch.Tensor, message: str) -> None:
    """In a decomposition: make the call raise unless every element is true."""
    aten._assert_async.msg(holds.all(), message)


def looping(
    test: Callable[..., torch.Tensor],
    body: Callable[..., Sequence[torch.Tensor]],
    start: Sequence[torch.Tensor],
    given: Sequence[torch.Tensor] = (),
) -> Sequence[torch.Tensor]:
    """In a decomposition: a loop. Both functions get the carry and then `given`, and may use no other tensor."""

    def copies(tensors: Sequence[torch.Tensor]) -> tuple[torch.Tensor, ...]:
        return tuple(x.clone(memory_format=torch.contiguous_format) for x in tensors)

    with below_autograd():
        return torch.ops.higher_order.while_loop(test, lambda *xs: copies(body(*xs)), copies(start), tuple(given))
