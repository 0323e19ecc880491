"""What the user's Python code asks about dynamic sizes.

PyTorch takes each such size to be at least 2. It answers `size == 0`, `size == 1` and `max(size, 1)` accordingly, and
records nothing, so a profiling hook takes note.
"""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any, NamedTuple

import sympy
import torch

from bridge.adapters.torch import hide_from_dynamo
from bridge.adapters.torch_sizes import OPERATOR_CODE, asking_file, interprets_user_code, operation_in
from bridge.errors import is_user_file

_RELATIONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_OPPOSITES = {"==": "!=", "!=": "==", "<": ">=", "<=": ">", ">": "<=", ">=": "<"}
_TRUTHS = (torch.SymBool.__bool__.__code__, torch.SymBool.__int__.__code__)
_EXTREMES = {torch.sym_max.__code__: ">=", torch.sym_min.__code__: "<="}
_WATCHED = {id(code) for code in (OPERATOR_CODE, *_TRUTHS, *_EXTREMES)}


class Relation(NamedTuple):
    """Kept in parts, since sympy would simplify it to True."""

    left: Any
    sign: str
    right: Any


def _expression(number: Any) -> Any:
    return number.node.expr if hasattr(number, "node") else sympy.sympify(number)


class ZeroOneGuards:
    def __init__(self) -> None:
        self.branches: list[Any] = []
        """The symbolic conditions that were branched on, as they were answered."""
        self.relations: list[Relation] = []
        """What PyTorch took for granted."""
        self.least_size = 0
        """What every size must reach. Dynamo has symbols of its own, so a question to it may be about any size."""

    def _note_relation(self, relation: Relation) -> None:
        if (relation.left - relation.right).free_symbols:
            self.relations.append(relation)

    def _note_traced(self, relation: Relation) -> None:
        symbols = (relation.left - relation.right).free_symbols
        ordinary = dict.fromkeys(symbols, 2)

        def answer(sizes: dict[Any, int]) -> Any:
            return sympy.Rel(relation.left.subs(sizes), relation.right.subs(sizes), relation.sign)

        # A number from `.item()` is not taken to be positive.
        for symbol in (symbol for symbol in symbols if symbol.is_positive):
            for size in (0, 1):
                with contextlib.suppress(ZeroDivisionError, TypeError):
                    if answer(ordinary | {symbol: size}) == answer(ordinary):
                        continue
                self.least_size = max(self.least_size, size + 1)

    def _note(self, frame: FrameType, answer: Any) -> None:
        file = asking_file(frame)
        is_direct = is_user_file(file)
        if not (is_direct or interprets_user_code(file)):
            return
        if frame.f_code in _TRUTHS:
            if is_direct:
                asked = _expression(frame.f_locals["self"])
                self.branches.append(asked if answer else ~asked)
        elif frame.f_code in _EXTREMES:
            first, second, chosen = map(_expression, (frame.f_locals["a"], frame.f_locals["b"], answer))
            if chosen in (first, second):
                relation = Relation(chosen, _EXTREMES[frame.f_code], second if chosen == first else first)
                (self._note_relation if is_direct else self._note_traced)(relation)
        else:
            name, *operands = operation_in(frame)
            if name not in _RELATIONS or any(isinstance(x, bool | torch.SymBool) for x in operands):
                return
            left, right = map(_expression, operands)
            if not is_direct:
                self._note_traced(Relation(left, _RELATIONS[name], right))
            elif not _expression(answer).free_symbols:
                sign = _RELATIONS[name] if _expression(answer) else _OPPOSITES[_RELATIONS[name]]
                self._note_relation(Relation(left, sign, right))

    @contextlib.contextmanager
    def noted(self) -> Iterator[None]:
        def observe(frame: FrameType, event: str, answer: Any) -> None:
            is_watched = event == "return" and id(frame.f_code) in _WATCHED
            if is_watched and answer is not None and answer is not NotImplemented:
                note(frame, answer)

        note = torch.compiler.disable(self._note)
        hide_from_dynamo(observe)
        outer = sys.getprofile()
        sys.setprofile(observe)
        try:
            yield
        finally:
            if outer is None or callable(outer):
                sys.setprofile(outer)
            else:  # cProfile's hook is not a Python function.
                outer.enable()
