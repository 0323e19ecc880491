"""Which variables a function may still read after each `if` and in each loop. The others need not leave the region."""

from __future__ import annotations

import ast
from collections.abc import Sequence
from typing import Any

from bridge.capture.python.jumps import LOOPS, SCOPES, own_nodes

Names = frozenset[str]
_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)


def assigned_in(*roots: ast.AST) -> Names:
    """The variables of the enclosing function that these nodes may bind or delete."""
    nodes = list(own_nodes(*roots))
    private = {id(x) for node in nodes if isinstance(node, ast.comprehension) for x in ast.walk(node.target)}
    found: set[Any] = set()
    for node in nodes:
        if isinstance(node, ast.Name):
            found.add(None if isinstance(node.ctx, ast.Load) or id(node) in private else node.id)
        elif isinstance(node, ast.alias):
            found.add(node.asname or node.name.partition(".")[0])
        else:  # A definition, a handler or a pattern.
            found.add(getattr(node, "name", None) or getattr(node, "rest", None))
    return frozenset(found - {None})


def _read_in(node: ast.AST) -> Names:
    if isinstance(node, ast.Name):
        return frozenset(() if isinstance(node.ctx, ast.Store) else [node.id])
    if isinstance(node, ast.Nonlocal):
        return frozenset(node.names)
    found = frozenset().union(*map(_read_in, ast.iter_child_nodes(node)))
    if isinstance(node, ast.AugAssign) and isinstance(node.target, ast.Name):
        return found | {node.target.id}
    if isinstance(node, ast.FunctionDef | ast.Lambda):
        own = {x.arg for x in ast.walk(node.args) if isinstance(x, ast.arg)}
        if isinstance(node, ast.FunctionDef):
            shared = {name for x in own_nodes(*node.body) if isinstance(x, ast.Nonlocal) for name in x.names}
            own |= assigned_in(*node.body) - shared
        return found - own | _read_in(node.args)
    if isinstance(node, _COMPREHENSIONS):
        targets = {x.id for part in node.generators for x in ast.walk(part.target) if isinstance(x, ast.Name)}
        return found - targets | _read_in(node.generators[0].iter)
    return found


def _surely_assigned(node: Any) -> Names:
    targets = getattr(node, "targets", [getattr(node, "target", None)]) if getattr(node, "value", True) else []
    return (
        assigned_in(*filter(None, targets)) if isinstance(node, ast.Assign | ast.AnnAssign | ast.For) else frozenset()
    )


def _before(statements: Sequence[Any], live: Names, always: Names) -> Names:
    for node in reversed(statements):
        marked: Any = node
        if isinstance(node, ast.If):
            live = frozenset() if getattr(node, "is_last", False) else live
            marked.live = live | always
            live = _before(node.body, live, always) | _before(node.orelse, live, always) | _read_in(node.test)
        elif isinstance(node, LOOPS):
            head = _read_in(node.test) if isinstance(node, ast.While) else _read_in(node.target)
            live, marked.live = live.union(head, marked.stops), None
            while marked.live != live | always:
                marked.live = live | always
                live |= _before(node.body, live, always) - _surely_assigned(node)
            live |= _read_in(node.iter) if isinstance(node, ast.For) else frozenset()
        elif isinstance(node, ast.With):
            live = _before(node.body, live, always).union(*map(_read_in, node.items))
        elif isinstance(node, ast.Try | ast.TryStar | ast.Match):  # Any statement in it may be the last that runs.
            live |= _read_in(node)
            for owner in (node, *getattr(node, "handlers", ()), *getattr(node, "cases", ())):
                for field in ("body", "orelse", "finalbody"):
                    _before(getattr(owner, field, ()), live, always | live)
        else:
            live = (frozenset() if isinstance(node, ast.Return) else live - _surely_assigned(node)) | _read_in(node)
    return live


def mark_live(body: Sequence[ast.stmt]) -> None:
    """Give each `if` and each loop of a body without jumps a set `live`: what may be read after it, or after a trip.

    A closure may run at any time, but one that is written as an argument is taken to run during that call.
    """
    nodes = list(own_nodes(*body))
    passed = {id(x) for node in nodes if isinstance(node, ast.Call) for x in node.args}
    closures = (x for x in nodes if isinstance(x, (*SCOPES, ast.GeneratorExp)) and id(x) not in passed)
    _before(body, frozenset(), frozenset().union(*map(_read_in, closures)))
