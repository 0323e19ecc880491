"""The Python state that a program can name, found by following those names from the callable."""

from __future__ import annotations

import array
import collections
import contextvars
import dataclasses
import functools
import gc
import operator
import threading
import types
import weakref
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator
from typing import Any

import numpy as np
import torch

from bridge.adapters.torch_state import GLOBAL_HOOKS, MODULE_STATE, is_ordinary
from bridge.capture.context import Asks
from bridge.capture.guards.holders import (
    ALL_STEP,
    FLOATS,
    ArrayHolder,
    DictHolder,
    FieldHolder,
    Holder,
    Path,
    SequenceHolder,
    SetHolder,
    constant_key,
    is_constant,
    name_of,
)
from bridge.capture.guards.origins import Origin, origin_of, origin_of_module

Children = Iterator[tuple[Path, Any]]


def _attributes(*names: str) -> Callable[[Any], Iterable[tuple[Hashable, Any]]]:
    return lambda value: (((name,) if name != "args" else name, getattr(value, name)) for name in names)


def _referents(value: Any) -> Iterable[tuple[Hashable, Any]]:
    return (((position,), part) for position, part in enumerate(gc.get_referents(value)))


_PARTS: dict[type, Callable[[Any], Iterable[tuple[Hashable, Any]]]] = {
    tuple: enumerate,
    frozenset: enumerate,
    types.MethodType: _attributes("__self__", "__func__"),
    functools.partial: _attributes("func", "args", "keywords"),
    property: _attributes("fget", "fset"),
    **dict.fromkeys((staticmethod, classmethod), _attributes("__func__")),
    **dict.fromkeys((types.BuiltinMethodType, types.MethodWrapperType), _attributes("__self__", "__qualname__")),
    **dict.fromkeys((slice, range), _attributes("start", "stop", "step")),
    **dict.fromkeys(map(type, ({}.keys(), {}.values(), {}.items(), vars(int))), _referents),
}
"""The immutable built-in types, and what a value of each consists of."""

_CONTAINERS: dict[type, type[Holder]] = {
    dict: DictHolder,
    set: SetHolder,
    np.ndarray: ArrayHolder,
    **dict.fromkeys((list, collections.deque, bytearray, array.array), SequenceHolder),
}
_BOXES: dict[type, tuple[Any, ...]] = {
    weakref.ref: (operator.call,),
    contextvars.ContextVar: (contextvars.ContextVar.get, contextvars.ContextVar.set),
}
"""The types that hold one value, and how to get and set it."""

_TRANSPARENT = {*_PARTS, *_CONTAINERS, types.SimpleNamespace, collections.OrderedDict, collections.defaultdict, object}
_TRANSPARENT |= {torch.Size}
_NATIVE_FIELDS = (types.MemberDescriptorType, types.GetSetDescriptorType)
IMPLICIT_METHODS = {
    *(name for kind in (int, float, list, np.ndarray) for name in vars(kind) if name.startswith("__")),
    *("__call__", "__getattr__", "__get__", "__set__", "__missing__", "__next__", "__enter__", "__exit__"),
} - {"__doc__", "__new__", "__init__", "__repr__", "__str__", "__reduce__", "__reduce_ex__", "__setstate__"}
"""The methods that Python calls for an operator or a built-in function, so that no code names them."""
_IMMUTABLE_TYPE = 1 << 8  # Py_TPFLAGS_IMMUTABLETYPE, which no class written in Python has.


@dataclasses.dataclass(frozen=True, eq=False)
class Identity:
    """Compares an object by identity, and keeps it alive so that its id is not used again."""

    value: Any

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Identity) and other.value is self.value


