"""The programs of one compiled callable, each found by all that its capture assumed."""

from __future__ import annotations

import dataclasses
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import cachetools
import torch

from bridge.api.arrays import has_arrays
from bridge.api.program import MAX_PROGRAMS, MAX_SIZES, Program
from bridge.capture.context import Asks
from bridge.capture.convention import Template
from bridge.capture.guards.checks import Guards, current_modes
from bridge.capture.guards.holders import FLOATS, Path, float_tensor
from bridge.capture.guards.snapshot import Reads, Snapshot
from bridge.capture.guards.stores import Store
from bridge.capture.objects import is_plain_object, opening_arguments
from bridge.capture.shared_memory import Sharing
from bridge.ir.context import compiler_lock


class Call(NamedTuple):
    """One call's arguments. `structure` has all of them but the `tensors`; None if there is nothing else."""

    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]
    tensors: list[torch.Tensor]
    structure: Hashable
    spec: Hashable = None
    leaves: Sequence[Any] = ()
    floats: Sequence[int] = ()
    """The positions of the leaves that are varying floats."""
    objects: Sequence[Any] = ()
    """The plain objects among the arguments, whose attributes count as arguments too."""

    @staticmethod
    def of(args: tuple[Any, ...], kwargs: Mapping[str, Any], varying: Mapping[Hashable, Sequence[int]]) -> Call:
        """`varying` has, for each structure of arguments, the positions at which a float's value does not count."""
        if not kwargs and all(isinstance(arg, torch.Tensor) for arg in args):
            return Call(args, kwargs, list(args), None)
        tensors, template = Template.split((args, kwargs))
        objects: list[Any] = []
        if any(map(is_plain_object, template.leaves)):
            opened, objects = opening_arguments(args, kwargs)
            tensors, template = Template.split(opened)
        spec, leaves = template.spec, template.leaves
        if has_arrays(leaves):
            return Call(args, kwargs, tensors, None, spec, leaves)
        if floats := [k for k in varying.get(spec, ()) if type(leaves[k]) in FLOATS] if varying else []:
            template = Template(spec, [... if k in floats else leaf for k, leaf in enumerate(leaves)])
        structure = template.key(), *(x for x in leaves if isinstance(x, type))
        return Call(args, kwargs, tensors, structure, spec, leaves, floats, objects)


@dataclasses.dataclass(frozen=True, eq=False)
class State:
    """One set of facts about the Python state. Its `watch` has one object for each, so they compare at no cost."""

    watch: Watch
    facts: tuple[tuple[Path, Hashable], ...]


class Watch:
    """Follows the Python state that the code of one or more captures can name."""

    def __init__(self, program: object, reads: Reads) -> None:
        self._program, self.reads = program, reads
        self._states: weakref.WeakValueDictionary[Hashable, State] = weakref.WeakValueDictionary()

    def take(self, snapshot: Snapshot) -> tuple[Guards, State]:
        """Go on from a snapshot of the present state."""
        facts = tuple(snapshot.facts)
        self._current = Guards(snapshot), self._states.setdefault(facts, State(self, facts))
        return self._current

    def current(self) -> tuple[Guards, State]:
        """The present state, and guards that hold for it."""
        if (current := self._current)[0].hold():
            return current
        with compiler_lock:  # A capture on another thread changes the state for its time.
            return self._current if self._current[0].refresh() else self.take(Snapshot(self._program, self.reads))


@dataclasses.dataclass(frozen=True)
class Entry:
    """A compiled program, with what a call must fetch for it and do after it."""

    program: Program
    weights: Sequence[Path | int | torch.Tensor]
    stores: Sequence[Store]
    has_further_results: bool
    """Whether the program returns a pair: the call's result, and the values for stores and for shared memory."""
    written: Sequence[int]
    texts: Mapping[str, str]
    """The modes, arguments and tensors that it was compiled for, by name, to explain the next compile."""


class Key(NamedTuple):
    """All that a capture depends on."""

    state: State
    modes: tuple[Any, ...]
    structure: Hashable
    inputs: tuple[Any, ...]
    """The types of the call's tensors, or the pattern of their dynamic sizes."""
    named: tuple[Any, ...]
    """The types of the tensors in the state."""
    strides: tuple[Any, ...] | None = None
    sharing: tuple[Any, ...] | None = None


