"""Modules that are slow to import, and that most programs never need."""

from __future__ import annotations

import importlib
from typing import Any


class LazyModule:
    """Stands for the module `name`, and imports it when an attribute is first read.

    `importlib.util.LazyLoader` would put it into `sys.modules`, where any look by another library imports it.
    """

    def __init__(self, name: str) -> None:
        self._name = name

    def __getattr__(self, attribute: str) -> Any:
        return getattr(importlib.import_module(self._name), attribute)
