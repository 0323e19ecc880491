"""What a dialect adds to the pipeline, and finding the dialects that are installed."""

from __future__ import annotations

import dataclasses
import importlib.metadata
from collections.abc import Callable, Collection, Sequence

from torch_mlir import ir

from bridge.errors import BridgeError, summary
from bridge.ir.passes import Pass
from bridge.ir.walk import dialects_in

ENTRY_POINTS = "hlo_bridge.dialects"


@dataclasses.dataclass(frozen=True)
class Dialect:
    name: str
    optimize: Sequence[Pass]
    lower: Sequence[Pass]
    lower_native: Sequence[Pass]
    check_runnable: Callable[[ir.Operation], None] | None


_dialects: dict[str, Dialect] = {}


def register_dialect(
    name: str,
    *,
    optimize: Sequence[Pass] = (),
    lower: Sequence[Pass] = (),
    lower_native: Sequence[Pass] | None = None,
    check_runnable: Callable[[ir.Operation], None] | None = None,
) -> None:
    """Give the passes to run on every program that has an op of this dialect.

    `optimize` yields the `optimized` stage. `lower` goes to StableHLO alone, and `lower_native` takes its place for the
    `cpu` target. `check_runnable(module)` raises if this machine cannot run a program that it may still export.
    """
    if name in _dialects:
        raise BridgeError(f"the dialect {name} is registered already", fix="register each dialect once")
    _dialects[name] = Dialect(name, optimize, lower, lower if lower_native is None else lower_native, check_runnable)


def dialects_of(module: ir.Operation) -> list[Dialect]:
    return [_dialects[name] for name in sorted(dialects_in(module)) if name in _dialects]


def import_installed(names: Collection[str] | None = None) -> None:
    """Import the installed dialects with these names, or all of them."""
    for entry in importlib.metadata.entry_points(group=ENTRY_POINTS):
        if names is None or entry.name in names:
            try:
                entry.load()
            except Exception as error:
                cause = f"the installed dialect {entry.name} fails to import: {summary(error)}"
                raise BridgeError(cause, fix=f"repair or uninstall {entry.value}") from error
