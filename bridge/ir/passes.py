"""Named passes, run by MLIR's pass manager and verified one by one."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Callable, Iterable

from torch_mlir import ir
from torch_mlir.passmanager import PassManager

from bridge.errors import BridgeError, raising_line, summary
from bridge.ir.context import diagnostic_error
from bridge.support.timing import stage

Rewrite = Callable[[ir.Operation], None]
Observer = Callable[[str, ir.Operation], None]


@dataclasses.dataclass(frozen=True)
class Pass:
    """A rewrite of a whole module, in place."""

    name: str
    rewrite: Rewrite
    keeps_values: bool = False
    """Whether the program computes the same afterwards. If not, a gradient, which is built before, warns."""


_registry: dict[str, Pass] = {}


def register_pass(name: str, *, replace: bool = False, keeps_values: bool = False) -> Callable[[Rewrite], Pass]:
    """Decorator: make `rewrite(module)` a pass that `passes=` and `hlo-bridge opt` know by `name`.

    Gradients are built before any pass runs, so one that changes a forward program gives a `GradientWarning`, unless
    it `keeps_values`. Raises `BridgeError` if the name is not valid, or is taken and `replace` is not set.
    """
    if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z][\w-]*", name):
        raise BridgeError(f"{name!r} is not a pass name", fix='write @bridge.register_pass("my-pass")')

    def register(rewrite: Rewrite) -> Pass:
        if name in _registry and not replace:
            raise BridgeError(f"a pass named {name} exists already", fix="choose another name, or pass replace=True")
        _registry[name] = Pass(name, rewrite, keeps_values)
        return _registry[name]

    return register


def run_passes(module: ir.Operation, passes: Iterable[Pass | str], observe: Observer | None = None) -> None:
    """Run each pass on `module`. A string names a registered pass, or else one of MLIR's own."""
    for entry in passes:
        step = _registry.get(entry, entry) if isinstance(entry, str) else entry
        name = step if isinstance(step, str) else step.name
        manager = PassManager("builtin.module")
        manager.enable_verifier(True)
        failures: list[BaseException] = []
        if isinstance(step, str):
            _add_builtin(manager, step)
        else:
            manager.add(_guarded(step, failures), name=name, argument=name)
        try:
            with stage(name):
                manager.run(module)
        except ir.MLIRError as error:
            if not failures:
                raise diagnostic_error(error, f"pass {name} left invalid IR", "correct the pass") from None
        if failures:
            _raise_failure(name, failures[0])
        if observe:
            observe(name, module)


def may_change_values(entry: Pass | str) -> bool:
    """Whether it is a pass in Python that has not promised otherwise. MLIR's own never do."""
    step = _registry.get(entry, entry) if isinstance(entry, str) else entry
    return isinstance(step, Pass) and not step.keeps_values


def _add_builtin(manager: PassManager, pipeline: str) -> None:
    for text in (pipeline, f"func.func({pipeline})"):
        try:
            manager.add(text)
        except ValueError:
            continue
        return
    known = ", ".join(sorted(_registry))
    raise BridgeError(f"there is no pass {pipeline!r}", fix=f"use one of MLIR's, such as cse, or one of: {known}")


def _guarded(step: Pass, failures: list[BaseException]) -> Callable[..., None]:
    # An exception must not unwind through the pass manager's C++ frames.
    def run(module: ir.Operation, handle: object) -> None:
        try:
            step.rewrite(module.operation)
        except BaseException as error:
            failures.append(error)
            handle.signal_pass_failure()  # type: ignore[attr-defined]

    return run


def _raise_failure(name: str, error: BaseException) -> None:
    if isinstance(error, BridgeError) or not isinstance(error, Exception):
        raise error
    raise BridgeError(f"pass {name} raised {summary(error)}", where=raising_line(error)) from error
