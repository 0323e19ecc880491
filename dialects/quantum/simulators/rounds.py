"""Ordering a pair's steps and the Pauli sums between them into few rounds.

A second derivative adds a sum to the cotangent at every angle, and each would end a run of gates. Those on separate
wires commute, so a layer's sums can be added together, and in one sweep once each wire is turned to the basis of Z.
"""

from __future__ import annotations

import collections
import dataclasses
import itertools
from collections.abc import Sequence
from typing import NamedTuple

from bridge import hlo
from dialects.quantum.ir.gates import GATES
from dialects.quantum.simulators.simulator import Pauli
from dialects.quantum.simulators.steps import Step

_TO_Z = {"X": GATES["h"].factors[0], "Y": GATES["sx"].factors[0]}


class PauliSum(NamedTuple):
    """Adds Σ weight P |state⟩ to the cotangent."""

    words: Sequence[str]
    wires: Sequence[int]
    weights: hlo.Tensor


@dataclasses.dataclass
class Round:
    """Steps to undo, in backward order, and then sums to add."""

    steps: list[Step] = dataclasses.field(default_factory=list)
    sums: list[PauliSum] = dataclasses.field(default_factory=list)
    turns: dict[int, str] = dataclasses.field(default_factory=dict)
    """The wires that the steps leave in the basis of Z, each with the letter that Z then stands for."""

    def terms(self) -> list[Pauli]:
        return [
            Pauli.of(
                "".join("Z" if wire in self.turns else letter for letter, wire in zip(word, wires, strict=True)), wires
            )
            for words, wires, _ in self.sums
            for word in words
        ]


def _turns(sums: Sequence[PauliSum]) -> dict[int, str]:
    """A wire that several sums share is left alone: it may tell apart two states of very different norms."""
    users = collections.Counter(wire for each in sums for wire in each.wires)
    letters = {wire: {word[k] for word in words} for words, wires, _ in sums for k, wire in enumerate(wires)}
    found = {wire: min(used) for wire, used in letters.items() if users[wire] == 1 and used in ({"X"}, {"Y"})}
    return found if len(sums) > 2 else {}


def in_rounds(items: Sequence[Step | PauliSum]) -> list[Round]:
    """Each item in the first round that its wires allow. The last round has no sums."""
    rounds, for_steps, for_sums, floor = [Round()], dict[int, int](), dict[int, int](), 0
    for item in items:
        wires = item.wires if isinstance(item, PauliSum) else (item.target, *item.controls)
        known = [wire for wire in wires if isinstance(wire, int)]
        if len(known) < len(wires):  # It may act on any wire.
            floor = len(rounds) - 1
        earliest = for_sums if isinstance(item, PauliSum) else for_steps
        level = max([floor, *(earliest.get(wire, 0) for wire in known)])
        if isinstance(item, PauliSum):
            rounds += [Round()] * (level + 1 == len(rounds))
            rounds[level].sums.append(item)
            for_steps |= {wire: max(level + 1, for_steps.get(wire, 0)) for wire in known}
        else:
            rounds[level].steps.append(item)
            for_steps |= dict.fromkeys(known, level)
            for_sums |= dict.fromkeys(known, level)
    for current, following in itertools.pairwise(rounds):
        current.turns = _turns(current.sums)
        # Undoing a step applies its inverse.
        current.steps += [Step(wire, (), _TO_Z[letter].adjoint) for wire, letter in current.turns.items()]
        following.steps[:0] = [Step(wire, (), _TO_Z[letter]) for wire, letter in current.turns.items()]
    return rounds
