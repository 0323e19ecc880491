"""Whose code a function, a class or a module is, which decides how much of it is guarded."""

from __future__ import annotations

import enum
import functools
import sys
from typing import Any

from bridge.adapters.torch_state import TRACING_MODULES
from bridge.errors import is_user_file

_MACHINERY = ("bridge", "sympy", "logging", "warnings", "importlib", "traceback", "linecache", *TRACING_MODULES)


class Origin(enum.IntEnum):
    """From the least guarded to the most."""

    MACHINERY = 0
    """Code that captures or logs. It reads nothing on the program's behalf, so its names do not count."""
    FIXED = 1
    """Python, torch, NumPy, JAX and the dialects. Their instances are guarded, but not their classes or globals."""
    INSTALLED = 2
    """Any other installed package. All is guarded but its functions' code."""
    OWN = 3


@functools.lru_cache(4096)
def origin_of(module: object, file: object) -> Origin:
    """The origin of code, from the name of its module and its file."""
    if file == "<string>":  # From `exec`, by a user or by `dataclasses`.
        return origin_of_module(module)
    is_user = not isinstance(file, str) or is_user_file(file)
    if is_user and "site-packages" not in str(file):
        return Origin.OWN
    if f"{module}.".startswith(tuple(f"{name}." for name in _MACHINERY)):
        return Origin.MACHINERY
    return Origin.INSTALLED if is_user else Origin.FIXED


def origin_of_module(name: Any) -> Origin:
    """The origin of the module with this name. One that has no file is built in, or else a notebook's."""
    if name in sys.builtin_module_names:
        return Origin.FIXED
    scope = getattr(sys.modules.get(name), "__dict__", {})
    package = getattr(sys.modules.get(str(name).partition(".")[0]), "__dict__", {})
    return origin_of(name, scope.get("__file__") or package.get("__file__"))
