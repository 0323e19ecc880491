"""What each command does."""

from __future__ import annotations

import argparse
import re
import sys
from pathlib import Path
from typing import Any

import numpy as np
import torch

from bridge.adapters.torch import pytree
from bridge.api import exported as api
from bridge.api.options import dumping_into, is_native
from bridge.cli.inputs import read_input
from bridge.cli.programs import find_program, import_code, read_text
from bridge.errors import BridgeError
from bridge.ir.context import mlir_context
from bridge.ir.dtypes import describe, to_numpy
from bridge.ir.files import write_atomically
from bridge.ir.passes import run_passes
from bridge.ir.text import print_module
from bridge.ops.dialects import import_installed
from bridge.ops.parsing import parse_module

_COMMA_OUTSIDE_OPTIONS = re.compile(r",(?![^{(]*[})])")


def _prepare(arguments: argparse.Namespace) -> list[str]:
    """Import what the user asked for, and return the names of their passes."""
    for source in arguments.imports:
        import_code(source)
    passes = [name.strip() for name in _COMMA_OUTSIDE_OPTIONS.split(arguments.passes) if name.strip()]
    if passes:
        import_installed()
    return passes


def _load(arguments: argparse.Namespace, *, filled: bool) -> tuple[api.Exported, list[torch.Tensor]]:
    """The program, and a tensor for each input that was given."""
    options = {
        "passes": _prepare(arguments),
        "optimize": not arguments.no_optimize,
        "allow_custom_calls": arguments.allow_custom_calls,
        "dump_dir": arguments.dump_dir,
    }
    if arguments.program.lower().endswith(".mlir") or arguments.program == "-":
        program: Any = api.parse(read_text(arguments.program), file=arguments.program, **options)
    else:
        program = find_program(arguments.program)
    if isinstance(program, torch.export.ExportedProgram):
        program = api.export(program, **options)
    if not isinstance(program, api.Exported):
        inputs = [read_input(text, filled=filled) for text in arguments.inputs]
        return api.export(program, inputs, **options), inputs
    wanted = program.parameters[: len(program.convention.tensors)]
    if len(arguments.inputs) != len(wanted) and (filled or arguments.inputs):
        listed = ", ".join(f"{p.name}: {describe(p.shape, p.dtype)}" for p in wanted) or "nothing"
        raise BridgeError(
            f"the program takes {listed}", fix=f"give {len(wanted)} after --input, not {len(arguments.inputs)}"
        )
    inputs = [read_input(text, p.dtype, filled=filled) for text, p in zip(arguments.inputs, wanted, strict=False)]
    for parameter, tensor in zip(wanted, inputs, strict=False):
        parameter.check(tensor)
    return program, inputs


def _write(text: str, path: str | None) -> None:
    if path in (None, "-"):
        sys.stdout.write(text)
    else:
        write_atomically(path or "", text)


def export(arguments: argparse.Namespace) -> None:
    program, _ = _load(arguments, filled=False)
    _write(program.mlir(arguments.stage, locations=arguments.locations, elide=arguments.elide), arguments.output)


def _formatted(result: Any) -> str:
    if not isinstance(result, torch.Tensor):
        return repr(result)
    array = to_numpy(result.float() if result.dtype is torch.bfloat16 else result)
    values = np.array2string(array, separator=", ", precision=17)
    return describe(result.shape, result.dtype) + ("\n" if "\n" in values else " ") + values


def run(arguments: argparse.Namespace) -> None:
    is_native(arguments.target)
    if arguments.seed is not None:
        torch.manual_seed(arguments.seed % 2**64)
    program, inputs = _load(arguments, filled=True)
    compiled = program.compile(arguments.target)
    with torch.no_grad():
        results = compiled.run([*inputs, *program.weights.values()])
    for path, result in pytree.tree_flatten_with_path(results)[0]:
        print(f"{pytree.keystr(path)}: {_formatted(result)}" if path else _formatted(result))


def opt(arguments: argparse.Namespace) -> None:
    passes = _prepare(arguments)
    with mlir_context():
        module = parse_module(read_text(arguments.file), arguments.file)
        run_passes(module, passes, dumping_into(Path(arguments.dump_dir)) if arguments.dump_dir else None)
        _write(print_module(module, locations=arguments.locations, elide=arguments.elide), arguments.output)
