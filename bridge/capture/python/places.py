"""Finding what a branch or a loop's body assigns: variables, attributes, items and globals alike."""

from __future__ import annotations

import collections
import dataclasses
import gc
import io
import operator
import types
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from bridge.adapters.torch_tracer import without_function_modes
from bridge.capture.context import context
from bridge.capture.guards.holders import FieldHolder, Holder, Marker, Path, name_of
from bridge.capture.guards.snapshot import Children, Reads, Snapshot, is_opaque
from bridge.capture.guards.writes import Write, find_writes, undo
from bridge.errors import BridgeError

Variables = Sequence[tuple[str, bool]]
"""The local variables that a statement assigns, each with whether it may be read afterwards."""
_OPAQUE = (torch.Tensor, type, types.ModuleType, types.FrameType, io.IOBase)


class _Everything(set[Any]):
    def __contains__(self, _: object) -> bool:
        return True


def _progress(iterator: Any, depth: int = 2) -> str:
    """Text that changes when an iterator is advanced."""
    inner = (
        _progress(x, depth - 1) if depth and isinstance(x, Iterator) else id(x) for x in gc.get_referents(iterator)
    )
    step = getattr(getattr(iterator, "gi_frame", None), "f_lasti", None)
    return repr((iterator, operator.length_hint(iterator, -1), step, *inner))


class _LocalState(Snapshot):
    """All that can be reached from the objects that the program has made. The monitor has the others."""

    def __init__(self, roots: dict[Path, Any], known: Snapshot) -> None:
        self._known = known
        super().__init__(None, Reads(roots, codes=_Everything(), reflected=_Everything()))

    def children(self, value: Any, *, is_new: bool = True) -> Children:
        kind, path = type(value), self.paths[id(value)]
        if id(value) in self._known.paths or issubclass(kind, _OPAQUE):
            return iter(())
        if issubclass(kind, Iterator):
            self._hold(FieldHolder(value, key=("progress",), get=_progress), path, value, None)
            return iter(()) if is_opaque(kind) else super().children(value)
        return super().children(value, is_new=is_new)


@dataclasses.dataclass(frozen=True)
class Place:
    """One key of one holder, with its value before the region."""

    identity: Hashable
    key: Any
    holder: Holder = dataclasses.field(compare=False)
    old: Any = dataclasses.field(compare=False)
    name: str = dataclasses.field(compare=False)
    is_live: bool | None = dataclasses.field(compare=False)
    """For a local variable, whether it may be read afterwards. None for any other place."""

    def write(self, value: Any) -> None:
        """Assign to the place, or empty it for `Marker.MISSING`."""
        with without_function_modes():
            if value is not Marker.MISSING or self.key in self.holder.read():
                self.holder.write(self.key, value)


class Outcome(NamedTuple):
    """What one run of a branch or a body did."""

    result: Any
    assigned: dict[Place, Any]

    def value(self, place: Place) -> Any:
        """What the place held afterwards."""
        return self.assigned.get(place, place.old)


class State:
    """The Python state that some functions can change, as it is when their region starts."""

    def __init__(self, functions: Sequence[Any], variables: Variables, *arguments: Any) -> None:
        self._monitor, is_live = context.monitor, dict(variables)
        closures = (zip(f.__code__.co_freevars, f.__closure__ or (), strict=True) for f in functions)
        self._is_live = {id(cell): is_live.get(name) for closure in closures for name, cell in closure}
        known, self._codes = self._monitor.snapshot, [function.__code__ for function in functions]
        roots: dict[Path, Any] = {(("region", k),): root for k, root in enumerate((*functions, *arguments))}
        roots |= {write.path(): write.new for write in find_writes(known)}
        with without_function_modes():
            self._snapshots = known, _LocalState(roots, known)
            self._before = {h: h.read() for snapshot in self._snapshots for h in list(snapshot.holders.values())}

    def is_old(self, value: Any) -> bool:
        """Whether an object was there before the region."""
        return any(id(value) in snapshot.paths for snapshot in self._snapshots)

    def _place(self, write: Write) -> Place:
        is_named = type(write.key) in (str, int)
        name = name_of(write.holder.path_to(write.key, 0) if is_named else write.path()) or write.name
        if write.key is Marker.ALL or write.key in (("progress",), ("bytes",)):
            raise BridgeError(
                f"{name} is changed under a condition or in a loop that is decided at run time, and Python runs that "
                "code only at capture",
                fix="keep the values in a tensor of a fixed size, and assign to its rows",
            ).at(self._monitor.line_of(write.path(), within=self._codes))
        is_live = self._is_live.get(id(write.holder.place))
        return Place(write.holder.identity(), write.key, write.holder, write.old, name, is_live)

    def run(self, function: Callable[[], Any]) -> Outcome:
        """Run a function, and undo what it assigned. Raises `BridgeError` for a change that no region can make."""
        try:
            result = function()
        finally:
            writes = collections.ChainMap(*(self._writes(snapshot) for snapshot in self._snapshots)).values()
            undo(list(writes))
        # A `bridge.cond` inside has reported its own writes.
        own = (write for write in writes if (write.holder, write.path()) not in self._monitor.written_in_regions)
        return Outcome(result, {self._place(write): write.new for write in own})

    def _writes(self, snapshot: Snapshot) -> dict[Hashable, Write]:
        return {(write.holder.identity(), write.key): write for write in find_writes(snapshot, self._before)}
