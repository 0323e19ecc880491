"""The names that a function can read or write, found in its bytecode."""

from __future__ import annotations

import dataclasses
import dis
import re
from collections.abc import Sequence
from types import CodeType

import cachetools

_ATTRIBUTE_OPS = {"LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR", "STORE_ATTR", "DELETE_ATTR", "IMPORT_FROM"}
_GLOBAL_OPS = {"LOAD_GLOBAL", "STORE_GLOBAL", "DELETE_GLOBAL", "LOAD_NAME"}
_WRITING_OPS = re.compile(r"(STORE|DELETE)_(ATTR|GLOBAL|DEREF|SUBSCR|SLICE)")
_MUTATORS = re.compile(r"append(left)?|extend(left)?|insert|add|update|setdefault|pop(left|item)?|remove|discard|clear")
_BY_NAME = {"getattr", "hasattr", "setattr", "delattr"}
_REFLECTION = {"vars", "dir", "__dict__", "__getattribute__", "__reduce_ex__", "attrgetter", "methodcaller"}
# One letter an instruction: a variable, an attribute, a string, another constant, a call.
_LETTERS = {"LOAD_FAST": "v", "LOAD_DEREF": "v", "LOAD_GLOBAL": "v", "LOAD_ATTR": "a", "PRECALL": "(", "CALL": "("}
_LITERAL_ARGUMENT = re.compile(r"va*(s)(?:[vsc]a*)?\(")


@dataclasses.dataclass
class Names:
    """What one code object mentions. Functions that are nested in it have their own."""

    attributes: set[str] = dataclasses.field(default_factory=set)
    globals: dict[str, None] = dataclasses.field(default_factory=dict)
    """In order of first mention."""
    loaded: set[str] = dataclasses.field(default_factory=set)
    """The attributes, globals and strings whose values it may read, rather than only assign."""
    imports: list[str] = dataclasses.field(default_factory=list)
    """The modules of its `import` statements, a relative one with its dots."""
    lines: dict[str, list[int]] = dataclasses.field(default_factory=dict)
    """The lines that mention each variable, attribute or string."""
    writing_lines: set[int] = dataclasses.field(default_factory=set)
    """The lines that assign to something outside the function, or call a method such as `append`."""
    returns_none: bool = False
    is_reflective: bool = False
    """Whether it computes the names of attributes, as with `vars` or `getattr(x, name)`."""


def _letter(instruction: dis.Instruction) -> str:
    if instruction.opname == "LOAD_CONST":
        return "s" if isinstance(instruction.argval, str) else "c"
    return _LETTERS.get(instruction.opname, "?")


def _literal_name(arguments: Sequence[dis.Instruction]) -> str | None:
    """From the instructions after `getattr`, the attribute's name if it is a string literal."""
    found = _LITERAL_ARGUMENT.match("".join(map(_letter, arguments)))
    return arguments[found.start(1)].argval if found else None


@cachetools.cached(cachetools.LRUCache(4096))
def names_in(code: CodeType) -> Names:
    """The names in a code object. Treat the result as read-only."""
    names = Names()
    instructions = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    for position, step in enumerate(instructions):
        name, line = step.argval, getattr(step.positions, "lineno", None) or code.co_firstlineno
        if isinstance(name, str):
            names.lines.setdefault(name, []).append(line)
            names.loaded.update([] if step.opname.startswith("STORE_") or step.opname == "LOAD_FAST" else [name])
        if step.opname in _ATTRIBUTE_OPS:
            # Every tensor's `.grad` would be guarded for `torch.func.grad`.
            is_function = name == "grad" and instructions[position - 1].argval in ("func", "autograd")
            names.attributes.update([] if is_function else [name])
        elif step.opname in _GLOBAL_OPS:
            names.globals[name] = None
        elif step.opname == "IMPORT_NAME":
            names.imports.append("." * instructions[position - 2].argval + name)
        if _WRITING_OPS.match(step.opname) or (step.opname in _ATTRIBUTE_OPS and _MUTATORS.fullmatch(name)):
            names.writing_lines.add(line)
        if step.opname in _GLOBAL_OPS and name in _BY_NAME:
            literal = _literal_name(instructions[position + 1 : position + 16])
            names.attributes.update([literal] if literal else [])
            names.is_reflective |= not literal
        names.is_reflective |= step.opname == "MATCH_CLASS"
        source = instructions[position - 1] if step.opname == "RETURN_VALUE" else step
        names.returns_none |= (
            step.opname.startswith("RETURN_") and source.opname.endswith("CONST") and source.argval is None
        )
    names.is_reflective |= not _REFLECTION.isdisjoint({*names.attributes, *names.globals})
    return names