class Found(NamedTuple):
    """The entry for a call, and the state that it was found in."""

    entry: Entry
    guards: Guards
    named: Mapping[Path, torch.Tensor]
    key: Key

    def operands(self, call: Call) -> list[torch.Tensor]:
        """The tensors that the program takes: the call's own, and then its weights."""
        return call.tensors + [
            self.named[x] if isinstance(x, tuple) else float_tensor(call.leaves[x]) if isinstance(x, int) else x
            for x in self.entry.weights
        ]


def _types(tensors: Iterable[torch.Tensor], asks_autograd: Asks) -> tuple[Any, ...]:
    if asks_autograd is Asks.HISTORY:
        return tuple([(x.shape, x.dtype, x.requires_grad, x.is_leaf) for x in tensors])
    return tuple([(x.shape, x.dtype) for x in tensors])


def odd_strides(tensors: Iterable[torch.Tensor]) -> tuple[Any, ...]:
    """The position and the strides of each tensor that is not contiguous. `reshape` copies for some and not others."""
    strided = ((k, x) for k, x in enumerate(tensors) if x.layout is torch.strided)
    return tuple((position, x.stride()) for position, x in strided if not x.is_contiguous())


class Cache:
    """The latest `MAX_PROGRAMS` entries of one callable. It is changed under the compiler's lock, and read without."""

    def __init__(self, program: object) -> None:
        self._program = program
        self._entries: cachetools.Cache[Key, Entry] = cachetools.FIFOCache(MAX_PROGRAMS)
        self._sizes: cachetools.Cache[Key, Entry] = cachetools.FIFOCache(MAX_SIZES)
        """For the sizes that a dynamic program has served, its entry."""
        self._watches: dict[Hashable, Watch] = {}

    def key(self, current: tuple[Guards, State], call: Call, sharing: Sharing | None = None) -> Key:
        """The key of a program that does not depend on strides."""
        guards, state = current
        asks = state.watch.reads.asks_autograd
        types = (_types(tensors, asks) for tensors in (call.tensors, guards.tensors.values()))
        layout = sharing and (sharing.groups, sharing.changed)
        return Key(state, current_modes(asks), call.structure, *types, None, layout)  # type: ignore[call-arg]

    def find(
        self,
        call: Call,
        first: Watch | None = None,
        sharing: Sharing | None = None,
        vary: Callable[[Key], Key] | None = None,
    ) -> Found | None:
        """The entry for a call in the present state. `first` is the likeliest watch, and `vary` changes each key."""
        for watch in self._in_order(first):
            guards, _ = current = watch.current()
            key = self.key(current, call, sharing)
            key = vary(key) if vary else key
            if (entry := self._entries.get(key) or self._sizes.get(key)) is None:
                entry = self._entries.get(key := with_strides(key, call, guards)) or self._sizes.get(key)
            if entry is not None:
                return Found(entry, guards, guards.tensors, key)
        return None

    def _in_order(self, first: Watch | None) -> Iterator[Watch]:
        yield from [first] if first else []
        yield from (watch for watch in reversed(self._watches.values()) if watch is not first)

    def watch(self, snapshot: Snapshot) -> tuple[Guards, State]:
        """Start to follow a new capture's snapshot, by the watch of an earlier one if that has the same names."""
        key = snapshot.reads.key()
        watch = self._watches.get(key) or Watch(self._program, snapshot.reads)
        current = watch.take(snapshot)
        self._watches = {**self._watches, key: watch}
        return current

    def add(self, key: Key, entry: Entry) -> None:
        """Keep an entry, and stop following the state that no entry depends on any more."""
        self._entries[key] = entry
        self._drop_idle_watches()

    def add_sizes(self, key: Key, entry: Entry) -> None:
        """Keep the entry of a dynamic program under one set of sizes too."""
        self._sizes[key] = entry

    def discard(self, state: State) -> None:
        """Forget the entries for a state that will not come again."""
        for key in [key for key in self._entries if key.state is state]:
            del self._entries[key]
        self._drop_idle_watches()

    def _drop_idle_watches(self) -> None:
        programs = {entry.program for entry in self._entries.values()}
        for key in [key for key, entry in self._sizes.items() if entry.program not in programs]:
            del self._sizes[key]
        used = {key.state.watch for key in self._entries}
        self._watches = {names: watch for names, watch in self._watches.items() if watch in used}


def with_strides(key: Key, call: Call, guards: Guards) -> Key:
    """The key of a program that depends on the strides of its tensors."""
    return key._replace(strides=odd_strides((*call.tensors, *guards.tensors.values())))
