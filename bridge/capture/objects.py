"""Plain objects among a call's arguments and results, such as a dataclass or a decoder's cache, as pytrees."""

from __future__ import annotations

import dataclasses
import enum
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch

from bridge.adapters.torch import pytree
from bridge.errors import BridgeError
from bridge.graph.nodes import SYMBOLIC


@dataclasses.dataclass(frozen=True)
class Record:
    """Flattens as the attributes of a plain object, and unflattens as such an object."""

    kind: type
    attributes: dict[str, Any]


@dataclasses.dataclass(frozen=True)
class Argument:
    """Among a program's results, stands for one of the call's own objects, by its position among them."""

    position: int


def _rebuild(values: Iterable[Any], context: tuple[type, tuple[str, ...]]) -> Any:
    rebuilt: Any = object.__new__(context[0])
    vars(rebuilt).update(zip(context[1], values, strict=True))
    return rebuilt


def _with_keys(record: Record) -> Any:
    parts = [(pytree.GetAttrKey(name), value) for name, value in record.attributes.items()]
    return parts, (record.kind, tuple(record.attributes))


pytree.register_pytree_node(
    Record,
    lambda record: (list(record.attributes.values()), (record.kind, tuple(record.attributes))),
    _rebuild,
    flatten_with_keys_fn=_with_keys,
)


@functools.lru_cache(1024)
def _is_plain_kind(kind: Any) -> bool:
    if (
        kind.__new__ is not object.__new__
        or not kind.__dictoffset__
        or issubclass(kind, (*SYMBOLIC, enum.Enum, Argument))
    ):
        return False
    return not any(vars(base).get("__slots__") or "__call__" in vars(base) for base in kind.__mro__)


def is_plain_object(leaf: Any) -> bool:
    """Whether all of an object's state is in its attributes."""
    return _is_plain_kind(type(leaf))  # type: ignore[arg-type]


def _opened(tree: Any, visit: Callable[[Any, tuple[int, ...]], Any], enclosing: tuple[int, ...] = ()) -> Any:
    """`tree` with a `Record` for each plain object, unless `visit` gives something else for it."""

    def opened(leaf: Any) -> Any:
        if not is_plain_object(leaf):
            return leaf
        other = visit(leaf, enclosing)
        return Record(type(leaf), _opened(vars(leaf), visit, (*enclosing, id(leaf)))) if other is None else other

    return pytree.tree_map(opened, tree)


def opening_results(tree: Any, arguments: Sequence[Any]) -> Any:
    """`tree`, ready to be flattened through its objects. Those among `arguments` become `Argument`s."""
    known = {id(x): Argument(position) for position, x in enumerate(arguments)}
    return _opened(tree, lambda leaf, enclosing: leaf if id(leaf) in enclosing else known.get(id(leaf)))


def opening_arguments(args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[Any, list[Any]]:
    """A call's arguments and keywords, ready to be flattened through their objects; and those objects."""
    call, found = (tuple(args), dict(kwargs)), dict[int, Any]()

    def note(leaf: Any, enclosing: tuple[int, ...]) -> None:
        is_frozen = dataclasses.is_dataclass(leaf) and leaf.__dataclass_params__.frozen  # type: ignore[union-attr]
        if id(leaf) in enclosing or (id(leaf) in found and not is_frozen):
            cause = f"one {type(leaf).__name__} appears twice among the arguments"
            raise BridgeError(cause, fix="pass it once, or let the program reach it by a name")
        found[id(leaf)] = leaf

    if all(isinstance(x, torch.Tensor) for x in (*args, *kwargs.values())):
        return call, []
    has_objects = any(map(is_plain_object, pytree.tree_leaves(call)))
    return _opened(call, note) if has_objects else call, list(found.values())


def with_arguments(tree: Any, arguments: Sequence[Any]) -> Any:
    """A call's results, with the object of the call that each `Argument` stands for."""

    def own(leaf: Any) -> Any:
        if isinstance(leaf, Argument):
            if leaf.position >= len(arguments):
                raise BridgeError("the program returns an object that it was to be given", fix="pass it as on export")
            return arguments[leaf.position]
        if is_plain_object(leaf):  # The program has made it.
            vars(leaf).update(with_arguments(vars(leaf), arguments))
        return leaf

    return pytree.tree_map(own, tree)
