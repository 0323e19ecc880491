"""What each command does."""

from __future__ import annotations

import argparse
import functools
import os
import re
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import torch

from bridge.adapters.torch import pytree
from bridge.api import sources
from bridge.api.bundles import Bundle
from bridge.api.exported import Exported
from bridge.api.options import dumping_into
from bridge.api.saved import read_saved
from bridge.api.weights import weights_files
from bridge.cli.inputs import dynamic_dims, is_type, named_sizes, read_input
from bridge.cli.ops import describe_op, primitive_set
from bridge.cli.programs import find_program, import_code, read_archive, read_text
from bridge.errors import BridgeError
from bridge.ir.context import mlir_context
from bridge.ir.dtypes import NOT_IN_NUMPY, describe, to_numpy
from bridge.ir.passes import Pass, run_passes
from bridge.ops.commands import drawers, readers
from bridge.ops.dialects import import_installed
from bridge.ops.parsing import parse_module
from bridge.ops.spelling import print_exact
from bridge.saving.archive import is_saved_program
from bridge.support.files import write_atomically
from bridge.targets import resolve_target

_SAVED = ".hlob"
_COMMA_OUTSIDE_OPTIONS = re.compile(r",(?![^{(]*[})])")


def _names(listed: str) -> list[str]:
    return [name.strip() for name in listed.split(",") if name.strip()]


def _prepare(arguments: argparse.Namespace) -> list[Any]:
    """Import what the user asked for, and return their patterns and the names of their passes."""
    for source in arguments.imports:
        import_code(source)
    passes = [name.strip() for name in _COMMA_OUTSIDE_OPTIONS.split(arguments.passes) if name.strip()]
    if passes:
        import_installed()
    return pytree.tree_leaves([find_program(name) if re.fullmatch(r"[^{(]+:[\w.]+", name) else name for name in passes])


def _reader(name: str) -> Any:
    """What reads a dialect's kind of file; None for the name of a Python program."""
    if re.search(r":[\w.]+$", name) and not os.path.isfile(name):
        return None
    import_installed()
    return readers.get(Path(name).suffix.lower())


def _load(arguments: argparse.Namespace, *, filled: bool) -> tuple[Exported, list[torch.Tensor]]:
    """The program, and a tensor for each input that was given."""
    options = {
        "passes": _prepare(arguments),
        "optimize": not arguments.no_optimize,
        "allow_custom_calls": arguments.allow_custom_calls,
        "dump_dir": arguments.dump_dir,
        "composite_operands": arguments.composite_operands,
        "method": arguments.method,
        "keep_whole": _names(arguments.keep_whole),
    }
    read = functools.partial(read_input, filled=filled, named=named_sizes(arguments.inputs))
    if arguments.program.lower().endswith(_SAVED) or is_saved_program(arguments.program):
        if options["keep_whole"]:
            raise BridgeError("a saved program has no ATen ops left to keep whole", fix="export the Python program")
        program: Any = read_saved(arguments.program, **options | {"optimize": False})
    elif arguments.program.lower().endswith(".mlir") or arguments.program == "-":
        if options["keep_whole"]:
            raise BridgeError("IR has no ATen ops or modules left to keep whole", fix="export the Python program")
        program = sources.parse(read_text(arguments.program), file=arguments.program, **options)
    elif arguments.program.lower().endswith(".pt2"):
        program = read_archive(arguments.program)
    elif reader := _reader(arguments.program):
        text = read_text(arguments.program, fix="save the circuit as UTF-8 text")
        program = sources.export(*reader(text, arguments.program, arguments.shots), **options)
    else:
        program = find_program(arguments.program)
    if arguments.shots is not None and not _reader(arguments.program):
        raise BridgeError("--shots is for a file of a circuit", fix="have the program itself repeat, with qu.shots")
    if isinstance(program, Bundle) != bool(arguments.entry) or (
        arguments.entry and arguments.entry not in program.entries
    ):
        fix = f"add --entry with one of {', '.join(program.entries)}" if isinstance(program, Bundle) else "leave it out"
        raise BridgeError("--entry names one program of a bundle", fix=fix)
    program = program.entries[arguments.entry] if arguments.entry else program
    if isinstance(program, torch.export.ExportedProgram):
        examples, program = program.example_inputs, sources.export(program, **options)
        if examples is not None and not arguments.inputs:
            return program, [leaf for leaf in pytree.tree_leaves(examples) if isinstance(leaf, torch.Tensor)]
    if not isinstance(program, Exported):
        inputs = [read(text) for text in arguments.inputs]
        dynamic = [dynamic_dims(text) for text in arguments.inputs]
        return sources.export(program, inputs, dynamic_shapes=dynamic, **options), inputs
    wanted = program.parameters[: len(program.convention.tensors)]
    if len(arguments.inputs) != len(wanted) and (filled or arguments.inputs):
        listed = ", ".join(f"{p.name}: {describe(p.shape, p.dtype)}" for p in wanted) or "nothing"
        raise BridgeError(
            f"the program takes {listed}", fix=f"give {len(wanted)} after --input, not {len(arguments.inputs)}"
        )
    inputs = [read(text, p.dtype) for text, p in zip(arguments.inputs, wanted, strict=False)]
    for parameter, tensor in zip(wanted, inputs, strict=False):
        parameter.check(tensor)
    return program, inputs


def _protect_inputs(output: str | None, inputs: Iterable[str], *, in_place: bool = False) -> None:
    """Refuse to write over `inputs` (unless `in_place`), the weights beside them, or an imported Python file."""
    if output is None or not os.path.isfile(output):
        return
    named = [Path(text) for text in inputs if os.path.isfile(text)]
    imported = [getattr(module, "__dict__", {}).get("__file__") for module in list(sys.modules.values())]
    weights = [beside for path in named for beside in weights_files(path)]
    for path in filter(None, [*([] if in_place else named), *weights, *imported]):
        if os.path.isfile(path) and os.path.samefile(path, output):
            raise BridgeError(f"the output would replace {path}, which this command reads", fix="give -o another name")


