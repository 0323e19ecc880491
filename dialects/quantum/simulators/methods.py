"""The methods of simulation, and the choice among them. A new method is a folder with one `Method`, in `METHODS`."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Callable, Collection, Sequence
from typing import Any

from torch import fx

from bridge import BridgeError, ext
from bridge.ext import ir
from dialects.quantum.ir import ops
from dialects.quantum.ir.register import PAIR, REGISTER, Layout

Life = Sequence[tuple[str, dict[str, Any]]]
"""Each op, by name and arguments, that the registers of one layout meet in a program, regions included.

What is known only at run time is a node before gradients are built, and an IR value afterwards."""


@dataclasses.dataclass(frozen=True)
class Method:
    """One exact way to simulate a register."""

    name: str
    obstacle: Callable[[Layout, Life], str | None]
    """The analysis: what rules the method out, or None if it applies."""
    cost: Callable[[Layout, Life], float]
    """An estimate in any unit that is the same for all methods. The cheapest that applies is taken."""
    lower: Callable[[ir.Operation, Collection[Layout], bool], None]
    """Replaces the ops on registers of these layouts, with native kernels or else in StableHLO alone."""
    require_memory: Callable[[ir.Operation, Collection[Layout]], None] = lambda module, layouts: None
    gradient: ext.OpaqueGradient | None = None
    """What its forward program saves for the backward one, if not a dense state."""


_STARTS = ("quantum.alloc", "quantum.alloc_mixed", "quantum.load_entries", "quantum.load", "quantum.start_pair")
METHODS: list[Method] = []
"""The most general comes first. It is lowered last, and takes all that is left."""


def _choose(layout: Layout, life: Life) -> Method:
    obstacles = {method: method.obstacle(layout, life) for method in METHODS}
    if not (possible := [method for method in METHODS if obstacles[method] is None]):
        reasons = "; ".join(f"{method.name}: {reason}" for method, reason in obstacles.items())
        raise BridgeError(f"no method can simulate {layout.qubits} qubits here ({reasons})")
    return min(possible, key=lambda method: method.cost(layout, life))


def _chosen(module: ir.Operation) -> dict[Method, list[Layout]]:
    """The layouts that each method gets, in the order of lowering."""
    lives, chosen = collections.defaultdict(list), {method: list[Layout]() for method in reversed(METHODS)}
    for op in ext.walk(module):
        # With one method there is no choice, and reading every gate would take long.
        if op.name.startswith("quantum.") and (len(METHODS) > 1 or op.name in _STARTS):
            kind = next(v.type for v in (*op.operands, *op.results) if ext.opaque_kind(v.type) in (REGISTER, PAIR))
            with ext.before(op):
                lives[Layout.of_type(kind)].append((op.name.removeprefix("quantum."), ext.arguments_of(op)))
    for layout, life in lives.items():
        chosen[_choose(layout, life)].append(layout)
    return {method: layouts for method, layouts in chosen.items() if layouts}


def lower(module: ir.Operation, *, native: bool) -> None:
    """Lower every register by the method that its life allows."""
    for method, layouts in _chosen(module).items():
        method.lower(module, layouts, native)


def require_memory(module: ir.Operation) -> None:
    """Raise `BridgeError` if a register does not fit this machine under its method."""
    for method, layouts in _chosen(module).items():
        method.require_memory(module, layouts)


def choose_saved_forms(graph: fx.Graph) -> None:
    """Tell autodiff what to save of each register. That is decided on the graph, before there is any IR."""
    lives, starts = (collections.defaultdict[Any, list[Any]](list) for _ in range(2))
    for node in ext.all_nodes(graph) if len(METHODS) > 1 else ():
        op: Any = node.target
        if getattr(op, "namespace", None) == "quantum":
            layout = Layout.of(ext.example(node if op in (ops.alloc, ops.load) else node.args[0]))
            lives[str(layout)].append((op.name().partition("::")[2], ext.bind(op, node.args, node.kwargs)))
            starts[str(layout)] += [node] if op in (ops.alloc, ops.load) else []
    for key, nodes in starts.items():
        for node in nodes:
            node.meta["opaque_gradient"] = _choose(Layout.of(ext.example(node)), lives[key]).gradient
