"""Making an `Exported` from a Python program, or from the text of its IR."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from bridge.api import weights as weight_files
from bridge.api.arrays import with_tensors
from bridge.api.exported import Exported
from bridge.api.options import Options
from bridge.backends.placement import capturing_on_host
from bridge.capture.adopt import adopt_exported
from bridge.capture.captured import Captured
from bridge.capture.convention import Convention, Template
from bridge.capture.dynamic_shapes.specs import dynamic_shapes_of, takes_dynamic_numbers
from bridge.capture.exporting import capture
from bridge.errors import BridgeError, warn
from bridge.graph.passes.outline import unmatched
from bridge.graph.patterns.rewriting import Pattern
from bridge.ir.context import mlir_context
from bridge.ir.passes import Pass
from bridge.lowering import signature
from bridge.lowering.quantized_types import expand_quantized_types
from bridge.ops.dialects import DEFAULT_GRADIENT
from bridge.ops.methods import AUTO
from bridge.ops.parsing import parse_module
from bridge.padding.graphs import with_fixed_sizes
from bridge.runtime.executable import parameters_of
from bridge.saving.verification import verify_program


def export_checked(captured: Captured, options: Options, target: str | None = None) -> Exported:
    """Build an `Exported`, with the patterns applied, `keep_whole` checked, and data-dependent sizes padded."""
    captured = captured.rewritten(options.patterns)
    if missing := options.keep_whole and unmatched(captured.expanded().graph, options.keep_whole):
        names = ", ".join(getattr(entry, "__name__", str(entry).partition("(")[0]) for entry in missing)
        message = f"keep_whole: the program does not call {names}; the fx stage shows what it calls"
        warn(message)
    return Exported.of(with_fixed_sizes(captured), options, target)


def export(
    f: Callable[..., Any] | torch.export.ExportedProgram,
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    passes: Sequence[Pass | Pattern | str] = (),
    optimize: bool = True,
    allow_custom_calls: bool = False,
    dump_dir: str | os.PathLike[str] | None = None,
    dynamic_shapes: Any = None,
    keep_whole: Sequence[Any] = (),
    gradient: str = DEFAULT_GRADIENT,
    composite_operands: str = "first-use",
    method: str = AUTO,
    **unknown: Any,
) -> Exported:
    """Capture a function, a module or an `ExportedProgram` as IR, without running it.

    `args` and `kwargs` are an example call. Its tensors give the shapes and dtypes of the inputs, and its other values
    become constants. An `ExportedProgram` needs none. The other arguments are the options of `compile`.

    Raises `BridgeError` for an unknown option, and for a program that cannot be captured or has an op with no rule.
    """
    options: dict[str, Any] = dict(
        passes=passes, optimize=optimize, allow_custom_calls=allow_custom_calls, dump_dir=dump_dir, **unknown
    )
    options |= {"dynamic_shapes": dynamic_shapes, "keep_whole": keep_whole, "gradient": gradient}
    options |= {"composite_operands": composite_operands, "method": method}
    chosen = Options.of(options)
    if not isinstance(args, tuple | list):
        raise BridgeError("the example arguments must be a tuple", fix="write (x,) for a single one")
    with mlir_context(), chosen.dumping_graphs():
        if isinstance(f, torch.export.ExportedProgram):
            chosen.refuse_capture_passes()
            if chosen.dynamic_shapes is not None:
                raise BridgeError("an ExportedProgram has its sizes already", fix="give dynamic_shapes to torch.export")
            if not takes_dynamic_numbers(f):
                if chosen.keep_whole and composite_operands == "signature":
                    cause = "an ExportedProgram does not say what its modules were called with"
                    raise BridgeError(cause, fix="export the module itself")
                return export_checked(adopt_exported(f), chosen)
            args, kwargs = (args, kwargs or {}) if args or kwargs else f.example_inputs or ((), {})
            options["dynamic_shapes"] = dynamic_shapes_of(f, args, kwargs)
            return export(f.module(), args, kwargs, **options)
        require_callable(f)
        with capturing_on_host((args, kwargs)), chosen.capturing(f):
            captured = capture(f, *with_tensors(args, kwargs or {}), dynamic_shapes=chosen.dynamic_shapes)
        return export_checked(captured, chosen)


def require_callable(f: object) -> None:
    """Raise unless `f` is a function or a module's instance."""
    if not callable(f) or isinstance(f, type):
        raise BridgeError(f"{f!r} is not a program", fix="pass a function, an nn.Module instance or an ExportedProgram")


def parse(text: str, *, file: str = "<text>", **options: Any) -> Exported:
    """Read a program from the text of its `hybrid`, `optimized` or `stablehlo` stage.

    `file` names the text in messages. Weights come from the file that the text names, in the folder of `file`; if it
    names none, they are arguments. `options` are those of `export`.

    Raises `BridgeError` for IR that is invalid or cannot be run safely, such as a custom call or a recursive function,
    and for a weights file that is missing, damaged or from another export.
    """
    with mlir_context():
        module = parse_module(text, file)
        expand_quantized_types(module)
        verify_program(module)
        count = signature.count_returned(module)
        hole = torch.empty(0)
        results = Template.split(hole if count == 1 else (hole,) * count)[1]
        weights = weight_files.read_weights(module, Path(file).parent)
        names = [p.name for p in parameters_of(module) if not (weights and p.is_weight)]
        exported = Exported(
            module, Convention.positional(names, results, signature.counts(module)), Options.of(options)
        )
        exported.weights = weights
        return exported
