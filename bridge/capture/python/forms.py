"""Joining the values that one place has on different paths, into a form that a region can return."""

from __future__ import annotations

import abc
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from bridge.adapters.torch import pytree
from bridge.capture.context import Interrupt, context
from bridge.capture.guards.holders import Marker, is_constant, is_same
from bridge.capture.modes.numbers import KINDS, Number, as_tensor, kind_of
from bridge.capture.modes.recording import stand_in
from bridge.capture.objects import Record
from bridge.errors import BridgeError, SourceLine, user_line
from bridge.ir.dtypes import describe


class MismatchError(Exception):
    """Two values that no one form holds. Its arguments describe them."""


@dataclasses.dataclass(eq=False)
class Unreadable:
    """What a variable holds if a region could not return it. Any use raises."""

    cause: str
    fix: str
    where: SourceLine | None

    def refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise Interrupt(BridgeError(self.cause, fix=self.fix, where=self.where))

    def __getattr__(self, name: str) -> Any:
        return self.refuse() if not name.startswith("__") else object.__getattribute__(self, name)

    __bool__ = __call__ = __getitem__ = __index__ = __eq__ = refuse

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> NoReturn:
        next(leaf for leaf in pytree.tree_leaves((args, kwargs)) if isinstance(leaf, cls)).refuse()
        raise AssertionError


@dataclasses.dataclass(eq=False)
class PerhapsBound(Unreadable):
    """What a variable holds if only some paths assign it. The function that owns it checks `is_bound` at each read."""

    value: Any
    is_bound: Tensor


class Form(abc.ABC):
    """What is fixed of a value, and which tensors hold the rest. Equal forms hold the same values."""

    @abc.abstractmethod
    def flatten(self, value: Any) -> list[Tensor]:
        """The tensors of a value, or zeros for `Marker.MISSING`."""

    @abc.abstractmethod
    def build(self, tensors: Iterator[Tensor]) -> Any:
        """The value that the next few of these tensors hold."""


@dataclasses.dataclass(frozen=True, eq=False)
class Fixed(Form):
    value: Any

    def __eq__(self, other: object) -> bool:
        are_unreadable = all(type(getattr(x, "value", None)) is Unreadable for x in (self, other))
        return isinstance(other, Fixed) and (are_unreadable or is_same(self.value, other.value))

    def flatten(self, value: Any) -> list[Tensor]:
        return []

    def build(self, tensors: Iterator[Tensor]) -> Any:
        return self.value


@dataclasses.dataclass(frozen=True)
class _Leaf(Form):
    shape: tuple[Any, ...]
    dtype: torch.dtype
    kind: type | None = None
    """Set if it is a Python number."""

    def flatten(self, value: Any) -> list[Tensor]:
        if isinstance(value, Tensor):
            return [stand_in(value)]
        if value is Marker.MISSING or self.shape:
            return [torch.zeros(self.shape, dtype=self.dtype)]
        return [as_tensor(value, self.dtype) if self.kind else as_tensor(value, self.dtype).clone()]

    def build(self, tensors: Iterator[Tensor]) -> Any:
        return Number(next(tensors), self.kind) if self.kind else next(tensors)


@dataclasses.dataclass(frozen=True)
class _Tree(Form):
    spec: Any
    parts: Sequence[Form]
    shared: Sequence[Any] = dataclasses.field(compare=False)
    """The containers from before the region that it may be."""
    name: str = dataclasses.field(compare=False)

    def flatten(self, value: Any) -> list[Tensor]:
        values = [value] * len(self.parts) if value is Marker.MISSING else _opened(value)[0]
        return [x for form, part in zip(self.parts, values, strict=True) for x in form.flatten(part)]

    def build(self, tensors: Iterator[Tensor]) -> Any:
        built = pytree.tree_unflatten([form.build(tensors) for form in self.parts], self.spec)
        if self.shared and context.rehearsal is None:
            context.notes.copied += [(self.name, user_line(), x, _opened(x)[0]) for x in (built, *self.shared)]
        return built


@dataclasses.dataclass(frozen=True)
class _Optional(Form):
    inner: Form
    unbound: Unreadable = dataclasses.field(compare=False)

    def flatten(self, value: Any) -> list[Tensor]:
        if type(value) is PerhapsBound:
            return [value.is_bound, *self.inner.flatten(value.value)]
        return [as_tensor(value is not Marker.MISSING, torch.bool), *self.inner.flatten(value)]

    def build(self, tensors: Iterator[Tensor]) -> Any:
        is_bound = next(tensors)
        return PerhapsBound(**vars(self.unbound), value=self.inner.build(tensors), is_bound=is_bound)


