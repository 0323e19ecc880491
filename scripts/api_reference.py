"""Writes docs/api.md from the docstrings of the public names: `make docs`."""

from __future__ import annotations

import inspect
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

import bridge
from bridge import ext
from dialects import quantum

PAGE = Path(__file__).parent.parent / "docs" / "api.md"
_HEAD = "# API reference\n\n`make docs` generates this page from the docstrings.\n"


def _is_ours(value: Any) -> bool:
    return callable(value) and str(getattr(value, "__module__", "")).startswith(("bridge", "dialects"))


def public_names(module: ModuleType) -> list[str]:
    """The functions and classes that a module offers, and does not merely import."""
    if hasattr(module, "__all__"):
        return [name for name in module.__all__ if _is_ours(getattr(module, name))]
    named = ((name, value) for name, value in vars(module).items() if not name.startswith("_") and _is_ours(value))
    return sorted(name for name, value in named if value.__module__.startswith(module.__name__.partition(".")[0]))


def _signature(function: Any) -> str:
    """The parameters and their defaults, without annotations."""
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:  # An exception's class has none.
        return ""
    bare = [p.replace(annotation=p.empty) for p in parameters if p.name not in ("self", "unknown")]
    return re.sub(r"=<[^<>]*>", "=...", str(inspect.Signature(bare)))


def _members(kind: type) -> Iterator[tuple[str, Any]]:
    for name, member in vars(kind).items():
        if not name.startswith("_") and isinstance(member, property):
            yield name, member
        elif not name.startswith("_") and inspect.isroutine(member):
            yield name + _signature(getattr(kind, name)), getattr(kind, name)


def _contract(name: str, value: Any) -> str:
    text = inspect.getdoc(value) if not inspect.isclass(value) else inspect.cleandoc(value.__doc__ or "")
    if not text or text.startswith(f"{name}("):  # A dataclass makes one up.
        raise ValueError(f"{name} has no docstring")
    return text


def _entry(name: str, value: Any) -> str:
    if value.__name__ != name and value.__name__ in ext.__all__:
        return f"### `{name}`\n\nAnother name for `{value.__name__}`.\n"
    members = _members(value) if inspect.isclass(value) else ()
    listed = "".join(f"- `.{title}`: {' '.join(_contract(title, member).split())}\n" for title, member in members)
    return f"### `{name}{_signature(value)}`\n\n{_contract(name, value)}\n" + (listed and f"\n{listed}")


def _section(title: str, module: ModuleType, names: Iterable[str]) -> Iterator[str]:
    yield f"## {title}\n"
    yield from (_entry(name, getattr(module, name)) for name in names)


def reference() -> str:
    """The page's text. Raises `ValueError` if a public name has no docstring."""
    parts, in_ext = [_HEAD, *_section("bridge", bridge, public_names(bridge))], public_names(ext)
    for module in (quantum, quantum.nn, quantum.devices):
        parts += _section(module.__name__, module, public_names(module))
    parts += _section("bridge.ext: the essentials", ext, [name for name in in_ext if name in ext.ESSENTIALS])
    parts += _section("bridge.ext: advanced", ext, [name for name in in_ext if name not in ext.ESSENTIALS])
    for module in (bridge.hlo, bridge.kernels, bridge.backends, bridge.dynamo):
        parts += _section(module.__name__, module, public_names(module))
    return "\n".join(parts)


if __name__ == "__main__":
    PAGE.write_text(reference())
