"""What the compiler asks of a target, and the two tables that say what `target=` may be."""

from __future__ import annotations

import abc
import functools
from collections.abc import Callable, Container, Sequence

from bridge.capture.captured import Captured
from bridge.errors import BridgeError
from bridge.lowering.stages import Stages
from bridge.lowering.table import rules
from bridge.ops.dialects import import_installed
from bridge.runtime.executable import Executable

Shapes = Sequence[Sequence[int]]


class Target(abc.ABC):
    """Turns a program into an `Executable`. An instance is a value for `target=`.

    What users make or subclass (`ext.Target`, `Mesh`, `Backend`) is wrapped in one of these and does not inherit from
    it, so a method that is added here cannot clash with theirs.
    """

    stages: Sequence[str] = ("hybrid", "optimized", "stablehlo")
    """The stages that a program goes through on its way here."""
    primitives: Container[object] = rules
    """The ops at which decomposition stops."""
    takes_packed_runs = False
    """Whether it compiles `Stages.packed`, in which a long run of a dialect's ops is one op."""
    compiles_on_demand = False
    """Whether a program that has only been called for gradients may go without its plain executable."""

    def prepare(self, captured: Captured) -> Captured:
        """The graph to compile, if this target rewrites it first; else `captured` itself."""
        return captured

    @abc.abstractmethod
    def compile(self, program: Stages) -> Executable:
        """Compile a prepared program with fixed sizes. Raise `BridgeError` if it cannot run here."""

    def compile_for(self, program: Stages, shapes: Shapes) -> Executable:
        """Compile IR with dynamic sizes, which has no graph to specialize, for arguments of these shapes."""
        raise BridgeError(f"the target {self} takes no dynamic IR", fix="export the program with fixed sizes")


named_targets: dict[str, Callable[[], object]] = {}
"""For each name that `target=` takes, a function that gives the target, or any value that resolves to it."""


def register_target(name: str, make: Callable[[], object]) -> None:
    """Let `target=name` and `--target name` stand for `make()`, such as a dialect's `Target`."""
    named_targets[name] = make


@functools.singledispatch
def resolve_target(target: object) -> Target:
    """The `Target` for a value of `target=`. Raises `BridgeError` if there is none, or it cannot run on this machine.

    `resolve_target.register(kind, wrapper)` adds a kind of value.
    """
    if isinstance(target, Target):
        return target
    if isinstance(target, str) and target not in named_targets:
        import_installed()
    if isinstance(target, str) and target in named_targets:
        return resolve_target(named_targets[target]())
    raise BridgeError(f"there is no target {target!r}", fix=f"use one of {', '.join(named_targets)}")
