"""`adjoint` and `ctrl` in eager: the gates of a function are recorded, and then applied with the modifier."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch

from bridge import BridgeError

NO_GRADIENT = "in eager, adjoint and ctrl have no gradient together with torch.cond or torch.while_loop"
NO_GRADIENT_FIX = "use bridge.cond and bridge.for_loop, or compile the program"


Noise = Callable[[torch.Tensor], torch.Tensor]
_Entry = tuple[str | None, dict[str, Any], list[Noise]]
"""A gate's name and arguments, and the noise behind it. The first entry of a tape has noise alone."""


class _Tapes(threading.local):
    def __init__(self) -> None:
        self.open: list[tuple[torch.Tensor, list[_Entry]]] = []


_tapes = _Tapes()


def not_unitary(name: str) -> BridgeError:
    return BridgeError(f"{name} cannot be inside adjoint or ctrl", fix="give them a function of gates alone")


def refuse(name: str) -> None:
    if _tapes.open:
        _tapes.open.clear()
        raise not_unitary(name)


def is_open() -> bool:
    return bool(_tapes.open)


def record(name: str, arguments: dict[str, Any]) -> bool:
    """Note a gate, if a tape is open."""
    if _tapes.open:
        _tapes.open[-1][1].append((name, arguments, []))
    return is_open()


def add_noise(noise: Noise, q: torch.Tensor) -> torch.Tensor:
    """Apply `noise`, or note it behind the latest gate if a tape is open."""
    if not _tapes.open:
        return noise(q)
    _tapes.open[-1][1][-1][2].append(noise)
    return q


def begin(q: torch.Tensor) -> torch.Tensor:
    """Open a tape, and return a stand-in for the register."""
    _tapes.open.append((q, [(None, {}, [])]))
    return q.detach().clone()


def end(q: torch.Tensor, controls: Sequence[int], adjoint: bool) -> torch.Tensor:
    """Close the tape and apply it."""
    q, calls = _tapes.open.pop()
    for name, given, noises in reversed(calls) if adjoint else calls:
        if name:
            modifiers = {"controls": [*controls, *given["controls"]], "adjoint": given["adjoint"] != adjoint}
            arguments = given | modifiers | {"q": q}
            q = q if record(name, arguments) else getattr(torch.ops.quantum, name).default(**arguments)
        for noise in noises:
            q = add_noise(noise, q)
    return q.clone()


def modified(
    run: Callable[[torch.Tensor], Any], q: torch.Tensor, controls: Sequence[int], adjoint: bool
) -> torch.Tensor:
    depth = len(_tapes.open)
    try:
        stand_in = run(begin(q))
        if stand_in.requires_grad:
            raise BridgeError(NO_GRADIENT, fix=NO_GRADIENT_FIX)
        return end(stand_in, controls, adjoint)
    finally:
        del _tapes.open[depth:]
