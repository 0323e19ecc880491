"""Telling, quickly enough for every call, whether a snapshot still holds."""

from __future__ import annotations

import collections
import functools
import itertools
import operator
import types
from collections.abc import Callable, Sequence
from typing import Any

import torch

from bridge.adapters.torch_state import dict_version
from bridge.capture.context import Asks
from bridge.capture.guards.holders import ALL_STEP, FLOATS, DictHolder, FieldHolder, Holder, Path, float_tensor, is_same
from bridge.capture.guards.snapshot import Identity, Snapshot

_FLAT_CONTAINERS = (list, set, collections.deque)


MODES = ("the default dtype", "autocast", "the grad mode", "the inference mode")


def current_modes(asks_autograd: Asks) -> tuple[Any, ...]:
    """The settings of PyTorch's that a capture depends on, in the order of `MODES`."""
    modes = torch.get_default_dtype(), torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu")
    return (*modes, torch.is_grad_enabled(), torch.is_inference_mode_enabled()) if asks_autograd else modes


class Guards:
    """The checks for one snapshot.

    Most holders are dictionaries, whose version CPython changes on any write. So a check is a few `map`s in C, and
    looks inside a dictionary only if something was written to it.
    """

    def __init__(self, snapshot: Snapshot) -> None:
        self.snapshot = snapshot
        self.holders = {holder.path: holder for holder in snapshot.holders.values()}
        self.tensors = {path: x for path, x in snapshot.tensors.items() if path not in snapshot.reads.overwritten}
        """The tensors whose types the program depends on. Whoever calls it checks those."""
        self.tensors |= {path: float_tensor(value) for path, value in snapshot.floats.items()}
        self._shared = snapshot.shared() | {snapshot.paths.get(id(holder.owner)) for holder in self.holders.values()}
        checked = [h for h in snapshot.holders.values() if (*h.path, ALL_STEP) not in snapshot.reads.unguarded]
        for holder in snapshot.holders.values():
            holder.contents = holder.named(holder.contents)  # What the program cannot name is not kept alive.
        # Reordering an `OrderedDict` leaves its version as it is.
        self._versioned = [h for h in checked if isinstance(h, DictHolder) and not _has_own_order(h)]
        self._others = [holder for holder in checked if not isinstance(holder, DictHolder) or _has_own_order(holder)]
        self._dicts = [holder.place for holder in self._versioned]
        self._versions: list[Any] = [None] * len(self._dicts)
        self._instances = [
            h.owner for h in checked if h.path[-1:] == (("__dict__",),) and type(h.owner) is not types.FunctionType
        ]
        self._layouts = self._live_layouts()
        self._prepare()

    def _live_layouts(self) -> list[Any]:
        return [*map(type, self._instances), *map(vars, self._instances)]

    def _prepare(self) -> None:
        """Sort the holders that have no version by the quickest way to compare each."""
        self._getters: list[Callable[[], Any]] = []
        self._sequences: list[Any] = []
        self._slow: list[Holder] = []
        values: list[Any] = []
        items: list[Any] = []
        for holder in self._others:
            if isinstance(holder, FieldHolder) and _gives_identical_value(holder):
                self._getters.append(functools.partial(holder.get, holder.place))
                values += holder.contents.values()
            elif type(holder.place) in _FLAT_CONTAINERS:
                self._sequences.append(holder)
                items += holder.contents.values()
            else:
                self._slow.append(holder)
        self._lengths = [len(holder.contents) for holder in self._sequences]
        self._sequences = [holder.place for holder in self._sequences]
        self._values, self._items = values, items

    def hold(self) -> bool:
        """Whether the state is as it was, down to the identity of its tensors."""
        versions = list(map(dict_version, self._dicts))
        if versions != self._versions:
            if not all(holder.is_unchanged() for holder in self._written(versions)):
                return False
            self._versions = versions
        try:
            if not all(map(operator.is_, map(operator.call, self._getters), self._values)):
                return False
        except Exception:  # A slot or a cell was deleted.
            return False
        if self._sequences and not (
            list(map(len, self._sequences)) == self._lengths
            and all(map(operator.is_, itertools.chain.from_iterable(self._sequences), self._items))
        ):
            return False
        if self._instances and not all(map(operator.is_, self._live_layouts(), self._layouts)):
            return False
        return not self._slow or all(holder.is_unchanged() for holder in self._slow)

    def _written(self, versions: Sequence[Any]) -> list[Holder]:
        return list(itertools.compress(self._versioned, map(operator.ne, versions, self._versions)))

    def refresh(self) -> bool:
        """Take in the changes that leave the snapshot's facts as they are, such as one tensor for another.

        False if there may be others. These guards are then of no more use.
        """
        versions = list(map(dict_version, self._dicts))
        if not all(map(operator.is_, self._live_layouts(), self._layouts)):
            return False
        changed = [holder for holder in self._others if not _is_identical(holder)]
        if not all(map(self._take_in, (*self._written(versions), *changed))):
            return False
        self._versions = versions
        if changed:
            self._prepare()
        return True

    def _take_in(self, holder: Holder) -> bool:
        old, new = holder.contents, holder.now()
        if not holder.has_keys_of(old, new):
            return False
        for position, (key, value) in enumerate(new.items()):
            if not is_same(old[key], value) and not self._swap(holder.path_to(key, position), value):
                return False
        holder.contents = new
        return True

    def _swap(self, path: Path, new: Any) -> bool:
        """Take in a varying float, or one tensor for another if neither has a second name or state of its own."""
        snapshot = self.snapshot
        if path in snapshot.reads.unguarded:
            return True
        if path in snapshot.floats and type(new) in FLOATS:
            self.tensors = {**self.tensors, path: float_tensor(new)}
            return True
        is_tensor = type(new) in (torch.Tensor, torch.nn.Parameter) and not vars(new) and id(new) not in snapshot.paths
        is_tensor = (
            is_tensor and path in snapshot.tensors and Identity(snapshot.tensors[path]) not in snapshot.reads.pinned
        )
        if not is_tensor or path in self._shared or ("grad" in snapshot.reads.attributes and path[-1] != "grad"):
            return False
        snapshot.paths[id(new)] = snapshot.paths.pop(id(snapshot.tensors[path]))
        snapshot.tensors[path] = snapshot.objects[path] = new
        if path in self.tensors:
            self.tensors = {**self.tensors, path: new}  # A new table tells callers that theirs is stale.
        return True


def _has_own_order(holder: Holder) -> bool:
    return isinstance(holder.place, collections.OrderedDict) and holder.names is None and len(holder.contents) > 1


def _gives_identical_value(holder: Holder) -> bool:
    return bool(holder.contents) and _is_identical(holder)


def _is_identical(holder: Holder) -> bool:
    old, new = holder.contents, holder.now()
    return holder.has_keys_of(old, new) and all(old[key] is value for key, value in new.items())
