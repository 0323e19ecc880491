"""Reading IR text that may hold ops of any installed dialect."""

from __future__ import annotations

import re

from torch_mlir import ir

from bridge.errors import BridgeError, SourceLine
from bridge.ir.context import diagnostic_error
from bridge.ir.text import STRING
from bridge.ir.walk import main_function, walk
from bridge.ops.dialects import import_installed
from bridge.ops.irdl import FULL_NAME
from bridge.ops.opaque import opaque_types
from bridge.ops.registry import define_named
from bridge.ops.spelling import parse_exact

MAX_NESTING = 200
_SKIPPED = rf"//[^\n]*|{STRING}"
_GENERIC_OP = re.compile(rf'"({FULL_NAME})"\s*\(|{_SKIPPED}')
_DIALECT_TYPE = re.compile(rf"!({FULL_NAME})")
_MODULE = re.compile(r'^\s*"?(builtin\.)?module\b', re.MULTILINE)
_FIRST_FUNCTION = re.compile(r"^[ \t]*func\.func\b", re.MULTILINE)
_MAIN_HEADER = re.compile(r"^[^/\n]*func\.func (public )?@main\(", re.MULTILINE)
_ARGUMENT = re.compile(rf"%([\w$.-]+)\s*:|{_SKIPPED}")
_BRACKET = re.compile(rf"{_SKIPPED}|->|[(\[{{<>}}\])]")


def check_nesting(text: str, file: str) -> None:
    """Refuse text that nests so deeply that MLIR's parser, which recurses, could overflow the stack."""
    depth = 0
    for token in _BRACKET.finditer(text):
        depth += (token[0] in "([{<") - (token[0] in ")]}>")
        if depth > MAX_NESTING:
            where = SourceLine(file, text.count("\n", 0, token.start()) + 1)
            raise BridgeError(f"the IR nests more than {MAX_NESTING} brackets deep", where=where)


def clean_text(text: object, file: str) -> str:
    """IR as a user gave it, ready for MLIR's parser. Raises `BridgeError` if that could crash on it."""
    if not isinstance(text, str):
        raise BridgeError(f"IR is text, not a {type(text).__name__}", fix="read a file with Path(file).read_text()")
    text = text.removeprefix("\N{BYTE ORDER MARK}").replace("\r\n", "\n").replace("\r", "\n")
    check_nesting(text, file)
    return text


def parse_module(text: str, file: str = "<text>") -> ir.Operation:
    """Parse and verify a module, or functions that stand alone. Call it inside `mlir_context`.

    Its custom ops must be registered with `torch.library` or installed as dialects. `file` names the text in messages.
    Raises `BridgeError`, with the line, for text that is not valid IR.
    """
    text = clean_text(text, file)
    op_names = set(_GENERIC_OP.findall(text)) - {""}
    type_names = set(_DIALECT_TYPE.findall(text))
    import_installed({name.partition(".")[0] for name in op_names | type_names})
    for name in type_names & opaque_types.keys():
        opaque_types[name].load()
    definitions = define_named(op_names)
    unknown = sorted(name for name in op_names if not ir.Context.current.is_registered_operation(name))
    if unknown:
        raise BridgeError(
            f"{file} uses ops that are not registered: {', '.join(unknown)}",
            fix="check the spelling, or import the code that defines them (--import FILE on the command line)",
        )
    # Functions may stand alone in a file; the wrapper shares their first line, so line numbers hold.
    start = _FIRST_FUNCTION.search(text) if not _MODULE.search(text) else None
    if start:
        text = f"{text[: start.start()]}module {{ {text[start.start() :]}\n}}"
    try:
        module = parse_exact(text, file, definitions)
    except ir.MLIRError as error:
        raise diagnostic_error(error, f"{file} is not valid IR", "correct that line") from None
    if module.name != "builtin.module":
        raise BridgeError(f"{file} holds {module.name}, not a module", fix="put it in a `func.func @main`")
    define_named({op.name for op in walk(module)} - op_names)  # MLIR's own ops have a syntax of their own.
    _restore_argument_names(module, text)
    return module


def _restore_argument_names(module: ir.Operation, text: str) -> None:
    """The parser forgets them, and messages and the printed IR are clearer with them."""
    header = _MAIN_HEADER.search(text)
    if header:
        arguments = main_function(module).regions[0].blocks[0].arguments
        names = [name for name in _ARGUMENT.findall(text, header.end()) if name]
        for argument, name in zip(arguments, names, strict=False):
            if not isinstance(argument.location, ir.NameLoc):
                argument.set_location(ir.Location.name(name, argument.location))
