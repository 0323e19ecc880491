"""Which floats of a callable's arguments and state are inputs of its programs, rather than constants."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator
from typing import Any

from bridge.api.cache import Call, Found
from bridge.capture.convention import named_leaves, signature_of
from bridge.capture.guards.assumptions import VaryingFloat
from bridge.capture.guards.checks import Guards
from bridge.capture.guards.holders import FLOATS, SetHolder, float_tensor, name_of
from bridge.capture.modes.numbers import ValueNeededError


class VaryingFloats:
    """A float is a constant until its change causes a compile, and again once the program needs its value."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self.changed: set[str] = set()
        """The names of all that has caused a compile."""
        self._needed: set[str] = set()
        self.positions: dict[Hashable, list[int]] = {}
        """For each structure of arguments, the leaves that vary."""

    def _candidates(self, call: Call, guards: Guards | None) -> Iterator[VaryingFloat]:
        """The floats that have changed."""
        for position, (name, leaf) in enumerate(named_leaves(signature_of(self._function), *call[:2]).items()):
            if name in self.changed and type(leaf) in FLOATS:
                yield VaryingFloat(name, None, position, float_tensor(leaf))
        for holder in guards.holders.values() if guards else ():
            for position, (key, value) in enumerate(holder.contents.items() if type(holder) is not SetHolder else ()):
                parts = dict(enumerate(value)) if type(value) is tuple else {None: value}
                is_real = parts and all(type(part) in FLOATS for part in parts.values())
                if is_real and (name := name_of(holder.path_to(key, position))) in self.changed:
                    for item, part in parts.items():
                        yield VaryingFloat(
                            name if item is None else f"{name}.{item}", holder, key, float_tensor(part), item
                        )

    def capture(self, call: Call, guards: Guards | None, attempt: Callable[[Call, list[VaryingFloat]], Found]) -> Found:
        """Make an `attempt` with as many of the floats that have changed as the program can take as inputs."""
        floats = candidates = (
            [x for x in self._candidates(call, guards) if x.name not in self._needed] if self.changed else []
        )
        while True:
            positions = {call.spec: [x.key for x in floats if x.holder is None]}
            try:
                found = attempt(Call.of(call.args, call.kwargs, positions), floats)
                break
            except Exception as error:  # If the fault is the program's own, it comes again without the floats.
                if not floats:
                    raise
                needed = error.floats if isinstance(error, ValueNeededError) else None
                floats = [x for x in floats if needed and x.name not in needed]
        self._needed |= {name for name, *_ in candidates} - {x.name for x in floats}
        self.positions = {spec: marked for spec, marked in (self.positions | positions).items() if marked}
        return found
