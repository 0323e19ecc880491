"""Making a capture's writes to Python objects again: at each compiled call, or in place for an exported program."""

from __future__ import annotations

import collections
import dataclasses
import functools
import io
import pickle
import types
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import torch

from bridge.adapters.torch import FakeTensor, recomputed_attributes
from bridge.adapters.torch_tracer import without_function_modes
from bridge.capture.guards.checks import Guards
from bridge.capture.guards.holders import ARGUMENTS, Holder, Marker, Path, is_same, is_within
from bridge.capture.guards.monitor import Monitor
from bridge.capture.guards.snapshot import Identity, Snapshot, is_opaque
from bridge.capture.guards.writes import Write
from bridge.capture.modes.numbers import Number
from bridge.errors import BridgeError, SourceLine
from bridge.graph.nodes import SYMBOLIC
from bridge.ir.dtypes import describe

_NUMBERS = (Number, *SYMBOLIC)
_TRACED = (FakeTensor, *_NUMBERS)
_PICKLED_AS_IS = (type(None), bool, int, float, complex, str, bytes)
How = Literal["set", "add", "extend"]


class _Recipe(pickle.Pickler):
    """How to make a written value again. Objects that the program made are pickled, and all else is a reference."""

    def __init__(self, value: Any, snapshot: Snapshot) -> None:
        stream = io.BytesIO()
        super().__init__(stream)
        self._snapshot = snapshot
        self.references: list[Any] = []
        with without_function_modes():
            self.dump(value)
        self.data = stream.getvalue()

    def persistent_id(self, value: Any) -> int | None:
        kind: Any = type(value)
        if kind in _PICKLED_AS_IS or not (id(value) in self._snapshot.paths or is_opaque(kind) or kind in _NUMBERS):
            return None
        cells = value.__closure__ or () if kind is types.FunctionType else ()
        if any(isinstance(cell.cell_contents, _TRACED) for cell in cells):
            raise pickle.PicklingError("it is a function that closes over a tensor of the program's")
        self.references.append(value)
        return len(self.references) - 1


class _Unpickler(pickle.Unpickler):
    def __init__(self, data: bytes, values: Sequence[Any]) -> None:
        super().__init__(io.BytesIO(data))
        self._values = values

    def persistent_load(self, position: int) -> Any:
        return self._values[position]


@dataclasses.dataclass(frozen=True)
class Store:
    """A write that each call makes again. Two are equal if they do the same to the same place."""

    holder: Path
    path: Path
    how: How
    data: bytes
    """The key and the value, pickled."""
    references: tuple[tuple[Literal["result", "state", "same"], Any], ...]
    """What the pickle refers to: a further result by its position, an object by its path, or this very object."""
    name: str = dataclasses.field(compare=False)
    where: SourceLine | None = dataclasses.field(compare=False)
    is_steady: bool = dataclasses.field(compare=False)
    """Whether making it again leaves the same Python values behind. A count, a log or an `.item()` does not."""

    @functools.cached_property
    def uses_arguments(self) -> bool:
        paths = (self.holder, *(place for kind, place in self.references if kind == "state"))
        return any(is_within(path, ARGUMENTS) for path in paths)

    def prepare(self, objects: Mapping[Path, Any], results: Sequence[Any]) -> tuple[Any, Any]:
        """The key and the value for one call."""
        sources: dict[str, Any] = {"result": results, "state": objects}
        values = [sources[kind][place] if kind in sources else place.value for kind, place in self.references]
        return _Unpickler(self.data, values).load()

    def apply(self, holder: Holder, key: Any, value: Any) -> None:
        """Make the write, with what `prepare` gave."""
        if self.how == "extend":
            holder.place.extend(value)
        else:
            holder.write(key, holder.now()[key] + value if self.how == "add" else value)


def make_stores(stores: Sequence[Store], guards: Guards, call: Any, results: Sequence[Any]) -> None:
    """Make one call's writes, given its arguments and its further results."""
    holders, objects = guards.holders, guards.snapshot.objects
    if any(store.uses_arguments for store in stores):
        given = Snapshot(None, dataclasses.replace(guards.snapshot.reads, roots={ARGUMENTS: call}, globals={}))
        holders, objects = holders | {h.path: h for h in given.holders.values()}, objects | given.objects
    prepared = [store.prepare(objects, results) for store in stores]
    for store, (key, value) in zip(stores, prepared, strict=True):
        store.apply(holders[store.holder], key, value)


def _as_step(write: Write) -> tuple[How, Any]:
    """A count and a log are steps from the old value, so that they can go on where that is no longer guarded."""
    if type(write.old) is int and type(write.new) is int:
        return "add", write.new - write.old
    if write.key is Marker.ALL and isinstance(write.holder.place, list | collections.deque):
        old, new = list(write.old.values()), list(write.new.values())
        if len(new) > len(old) and all(map(is_same, old, new)):
            return "extend", new[len(old) :]
    return "set", write.new


