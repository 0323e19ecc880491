"""Ops of a dialect that this process cannot load, since it has the name of ours. Each is a stand-in until printed."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence

from bridge import hlo
from bridge.ext import ir

Printer = Callable[..., str]
_PLACEHOLDER = "builtin.unrealized_conversion_cast"
_LINE = re.compile(rf"^( *)(%\S+) = {_PLACEHOLDER}(.*)\{{printer = (\d+) : i64\}}$", re.MULTILINE)
_VALUE = re.compile(r"%[\w$.#-]+")


class ForeignOps:
    def __init__(self) -> None:
        self._printers: list[tuple[Printer, bool]] = []

    def build(self, results: Sequence[ir.Type], operands: Sequence[ir.Value], printer: Printer) -> list[ir.Value]:
        """`printer` gives the op's text after the `=`, from the names of its operands."""
        attributes = {"printer": hlo.attribute(len(self._printers))}
        self._printers.append((printer, bool(results)))
        types = list(results) or [ir.NoneType.get()]
        op = ir.Operation.create(_PLACEHOLDER, results=types, operands=list(operands), attributes=attributes)
        return list(op.results)[: len(results)]

    def substitute(self, text: str) -> str:
        def line(match: re.Match[str]) -> str:
            printer, has_results = self._printers[int(match[4])]
            return match[1] + f"{match[2]} = " * has_results + printer(*_VALUE.findall(match[3]))

        return _LINE.sub(line, text)
