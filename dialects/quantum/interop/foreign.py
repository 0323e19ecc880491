"""Ops of a dialect that this process cannot load, since it has the name of ours. Each is a stand-in until printed."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence

from bridge import hlo
from bridge.ext import ir

Spelling = Callable[..., str]
_STAND_IN = "builtin.unrealized_conversion_cast"
_LINE = re.compile(rf"^( *)(%\S+) = {_STAND_IN}(.*)\{{spelling = (\d+) : i64\}}$", re.MULTILINE)
_VALUE = re.compile(r"%[\w$.#-]+")


class ForeignOps:
    def __init__(self) -> None:
        self._spellings: list[tuple[Spelling, bool]] = []

    def build(self, results: Sequence[ir.Type], operands: Sequence[ir.Value], spelling: Spelling) -> list[ir.Value]:
        """`spelling` gives the op's text after the `=`, from the names of its operands."""
        attributes = {"spelling": hlo.attribute(len(self._spellings))}
        self._spellings.append((spelling, bool(results)))
        types = list(results) or [ir.NoneType.get()]
        op = ir.Operation.create(_STAND_IN, results=types, operands=list(operands), attributes=attributes)
        return list(op.results)[: len(results)]

    def expand_inplace(self, text: str) -> str:
        def line(match: re.Match[str]) -> str:
            spelling, has_results = self._spellings[int(match[4])]
            return match[1] + f"{match[2]} = " * has_results + spelling(*_VALUE.findall(match[3]))

        return _LINE.sub(line, text)
