"""What a program reads besides its arguments: weights, attributes, closures and globals."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import operator
import sys
import types
from collections.abc import Collection, Iterator
from typing import Any

import numpy as np
import torch

from bridge.adapters.torch import module_hooks, module_state
from bridge.errors import is_user_file
from bridge.graph.constants import PLAIN, plain_key

_MODULE_MACHINERY = frozenset(vars(torch.nn.Module())) - {"training"}
_MISSING = object()


def _is_own_code(file: str | None) -> bool:
    """Installed packages are taken not to change under a running program."""
    return file is not None and is_user_file(file) and "site-packages" not in file


def _names_in(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names_in(constant)


def _cell_value(cell: types.CellType) -> object:
    try:
        return cell.cell_contents
    except ValueError:
        return _MISSING


def _methods(kind: type) -> Iterator[types.FunctionType]:
    for base in kind.__mro__:
        for name, member in vars(base).items():
            member = member.fget if isinstance(member, property) else getattr(member, "__func__", member)
            if (
                isinstance(member, types.FunctionType)
                and name != "__init__"
                and _is_own_code(member.__code__.co_filename)
            ):
                yield member


class Environment:
    """A snapshot of everything reachable from a callable.

    Programs captured under equal `key`s differ only in the values of `tensors`, so one can serve for the other.
    """

    def __init__(self, program: object) -> None:
        self.tensors: dict[str, torch.Tensor] = {}
        self.modules: list[torch.nn.Module] = []
        self._facts: list[object] = []
        self._seen: dict[int, tuple[int, object]] = {}
        self._containers: list[Collection[object]] = []
        self._entries: list[tuple[dict[str, Any], str]] = []
        self._cells: list[types.CellType] = []
        self._arrays: list[tuple[np.ndarray, bytes]] = []
        pending: list[tuple[str, object]] = [("", program)]
        while pending:
            pending.extend(reversed(list(self._visit(*pending.pop()))))
        self.key = tuple(self._facts)
        self._values = self._live_values()

    def is_current(self) -> bool:
        """Whether nothing has been rebound since the snapshot. Quick enough for every call."""
        values = self._live_values()
        if len(values) != len(self._values) or not all(map(operator.is_, values, self._values)):
            return False
        return not self._arrays or all(array.tobytes() == content for array, content in self._arrays)

    def _live_values(self) -> list[object]:
        values = [scope.get(name, _MISSING) for scope, name in self._entries]
        for container in self._containers:
            values += container
        values += map(_cell_value, self._cells)
        return values

    def _visit(self, name: str, value: Any) -> Iterator[tuple[str, object]]:
        """Record `value`, and yield what it holds."""
        if isinstance(value, PLAIN):
            self._facts.append(plain_key(value))
            return
        if id(value) in self._seen:
            self._facts.append(self._seen[id(value)][0])
            return
        self._seen[id(value)] = len(self._seen), value
        if isinstance(value, torch.Tensor):
            while name in self.tensors or not name:
                name += "_"
            self.tensors[name] = value
            self._facts.append(name)
        elif isinstance(value, np.ndarray):
            self._arrays.append((value, value.tobytes()))
            self._facts.append((value.shape, value.dtype, self._arrays[-1][1]))
        else:
            children = list(self._children(value))
            self._facts.append((type(value), *(key for key, _ in children)))
            yield from ((f"{name}.{key}".strip(".") if key != "" else name, child) for key, child in children)

    def _children(self, value: Any) -> Iterator[tuple[object, object]]:
        if isinstance(value, dict):
            self._containers += [value.keys(), value.values()]
            yield from value.items()
        elif isinstance(value, list | tuple):
            self._containers += [value] if isinstance(value, list) else []
            yield from enumerate(value)
        elif isinstance(value, torch.nn.Module):
            self.modules.append(value)
            yield from (("", part) for part in (*module_state(value), *module_hooks(value)))
            yield from self._attributes(value, skipped=_MODULE_MACHINERY)
        elif isinstance(value, types.MethodType):
            yield from (("", value.__self__), ("", value.__func__))
        elif isinstance(value, functools.partial):
            yield from (("", value.func), ("args", value.args), ("", value.keywords))
        elif isinstance(value, types.FunctionType):
            yield from self._free_variables(value)
        elif isinstance(value, type | types.ModuleType):
            self._facts.append(value)
        elif "__wrapped__" in getattr(value, "__dict__", ()):
            yield "", value.__wrapped__
        elif hasattr(value, "__dict__") and self._is_record(value):
            yield from self._attributes(value)
        else:
            self._facts.append(id(value))

    @staticmethod
    def _is_record(value: object) -> bool:
        module = sys.modules.get(type(value).__module__)
        is_own = type(value).__module__ == "__main__" or _is_own_code(getattr(module, "__file__", None))
        return is_own or isinstance(value, types.SimpleNamespace) or dataclasses.is_dataclass(value)

    def _attributes(self, value: object, skipped: Collection[str] = ()) -> Iterator[tuple[object, object]]:
        self._containers.append(vars(value).values())
        yield from ((key, entry) for key, entry in vars(value).items() if key not in skipped)
        yield from (("", method) for method in _methods(type(value)))

    def _free_variables(self, function: types.FunctionType) -> Iterator[tuple[object, object]]:
        code = function.__code__
        self._facts.append(code)
        self._cells += function.__closure__ or ()
        yield from zip(code.co_freevars, map(_cell_value, function.__closure__ or ()), strict=True)
        if not _is_own_code(code.co_filename):
            return
        yield from (("defaults", function.__defaults__), ("", function.__kwdefaults__))
        names = list(dict.fromkeys(_names_in(code)))
        scopes = [function.__globals__]
        for value in map(function.__globals__.get, names):
            if isinstance(value, types.ModuleType) and _is_own_code(getattr(value, "__file__", None)):
                scopes.append(vars(value))
        for scope, name in itertools.product(scopes, names):
            if name in scope:
                self._entries.append((scope, name))
                yield name, scope[name]
