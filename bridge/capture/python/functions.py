"""Finding the function at which a capture stopped, and giving it rewritten code for the time of the next one."""

from __future__ import annotations
import __future__

import ast
import contextlib
import copy
import dis
import linecache
import re
import warnings
from collections.abc import Collection, Iterator, Mapping, Sequence
from types import CodeType, FrameType, FunctionType
from typing import Any, NamedTuple

import cachetools

from bridge.capture.context import Interrupt
from bridge.capture.guards.origins import Origin, origin_of
from bridge.capture.guards.snapshot import Identity, Reads
from bridge.capture.python import operators
from bridge.capture.python.syntax import OPERATORS, PART, rewrite
from bridge.errors import BridgeError, SourceLine

_COMPREHENSIONS = ("<listcomp>", "<setcomp>", "<dictcomp>", "<genexpr>")
_OTHERWISE = "or use bridge.cond, bridge.while_loop and bridge.for_loop"
_TELLING = re.compile(r"(LOAD|STORE|DELETE)_(?!CLOSURE).*|(BINARY|COMPARE|IS|CONTAINS)_OP|RETURN_CONST")


class Definition(NamedTuple):
    """Where a function is written. It holds for the code of a nested function too, which rewriting compiles anew."""

    file: str
    line: int
    name: str

    @staticmethod
    def of(code: CodeType) -> Definition:
        return Definition(code.co_filename, code.co_firstlineno, code.co_name)


def innermost_function(frames: Sequence[FrameType]) -> Definition | None:
    """The user's function that is running in the last of these frames, or has called it."""
    for frame in reversed(frames):
        code = frame.f_code
        is_users = origin_of(frame.f_globals.get("__name__"), code.co_filename) > Origin.FIXED
        if is_users and code.co_name not in _COMPREHENSIONS and PART not in code.co_varnames:
            return Definition.of(code)
    return None


def _candidates(node: ast.AST, code: CodeType, owner: str | None = None) -> Iterator[tuple[Any, str | None]]:
    """Each definition with the name and the first line of `code`, and the name of the class that it lies in."""
    if isinstance(node, ast.FunctionDef | ast.Lambda) and getattr(node, "name", "<lambda>") == code.co_name:
        first = min(x.lineno for x in (node, *getattr(node, "decorator_list", ())))
        yield from [(node, owner)] if first == code.co_firstlineno else []
    for child in ast.iter_child_nodes(node):
        yield from _candidates(child, code, node.name if isinstance(node, ast.ClassDef) else owner)


def _nested_codes(code: CodeType) -> Iterator[CodeType]:
    for inner in (x for x in code.co_consts if isinstance(x, CodeType)):
        yield inner
        yield from _nested_codes(inner)


def _compiled(function: Any, owner: str | None, like: CodeType) -> CodeType:
    """The code of a definition, with the free variables and the private names that `like` has."""
    shell: Any = ast.parse(f"def outer({', '.join(like.co_freevars)}):\n class {owner or '_'}: pass")
    definition = function if isinstance(function, ast.FunctionDef) else ast.copy_location(ast.Expr(function), function)
    # Defining it must not make its own name a variable, if it calls itself as a global.
    shadowed = [ast.Global([like.co_name])] * (like.co_name not in like.co_freevars)
    shell.body[0].body[0].body = [*shadowed, definition]
    flags = like.co_flags & __future__.annotations.compiler_flag
    with warnings.catch_warnings(action="ignore", category=SyntaxWarning):
        module = compile(ast.fix_missing_locations(shell), like.co_filename, "exec", flags, dont_inherit=True)
    return next(code for code in _nested_codes(module) if Definition.of(code) == Definition.of(like))


