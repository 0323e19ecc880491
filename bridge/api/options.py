"""The options that `export` and `compile` share."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from torch import fx

from bridge.capture.context import CapturePass, context
from bridge.capture.module_operands import noting_operands
from bridge.errors import BridgeError
from bridge.graph.nodes import print_graph
from bridge.graph.passes.manager import observing_graphs
from bridge.graph.passes.outline import keeps_module, require_keepable
from bridge.graph.patterns.rewriting import Pattern
from bridge.ir.passes import Observer, Pass
from bridge.ir.text import print_module
from bridge.lowering.pipeline import Pipeline
from bridge.ops.dialects import DEFAULT_GRADIENT, gradient_rewrites, require_method
from bridge.ops.methods import AUTO, MethodChoice, requesting
from bridge.support.files import write_atomically


@dataclasses.dataclass(frozen=True)
class Options:
    """The keyword arguments of `export` and `compile`. Pickles name this class, so a new field needs a default."""

    passes: Sequence[Pass | Pattern | CapturePass | str] = ()
    """Patterns for the captured graph, and passes to run on the hybrid IR before the dialects' own."""
    optimize: bool = True
    """Whether to run the dialects' optimizations."""
    allow_custom_calls: bool = False
    """Whether the `stablehlo` stage and the `xla` target may call back to PyTorch."""
    dump_dir: str | os.PathLike[str] | None = None
    """A folder for the FX graph and the IR after each pass."""
    dynamic_shapes: Any = None
    """The sizes that may change from call to call, as for `torch.export.export`."""
    keep_whole: Sequence[Any] = ()
    """The ATen ops and the modules that stay in the IR as `stablehlo.composite`."""
    gradient: str = DEFAULT_GRADIENT
    """How to differentiate: by reversing the program, or by a method that a dialect offers."""
    composite_operands: str = "first-use"
    """The order of the operands of a module that is kept whole: that of their `first-use`, or its `signature`."""
    method: str = AUTO
    """How a dialect that has several ways runs its values, such as `dense` for a quantum register."""

    @staticmethod
    def of(given: dict[str, object]) -> Options:
        """Options from keyword arguments. Raises `BridgeError` for an unknown name or an invalid value."""
        known = [field.name for field in dataclasses.fields(Options)]
        if unknown := given.keys() - known:
            raise BridgeError(f"there is no option {', '.join(sorted(unknown))}", fix=f"use {', '.join(known)}")
        options = Options(**given)  # type: ignore[arg-type]
        is_list = isinstance(options.passes, list | tuple)
        if not is_list or not all(isinstance(step, Pass | Pattern | CapturePass | str) for step in options.passes):
            raise BridgeError(
                "passes must be a list of passes or their names",
                fix="make one with @bridge.register_pass or bridge.pattern",
            )
        require_keepable(options.keep_whole)
        if options.composite_operands not in ("first-use", "signature"):
            cause = f"composite_operands cannot be {options.composite_operands!r}"
            raise BridgeError(cause, fix='use "first-use" or "signature"')
        gradient_rewrites(options.gradient)
        require_method(options.method)
        return options

    @property
    def patterns(self) -> list[Pattern]:
        """Those of `passes` that work on the captured graph."""
        return [step for step in self.passes if isinstance(step, Pattern)]

    @property
    def capture_passes(self) -> list[CapturePass]:
        """Those of `passes` that work while the program is captured."""
        return [step for step in self.passes if isinstance(step, CapturePass)]

    @contextlib.contextmanager
    def capturing(self, program: object) -> Iterator[None]:
        """A context in which a capture notes and adds what these options need."""
        if isinstance(program, fx.GraphModule):
            self.refuse_capture_passes()
        with context.using(passes=self.capture_passes), contextlib.ExitStack() as stack:
            if self.keep_whole and self.composite_operands == "signature":
                stack.enter_context(noting_operands(functools.partial(keeps_module, self.keep_whole)))
            for step in self.capture_passes:
                stack.enter_context(step.capturing())
            yield

    def refuse_capture_passes(self) -> None:
        """Raise `BridgeError` if there is one, for a program that has been captured already."""
        for step in self.capture_passes:
            raise BridgeError(f"{step.name} needs the program's Python", fix="apply it when the function is exported")

    def pipeline(self) -> Pipeline:
        """The MLIR passes that these options ask for."""
        observe = dumping_into(Path(self.dump_dir)) if self.dump_dir is not None else None
        passes = tuple(step for step in self.passes if isinstance(step, Pass | str))
        return Pipeline(passes, self.optimize, self.allow_custom_calls, observe, self.dumping_graphs, self.method)

    def choosing(self) -> contextlib.AbstractContextManager[list[MethodChoice]]:
        """A context in which dialects choose their methods as these options say. It gives their choices."""
        has_passes = any(isinstance(step, Pass | str) for step in self.passes)
        return requesting(method=self.method, may_fuse=self.gradient == DEFAULT_GRADIENT and not has_passes)

    def dumping_graphs(self) -> contextlib.AbstractContextManager[None]:
        """A context in which the graph after each FX pass goes to `dump_dir`."""
        return observing_graphs(None if self.dump_dir is None else functools.partial(_dump_graph, Path(self.dump_dir)))


def _next_number(folder: Path, pattern: str = r"(\d+)-.*\.mlir") -> int:
    """One more than the largest number that `pattern` finds among the names in `folder`, which is made if need be."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        return max((int(match[1]) for name in os.listdir(folder) if (match := re.match(pattern, name))), default=-1) + 1
    except OSError as error:
        raise BridgeError(f"cannot use the folder {folder}: {error.strerror}", fix="name a writable folder") from None


def _stem(name: str) -> str:
    return re.sub(r"[^\w-]+", "_", name)[:80]


def _dump_graph(folder: Path, name: str, graph: fx.Graph) -> None:
    """Graphs take no number from the modules: those that lead to `007-hybrid.mlir` are `007.00-capture.fx` and on."""
    prefix = f"{_next_number(folder):03}"
    number = _next_number(folder, rf"{prefix}\.(\d+)-.*\.fx")
    write_atomically(folder / f"{prefix}.{number:02}-{_stem(name)}.fx", print_graph(graph))


def dumping_into(folder: Path) -> Observer:
    """An observer that writes each module to a numbered file, counting on from those already in `folder`."""
    numbers = itertools.count(_next_number(folder))
    return lambda name, op: write_atomically(folder / f"{next(numbers):03}-{_stem(name)}.mlir", print_module(op))
