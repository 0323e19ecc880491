"""Rewriting a function's syntax tree, so that each construct that needs a value calls one of the `operators`.

A branch or a loop's body becomes a nested function that shares the original's variables. Every node keeps its line.
"""

from __future__ import annotations

import ast
from collections.abc import Sequence
from typing import Any

from bridge.capture.python.jumps import LOOPS, SCOPES, Block, assignment, own_nodes, without_jumps
from bridge.capture.python.liveness import assigned_in, mark_live
from bridge.errors import BridgeError

OPERATORS = "<the operators of rewritten Python>"
"""A constant that stands for that module, since the new code can have no further global or free variable."""
PART = "<part>"
"""A parameter that only the nested functions made here have."""


def _call(operator: str, *args: Any) -> ast.Call:
    given = [x if isinstance(x, ast.expr) else ast.Constant(x) for x in args]
    return ast.Call(ast.Attribute(ast.Constant(OPERATORS), operator, ast.Load()), given, [])


def _load(name: str) -> ast.Name:
    return ast.Name(name, ast.Load())


def _parameters(*names: str) -> ast.arguments:
    return ast.arguments([], list(map(ast.arg, names)), None, [ast.arg(PART)], [ast.Constant(None)], None, [])


def _thunk(value: ast.expr, *parameters: str) -> ast.Lambda:
    return ast.Lambda(_parameters(*parameters), value)


def _can_wait(*nodes: ast.expr) -> bool:
    """Whether expressions mean the same inside a lambda."""
    return not any(isinstance(x, ast.NamedExpr | ast.Yield | ast.YieldFrom | ast.Await) for x in own_nodes(*nodes))


class _Expressions(ast.NodeTransformer):
    def __init__(self, merged: frozenset[str], first_parameter: str | None) -> None:
        self._merged, self._first_parameter, self._is_message = merged, first_parameter, False

    def visit(self, node: ast.AST) -> Any:
        # A nested function is rewritten only if it needs that itself. Dynamo may have to read it.
        return node if isinstance(node, SCOPES) else ast.copy_location(super().visit(node), node)

    def test(self, node: ast.expr) -> ast.expr:
        """Rewrite an expression of which only the truth counts."""
        if isinstance(node, ast.BoolOp):
            node.is_test = True  # type: ignore[attr-defined]
        return self.visit(node)

    def message(self, node: Any) -> Any:
        """Rewrite what an `assert` or a `raise` says, which cannot show a run-time value."""
        self._is_message = True
        node = self.visit(node)
        self._is_message = False
        return node

    def visit_FormattedValue(self, node: ast.FormattedValue) -> Any:
        text = ast.unparse(node.value)
        node.value = self.visit(node.value)
        node.value = _call("shown", node.value, text) if self._is_message else node.value
        return node

    def visit_Name(self, node: ast.Name) -> Any:
        return _call("read", node) if isinstance(node.ctx, ast.Load) and node.id in self._merged else node

    def visit_BoolOp(self, node: ast.BoolOp) -> Any:
        if not _can_wait(*node.values[1:]):
            return self.generic_visit(node)
        is_test = getattr(node, "is_test", False)
        *earlier, result = map(self.test if is_test else self.visit, node.values)
        for value in reversed(earlier):
            result = _call("short_circuit", value, _thunk(result), isinstance(node.op, ast.Or), is_test)
        return result

    def visit_UnaryOp(self, node: ast.UnaryOp) -> Any:
        return _call("not_", self.test(node.operand)) if isinstance(node.op, ast.Not) else self.generic_visit(node)

    def visit_IfExp(self, node: ast.IfExp) -> Any:
        if not _can_wait(node.body, node.orelse):
            return self.generic_visit(node)
        return _call("if_", self.test(node.test), *(_thunk(self.visit(x)) for x in (node.body, node.orelse)))

    def visit_Compare(self, node: ast.Compare) -> Any:
        if not _can_wait(*node.comparators[1:]):
            return self.generic_visit(node)
        return self._comparisons(self.visit(node.left), node.ops, list(map(self.visit, node.comparators)))

    def _comparisons(self, left: ast.expr, ops: Sequence[ast.cmpop], rest: Sequence[ast.expr]) -> ast.expr:
        if len(ops) > 1:  # The middle operand is computed once.
            first = self._comparisons(_load("<left>"), ops[:1], [_load("<middle>")])
            others = _thunk(self._comparisons(_load("<middle>"), ops[1:], rest[1:]))
            both = _thunk(_call("short_circuit", first, others, False, False), "<left>", "<middle>")
            return ast.Call(both, [left, rest[0]], [])
        if isinstance(ops[0], ast.In | ast.NotIn):
            found = _call("is_in", left, rest[0])
            return found if isinstance(ops[0], ast.In) else _call("not_", found)
        return ast.Compare(left, list(ops), list(rest))

    def visit_Subscript(self, node: ast.Subscript) -> Any:
        self.generic_visit(node)
        is_read = isinstance(node.ctx, ast.Load) and not isinstance(node.slice, ast.Constant | ast.Slice)
        return ast.Subscript(_call("indexable", node.value), node.slice, node.ctx) if is_read else node

    def visit_Call(self, node: ast.Call) -> Any:
        if isinstance(node.func, ast.Name) and node.func.id == "super" and not node.args and self._first_parameter:
            node.args = [_load("__class__"), _load(self._first_parameter)]  # A nested function has other parameters.
            return node
        self.generic_visit(node)
        node.func = _call("overloaded", node.func)
        return node


