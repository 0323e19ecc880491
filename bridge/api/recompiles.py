"""Why each compile happened, by the name of what changed since the call before."""

from __future__ import annotations

import collections
import itertools
import reprlib
import types
from collections.abc import Hashable, Iterator, Mapping
from typing import Any, NamedTuple

import torch

from bridge.api.cache import Call, Key
from bridge.capture.convention import named_leaves, signature_of
from bridge.capture.guards.assumptions import changed_paths
from bridge.capture.guards.checks import MODES, Guards
from bridge.capture.guards.holders import name_of
from bridge.capture.guards.snapshot import Identity
from bridge.errors import RecompileWarning, warn
from bridge.ir.dtypes import describe

MAX_QUIET_COMPILES = 8
"""So many compiles for one name give a warning."""
_MAX_NAMED = 4
_MAX_LINES = 1000


class Change(NamedTuple):
    name: str
    how: str


def _change(name: str, old: str | None, new: str | None) -> Change:
    how = "appeared" if old is None else "is gone" if new is None else f"changed from {old} to {new}"
    return Change(name, "changed" if old == new else how)


def _fact_text(fact: Any) -> str | None:
    """A fact of a snapshot, in a few words."""
    if type(fact) is tuple and isinstance(fact[0], type):
        return fact[1] if len(fact[1]) <= 40 else f"{fact[1][:37]}..."
    if type(fact) is tuple:
        return "a function" if isinstance(fact[0], types.CodeType) else f"the same as {name_of(fact[1])}"
    kind = type(fact.value) if isinstance(fact, Identity) else fact if isinstance(fact, type) else type(fact)
    return None if fact is None else f"a {kind.__name__}"


def _state_changes(old: Key, new: Key) -> Iterator[Change]:
    for path, (before, after) in changed_paths(old.state.facts, new.state.facts).items():
        if None in (before, after) and isinstance(path[-1], int | tuple):
            yield Change(name_of(path[:-1]), "gained an item" if before is None else "lost an item")
        else:
            yield _change(name_of(path) or "the function", _fact_text(before), _fact_text(after))


def _type_text(facts: tuple[Any, ...]) -> str:
    shape, dtype, *autograd = facts
    return describe(shape, dtype) + (" that requires a gradient" if autograd[:1] == [True] else "")


def describe_call(program: Any, call: Call, key: Key, guards: Guards) -> dict[str, str]:
    """The modes, the arguments and the state's tensors in a call's key, in a few words under each one's name."""
    texts, tensors = dict(zip(MODES, map(str, key.modes), strict=False)), iter(key.inputs)
    for position, (name, leaf) in enumerate(named_leaves(signature_of(program), call.args, call.kwargs).items()):
        is_tensor, is_varying = isinstance(leaf, torch.Tensor), position in call.floats
        texts[name] = _type_text(next(tensors)) if is_tensor else "a float" if is_varying else reprlib.repr(leaf)
    return texts | {name_of(path): _type_text(facts) for path, facts in zip(guards.tensors, key.named, strict=True)}


def changes(old: Key, old_texts: Mapping[str, str], new: Key, new_texts: Mapping[str, str]) -> list[Change]:
    """What differs between two keys of one watch. The texts describe their modes, arguments and tensors, by name."""
    found = list(_state_changes(old, new))
    for name in {**old_texts, **new_texts}:
        is_told = any(f"{name}.".startswith(f"{change.name}.") for change in found)
        if old_texts.get(name) != new_texts.get(name) and not is_told:
            found.append(_change(name, old_texts.get(name), new_texts.get(name)))
    if not found and old.structure != new.structure:
        found.append(Change("the arguments", "are passed in another way"))
    return list(dict.fromkeys(found))


class CompileLog:
    """One line for each of the latest compiles of a callable."""

    def __init__(self) -> None:
        self._lines: collections.deque[str] = collections.deque(maxlen=_MAX_LINES)
        self._numbers = itertools.count(1)
        self._counts: collections.Counter[Hashable] = collections.Counter()
        self.is_quiet = False

    def add(self, found: list[Change], otherwise: str, *, is_expected: bool = False) -> None:
        """Note a compile for these changes, or for the reason `otherwise`. Warn once if a name keeps causing them."""
        parts = [" ".join(change) for change in found[:_MAX_NAMED]]
        parts += [f"and {len(found) - _MAX_NAMED} more"] if len(found) > _MAX_NAMED else []
        self._lines.append(f"compile {next(self._numbers)}: {'; '.join(parts) or otherwise}")
        self._counts.update({change.name: 1 for change in found if not is_expected})
        for name, count in self._counts.most_common(1):
            if count >= MAX_QUIET_COMPILES and not self.is_quiet:
                self.is_quiet = True
                fix = "make a number a tensor, or list a size in dynamic_shapes. bridge.explain shows each compile"
                warn(f"compiled again {count} times because {name} changed: {fix}", RecompileWarning)

    def __str__(self) -> str:
        return "\n".join(self._lines) or "not compiled yet"