@dataclasses.dataclass
class Reads:
    """What the code that ran in one capture can read. It grows during the capture, and is fixed afterwards."""

    roots: dict[Path, Any] = dataclasses.field(default_factory=dict)
    """What it can reach without the callable: imported modules, and classes among the arguments."""
    attributes: set[str] = dataclasses.field(default_factory=lambda: {"__wrapped__", *MODULE_STATE, *IMPLICIT_METHODS})
    iterated: set[str] = dataclasses.field(default_factory=set)
    """Which of modules' tables of parameters, buffers and children it goes through, rather than naming an entry."""
    globals: dict[Identity, dict[str, None]] = dataclasses.field(default_factory=dict)
    codes: set[Identity] = dataclasses.field(default_factory=set)
    """The code of the functions that started."""
    reflected: set[Identity] = dataclasses.field(default_factory=set)
    """The classes and modules of which it may read any attribute, since it computes names."""
    pinned: set[Identity] = dataclasses.field(default_factory=set)
    """The objects that its graph holds on to, so that no equal one will do."""
    unguarded: frozenset[Path] = frozenset()
    """The places that it keeps changing itself, to no effect on the graph."""
    overwritten: frozenset[Path] = frozenset()
    """The tensors that it replaces without a look at them, so that their types do not matter."""
    valued: frozenset[Path] = frozenset()
    """The tensors whose values it reads into Python."""
    varying: frozenset[Path] = frozenset()
    """The floats that its graph takes as inputs."""
    asks_autograd: Asks = Asks.NOTHING

    def key(self) -> Hashable:
        """Equal for captures whose snapshots follow the same names."""
        scopes = frozenset((scope, *names) for scope, names in self.globals.items())
        roots = frozenset((path, Identity(root)) for path, root in self.roots.items())
        sets = (frozenset(names) for names in (self.attributes, self.iterated, self.codes, self.reflected, self.pinned))
        return roots, scopes, *sets, self.unguarded, self.overwritten, self.valued, self.varying, self.asks_autograd


@functools.lru_cache(4096)
def is_opaque(kind: type) -> bool:
    """Whether instances have state that Python cannot see, so that only an identical one will do."""

    def is_native(base: type) -> bool:
        return bool(base.__flags__ & _IMMUTABLE_TYPE) or isinstance(vars(base).get("__new__"), types.BuiltinMethodType)

    return kind is object or any(is_native(base) and base not in _TRANSPARENT for base in kind.__mro__)


@functools.lru_cache(4096)
def _is_machinery(kind: type) -> bool:
    return origin_of_module(getattr(kind, "__module__", None)) is Origin.MACHINERY and not issubclass(
        kind, torch.nn.Module
    )


@functools.lru_cache(4096)
def _has_dict(kind: type) -> bool:
    """Whether `vars` works on instances. In Python 3.12 a `TypeVar` has a dictionary, but does not show it."""
    shows_it = any("__dict__" in vars(base) for base in kind.__mro__)
    return (bool(kind.__dictoffset__) and shows_it) or issubclass(kind, threading.local)


def _is_special(name: str, reads: Reads) -> bool:
    """Whether it is a name such as `__builtins__`, which is followed only if the code spells it out."""
    return name.startswith("__") and name not in reads.attributes


def _values(tensor: torch.Tensor) -> bytes:
    return tensor.numpy(force=True).tobytes()


def _entry(table: dict[type, Any], kind: type) -> Any:
    return next((table[base] for base in kind.__mro__ if base in table), None)


