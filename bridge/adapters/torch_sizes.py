"""Where and how PyTorch answers questions about symbolic sizes."""

from __future__ import annotations

import contextlib
import os
import traceback
from collections.abc import Iterator, Mapping, Sequence
from types import FrameType
from typing import Any

import sympy
import torch
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.utils._sympy.value_ranges import ValueRanges, bound_sympy

from bridge.support.patching import replacing_attribute

OPERATOR_CODE = torch.SymInt.__eq__.__code__
"""The code that every binary operator of symbolic numbers shares."""

_TORCH = os.path.dirname(torch.__file__)
_FORWARDING = (torch.__file__, os.path.join(_TORCH, "_export", "non_strict_utils.py"))
_SYMBOLS = os.path.join(_TORCH, "fx", "experimental", "")
_DYNAMO = os.path.join(_TORCH, "_dynamo", "")


def operation_in(frame: FrameType) -> tuple[str, Any, Any]:
    """The operator's name, such as `eq`, and its operands, in a frame of `OPERATOR_CODE`."""
    return frame.f_locals["method"], frame.f_locals["self"], frame.f_locals["other"]


def asking_file(frame: FrameType) -> str:
    """The file that called, looking past `SymInt.__bool__` and what torch.export puts in place of `max` and `min`."""
    caller = frame.f_back
    while caller is not None and caller.f_code.co_filename in _FORWARDING:
        caller = caller.f_back
    return caller.f_code.co_filename if caller else torch.__file__


def interprets_user_code(file: str) -> bool:
    """Whether Dynamo applies the operators of the code that it traces from this file."""
    names = ("utils.py", "symbolic_convert.py", "tensor.py", "builtin.py")
    return file.startswith(_DYNAMO) and os.path.basename(file) in names


class GuardError(Exception):
    """Code depends on a dynamic size in a way that is not known to hold."""


def _is_asked_by_torch() -> bool:
    """Whether the question that is being answered comes from PyTorch's own kernels, as one about strides does."""
    frames = (frame for frame, _ in traceback.walk_stack(None))
    asking = next((frame for frame in frames if not frame.f_code.co_filename.startswith((_SYMBOLS, __file__))), None)
    return asking is None or asking.f_code.co_filename not in _FORWARDING or asking_file(asking).startswith(_TORCH)


@contextlib.contextmanager
def noting_guards(fakes: Sequence[Any]) -> Iterator[list[Any]]:
    """Lists what PyTorch's kernels assume of these values' dynamic sizes in the enclosed code.

    Raises `GuardError` where one would fix a size, or where other code asks what is not known.
    """
    sizes = [size for fake in fakes for size in (fake.shape if isinstance(fake, torch.Tensor) else [fake])]
    shapes = next((size.node.shape_env for size in sizes if isinstance(size, torch.SymInt)), None)
    assumed: list[Any] = []

    def note(question: Any, answer: Any) -> None:
        is_truth = answer in (sympy.true, sympy.false)
        condition = (question if answer else sympy.Not(question)) if is_truth else sympy.Eq(question, answer)
        if (isinstance(condition, sympy.Eq) and not free_unbacked_symbols(condition)) or not _is_asked_by_torch():
            raise GuardError(condition)
        assumed.append(condition)

    with replacing_attribute(shapes, "_check_frozen", note) if shapes else contextlib.nullcontext():
        yield assumed


def known_range(size: torch.SymInt, symbol: Any) -> tuple[Any, Any]:
    """The least and the largest value that capture knows one of a size's symbols to have."""
    found = size.node.shape_env.var_to_range[symbol]
    return found.lower, found.upper


def largest_value(expression: Any, ranges: Mapping[Any, tuple[Any, Any]]) -> int | None:
    """An upper bound of an expression whose symbols lie in these ranges; None if there is none."""
    found = bound_sympy(expression, {symbol: ValueRanges(*ends) for symbol, ends in ranges.items()}).upper
    return int(found) if found.is_Integer else None


def unknown_number(like: Any) -> Any:
    """A symbolic number of the same kind, of which nothing is known."""
    shapes = like.node.shape_env
    with shapes.ignore_fresh_unbacked_symbols():
        return getattr(shapes, f"create_unbacked_{type(like).__name__.lower()}")()
