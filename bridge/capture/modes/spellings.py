"""The functions that `deferral` takes, each with the op that PyTorch's tracer records for it."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any, NamedTuple

import torch
from torch import Tensor

aten = torch.ops.aten


class Spelling(NamedTuple):
    op: Any
    signatures: Collection[str]
    """The arguments that it may get, with T for a tensor and n for a number."""
    first: Any = None
    """An op to apply to the first argument beforehand."""
    keeps_number: bool = False
    """Whether the op's formula depends on the number, which therefore cannot become a vector."""


_FUNCTIONS = "neg abs sin cos tan asin acos atan sinh cosh tanh exp expm1 log log1p sqrt rsqrt reciprocal sigmoid"
_OPERATORS = {
    "add": "add __add__ __radd__",
    "sub": "sub __sub__",
    "mul": "mul __mul__ __rmul__",
    "div": "div __truediv__",
}


def _under(names: str, spelling: Spelling) -> dict[Any, Spelling]:
    found = (getattr(owner, name, None) for name in names.split() for owner in (torch, Tensor))
    return dict.fromkeys(filter(None, found), spelling)


POINTWISE: dict[Any, Spelling] = {
    **_under("__rsub__", Spelling(aten.rsub.Scalar, ["Tn"])),
    **_under("__rdiv__", Spelling(aten.mul.Tensor, ["Tn"], first=aten.reciprocal.default)),
    **_under("pow __pow__", Spelling(aten.pow.Tensor_Scalar, ["Tn"], keeps_number=True)),
    **_under("atan2", Spelling(aten.atan2.default, ["TT"])),
}
for _name in (*_FUNCTIONS.split(), "arcsin", "arccos", "arctan", "square"):
    POINTWISE |= _under(_name, Spelling(getattr(aten, _name).default, ["T"]))
for _name, _names in _OPERATORS.items():
    POINTWISE |= _under(_names, Spelling(getattr(aten, _name).Tensor, ["TT", "Tn"]))

QUESTIONS = (
    *(getattr(Tensor, name).__get__ for name in ("shape", "ndim", "dtype")),
    *(Tensor.size, Tensor.dim, Tensor.numel, Tensor.__len__),
)
"""They only ask for a tensor's type."""