class _Statements:
    def __init__(self, body: Block, first_parameter: str | None) -> None:
        nodes = list(own_nodes(*body))
        self._globals, self._nonlocals = (
            {name for node in nodes if isinstance(node, kind) for name in node.names}
            for kind in (ast.Global, ast.Nonlocal)
        )
        self._merged = self._locals(*(node for node in nodes if isinstance(node, (ast.If, *LOOPS))))
        self._expressions = _Expressions(self._merged, first_parameter)

    def _locals(self, *nodes: ast.AST) -> frozenset[str]:
        return assigned_in(*nodes) - self._globals - self._nonlocals

    def _declarations(self, shared: frozenset[str]) -> Block:
        names = sorted(shared | self._nonlocals)
        return [*[ast.Global(sorted(self._globals))] * bool(self._globals), *[ast.Nonlocal(names)] * bool(names)]

    def function(self, body: Block) -> Block:
        # An annotation alone makes a variable local, and so lets the nested functions share it.
        declared = [ast.AnnAssign(ast.Name(name, ast.Store()), ast.Constant(None), None, 1) for name in self._merged]
        return [*self._declarations(frozenset()), *declared, *self._block(body)]

    def _block(self, statements: Block) -> Block:
        new = [ast.copy_location(part, node) for node in statements for part in self._statement(node)]
        return new or [ast.Pass()]

    def _nested(self, name: str, owner: ast.stmt, body: Block, *parameters: str) -> ast.stmt:
        body = [*self._declarations(self._locals(owner)), *body]
        return ast.FunctionDef(name, _parameters(*parameters), body, [])

    def _variables(self, node: Any) -> tuple[tuple[str, bool], ...]:
        return tuple((name, name in node.live) for name in sorted(self._locals(node)))

    def _statement(self, node: Any) -> Block:
        expressions = self._expressions
        if isinstance(node, ast.If):
            variables, is_last = self._variables(node), getattr(node, "is_last", False)
            if getattr(node, "is_expected", False):
                return [ast.If(_call("expected", expressions.test(node.test)), self._block(node.body), [])]
            parts = [self._nested(name, node, []) for name in ("<then>", "<else>")]
            for part, block in zip(parts, (node.body, node.orelse), strict=True):
                part.body += self._block(block)  # type: ignore[attr-defined]
            call = _call("if_", expressions.test(node.test), _load("<then>"), _load("<else>"), variables)
            return [*parts, ast.Return(call) if is_last else ast.Expr(call)]
        if isinstance(node, LOOPS):
            return self._loop(node)
        if isinstance(node, ast.Assert) and _can_wait(*filter(None, [node.msg])):
            message = [_thunk(expressions.message(node.msg))] if node.msg else []
            check = ast.Expr(_call("assert_", expressions.test(node.test), *message))
            return [ast.If(_load("__debug__"), [check], [])]
        if isinstance(node, ast.Global | ast.Nonlocal) or (isinstance(node, ast.AnnAssign) and not node.value):
            return []
        if isinstance(node, ast.AnnAssign):  # A shared variable cannot have an annotation.
            node = ast.copy_location(ast.Assign([node.target], node.value), node)  # type: ignore[arg-type]
        if isinstance(node, ast.AugAssign) and (name := getattr(node.target, "id", "")) in self._merged:
            return [assignment(name, _call("read", _load(name)), node), expressions.visit(node)]
        if not isinstance(node, ast.With | ast.Try | ast.TryStar | ast.Match):
            return [expressions.message(node) if isinstance(node, ast.Raise) else expressions.visit(node)]
        for owner in (node, *getattr(node, "handlers", ()), *getattr(node, "cases", ())):
            for field in (field for field in ("body", "orelse", "finalbody") if getattr(owner, field, None)):
                setattr(owner, field, self._block(getattr(owner, field)))
        if isinstance(node, ast.With):
            node.items = list(map(expressions.generic_visit, node.items))  # type: ignore[arg-type]
        elif isinstance(node, ast.Match):
            node.subject = expressions.visit(node.subject)
        return [node]

    def _loop(self, node: Any) -> Block:
        variables = self._variables(node)
        stops = _thunk(ast.Tuple(list(map(_load, node.stops)), ast.Load()))
        if isinstance(node, ast.While):
            parts: list[Any] = [self._nested(name, node, []) for name in ("<test>", "<body>")]
            parts[0].body.append(ast.copy_location(ast.Return(self._expressions.test(node.test)), node.test))
            call = _call("while_", _load("<test>"), _load("<body>"), stops, variables)
        else:
            parts = [self._nested("<body>", node, [], "<item>")]
            node.body.insert(0, ast.copy_location(ast.Assign([node.target], _load("<item>")), node))
            is_named = isinstance(node.iter, ast.Name | ast.Attribute | ast.Subscript)
            call = _call("for_", self._expressions.visit(node.iter), _load("<body>"), stops, variables, is_named)
        parts[-1].body += self._block(node.body)
        return [*parts, ast.Expr(call)]


def rewrite(function: ast.FunctionDef | ast.Lambda) -> None:
    """Rewrite the definition in place. Raises `BridgeError` for one that cannot be."""
    parameters = [*function.args.posonlyargs, *function.args.args]
    first = parameters[0].arg if parameters else None
    if isinstance(function, ast.Lambda):
        function.body = _Expressions(frozenset(), first).visit(function.body)
    elif any(isinstance(node, ast.Yield | ast.YieldFrom) for node in own_nodes(*function.body)):
        cause = f"the generator {function.name} needs a tensor's value, which is known only at run time"
        raise BridgeError(cause, fix="move that into a function that does not yield")
    else:
        mark_live(body := without_jumps(function.body))
        function.body = _Statements(body, first).function(body)
    for node in ast.walk(ast.fix_missing_locations(function)):
        if isinstance(node, ast.Attribute) and getattr(node.value, "value", None) == OPERATORS:
            node.end_lineno, node.end_col_offset = node.lineno, node.col_offset  # A method's call has its last line.
