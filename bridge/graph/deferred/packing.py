"""Handing each run of a dialect's ops to that dialect, which makes a few nodes of it."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import fx

from bridge.graph.deferred.expansion import Expander
from bridge.graph.deferred.records import MIN_RUN, Block, Kind, Record, Site
from bridge.graph.deferred.vectorize import Vectorizer
from bridge.graph.nodes import all_nodes, subgraph
from bridge.ops.dialects import run_packers


@dataclasses.dataclass(eq=False)
class Run:
    """What a dialect's `pack_run` gets: calls of its `run_ops`, each on the result of the one before.

    A call's `form.target` is its op, and `form.args` are its arguments with `...` for each tensor. `operands` has those
    tensors, as records. Calls with the same constant arguments share one `form`, so work on it can be done once.
    """

    source: fx.Node
    """What the first call takes."""
    calls: list[Record]
    _packer: _Packer

    def add(self, op: Any, args: Sequence[Any], like: Record) -> fx.Node:
        """Append a call of `op`, with the result type and the line of the call `like`. `args` may hold records."""
        self._packer.has_packed |= op not in run_packers
        given = [self._packer.node_of(x) if type(x) is Record else x for x in args]
        return self._packer.add(op, given, like.type.meta(), like.site)

    def stack(self, values: Sequence[Record], shape: Sequence[int], like: Record) -> tuple[fx.Node, list[int]]:
        """A float64 tensor that has each of `values`, all of this `shape`, as a row; and the position of each.

        It is computed by a few vector ops. Equal values may share a row, and there may be further rows.
        """
        return Vectorizer(self._packer, like.site).stack(values, tuple(shape), torch.float64)

    @staticmethod
    def number(value: Record) -> float | None:
        """The value of a 0-d tensor that was made from a number; None for any other."""
        return value.operands[0] if value.form.kind is Kind.CONSTANT else None


class _Packer(Expander):
    """Works on our own form of a graph. A record that only runs use gets no node."""

    def __init__(self, graph: fx.Graph, blocks: Sequence[Block]) -> None:
        super().__init__(graph, blocks)
        self.has_packed = False
        records = [record for block in self.blocks() for record in block.records]
        uses = collections.Counter(x for record in records for x in record.operands if type(x) is Record)
        uses.update(record for block in self.blocks() for record in block.exposed)
        self._continued = {
            before
            for record in records
            if record.form.kind is Kind.LINK
            and (before := record.operands[0]).form.kind is Kind.LINK
            and uses[before] == 1
            and run_packers[before.form.target] is run_packers[record.form.target]
        }
        self._open: dict[Record, Run] = {}
        """The runs that go on, by their latest calls."""

    def describe(self, site: Site) -> Mapping[str, Any]:
        return {"line": site.line, "no_grad": self.marker.meta.get("no_grad")}

    def visit(self, block: Block) -> None:
        for record in block.records:
            if record.form.kind is Kind.LINK:
                run = self._open.pop(record.operands[0], None) or Run(self.node_of(record.operands[0]), [], self)
                run.calls.append(record)
                if record in self._continued:
                    self._open[record] = run
                else:
                    self._close(run)
        for run in list(self._open.values()):
            # A later use of its source must stay later, to be refused if the run consumes that.
            if any(user > self.marker for user in run.source.users):
                self._close(self._open.pop(run.calls[-1]))

    def _close(self, run: Run) -> None:
        last = run.calls[-1]
        if len(run.calls) < MIN_RUN:
            self.node_of(last)
        else:
            result = run_packers[last.form.target](run)
            if result is run.source:  # Later passes would take the two for views of each other.
                self.node_of(last)
            else:
                self.nodes[last], result.meta["val"] = result, self.fake(self.storage_of(last))  # type: ignore[misc]


def pack(graph: fx.Graph, blocks: Sequence[Block]) -> bool:
    """Replace the blocks in a graph and its regions, in place. Returns whether a dialect has packed any run."""
    packers = [_Packer(part, blocks) for part in (graph, *filter(None, map(subgraph, all_nodes(graph))))]
    for packer in packers:
        packer.run()
    return any(packer.has_packed for packer in packers)
