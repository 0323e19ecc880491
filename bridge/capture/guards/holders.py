"""The kinds of mutable place in which Python keeps values, each read and written in one way."""

from __future__ import annotations

import abc
import collections
import dataclasses
import enum
import operator
from collections.abc import Callable, Collection, Hashable
from typing import Any

import numpy as np
import torch

from bridge.graph.constants import PLAIN, plain_key

Contents = dict[Any, Any]
Path = tuple[Hashable, ...]
"""The steps from the callable to a value. Names leave out a step in a tuple of its own, such as `("__self__",)`."""


class Marker(enum.Enum):
    MISSING = "the value of a name that is not there"
    ALL = "the key that stands for all the contents of a holder"


_SIMPLEST = {int, float, str, bool, type(None)}
FLOATS = (float, np.float64)
"""The types of the numbers that may vary without a compile."""
ARGUMENTS: Path = (("arguments",),)
"""Starts the paths into a call's arguments."""
ALL_STEP = ("all",)
"""Ends the path that stands for all the contents of a holder."""


def is_constant(value: object) -> bool:
    """Whether a value is immutable all through, and so compares by value."""
    kind = type(value)
    if kind is tuple:
        return _SIMPLEST.issuperset(map(type, value)) or all(map(is_constant, value))  # type: ignore[call-overload]
    return kind in _SIMPLEST or (kind is not list and issubclass(kind, PLAIN))


def constant_key(value: object) -> Hashable:
    """Equal for constants that no program can tell apart."""
    return value if type(value) is bytes else plain_key(value)


def float_tensor(value: float) -> torch.Tensor:
    """A varying float as a program takes it."""
    return torch.from_numpy(np.array(value))


def is_same(first: object, second: object) -> bool:
    """Whether two values are one object, or equal constants."""
    return first is second or (
        is_constant(first) and is_constant(second) and constant_key(first) == constant_key(second)
    )


def name_of(path: Path) -> str:
    """A path as users would write it, such as `layers.0.weight`."""
    return ".".join(str(step) for step in path if not isinstance(step, tuple))


def is_within(path: Path, place: Path) -> bool:
    """Whether `path` leads to `place`, or to something inside it."""
    place = place[:-1] if place[-1:] == (ALL_STEP,) else place
    return path[: len(place)] == place


@dataclasses.dataclass(eq=False)
class Holder(abc.ABC):
    """A place with values under keys. `contents` is what it held when it was reached."""

    place: Any
    path: Path = ()
    owner: Any = None
    """The object whose state it is."""
    names: list[Collection[str]] | None = None
    """The sets of keys that the program can name, which grow during capture; None for all keys."""
    contents: Contents = dataclasses.field(default_factory=dict)

    def path_to(self, key: Any, position: int) -> Path:
        """The path of the value under `key`, which is at this position among the keys."""
        if type(key) in (str, int):
            return *self.path, (key,) if key == "__wrapped__" else key
        return *self.path, key if isinstance(self, ArrayHolder | FieldHolder) else f"#{position}"

    @abc.abstractmethod
    def read(self) -> Contents:
        """A copy of all that it holds now."""

    @abc.abstractmethod
    def write(self, key: Any, value: Any) -> None:
        """Set a key, remove it for `Marker.MISSING`, or replace all contents for the key `Marker.ALL`."""

    def identity(self) -> Hashable:
        """Equal for holders of one place."""
        return id(self.place)

    def named(self, contents: Contents) -> Contents:
        """The part of `contents` that the program can name."""
        if self.names is None:
            return contents
        return {key: contents[key] for names in self.names for key in contents.keys() & names}

    def now(self) -> Contents:
        """What the program can name in it now."""
        return self.named(self.read())

    def has_keys_of(self, old: Contents, new: Contents) -> bool:
        """Whether two named contents have the same keys; in a container, in the same order."""
        if self.names is not None:
            return old.keys() == new.keys()
        return len(old) == len(new) and all(map(is_same, old, new))

    def is_unchanged(self) -> bool:
        """Whether it holds its `contents`, which must have been cut down to the named ones."""
        old, new = self.contents, self.now()
        return self.has_keys_of(old, new) and all(is_same(old[key], value) for key, value in new.items())


class DictHolder(Holder):
    """A dictionary: a container, or the namespace of an instance, a class or a module."""

    def read(self) -> Contents:
        is_ordered = isinstance(self.place, collections.OrderedDict)
        return dict((collections.OrderedDict if is_ordered else dict).items(self.place))

    def now(self) -> Contents:
        return self.read() if self.names is None else self.named(self.place)

    def write(self, key: Any, value: Any) -> None:
        kind: Any = collections.OrderedDict if isinstance(self.place, collections.OrderedDict) else dict
        if key is Marker.ALL:
            kind.clear(self.place)
            for pair in value.items():
                kind.__setitem__(self.place, *pair)
        elif isinstance(self.owner, type):  # Python caches the attributes of classes.
            type.__delattr__(self.owner, key) if value is Marker.MISSING else type.__setattr__(self.owner, key, value)
        elif value is Marker.MISSING:
            kind.__delitem__(self.place, key)
        else:
            kind.__setitem__(self.place, key, value)


class SequenceHolder(Holder):
    """A list, a deque, a bytearray or an `array.array`."""

    def read(self) -> Contents:
        return dict(enumerate(self.place))

    def write(self, key: Any, value: Any) -> None:
        if key is Marker.ALL:
            while self.place:
                self.place.pop()
            self.place.extend(value.values())
        else:
            self.place[key] = value


class SetHolder(SequenceHolder):
    """A set, by the positions of its members."""

    def has_keys_of(self, old: Contents, new: Contents) -> bool:
        return len(old) == len(new) and all(map(is_same, old.values(), new.values()))

    def write(self, key: Any, value: Any) -> None:
        self.place.clear()
        self.place.update(value.values())


class ArrayHolder(Holder):
    """A NumPy array. Numbers are one value, its bytes; objects are each their own."""

    def read(self) -> Contents:
        array = np.asarray(self.place)
        values = dict(enumerate(array.flat)) if array.dtype.hasobject else {("bytes",): array.tobytes()}
        return {("shape",): array.shape, ("dtype",): repr(array.dtype), **values}

    def write(self, key: Any, value: Any) -> None:
        array = np.asarray(self.place)
        if key == ("bytes",):
            array[...] = np.frombuffer(value, array.dtype).reshape(array.shape)
        elif key == ("shape",):
            self.place.shape = value
        else:
            array.flat[key] = value


@dataclasses.dataclass(eq=False)
class FieldHolder(Holder):
    """One value that lies outside any dictionary: a slot, a closure's cell, a function's code, a context variable."""

    key: Hashable = ()
    get: Callable[[Any], Any] = operator.call
    set: Callable[[Any, Any], Any] | None = None
    delete: Callable[[Any], Any] | None = None

    def identity(self) -> Hashable:
        return id(self.place), self.get

    def read(self) -> Contents:
        try:
            return {self.key: self.get(self.place)}
        except Exception:  # It has no value yet, which each kind of place says with another exception.
            return {}

    def has_keys_of(self, old: Contents, new: Contents) -> bool:
        return len(old) == len(new)

    def write(self, key: Any, value: Any) -> None:
        if key is Marker.ALL:
            value = value.get(self.key, Marker.MISSING)
        if value is Marker.MISSING and self.delete:
            self.delete(self.place)
        elif value is not Marker.MISSING and self.set:
            self.set(self.place, value)
