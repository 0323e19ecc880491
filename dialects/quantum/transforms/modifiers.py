"""`adjoint` and `ctrl` in a captured graph: the gates between two markers get the modifier, and the markers go."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any, NamedTuple, cast

import torch
from torch import fx

from bridge import BridgeError, ext
from bridge.ext import example, outputs, placeholders
from dialects.quantum.ir import ops
from dialects.quantum.reference import tape

aten = torch.ops.aten
_MODIFIABLE = {*ops.UNITARY_NAMES, ops.gates}
_COPIES = (aten.clone.default, aten.alias.default, aten.detach.default)


def _region_of(node: fx.Node) -> Any:
    return node.args[0] if node.target is operator.getitem and ext.region_call(node.args[0]) else None


def _slot(link: fx.Node, is_noise: bool = False) -> tuple[fx.Node, int, int | None]:
    """Where a link of a chain takes its register: in which node, at which argument, and at which place in that."""
    region, result = _region_of(link), cast(int, link.args[-1])
    if (call := ext.region_call(region)) is None:
        return cast(fx.Node, link.args[0]) if link.target is operator.getitem else link, 0, None
    if call.op.has_carries:
        return region, len(region.args) - 2, result
    starts = {placeholders(graph).index(_chain(outputs(graph)[result], is_noise)[0].node) for graph in call.graphs}
    if len(starts) > 1:
        raise tape.not_unitary("a choice between registers").at(region.meta["line"])
    return region, len(region.args) - 1, starts.pop()


class _Link(NamedTuple):
    node: fx.Node
    is_noise: bool = False
    slot: Any = None


def _chain(last: fx.Node, in_noise: bool = False) -> list[_Link]:
    """The register's values, from a region's input or an opening marker to `last`."""
    chain, node, depth = [], last, int(in_noise)
    while node.op != "placeholder" and node.target is not ops.begin_modified:
        depth += node.target is ops.end_noise
        if not (depth or node.target in _MODIFIABLE or node.target in _COPIES or _region_of(node)):
            raise _not_a_gate(node)
        holder, argument, place = slot = _slot(node, depth > 0)
        chain.append(_Link(node, depth > 0, slot))
        depth -= node.target is ops.begin_noise
        given: Any = holder.args[argument]
        node = given if place is None else given[place]
    return [_Link(node), *reversed(chain)]


def _backwards(links: Sequence[_Link]) -> list[_Link]:
    """The gates in reverse, each still followed by its noise."""
    units: list[list[_Link]] = [[]]
    for link in links:
        units += [] if link.is_noise else [[]]
        units[-1].append(link)
    return [link for unit in reversed(units) for link in unit]


def _not_a_gate(node: Any) -> BridgeError:
    culprit = node.args[0] if node.target is operator.getitem else node
    return tape.not_unitary(culprit.target.__name__.removesuffix(".default")).at(culprit.meta["line"])


def _modify(chain: list[_Link], user: fx.Node, controls: Sequence[Any], adjoint: bool) -> None:
    """Rewrite the links after the first, whose result `user` takes."""
    (current, _, _), *links = chain
    for value, holder in zip(chain, [*(link.slot[0] for link in links), user], strict=True):
        if stranger := next((other for other in value.node.users if other is not holder), None):
            raise _not_a_gate(stranger)
    for link, is_noise, (holder, argument, place) in _backwards(links) if adjoint else links:
        given: Any = holder.args[argument]
        holder.update_arg(argument, current if place is None else (*given[:place], current, *given[place + 1 :]))
        if link.target in _MODIFIABLE and not is_noise:
            arguments = ext.bind(link.target, link.args, link.kwargs)  # type: ignore[arg-type]
            arguments |= {"controls": [*controls, *arguments["controls"]], "adjoint": arguments["adjoint"] != adjoint}
            link.args, link.kwargs = tuple(arguments.values()), {}
        elif holder is not link and not is_noise:
            _modify_region(holder, link, controls, adjoint)
        for moved in (holder, *(holder.users if holder is not link else ())) if adjoint else ():
            user.prepend(moved)
        current = link
    user.replace_input_with(chain[-1].node, current)


def _modify_region(region: Any, link: Any, controls: Sequence[Any], adjoint: bool) -> None:
    call: Any = ext.region_call(region)
    is_loop, graphs = call.op.has_carries, call.graphs
    if adjoint:
        _require_reversible(region, link, call)
    late = [wire for wire in controls if isinstance(wire, fx.Node)]
    region.args = call._replace(captures=(*call.captures, *late)).args
    for position, graph in enumerate(graphs):
        builder = ext.GraphBuilder({"line": region.meta["line"]})
        builder.graph = graph
        with graph.inserting_before(next(node for node in graph.nodes if node.op != "placeholder")):
            inner = dict(zip(late, builder.inputs(example(late)), strict=True))
            if is_loop and adjoint and position >= call.op.tests:
                _count_down(builder, graphs[0])
        if position >= call.op.tests:
            chain = _chain(outputs(graph)[link.args[1]])
            _modify(chain, graph.output_node(), [inner.get(wire, wire) for wire in controls], adjoint)


def _require_reversible(region: Any, link: fx.Node, call: ext.RegionCall) -> None:
    if call.op.has_carries:
        is_fine = ext.trip_count(call.graphs[0]) is not None and len(call.carries) == 2
    else:
        is_fine = not any(other.users for other in region.users if other is not link)
    if not is_fine:
        raise BridgeError(
            "adjoint can reverse only a for_loop or a branch whose one result is the register",
            fix="compute other values before it, and use bridge.for_loop for loops",
        ).at(region.meta["line"])


def _count_down(builder: Any, test: fx.Graph) -> None:
    inputs = placeholders(builder.graph)
    users = [user for user in inputs[0].users if user is not outputs(builder.graph)[0]]
    (count,) = builder.inline(ext.trip_count(test), inputs)
    mirrored = ext.call_traced(builder, lambda n, i: n - 1 - i, count, inputs[0])
    for user in users:
        user.replace_input_with(inputs[0], mirrored)


def _remove(*markers: Any) -> None:
    for marker in markers:
        marker.replace_all_uses_with(marker.args[0])
        marker.graph.erase_node(marker)


def resolve(graph: fx.Graph) -> None:
    """Apply the markers of `adjoint` and `ctrl`, and remove them and those of noise, in place."""
    _apply_markers(graph)
    _remove(*[node for node in ext.all_nodes(graph) if node.target in (ops.begin_noise, ops.end_noise)])


def _apply_markers(graph: fx.Graph) -> None:
    for node in list(graph.nodes):
        if isinstance(example(node), fx.Graph):
            _apply_markers(example(node))
        elif node.target is ops.end_modified:
            arguments = ext.bind(ops.end_modified, node.args, node.kwargs)
            chain = _chain(arguments["q"])
            if chain[0].node.op == "placeholder":
                raise tape.not_unitary("another register").at(node.meta["line"])
            _modify(chain, node, arguments["controls"], arguments["adjoint"])
            _remove(node, chain[0].node)