class Replay:
    """The writes of a capture for `bridge.compile`. The tensors that they store become further `results`."""

    def __init__(self, writes: Sequence[Write], monitor: Monitor) -> None:
        self._monitor = monitor
        self._recipes: list[tuple[Write, How, _Recipe]] = []
        self.dead: list[Write] = []
        """The assignments to names that no code reads, so that the old values need no guard."""
        for write in writes:
            if (write.holder, write.path()) not in monitor.written_in_regions:
                self._add(write)
        traced = (x for *_, recipe in self._recipes for x in recipe.references if isinstance(x, _TRACED))
        self.results = list({id(x): x for x in traced}.values())

    def _add(self, write: Write) -> None:
        is_dead = write.holder.names is not None and not self._monitor.may_load(write.key)
        is_dead = is_dead and write.new is not Marker.MISSING and not write.is_to_argument
        how, value = ("set", write.new) if is_dead else _as_step(write)
        try:
            recipe = _Recipe((write.key, value), self._monitor.snapshot)
        except Exception as error:
            message = f"the compiled program does not update {write.name}, whose value cannot be copied: {error}"
            self._monitor.warnings.setdefault(message, self._monitor.line_of(write.path()))
            return
        if any(isinstance(x, FakeTensor) and isinstance(x, torch.nn.Parameter) for x in recipe.references):
            cause = f"the program creates a parameter, in {write.name}"
            fix = "create it before compiling, for instance by one call in eager"
            raise BridgeError(cause, fix=fix).at(self._monitor.line_of(write.path()))
        self._recipes.append((write, how, recipe))  # type: ignore[arg-type]
        self.dead += [write] if is_dead else []

    def stores(self, snapshot: Snapshot) -> list[Store]:
        """The writes in terms of a new snapshot of the state that the capture started from."""
        positions, seen = {id(x): position for position, x in enumerate(self.results)}, self._monitor.snapshot

        def reference(value: Any) -> tuple[Any, Any]:
            if id(value) in positions:
                return "result", positions[id(value)]
            if is_within(path := seen.paths.get(id(value), ()), ARGUMENTS):
                return "state", path
            return ("state", snapshot.paths[id(value)]) if id(value) in snapshot.paths else ("same", Identity(value))

        stores = []
        for write, how, recipe in self._recipes:
            # A holder that the new snapshot lacks existed only during the export.
            if holder := write.holder if write.is_to_argument else snapshot.holders.get(write.holder.identity()):
                path, references = write.path(holder), tuple(map(reference, recipe.references))
                is_steady = how == "set" and not any(isinstance(x, _NUMBERS) for x in recipe.references)
                about = write.name, self._monitor.line_of(path), is_steady
                stores.append(Store(holder.path, path, how, recipe.data, references, *about))
        return stores


def _holds_traced(write: Write, snapshot: Snapshot) -> bool:
    try:
        return any(isinstance(x, _TRACED) for x in _Recipe(write.new, snapshot).references)
    except Exception:
        return True


def write_in_place(writes: Sequence[Write], monitor: Monitor, results: list[Any]) -> list[Any]:
    """The writes of a capture for `bridge.export`, whose program knows no Python object. They have been undone.

    A tensor that replaces another is copied into it. Returns the results, copied if they might see that.
    """
    copies: list[tuple[torch.Tensor, torch.Tensor]] = []
    shared, clears_gradients = monitor.snapshot.shared(), "zero_grad" in monitor.reads.attributes
    for write in writes:
        where, is_tensor = monitor.line_of(write.path()), isinstance(write.new, torch.Tensor)
        is_recomputed = write.module is not None and write.key in recomputed_attributes(write.module)
        if is_recomputed or (write.holder, write.path()) in monitor.written_in_regions:
            continue
        if write.key == "grad" and clears_gradients and not (is_tensor and write.old is not None):
            copies += [] if write.old is None else [(write.old, torch.zeros_like(write.old))]  # Zeros stand for None.
        elif is_tensor and isinstance(write.old, torch.Tensor) and (write.keeps_type or not write.is_to_argument):
            old, new = (describe(x.shape, x.dtype) for x in (write.old, write.new))
            if old != new or monitor.snapshot.paths.get(id(write.old)) in shared:
                cause = f"{write.name} is {old}, but is assigned {new}"
                cause = cause if old != new else f"{write.name} is assigned to, but its old tensor has another name too"
                raise BridgeError(cause, fix="pass it as an argument and return it, or use bridge.compile").at(where)
            copies.append((write.old, write.new.clone()))
        elif is_tensor or write.is_count or write.is_to_argument or _holds_traced(write, monitor.snapshot):
            message = f"the exported program does not update {write.name}: keep state in a registered buffer"
            monitor.warnings.setdefault(message, where)
        elif write.module is None:
            write.holder.write(write.key, write.new)  # It has happened once, as a `print` has.
    if copies:
        results = [result.clone() if isinstance(result, torch.Tensor) else result for result in results]
    for old_tensor, new_tensor in copies:
        with torch.no_grad():
            old_tensor.copy_(new_tensor)
    return results