class Snapshot:
    """Everything that `reads` can name, starting from `program`.

    Two snapshots with equal `reads` and `facts` differ only in their `tensors` and `floats`: one capture serves both.
    One that is to be extended during a capture has an `on_reach`, which gets each object before its state is recorded.
    """

    def __init__(self, program: object, reads: Reads, on_reach: Callable[[Any], None] | None = None) -> None:
        self.reads = reads
        self.facts: list[tuple[Path, Hashable]] = []
        self.objects: dict[Path, Any] = {}
        self.paths: dict[int, Path] = {}
        """Where each object, by its id, was first found."""
        self.tensors: dict[Path, torch.Tensor] = {}
        self.floats: dict[Path, float] = {}
        self.holders: dict[Hashable, Holder] = {}
        self._on_reach = on_reach
        self._waiting: dict[int, tuple[set[Any], Any]] = {}
        """The names, codes and classes that would each open more of an object."""
        self.reach([((), program), *reads.roots.items()])
        self.reach((((name,), "global hooks"), hooks) for name, hooks in GLOBAL_HOOKS.items())
        for scope, names in reads.globals.items():
            self.reach_globals(scope.value, names)

    def reach(self, values: Iterable[tuple[Path, Any]]) -> None:
        """Record these values and all that can be named through them, depth first."""
        pending, unguarded, varying = [iter(values)], self.reads.unguarded, self.reads.varying
        while pending:
            for path, value in pending[-1]:
                if unguarded and path in unguarded:
                    continue
                if varying and type(value) in FLOATS and path in varying:
                    self.floats[path] = value
                    self.facts.append((path, float))
                elif varying and type(value) is tuple and any((*path, k) in varying for k in range(len(value))):
                    self.facts.append((path, (tuple, str(len(value)))))
                    self.reach(((*path, k), part) for k, part in enumerate(value))
                elif is_constant(value):
                    self.facts.append((path, constant_key(value)))
                elif id(value) in self.paths:
                    self.facts.append((path, ("same as", self.paths[id(value)])))
                else:
                    self._register(path, value)
                    pending.append(self.children(value))
                    break
            else:
                pending.pop()

    def reach_globals(self, scope: dict[str, Any], names: Collection[str]) -> None:
        """Record these globals of a module."""
        position = list(self.reads.globals).index(Identity(scope))
        holder = self._hold(DictHolder(scope), (("globals", position),), None, names)
        self.reach(((*holder.path, name), holder.contents[name]) for name in names if name in holder.contents)

    def extend(self, added: set[Any]) -> None:
        """Follow the attribute names, codes and reflected classes that have just been added to `reads`."""
        for value in [value for keys, value in self._waiting.values() if not keys.isdisjoint(added)]:
            self.reach(self.children(value, is_new=False))

    def _register(self, path: Path, value: Any) -> None:
        kind: Any = type(value)
        is_sequence = kind is list or kind is tuple
        if self._on_reach and not is_sequence:
            self._on_reach(value)
        self.objects[path], self.paths[id(value)] = value, path
        if self.reads.pinned and Identity(value) in self.reads.pinned:
            self.facts.append(((*path, ("pinned",)), Identity(value)))
        if is_sequence:
            return self.facts.append((path, kind))
        fact: Hashable = Identity(value) if is_opaque(kind) or _is_machinery(kind) else kind
        if issubclass(kind, torch.Tensor) and is_ordinary(value):
            self.tensors[path], fact = value, torch.Tensor
        elif kind is types.FunctionType:
            fact = value.__code__, Identity(value.__globals__)
        return self.facts.append((path, fact))

    def _hold(self, holder: Holder, path: Path, owner: Any, names: Collection[str] | None) -> Holder:
        """Record a holder, or let the one that is known for its place show more names."""
        known = self.holders.setdefault(holder.identity(), holder)
        if known is holder:
            holder.path, holder.owner, holder.names, holder.contents = path, owner, [], holder.read()
        if names is None:
            known.names = None
        elif known.names is not None and not any(names is other for other in known.names):
            known.names.append(names)  # A module's namespace is named both as globals and as attributes.
        return known

    def _items(self, holder: Holder, path: Path, owner: Any, names: Collection[str] | None = None) -> Children:
        holder = self._hold(holder, path, owner, names)
        if (*holder.path, ALL_STEP) in self.reads.unguarded:
            return
        is_definition = issubclass(type(owner), type | types.ModuleType)
        for position, (key, value) in enumerate(holder.contents.items()):
            if key in (names or ()) or (names is None and not (is_definition and _is_special(key, self.reads))):
                if type(key) not in (str, int):
                    yield (*holder.path, ("key", position)), key
                yield holder.path_to(key, position), value

    def children(self, value: Any, *, is_new: bool = True) -> Children:
        """The values that can be named through an object, with their paths. It records the holders on the way."""
        path = self.paths[id(value)]
        if type(value) is tuple:  # Lists of gates consist of thousands of these two.
            return (((*path, k), part) for k, part in enumerate(value))
        if type(value) is list and not self.reads.unguarded:
            holder = self._hold(SequenceHolder(value), path, value, None)
            return (((*holder.path, k), part) for k, part in holder.contents.items())
        return self._children(value, path, is_new)

    def _children(self, value: Any, path: Path, is_new: bool) -> Children:
        kind: Any = type(value)

        def wait_for(*keys: Iterable[Any]) -> None:
            if is_new and self._on_reach:
                self._waiting.setdefault(id(value), (set(), value))[0].update(*keys)

        def namespace(scope: dict[str, Any], path: Path, opener: Any, is_whole: bool = False) -> Children:
            is_whole = is_whole or Identity(opener) in self.reads.reflected
            wait_for(scope, [Identity(opener)])
            return self._items(DictHolder(scope), path, value, None if is_whole else self.reads.attributes)

        if issubclass(kind, types.ModuleType):
            if origin_of_module(vars(value).get("__name__")) > Origin.FIXED:
                yield from namespace(vars(value), path, value)
            return
        if issubclass(kind, type):
            if (
                origin_of_module(getattr(value, "__module__", None)) > Origin.FIXED
                and not value.__flags__ & _IMMUTABLE_TYPE
            ):
                yield from namespace(gc.get_referents(vars(value))[0], path, value)
                yield from (((*path, ("base", k)), base) for k, base in enumerate((*value.__bases__, kind)))
            return
        if issubclass(kind, torch.Tensor):
            wait_for({"grad"})
            if "grad" in self.reads.attributes and value.is_leaf and path[-1:] != ("grad",):
                yield from self._field(value, path, "grad", torch.Tensor.grad)
            if path in self.reads.valued:
                yield from self._items(FieldHolder(value, key=("values",), get=_values), (*path, ("values",)), value)
            yield from namespace(vars(value), path, None) if vars(value) else ()
            return
        if _is_machinery(kind) or kind is types.CodeType:
            wrapped = getattr(value, "__dict__", {}).get("__wrapped__")
            yield from [((*path, ("__wrapped__",)), wrapped)] if wrapped is not None else []
            return
        if parts := _entry(_PARTS, kind):
            yield from (((*path, step), part) for step, part in parts(value))
        if container := _entry(_CONTAINERS, kind):
            yield from self._items(container(value), path, value)
        if box := _entry(_BOXES, kind):
            yield from self._items(FieldHolder(value, (), None, None, {}, ("value",), *box), path, value)
        if kind is types.FunctionType:
            wait_for({Identity(value.__code__)})
            yield from self._function(value, path)
        if issubclass(kind, torch.nn.Module):
            wait_for(MODULE_STATE)
            for name in MODULE_STATE:
                state, inner = vars(value).get(name, {}), (*path, (name,))
                self.paths.setdefault(id(state), inner)
                self.objects.setdefault(inner, state)
                yield from namespace(state, inner, kind, name in self.reads.iterated)
        if _has_dict(kind):
            yield from namespace(vars(value), (*path, ("__dict__",)), kind)
        if kind not in _PARTS and kind not in _CONTAINERS and kind is not types.FunctionType:
            fields = _fields(kind)
            wait_for(fields, [Identity(kind)])
            is_reflected = Identity(kind) in self.reads.reflected
            for name in (name for name in fields if name in self.reads.attributes or is_reflected):
                yield from self._field(value, path, name, fields[name])
            yield (*path, ("__class__",)), kind

    def _field(self, value: Any, path: Path, key: Hashable, descriptor: Any, owner: Any = None) -> Children:
        holder = FieldHolder(
            value, key=key, get=descriptor.__get__, set=descriptor.__set__, delete=descriptor.__delete__
        )
        first, second = holder.read().get(key), holder.read().get(key)
        if first is second or is_constant(first):  # A native property may make a new object each time.
            yield from self._items(holder, (*path, ("field", key)), owner or value)

    def _function(self, function: types.FunctionType, path: Path) -> Children:
        """Cells and defaults count once a function starts. A library's wrapper may hold the user's function in them."""
        code = function.__code__
        origin = origin_of(function.__globals__.get("__name__"), code.co_filename)
        if origin > Origin.FIXED and Identity(code) not in self.reads.codes:
            return
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            yield from self._field(cell, path, name, vars(types.CellType)["cell_contents"], function)
        for key, name in _FUNCTION_FIELDS.items() if origin is Origin.OWN else ():
            yield from self._field(function, path, key, vars(types.FunctionType)[name])

    def shared(self) -> set[Path]:
        """The paths of the objects that have a second name."""
        return {
            fact[1] for path, fact in self.facts if type(fact) is tuple and fact[0] == "same as" and fact[1] != path
        }

    def tensor_names(self) -> dict[Path, str]:
        """A distinct name for each tensor."""
        names: dict[str, Path] = {}
        for path in self.tensors:
            names[unique_name(name_of(path), names)] = path
        return {path: name for name, path in names.items()}


def unique_name(name: str, taken: Collection[str]) -> str:
    """`name`, with as many underscores after it as it takes."""
    while name in taken or not name:
        name += "_"
    return name


_FUNCTION_FIELDS = {"defaults": "__defaults__", ("__kwdefaults__",): "__kwdefaults__", ("__code__",): "__code__"}


@functools.lru_cache(4096)
def _fields(kind: type) -> dict[str, Any]:
    """The descriptors of a class's slots, and of the attributes that its native bases have."""

    def is_field(member: Any) -> bool:
        is_bound_natively = type(member) is property and isinstance(member.fget, types.BuiltinFunctionType)
        return is_bound_natively or type(member) in _NATIVE_FIELDS

    members = (pair for base in reversed(kind.__mro__) for pair in vars(base).items())
    return {name: member for name, member in members if is_field(member) and not name.endswith("__")}
