"""The table of region ops: the ops of a graph that hold other graphs, such as branches and loops.

Passes, autodiff, the importer and the interpreter know a region op by its record alone. The compiler's own records
are in `bridge.regions`.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import fx
from torch_mlir import ir

from bridge.adapters.torch_regions import RegionOperator
from bridge.errors import BridgeError
from bridge.graph.nodes import GraphBuilder, Rewriter, example, outputs
from bridge.ops.linearity import BRANCH_OPS


@dataclasses.dataclass(frozen=True, eq=False)
class RegionOp:
    """Everything that the compiler knows of one op with regions. `register_region_op` puts it in the table.

    Its node has the arguments `(*operands, *regions, carries, captures)`, without `carries` if it has none. Every
    region takes the carries and then the captures, which are the outer values that it uses. An op without carries
    runs exactly one region, once, and returns that region's results. An op with carries may run its regions any
    number of times; they return the next carries, and it returns the last.
    """

    name: str
    """An identifier that no other region op has. Otherwise making the record raises `BridgeError`."""
    evaluate: Callable[[RegionCall], Sequence[Any]]
    """Runs a call whose regions are functions, and returns its results. It may read the operands and the results of
    tests as Python numbers. All other values it only passes on, since they may be a backend's arrays or FX nodes."""
    lower: Callable[[RegionCall], Sequence[Any]]
    """Builds the IR of a call at the insertion point, and returns its results. Values are `hlo.Tensor`s and `Opaque`s,
    and running a region builds that region's ops."""
    reverse: Callable[[Any], Sequence[Any]] | None = None
    """From a `Reversal`, builds the gradient of each carry and capture, or None where it has none. Without this,
    asking for a gradient through the op raises."""
    operands: int = 0
    """How many values come before the regions. They steer the op, as a predicate does, and get no gradient."""
    has_carries: bool = False
    """Whether it passes values from one run of its regions to the next, as a loop does."""
    tests: int = 0
    """How many of its first regions return one truth value in place of results."""
    forward: Callable[[Any, RegionCall], tuple[list[Any] | None, Any]] | None = None
    """`forward(scope, call)` runs before a call that will be reversed, if `reverse` needs more than its inputs. It
    returns the results of a call that it built in its place, or else None, and then `Reversal.residuals`."""
    ir_ops: Mapping[str, Callable[[ir.Operation], list[ir.Value]]] = dataclasses.field(default_factory=dict)
    """The MLIR ops with regions that `lower` builds, by name, each with a function that builds its StableHLO form."""

    target: Any = None
    """The target of its FX nodes: one of PyTorch's higher-order ops, or by default a new one."""
    is_custom_gradient: bool = False
    """Whether it returns its carries as they are, and its region is their gradient."""

    def __post_init__(self) -> None:
        if not self.name.isidentifier() or any(self.name == op.name for op in region_ops.values()):
            raise BridgeError(f"a region op cannot be named {self.name!r}", fix="use an identifier that no other has")
        object.__setattr__(self, "target", self.target or RegionOperator(f"bridge_{self.name}", self.parse))

    def parse(self, args: Sequence[Any]) -> RegionCall:
        """Sort the arguments of a node of this op into their groups."""
        *rest, captures = args
        carries = rest.pop() if self.has_carries else ()
        return RegionCall(self, rest[: self.operands], rest[self.operands :], carries, captures)


class RegionCall(NamedTuple):
    """The arguments of one use of a region op. In a graph they are nodes, and each region is a `get_attr` node."""

    op: RegionOp
    operands: Sequence[Any]
    regions: Sequence[Any]
    carries: Sequence[Any]
    captures: Sequence[Any]

    @property
    def args(self) -> tuple[Any, ...]:
        """The arguments as the op's node has them."""
        carries = [tuple(self.carries)] if self.op.has_carries else []
        return *self.operands, *self.regions, *carries, tuple(self.captures)

    @property
    def inputs(self) -> list[Any]:
        """What the placeholders of each region stand for: the carries, then the captures."""
        return [*self.carries, *self.captures]

    @property
    def graphs(self) -> list[fx.Graph]:
        """The graph of each region."""
        return list(example(self.regions))

    def map(self, read: Callable[[fx.Node], Any]) -> RegionCall:
        """The same call with `read(node)` in place of each node."""
        return self.op.parse(fx.map_arg(self.args, read))

    def run(self, position: int, *carries: Any) -> Sequence[Any]:
        """In `evaluate` and `lower`: the results of the region at `position`, on these carries and the captures."""
        return self.regions[position](*carries, *self.captures)

    def add_to(self, builder: GraphBuilder, fakes: Sequence[Any], **meta: Any) -> list[Any]:
        """Append the call, whose regions may be plain graphs, and return a node for each result in `fakes`."""
        held = [builder.add("get_attr", "region", attribute=r) if isinstance(r, fx.Graph) else r for r in self.regions]
        args = self._replace(regions=held).args
        return builder.unpack(builder.add("call_function", self.op.target, args, val=list(fakes), **meta))


region_ops: dict[Any, RegionOp] = {}
"""Each record, by its target."""


def register_region_op(op: RegionOp) -> RegionOp:
    """Make a region op known to the whole compiler, and return it. Programs use it through `call_region_op`."""
    region_ops[op.target] = op
    BRANCH_OPS.update(() if op.has_carries else op.ir_ops)
    return op


def region_call(node: Any) -> RegionCall | None:
    """The arguments of a node that calls a region op; None for any other node or value."""
    op = region_ops.get(node.target) if isinstance(node, fx.Node) else None
    return op.parse(node.args) if op else None


def trip_count(test: fx.Graph) -> fx.Graph | None:
    """If `test` is the test of a `for_loop`, a graph with the same inputs that gives the count; otherwise None."""
    (last,) = outputs(test)
    if getattr(last, "target", None) is not torch.ops.bridge.counting.default:
        return None
    rewriter = Rewriter()
    (copied,) = rewriter.run(test)
    count = copied.args[1]
    rewriter.graph.erase_node(copied)
    return rewriter.finish([count])
