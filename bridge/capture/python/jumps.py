"""Removing `break`, `continue` and early `return` from a function's syntax tree, since a region has one way out.

Where it can, the code after an `if` moves into the branch that does not jump. Any other jump sets a flag that skips
what follows. A `return` in a loop leaves the loop that way, and computes its value afterwards.
"""

from __future__ import annotations

import ast
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from bridge.errors import BridgeError

Block = list[ast.stmt]
SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.ClassDef)
LOOPS = (ast.For, ast.While)


def own_nodes(*roots: ast.AST) -> Iterator[ast.AST]:
    """These nodes and all below them, without the insides of nested functions and classes."""
    for node in roots:
        yield node
        yield from () if isinstance(node, SCOPES) else own_nodes(*ast.iter_child_nodes(node))


def is_flag(name: str) -> bool:
    """Whether a variable is one of those added here, which no source can spell."""
    return name.startswith("<")


def _jumps_in(node: ast.AST) -> set[type]:
    """The kinds of jump that lead out of a statement."""
    if isinstance(node, ast.Return | ast.Break | ast.Continue):
        return {type(node)}
    if isinstance(node, LOOPS):
        return _jumps_of(node.body) & {ast.Return} | _jumps_of(node.orelse)
    return set() if isinstance(node, (ast.expr, *SCOPES)) else _jumps_of(list(ast.iter_child_nodes(node)))


def _jumps_of(nodes: Sequence[ast.AST]) -> set[type]:
    return set().union(*map(_jumps_in, nodes))


def _always_jumps(node: ast.stmt) -> bool:
    if isinstance(node, ast.If):
        return any(map(_always_jumps, node.body)) and any(map(_always_jumps, node.orelse))
    if isinstance(node, LOOPS):
        is_endless = isinstance(node, ast.While) and isinstance(node.test, ast.Constant) and bool(node.test.value)
        return (is_endless or any(map(_always_jumps, node.orelse))) and ast.Break not in _jumps_of(node.body)
    if isinstance(node, ast.With | ast.Try):
        blocks = [node.body + getattr(node, "orelse", []), *(part.body for part in getattr(node, "handlers", ()))]
        return all(any(map(_always_jumps, block)) for block in blocks)
    return isinstance(node, ast.Return | ast.Break | ast.Continue | ast.Raise)


def assignment(name: str, value: Any, place: ast.AST) -> ast.stmt:
    """`name = value`, for an expression or a constant, at the line of `place`."""
    value = value if isinstance(value, ast.expr) else ast.Constant(value)
    return ast.copy_location(ast.Assign([ast.Name(name, ast.Store())], value), place)


def _unless(flags: Sequence[str], body: Block) -> Block:
    """`body`, skipped if one of the flags is set."""
    for flag in flags if body else ():
        body = [ast.copy_location(ast.If(ast.Name(flag, ast.Load()), [], body), body[0])]
    return body


class _Place(NamedTuple):
    """Where a block lies."""

    is_last: bool = True
    """Whether the function ends when the block does, so that a `return` in it can stay."""
    loop: int = -1
    is_guarded: bool = False
    """Whether it is in a `with` or a `try`, which must still be open when a result is computed."""


