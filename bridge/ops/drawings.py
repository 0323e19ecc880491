"""What `hlo-bridge draw` asks the installed dialects for."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

drawers: dict[str, Callable[[Any, str], Any]] = {}


def register_drawer(dialect: str, draw: Callable[[Any, str], Any]) -> None:
    """Serve `hlo-bridge draw`: `draw(exported, stage)` returns something to print, which has `save(path)`."""
    drawers[dialect] = draw
