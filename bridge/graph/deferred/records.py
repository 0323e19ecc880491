"""Records of calls, and the two ops that stand for them in a captured graph."""

from __future__ import annotations

import dataclasses
import enum
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import fx

from bridge.errors import SourceLine

MIN_RUN = 32
"""A run of fewer ops is not worth packing."""


class Kind(enum.Enum):
    """What a record stands for, and so what its operands are."""

    INPUT = "a tensor that has a node; no operands"
    PICK = "a view; its tensor, and an int or a slice for each dimension"
    UNBIND = "a list of views; its tensor and the dimension"
    ITEM = "one of those; the list and the position"
    CONSTANT = "a 0-d tensor; its number"
    POINTWISE = "an elementwise op; its tensors and numbers"
    LINK = "one of a dialect's `run_ops`; the value that it continues, and its other tensors"


class TensorType(NamedTuple):
    shape: Sequence[int]
    stride: Sequence[int]
    dtype: torch.dtype

    def meta(self) -> torch.Tensor:
        return torch.empty_strided(self.shape, self.stride, dtype=self.dtype, device="meta")


@dataclasses.dataclass(frozen=True, eq=False)
class Form:
    """What calls have in common that differ only in their operands. Those take the place of each `...` in `args`."""

    kind: Kind
    target: Any = None
    args: Sequence[Any] = ()
    kwargs: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    result: TensorType | None = None

    def filled(self, operands: Sequence[Any]) -> list[Any]:
        """The arguments of one call."""
        remaining = iter(operands)
        return [next(remaining) if argument is ... else argument for argument in self.args]


INPUT, PICK, UNBIND, ITEM = map(Form, (Kind.INPUT, Kind.PICK, Kind.UNBIND, Kind.ITEM))


class Site(NamedTuple):
    """Where a call was made: the user's line, and the calls of modules around it."""

    line: SourceLine | None
    modules: Mapping[str, Any]


class Record:
    """One call that has no node yet, and its result. `operands` are records and numbers, as its `form.kind` says."""

    __slots__ = ("block", "form", "operands", "site", "type")

    def __init__(self, form: Form, operands: tuple[Any, ...], kind: Any, site: Any, block: Any) -> None:
        self.form, self.operands = form, operands
        self.type: TensorType = kind
        self.site: Site = site
        self.block: Block = block


@dataclasses.dataclass(eq=False)
class Block:
    """The records between two nodes. In the graph they are one call of `DEFERRED`, on the nodes of `inputs`.

    Records refer to each other only within an `era`: a stretch in which no tensor changes in place, no mode switches
    and no region runs. There they can be computed in any order.
    """

    era: object
    records: list[Record] = dataclasses.field(default_factory=list)
    inputs: dict[Record, fx.Node] = dataclasses.field(default_factory=dict)
    exposed: list[Record] = dataclasses.field(default_factory=list)
    """The records whose results nodes use, each through a call of `DEFERRED_VALUE`."""
    storages: dict[Record, torch.Tensor] = dataclasses.field(default_factory=dict)
    """The meta tensor of each record whose memory a node's fake shares. That is how later passes know views."""


_library = torch.library.Library("bridge", "FRAGMENT")
_library.define("deferred(Tensor[] inputs, int block) -> Tensor")
_library.define("deferred_value(Tensor block, int position, int[] shape, int[] stride, ScalarType dtype) -> Tensor")
DEFERRED, DEFERRED_VALUE = torch.ops.bridge.deferred.default, torch.ops.bridge.deferred_value.default
# PyTorch runs a region's graph on fakes.
torch.library.register_fake(DEFERRED, lambda inputs, block: torch.empty(0), lib=_library)
torch.library.register_fake(
    DEFERRED_VALUE, lambda _, __, shape, stride, dtype: torch.empty_strided(shape, stride, dtype=dtype), lib=_library
)
