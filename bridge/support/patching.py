"""Changing another library's attribute for a while."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any


@contextlib.contextmanager
def replacing_attribute(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Set an attribute of a module or a class in the enclosed code. One that it only inherited goes again."""
    own = dict(vars(owner))
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, own[name]) if name in own else delattr(owner, name)
