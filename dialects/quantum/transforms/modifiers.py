"""`adjoint` and `ctrl` in a captured graph: the gates between two markers get the modifier, and the markers go."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any, cast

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


def _slot(link: fx.Node) -> tuple[fx.Node, int, int | None]:
    """Where a link of a chain takes its register: in which node, at which argument, and at which place in that."""
    region, result = _region_of(link), cast(int, link.args[-1])
    if (call := ext.region_call(region)) is None:
        return link, 0, None
    if call.op.has_carries:
        return region, len(region.args) - 2, result
    starts = {placeholders(graph).index(_chain(outputs(graph)[result])[0]) for graph in call.graphs}
    if len(starts) > 1:
        raise tape.not_unitary("a choice between registers").at(region.meta["line"])
    return region, len(region.args) - 1, starts.pop()


def _source(link: fx.Node) -> Any:
    holder, argument, place = _slot(link)
    value: Any = holder.args[argument]
    return value if place is None else value[place]


def _chain(last: fx.Node) -> list[fx.Node]:
    """The register's values, from a region's input or an opening marker to `last`."""
    chain = [last]
    while chain[-1].op != "placeholder" and chain[-1].target is not ops.begin_modified:
        link = chain[-1]
        if not (link.target in _MODIFIABLE or link.target in _COPIES or _region_of(link)):
            raise _not_a_gate(link)
        chain.append(_source(link))
    return chain[::-1]


def _not_a_gate(node: Any) -> BridgeError:
    culprit = node.args[0] if node.target is operator.getitem else node
    return tape.not_unitary(culprit.target.__name__.removesuffix(".default")).at(culprit.meta["line"])


def _modify(chain: list[fx.Node], user: fx.Node, controls: Sequence[Any], adjoint: bool) -> None:
    """Rewrite the links after the first, whose result `user` takes."""
    links, slots = chain[1:], [_slot(link) for link in chain[1:]]
    for value, (holder, _, _) in zip(chain, [*slots, (user, 0, None)], strict=True):
        if stranger := next((other for other in value.users if other is not holder), None):
            raise _not_a_gate(stranger)
    current = chain[0]
    for link, (holder, argument, place) in list(zip(links, slots, strict=True))[:: -1 if adjoint else 1]:
        given: Any = holder.args[argument]
        holder.update_arg(argument, current if place is None else (*given[:place], current, *given[place + 1 :]))
        if link.target in _MODIFIABLE:
            arguments = ext.bind(link.target, link.args, link.kwargs)  # type: ignore[arg-type]
            arguments |= {"controls": [*controls, *arguments["controls"]], "adjoint": arguments["adjoint"] != adjoint}
            link.args, link.kwargs = tuple(arguments.values()), {}
        elif holder is not link:
            _modify_region(holder, link, controls, adjoint)
        for moved in (holder, *(holder.users if holder is not link else ())) if adjoint else ():
            user.prepend(moved)
        current = link
    user.replace_input_with(chain[-1], current)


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


def resolve(graph: fx.Graph) -> None:
    """Apply and remove the markers of `adjoint` and `ctrl`, in place."""
    for node in list(graph.nodes):
        if isinstance(example(node), fx.Graph):
            resolve(example(node))
        elif node.target is ops.end_modified:
            arguments = ext.bind(ops.end_modified, node.args, node.kwargs)
            chain = _chain(arguments["q"])
            if chain[0].op == "placeholder":
                raise tape.not_unitary("another register").at(node.meta["line"])
            _modify(chain, node, arguments["controls"], arguments["adjoint"])
            for marker in (node, chain[0]):
                marker.replace_all_uses_with(marker.args[0])  # type: ignore[arg-type]
                graph.erase_node(marker)
