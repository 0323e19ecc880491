"""Sorting Pauli words into sets that one basis measures."""

from __future__ import annotations

import functools
from typing import NamedTuple

from dialects.quantum.ir.records import Call, on


class Group(NamedTuple):
    basis: str
    """For each wire, the one letter but I that its words have there."""
    members: list[int]
    """The positions of its words."""


def letter_mask(word: str, letters: str) -> int:
    """An integer with bit w set where wire w has one of `letters`."""
    return int(word[::-1].translate(_digits(letters)), 2)


@functools.cache
def _digits(letters: str) -> dict[int, str]:
    return {ord(letter): str(int(letter in letters)) for letter in "IXYZ"}


@functools.lru_cache(16)
def commuting_groups(words: tuple[str, ...]) -> list[Group]:
    """Each word goes into the first set that agrees with it on every wire, the longest words first."""
    masks: list[tuple[int, int]] = []
    members: list[list[int]] = []
    for position in sorted(range(len(words)), key=lambda k: words[k].count("I")):
        x, z = letter_mask(words[position], "XY"), letter_mask(words[position], "YZ")
        fitting = (k for k, (a, b) in enumerate(masks) if not (a ^ x | b ^ z) & (a | b) & (x | z))
        if (k := next(fitting, len(masks))) == len(masks):
            masks.append((0, 0))
            members.append([])
        masks[k] = masks[k][0] | x, masks[k][1] | z
        members[k].append(position)
    bases = ("".join(map(max, zip(*(words[k] for k in positions), strict=True))) for positions in members)
    return sorted(map(Group, bases, map(sorted, members)), key=lambda group: group.members)


def turns_to_z(letter: str, wire: int) -> list[Call]:
    """The gates after which a measurement of Z is one of `letter`."""
    return {"X": [on("h", wire)], "Y": [on("s", wire).inverse(), on("h", wire)]}.get(letter, [])