def _fingerprint(code: CodeType, skipped: Collection[int]) -> set[tuple[Any, ...]]:
    """What an edit of the source would change, and the way in which a module is compiled would not."""
    steps: Any = (step for part in (code, *_nested_codes(code)) for step in dis.get_instructions(part))
    return {
        (step.positions.end_lineno, step.positions.end_col_offset, repr(step.argval))
        for step in steps
        if _TELLING.fullmatch(step.opname) and not isinstance(step.argval, CodeType | None)
        if step.positions.lineno and step.positions.lineno not in skipped and step.positions.end_col_offset
    }


def _source(code: CodeType) -> tuple[Any, str | None]:
    """The definition that `code` was compiled from, and its class."""
    what = f"{code.co_name} needs a tensor's value, as for an `if`, and capturing that takes its source"
    linecache.checkcache(code.co_filename)
    if not (text := "".join(linecache.getlines(code.co_filename))):
        raise BridgeError(f"{what}, which Python does not have", fix=f"define it in a file or a notebook, {_OTHERWISE}")
    with contextlib.suppress(SyntaxError, StopIteration):
        for node, owner in _candidates(ast.parse(text), code):
            # pytest compiles an `assert` in its own way.
            asserts = [range(x.lineno, x.end_lineno + 1) for x in ast.walk(node) if isinstance(x, ast.Assert)]  # type: ignore[operator]
            skipped = set[int]().union(*asserts)
            if _fingerprint(_compiled(copy.deepcopy(node), owner, code), skipped) == _fingerprint(code, skipped):
                return node, owner
    raise BridgeError(f"{what}, which has changed since it was loaded", fix=f"load it again, {_OTHERWISE}")


def _linked(code: CodeType) -> CodeType:
    def linked(value: Any) -> Any:
        is_stand_in = type(value) is str and value == OPERATORS
        return operators if is_stand_in else _linked(value) if isinstance(value, CodeType) else value

    return code.replace(co_consts=tuple(map(linked, code.co_consts)))


@cachetools.cached(cachetools.LRUCache(1024), key=lambda code: (code, code.co_filename))
def _rewritten(code: CodeType) -> CodeType:
    function, owner = _source(code)
    rewrite(function)
    new = _linked(_compiled(function, owner, code))
    # Dropping statements that never run may drop a free variable, and the closure of a function is fixed.
    if new.co_freevars != code.co_freevars and isinstance(function, ast.FunctionDef):
        function.body.insert(0, ast.Nonlocal(list(code.co_freevars)))
        new = _linked(_compiled(function, owner, code))
    return new.replace(co_qualname=code.co_qualname)


class Rewriting:
    """Swaps the code of each function that a capture reaches, if that is one of `definitions` or holds one.

    Each of those comes with the line at which it needed a value.
    """

    def __init__(self, definitions: Mapping[Definition, SourceLine | None]) -> None:
        self._definitions = definitions
        self._files = {definition.file for definition in definitions}
        self._swapped: dict[FunctionType, CodeType] = {}

    def _substitute(self, code: CodeType) -> CodeType:
        is_wanted = Definition.of(code) in self._definitions and PART not in code.co_varnames
        try:
            new = _rewritten(code) if is_wanted else code
        except BridgeError as error:
            raise Interrupt(error.at(self._definitions[Definition.of(code)])) from None
        constants = tuple(self._substitute(x) if isinstance(x, CodeType) else x for x in new.co_consts)
        is_same = all(a is b for a, b in zip(constants, new.co_consts, strict=True))
        return new if is_same else new.replace(co_consts=constants)

    def reached(self, value: Any) -> None:
        """Take note of an object that the program can name, before it can call it."""
        if type(value) is FunctionType and value.__code__.co_filename in self._files and value not in self._swapped:
            self._swapped[value], value.__code__ = value.__code__, self._substitute(value.__code__)

    def restore(self, reads: Reads) -> None:
        """Give every function its own code back. That counts as having run if the new code has."""
        ran = [code for function, code in self._swapped.items() if Identity(function.__code__) in reads.codes]
        reads.codes.update(map(Identity, ran))
        for function, code in self._swapped.items():
            function.__code__ = code