def _write(text: str, path: str | None) -> None:
    if path in (None, "-"):
        sys.stdout.write(text)
    else:
        write_atomically(path or "", text)


def _bound(program: Exported, texts: list[str], inputs: list[torch.Tensor]) -> Exported:
    if types := [text for text in texts if is_type(text)]:
        raise BridgeError(f"--bind needs values, but {types[0]} is a type", fix="give a value or a .npy file")
    return program.bind_tensors(inputs)


def export(arguments: argparse.Namespace) -> None:
    """Print or write one stage of a program, or save it."""
    program, inputs = _load(arguments, filled=arguments.bind)
    _protect_inputs(arguments.output, [arguments.program, *arguments.inputs])
    program = program.differentiate().backward if arguments.backward else program
    if arguments.bind:
        program = _bound(program, arguments.inputs, inputs)
    keeps, workarounds = _names(arguments.keeps), not arguments.no_workarounds
    is_text = arguments.locations or arguments.elide is not None or keeps
    if (arguments.output or "").lower().endswith(_SAVED):
        if (
            arguments.stage != "hybrid"
            or arguments.weights
            or is_text
            or not workarounds
            or arguments.bytecode is not None
        ):
            cause = "a saved program has one form, with its weights inside"
            raise BridgeError(cause, fix="leave out --stage, --weights, --locations, --elide and the like")
        program.save(arguments.output, gradients=arguments.gradients)
        return
    if arguments.gradients:
        raise BridgeError("only a saved program holds gradients", fix=f"add -o FILE{_SAVED}, or use --backward")
    printing = {"locations": arguments.locations, "elide": arguments.elide, "keeps": keeps, "workarounds": workarounds}
    is_file = arguments.output not in (None, "-")
    is_device = is_file and os.path.exists(arguments.output) and not os.path.isfile(arguments.output)
    place = arguments.weights or ("arguments" if is_device else "file")
    if arguments.bytecode is not None:
        if is_text or not is_file or arguments.stage not in ("hybrid", "stablehlo"):
            cause = "bytecode is the whole stablehlo stage, and goes to a file"
            raise BridgeError(cause, fix="add -o FILE, and leave out --stage, --keeps, --locations and --elide")
        program.write_bytecode(arguments.output, arguments.bytecode or None, weights=place, workarounds=workarounds)
    elif is_file:
        program.write_mlir(arguments.output, arguments.stage, weights=place, **printing)
    elif arguments.weights == "file":
        raise BridgeError("the weights' file goes beside the IR's, which has no name", fix="add -o FILE.mlir")
    else:
        sys.stdout.write(program.mlir(arguments.stage, inline_weights=arguments.weights == "inline", **printing))


def draw(arguments: argparse.Namespace) -> None:
    """Print or write a program's drawing, by the first of its dialects that has a drawer."""
    program, _ = _load(arguments, filled=False)
    _protect_inputs(arguments.output, [arguments.program, *arguments.inputs])
    text = program.mlir(elide=0)
    drawer = next((drawer for dialect, drawer in drawers.items() if f'"{dialect}.' in text), None)
    if drawer is None:
        raise BridgeError("the program has nothing to draw, such as a circuit", fix="read it with `hlo-bridge export`")
    drawing = drawer(program, arguments.stage)
    if arguments.output in (None, "-"):
        print(drawing)
    else:
        drawing.save(arguments.output)


def _formatted(result: Any) -> str:
    if not isinstance(result, torch.Tensor):
        return repr(result)
    array = to_numpy(result.float() if result.dtype in NOT_IN_NUMPY else result)
    values = np.array2string(array, separator=", ", precision=17)
    return describe(result.shape, result.dtype) + ("\n" if "\n" in values else " ") + values


def run(arguments: argparse.Namespace) -> None:
    """Compile a program, call it once and print its results."""
    resolve_target(arguments.target)
    if arguments.seed is not None:
        torch.manual_seed(arguments.seed % 2**64)
    program, inputs = _load(arguments, filled=True)
    compiled = program.compile(arguments.target)
    for choice in compiled.methods if arguments.explain else ():
        print(choice, file=sys.stderr)
    if arguments.seed is not None:  # Again, so that the draws do not depend on what loading drew.
        torch.manual_seed(arguments.seed % 2**64)
    with torch.no_grad():
        results = compiled.run([*inputs, *program.weights.values()])
    for path, result in pytree.tree_flatten_with_path(results)[0]:
        print(f"{pytree.keystr(path)}: {_formatted(result)}" if path else _formatted(result))


def opt(arguments: argparse.Namespace) -> None:
    """Run passes on a module, and print or write it."""
    passes = _prepare(arguments)
    if not all(isinstance(step, str | Pass) for step in passes):
        raise BridgeError("opt runs only passes on the IR", fix="give a pattern to hlo-bridge export")
    # Passes may rewrite a module in place, unless that would lose its constants.
    _protect_inputs(arguments.output, [arguments.file], in_place=arguments.elide is None)
    with mlir_context():
        module = parse_module(read_text(arguments.file), arguments.file)
        run_passes(module, passes, dumping_into(Path(arguments.dump_dir)) if arguments.dump_dir else None)
        _write(print_exact(module, locations=arguments.locations, elide=arguments.elide), arguments.output)


def ops(arguments: argparse.Namespace) -> None:
    """Print the primitive set, or how one op is handled."""
    for source in arguments.imports:
        import_code(source)
    import_installed()
    print(describe_op(arguments.name) if arguments.name else primitive_set())