class _Lowering:
    def __init__(self) -> None:
        self.returns: dict[str, ast.Return] = {}
        self._numbers = itertools.count()

    def block(self, statements: Block, place: _Place) -> tuple[Block, list[str]]:
        """The new statements, and the flags that they may leave set."""
        done: Block = []
        for position, node in enumerate(statements):
            has_end, is_jumping = _always_jumps(node), bool(_jumps_in(node))
            rest = [] if has_end else statements[position + 1 :]
            if isinstance(node, ast.If) and is_jumping and rest:
                for jumping, other in ((node.body, node.orelse), (node.orelse, node.body)):
                    if rest and any(map(_always_jumps, jumping)):
                        other += rest
                        rest = []
            new, flags = self._statement(node, place._replace(is_last=place.is_last and not rest and is_jumping))
            done += new
            if flags and place.is_last:
                return done + self._returning(flags, None if has_end else self.block(rest, place)[0]), []
            if flags:
                following, later = self.block(rest, place)
                return done + _unless(flags, following), list(dict.fromkeys(flags + later))
            if not rest:
                break
        return done, []

    def _returning(self, flags: Sequence[str], otherwise: Block | None) -> Block:
        """Compute the result of the `return` that was reached. If none was, run `otherwise`, unless one must be."""
        for flag in reversed(flags):
            result: Block = [self.returns[flag]]
            choice = ast.copy_location(ast.If(ast.Name(flag, ast.Load()), result, otherwise or []), result[0])
            vars(choice).update(is_last=True, is_expected=otherwise == [] and self.returns[flag].value is not None)
            otherwise = result if otherwise is None else [choice]
        return otherwise or []

    def _statement(self, node: Any, place: _Place) -> tuple[Block, list[str]]:
        if isinstance(node, ast.Return) and not place.is_last:
            number, early = next(self._numbers), []
            if place.is_guarded and node.value:
                early = [assignment(f"<result {number}>", node.value, node)]
                node.value = ast.Name(f"<result {number}>", ast.Load())
            self.returns[flag := f"<return {number}>"] = node
            return [*early, assignment(flag, True, node)], [flag]
        if isinstance(node, ast.Break | ast.Continue):
            flag = f"<{type(node).__name__.lower()} {place.loop}>"
            return [assignment(flag, True, node)], [flag]
        if isinstance(node, LOOPS):
            return self._loop(node, place._replace(is_last=False))
        if isinstance(node, ast.If):
            node.is_last = place.is_last  # type: ignore[attr-defined]
            return [node], self._blocks([node], ("body", "orelse"), place)
        if isinstance(node, ast.With):
            return [node], self._blocks([node], ("body",), place._replace(is_guarded=True))
        if isinstance(node, ast.Match):
            return [node], self._blocks(node.cases, ("body",), place)
        if isinstance(node, ast.Try | ast.TryStar):
            return [node], self._try(node, place._replace(is_last=False, is_guarded=True))
        return [node], []

    def _blocks(self, owners: Sequence[Any], fields: Sequence[str], place: _Place) -> list[str]:
        flags: list[str] = []
        for owner, field in itertools.product(owners, fields):
            block, more = self.block(getattr(owner, field), place)
            setattr(owner, field, block)
            flags += more
        return list(dict.fromkeys(flags))

    def _try(self, node: Any, place: _Place) -> list[str]:
        if _jumps_of(node.finalbody):
            cause = "a function with run-time control flow has a jump out of a `finally`"
            raise BridgeError(cause, fix="move the return, break or continue after it")
        flags = self._blocks([node], ("body",), place)
        others = self._blocks([node], ("orelse", "finalbody"), place) + self._blocks(node.handlers, ("body",), place)
        node.orelse = _unless(flags, node.orelse)
        return list(dict.fromkeys(flags + others))

    def _loop(self, node: Any, place: _Place) -> tuple[Block, list[str]]:
        number = next(self._numbers)
        leaving, skipping = f"<break {number}>", f"<continue {number}>"
        flags = self._blocks([node], ("body",), place._replace(loop=number))
        node.stops = [flag for flag in flags if flag != skipping]
        node.body[:0] = [assignment(skipping, False, node)] * (skipping in flags)
        (otherwise, later), node.orelse = self.block(node.orelse, place), []
        statements = [*[assignment(leaving, False, node)] * (leaving in flags), node, *_unless(node.stops, otherwise)]
        return statements, [flag for flag in (*node.stops, *later) if flag != leaving]


def without_jumps(body: Block) -> Block:
    """A function's body in which each `return` is the last thing on its path, and no loop has a jump or an `else`.

    An `if` with `is_last` ends the function on every path, and one that `is_expected` has no result unless it is
    taken. A loop must end as soon as one of its `stops` is set.
    """
    lowering = _Lowering()
    lowered, _ = lowering.block(body, _Place())
    return [*(assignment(flag, False, body[0]) for flag in lowering.returns), *lowered]
