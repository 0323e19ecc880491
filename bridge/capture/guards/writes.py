"""What a program wrote to Python objects during capture: finding it, and undoing it."""

from __future__ import annotations

import contextlib
import dataclasses
import operator
import types
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from bridge.adapters.torch import recomputed_attributes
from bridge.adapters.torch_tracer import without_function_modes
from bridge.capture.context import context
from bridge.capture.guards.holders import (
    ALL_STEP,
    ARGUMENTS,
    Contents,
    DictHolder,
    FieldHolder,
    Holder,
    Marker,
    Path,
    is_same,
    is_within,
    name_of,
)
from bridge.capture.guards.monitor import Monitor
from bridge.capture.guards.snapshot import Snapshot
from bridge.errors import BridgeError


@dataclasses.dataclass(frozen=True)
class Write:
    """A change to one key of a holder, or to all its contents."""

    holder: Holder
    key: Any
    old: Any
    new: Any

    def path(self, holder: Holder | None = None) -> Path:
        """Where it happens. Adding a key to a container counts as a change to all of it."""
        holder = holder or self.holder
        if self.key is Marker.ALL or (holder.names is None and self.old is Marker.MISSING):
            return *holder.path, ALL_STEP
        return holder.path_to(self.key, 0 if type(self.key) in (str, int) else list(holder.contents).index(self.key))

    @property
    def module(self) -> torch.nn.Module | None:
        """The module whose attribute this is, if any."""
        return self.holder.owner if issubclass(type(self.holder.owner), torch.nn.Module) else None

    @property
    def name(self) -> str:
        """What to call it in a message."""
        is_attribute = self.module is not None or (self.is_to_argument and self.holder.owner is not self.holder.place)
        if is_attribute and self.key is not Marker.ALL:
            return f"{type(self.holder.owner).__name__}.{self.key}"
        return name_of(self.path()) or "the program's own state"

    @property
    def is_to_argument(self) -> bool:
        return is_within(self.holder.path, ARGUMENTS)

    @property
    def keeps_type(self) -> bool:
        """Whether it replaces a tensor in an attribute by one of the same shape and dtype."""
        types = [(x.shape, x.dtype) for x in (self.old, self.new) if isinstance(x, torch.Tensor)]
        return len(types) == 2 and types[0] == types[1] and self.holder.owner is not self.holder.place

    @property
    def is_count(self) -> bool:
        return type(self.old) in (int, float) and type(self.new) in (int, float)


def _writes_to(holder: Holder, old: Contents, new: Contents) -> Iterator[Write]:
    are_keys_identical = not isinstance(holder, DictHolder) or all(map(operator.is_, old, new))
    if len(old) == len(new) and are_keys_identical and all(map(operator.is_, old.values(), new.values())):
        return
    is_namespace = holder.names is not None or isinstance(holder.owner, type) or isinstance(holder, FieldHolder)
    by_key = is_namespace or holder.has_keys_of(old, new)
    if not by_key and not (isinstance(holder, DictHolder) and len(new) > len(old) and all(map(is_same, old, new))):
        yield Write(holder, Marker.ALL, old, new)
        return
    for key in {**old, **new}:
        if not is_same(before := old.get(key, Marker.MISSING), after := new.get(key, Marker.MISSING)):
            yield Write(holder, key, before, after)


def find_writes(snapshot: Snapshot, since: Mapping[Holder, Contents] = types.MappingProxyType({})) -> list[Write]:
    """How the holders differ from their contents in `since`, or else from those that they were reached with."""
    with without_function_modes():
        states = ((h, h.named(since.get(h, h.contents)), h.now()) for h in list(snapshot.holders.values()))
        return [write for state in states for write in _writes_to(*state)]


def undo(writes: Sequence[Write]) -> None:
    """Put the old values back."""
    with without_function_modes():
        for write in writes:
            write.holder.write(write.key, write.old)


@contextlib.contextmanager
def refusing_assignments(subject: str) -> Iterator[None]:
    """Report and undo the writes of a region's rehearsal: Python runs it once, whatever happens at run time."""
    monitor: Monitor | None = context.monitor
    with without_function_modes():
        before = {holder: holder.read() for holder in list(monitor.snapshot.holders.values())} if monitor else {}
    yield
    if monitor is None:
        return
    undo(writes := find_writes(monitor.snapshot, before))
    for write in writes:
        monitor.written_in_regions.add((write.holder, write.path()))
        if write.module is not None and write.key in recomputed_attributes(write.module):
            continue
        if write.module is not None and (write.is_count or isinstance(write.new, torch.Tensor)):
            cause = f"{subject} assigns to {write.name}"
            fix = "change a buffer in place, as with .copy_(), or return the new value"
            raise BridgeError(cause, fix=fix).at(monitor.line_of(write.path()))
        message = (
            f"{subject} changes {write.name}. Python runs it once, at capture, whichever way the program "
            "then goes, and the compiled program does not make that change; return the value from the region instead"
        )
        monitor.warnings.setdefault(message, monitor.line_of(write.path()))
