"""The common kinds of state that no guard can follow: random generators, clocks and iterators."""

from __future__ import annotations

import contextlib
import datetime
import functools
import gc
import io
import operator
import os
import pickle
import random
import time
from collections.abc import Callable, Iterator
from types import CodeType, GeneratorType
from typing import Any

import numpy as np

from bridge.adapters.torch import FakeTensor, pytree
from bridge.capture.guards.holders import Path, name_of
from bridge.capture.guards.snapshot import Snapshot, is_opaque

_CLOCKS = (time.time, time.monotonic, time.perf_counter, time.time_ns, time.monotonic_ns, time.perf_counter_ns)
UNREPEATABLE_CALLS: dict[Any, tuple[str, bool]] = {
    **dict.fromkeys((*_CLOCKS, datetime.datetime.now), ("the time", False)),
    os.urandom: ("a random draw outside torch", True),
}
"""Built-in functions that answer differently each time: what each gives, and whether a library's call of it counts."""

_GENERATORS: dict[type, Callable[[Any], Any]] = {
    random.Random: random.Random.getstate,
    np.random.RandomState: lambda generator: generator.get_state(legacy=False),
    np.random.Generator: lambda generator: generator.bit_generator.state,
}
_GLOBAL_GENERATORS = (random.random.__self__, np.random.rand.__self__)  # type: ignore[attr-defined]
_MEMOIZED = type(functools.cache(len))


def _state_of(generator: Any) -> bytes | None:
    read = next((read for kind, read in _GENERATORS.items() if issubclass(type(generator), kind)), None)
    return pickle.dumps(read(generator)) if read else None


class UnseenState:
    """Finds out which generators of random numbers a capture drew from, and which iterators it can advance."""

    def __init__(self) -> None:
        self._generators: dict[int, tuple[Any, bytes]] = {}
        self._iterators: list[tuple[Any, int]] = []
        self._memoized: list[Any] = []
        for generator in _GLOBAL_GENERATORS:
            self.note(generator)

    def note(self, value: Any) -> None:
        """Take note of an object that the program can name, before it can use it."""
        kind: Any = type(value)
        if state := _state_of(value):
            self._generators.setdefault(id(value), (value, state))
        elif kind is _MEMOIZED:
            self._memoized.append(value)
        elif hasattr(kind, "__next__") and is_opaque(kind) and not issubclass(kind, io.IOBase):
            self._iterators.append((value, operator.length_hint(value, -1)))

    def warnings(self, snapshot: Snapshot, has_started: Callable[[CodeType], bool]) -> Iterator[tuple[str, Path]]:
        """What to tell the user after the capture, each with the path whose line it is about."""
        for generator, state in self._generators.values():
            if _state_of(generator) != state:
                yield (
                    "a random draw outside torch is fixed at capture: every call, trip and shot uses one value. "
                    "Draw with torch, or pass the number in as a tensor",
                    snapshot.paths.get(id(generator), ("random",)),
                )
        for iterator, left in self._iterators:
            may_have_moved = left < 0 or operator.length_hint(iterator, -1) != left
            if has_started(iterator.gi_code) if type(iterator) is GeneratorType else may_have_moved:
                path = snapshot.paths[id(iterator)]
                yield f"what the iterator {name_of(path)} yields is fixed at capture; pass it in as an argument", path

    def forget_fakes(self) -> None:
        """Empty each `functools.lru_cache` that now holds a fake tensor."""
        for function in self._memoized:
            with contextlib.suppress(RecursionError):
                if any(isinstance(leaf, FakeTensor) for leaf in pytree.tree_leaves(gc.get_referents(function))):
                    function.cache_clear()
