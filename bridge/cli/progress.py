"""Showing the stage of a long compile on a terminal, and each stage's time on request."""

from __future__ import annotations

import contextlib
import sys
import threading
from collections.abc import Iterator
from typing import TextIO

from bridge.support.timing import Clock, timing

_DELAY_SECONDS, _REFRESH_SECONDS = 2.0, 0.1
_ERASE = "\r\x1b[K"


def _show_stage(clock: Clock, terminal: TextIO, done: threading.Event) -> None:
    shown: list[str] = []
    wait = _DELAY_SECONDS
    while not done.wait(wait):
        wait, current = _REFRESH_SECONDS, clock.running[-1:]
        if current != shown:
            # The cursor goes back to the margin, so that whatever is printed next replaces the line.
            print(_ERASE + "".join(f"{name}...\r" for name in current), end="", file=terminal, flush=True)
            shown = current
    print(_ERASE if shown else "", end="", file=terminal, flush=True)


@contextlib.contextmanager
def reporting(*, timings: bool) -> Iterator[None]:
    """Show the running stage on a terminal. With `timings`, print the time of each stage at the end."""
    done = threading.Event()
    with timing() as clock:
        watcher = threading.Thread(target=_show_stage, args=(clock, sys.stderr, done), daemon=True)
        if sys.stderr.isatty():
            watcher.start()
        try:
            yield
        finally:
            done.set()
            if watcher.is_alive():
                watcher.join()
    for name, seconds in clock.seconds.items() if timings else ():
        print(f"{seconds:8.3f} s  {name}", file=sys.stderr)
