"""Grouping a run of steps into blocks on a few wires each, in time linear in their number."""

from __future__ import annotations

import collections
from collections.abc import Hashable, Iterator, Sequence

from dialects.quantum.simulators.steps import Step

MAX_DEPTH = 64
"""The most steps in a block."""
_MAX_SKIPPED = 256
"""How far a block looks past the steps that it cannot take."""

Wires = frozenset[Hashable]


def wires_of(step: Step) -> Wires:
    """A wire that is known only at run time counts as one of its own, though it may turn out to be any other."""
    return frozenset(wire if isinstance(wire, int) else wire.value for wire in (step.target, *step.controls))


def _are_known(wires: Wires) -> bool:
    return all(isinstance(wire, int) for wire in wires)


def _with_single_wires_late(wires: Sequence[Wires]) -> Iterator[int]:
    """Steps on one wire wait for the next wider step there, or a layer of them would fill blocks of its own."""
    waiting: dict[Hashable, list[int]] = {}
    for position, own in enumerate(wires):
        if len(own) == 1 and _are_known(own):
            waiting.setdefault(next(iter(own)), []).append(position)
            continue
        for wire in [wire for wire in waiting if wire in own or not _are_known(own)]:
            yield from waiting.pop(wire)
        yield position
    for positions in waiting.values():
        yield from positions


def _next_block(pending: collections.deque[int], wires: Sequence[Wires], width: int) -> list[int]:
    block, skipped = [pending.popleft()], list[int]()
    used, closed = wires[block[0]], Wires()
    while pending and len(used) <= width and len(block) < MAX_DEPTH and len(skipped) < _MAX_SKIPPED:
        own = wires[pending[0]]
        fits = len(used | own) <= width and closed.isdisjoint(own)
        if (not _are_known(own) and (skipped or not fits)) or (len(used) == width and used <= closed):
            break
        if fits:
            block.append(pending.popleft())
            used |= own
        else:
            skipped.append(pending.popleft())
            closed |= own
    pending.extendleft(reversed(skipped))
    return block


def blocks_of(steps: Sequence[Step], width: int) -> list[list[int]]:
    """The positions of each block's steps. It has at most `width` wires, or else is one step with many controls.

    A step overtakes only steps on other wires.
    """
    wires = [wires_of(step) for step in steps]
    pending, blocks = collections.deque(_with_single_wires_late(wires)), []
    while pending:
        blocks.append(_next_block(pending, wires, width))
    return blocks
