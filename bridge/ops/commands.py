"""What the command line asks the installed dialects for."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

drawers: dict[str, Callable[[Any, str], Any]] = {}
readers: dict[str, Callable[[str, str, int | None], tuple[Any, list[Any]]]] = {}


def register_drawer(dialect: str, draw: Callable[[Any, str], Any]) -> None:
    """Serve `hlo-bridge draw`: `draw(exported, stage)` returns something to print, which has `save(path)`."""
    drawers[dialect] = draw


def register_reader(suffix: str, read: Callable[[str, str, int | None], tuple[Any, list[Any]]]) -> None:
    """Let the commands take files with this `suffix`, such as `".qasm"`.

    `read(text, file, shots)` returns a function and an example of each of its arguments. `shots` is `--shots`, or None.
    """
    readers[suffix] = read