def _opened(value: Any) -> tuple[list[Any], Any]:
    """The parts of a container or of a dataclass, and how to put them together. Any other value is its one part."""
    if dataclasses.is_dataclass(type(value)) and hasattr(value, "__dict__") and pytree.tree_is_leaf(value):
        value = Record(type(value), vars(value))
    return pytree.tree_flatten(value, is_leaf=lambda part: part is not value)


def refuse_changed_copies() -> None:
    """Raise if the program has changed a container that a region copied, or the copy. Python would have only one."""
    for name, where, container, parts in context.notes.copied:
        now = _opened(container)[0]
        if len(now) != len(parts) or not all(map(is_same, now, parts)):
            cause = f"which container {name} is depends on run-time control flow, and it is changed in place afterwards"
            raise BridgeError(cause, fix="change a copy of it", where=where)


def _described(value: Any) -> str:
    if isinstance(value, Tensor):
        return describe(value.shape, value.dtype)
    if is_constant(value):
        return "not set" if value is Marker.MISSING else repr(value)
    kind = kind_of(value) or type(value)
    return f"a {kind.__name__} of {len(value)}" if isinstance(value, list | tuple | dict) else f"a {kind.__name__}"


def _mismatch(first: Any, second: Any) -> MismatchError:
    texts = _described(first), _described(second)
    return MismatchError(texts[0], "another" if texts[0] == texts[1] else texts[1])


def _join_tensors(values: Sequence[Any]) -> Form:
    """A number may turn into a tensor, as a sum does that starts at 0, if the tensor can hold it."""
    model = next(value for value in values if isinstance(value, Tensor))
    for value in values:
        if isinstance(value, Tensor):
            fits = value.dtype is model.dtype and value.shape == model.shape
        else:
            kind, is_zero = kind_of(value), is_constant(value) and value == 0
            is_held = kind is not None and torch.can_cast(KINDS[kind], model.dtype)
            fits = kind is not None and (is_zero or (is_held and not model.ndim))
        if not fits:
            raise _mismatch(*((model, value) if values[0] is model else (value, model)))
    return _Leaf(tuple(model.shape), model.dtype)


@dataclasses.dataclass(frozen=True)
class Joiner:
    """Joins the values of the place `name`."""

    name: str
    is_old: Callable[[Any], bool]
    unbound: Unreadable | None = None
    """Set for a local variable, which alone may have no value on some paths."""
    is_partial: bool = False
    """Whether a path has no value. Then an object that all others agree on may still be one that a rehearsal made."""

    def join(self, values: Sequence[Any]) -> Form:
        """Raises `MismatchError` if no form holds all the values."""
        first = values[0]
        if all(is_same(first, x) for x in values) and (not self.is_partial or is_constant(first) or self.is_old(first)):
            return Fixed(first)
        if unreadable := [x for x in values if type(x) is Unreadable]:
            return Fixed(unreadable[0])
        if self.unbound is not None and any(x is Marker.MISSING or type(x) is PerhapsBound for x in values):
            bound = [x.value if type(x) is PerhapsBound else x for x in values if x is not Marker.MISSING]
            inner = dataclasses.replace(self, is_partial=True).join(bound)
            return _Optional(inner, self.unbound)
        if any(isinstance(x, Tensor) for x in values):
            return _join_tensors(values)
        if None not in (kinds := list(map(kind_of, values))):
            kind = max(kinds, key=list(KINDS).index)  # type: ignore[arg-type]
            has_fraction = any(type(x) is Number and x.tensor.is_floating_point() for x in values)
            return _Leaf((), torch.float64 if has_fraction else KINDS[kind], kind)  # type: ignore[index]
        opened = list(map(_opened, values))
        for value, (_, spec) in zip(values[::-1], opened[::-1], strict=True):
            if spec.is_leaf() or spec != opened[0][1]:
                raise _mismatch(first, value)
        inside = dataclasses.replace(self, unbound=None)
        parts = [inside.join(column) for column in zip(*(parts for parts, _ in opened), strict=True)]
        shared = [x for x in values if not isinstance(x, tuple) and self.is_old(x)]
        return _Tree(opened[0][1], parts, shared, self.name)
