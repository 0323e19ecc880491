"""Which stage of the compiler is running, and how long each took."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import time
from collections.abc import Iterator


@dataclasses.dataclass
class Clock:
    """A stage's time leaves out that of the stages inside it."""

    seconds: dict[str, float] = dataclasses.field(default_factory=lambda: collections.defaultdict(float))
    running: list[str] = dataclasses.field(default_factory=list)
    _since: float = 0.0

    def tick(self) -> None:
        now = time.perf_counter()
        if self.running:
            self.seconds[self.running[-1]] += now - self._since
        self._since = now


_clocks: list[Clock] = []


@contextlib.contextmanager
def timing() -> Iterator[Clock]:
    _clocks.append(Clock())
    try:
        yield _clocks[-1]
    finally:
        _clocks.pop()


@contextlib.contextmanager
def stage(name: str) -> Iterator[None]:
    """Also a decorator."""
    clocks = list(_clocks)
    for clock in clocks:
        clock.tick()
        clock.running.append(name)
    try:
        yield
    finally:
        for clock in clocks:
            clock.tick()
            clock.running.pop()
