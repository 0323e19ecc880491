"""From the text of OpenQASM 2 or 3 to the syntax tree of the reference parser, which knows only version 3."""

from __future__ import annotations

import re
from typing import Any

import antlr4
from antlr4.error.ErrorListener import ErrorListener
from openqasm3 import parser

from bridge import BridgeError, ext
from dialects.quantum.importers import limits

_COMMENT = re.compile(r'("[^"\n]*")|//[^\n]*|/\*.*?(?:\*/|\Z)', re.DOTALL)
_LATER_KEYWORDS = re.compile(
    r"""\b(defcalgrammar|def|cal|defcal|extern|box|let|break|continue|else|end|return|for|while|in|switch|case|default
    |nop|pragma|input|output|const|readonly|mutable|qubit|bool|bit|int|uint|float|angle|complex|array|void|duration
    |stretch|gphase|inv|pow|ctrl|negctrl|durationof|sizeof|delay|true|false|im|dt|ns|us|ms)\b""",
    re.VERBOSE,
)
RENAMED = "__2"
"""What follows a name of version 2 that is a keyword in version 3."""


def _at(text: str, position: int, file: str) -> ext.SourceLine:
    return ext.SourceLine(file, text.count("\n", 0, position) + 1)


class _Listener(ErrorListener):
    def __init__(self, file: str) -> None:
        self.file = file

    def syntaxError(self, recognizer: Any, token: Any, line: int, column: int, message: str, error: Any) -> None:
        found = "the end of the text" if token and token.type == antlr4.Token.EOF else repr(getattr(token, "text", ""))
        cause = f"this is not valid OpenQASM: {f'{found} is not expected here' if token else message[:80]}"
        raise BridgeError(cause, fix="check this line and the one before", where=ext.SourceLine(self.file, line))


def _require_shallow(text: str, file: str) -> None:
    depth = 0
    for bracket in re.finditer(r"[(\[{]|([)\]}])", text):
        if (depth := depth - 1 if bracket[1] else depth + 1) > limits.MAX_NESTING:
            raise limits.too_deep().at(_at(text, bracket.start(), file))


def _blanked(comment: re.Match[str]) -> str:
    is_open = comment[0].startswith("/*") and not comment[0][2:].endswith("*/")
    return comment[1] or (" /*" if is_open else " " + "\n" * comment[0].count("\n"))


def _tree(text: str, file: str) -> Any:
    """ANTLR's two stages: the quick mode gives the same tree unless it fails, and then the full one decides."""

    def in_mode(mode: Any) -> Any:
        lexer = parser.qasm3Lexer(antlr4.InputStream(text))
        grammar = parser.qasm3Parser(antlr4.CommonTokenStream(lexer))
        grammar._interp.predictionMode = mode
        for recognizer in (lexer, grammar):
            recognizer.removeErrorListeners()
            recognizer.addErrorListener(_Listener(file))
        return grammar.program()

    try:
        return in_mode(antlr4.PredictionMode.SLL)
    except BridgeError:
        return in_mode(antlr4.PredictionMode.LL)


def parse(text: str, file: str) -> tuple[list[Any], int]:
    """The statements, and the language's version."""
    text = _COMMENT.sub(_blanked, text)
    _require_shallow(text, file)
    stated = re.match(r"\s*OPENQASM\s+(\d+)", text)
    version = int(stated[1]) if stated else 2 if '"qelib1.inc"' in text else 3
    if version not in (2, 3):
        raise BridgeError(f"there is no OpenQASM {version} here", fix="use 2.0 or 3", where=_at(text, 0, file))
    if version == 2:
        text = re.sub(r"\bopaque\b([^;]*);", r"gate \1 { nop; }", _LATER_KEYWORDS.sub(rf"\1{RENAMED}", text))
        text = text.replace("^", "**")
    if not text.strip():
        return [], version
    try:
        return parser.QASMNodeVisitor().visitProgram(_tree(text, file)).statements, version
    except parser.QASM3ParsingError as error:
        place = re.match(r"L(\d+):C\d+: (.*)", str(error))
        line, reason = (int(place[1]), place[2]) if place else (1, str(error))
        where = ext.SourceLine(file, line)
        raise BridgeError(f"this is not valid OpenQASM: {reason}", fix="correct it", where=where) from None
