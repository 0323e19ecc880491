"""The command line's options and exit codes. It imports nothing heavy until a command runs."""

from __future__ import annotations

import argparse
import importlib
import os
import re
import signal
import sys
import warnings
from collections.abc import Sequence
from typing import Any

from bridge.cli.progress import reporting
from bridge.errors import BridgeError, BridgeWarning, hide_frames, is_user_file

_PROGRAM = "file.py:name, package.module:name, a .pt2 archive, a .mlir file, a saved program (.hlob), .qasm or .stim"
_STAGES = "fx, hybrid (the default), optimized, runtime, kernels, stablehlo, linalg, irdl, torch, or a dialect's"
_INPUTS = "for each argument: a type (f32[4,8], f32[batch,8]), a value (0.3, 0.3:f64, [1,2]) or a .npy file"


def _add_command(commands: Any, name: str, purpose: str) -> argparse.ArgumentParser:
    parser = commands.add_parser(name, help=purpose, description=purpose.capitalize() + ".")
    # Without this, argparse takes -1e-3, -Inf or -2:i32 for an option.
    parser._negative_number_matcher = re.compile(r"-(\.?\d|inf|nan|∞)", re.IGNORECASE)
    parser.add_argument(
        "--import",
        dest="imports",
        metavar="FILE",
        action="append",
        default=[],
        help="first import this file or module, for its ops, lowerings or passes",
    )
    parser.add_argument("--timings", action="store_true", help="print the time that each stage took")
    parser.add_argument("--debug", action="store_true", help="show tracebacks and the libraries' warnings")
    return parser


def _add_program(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("program", metavar="PROGRAM", help=_PROGRAM)
    parser.add_argument("--input", dest="inputs", metavar="X", action="extend", nargs="+", default=[], help=_INPUTS)
    parser.add_argument(
        "--keep-whole", metavar="A,B", default="", help="ATen ops and module classes to keep as composites"
    )
    parser.add_argument(
        "--composite-operands",
        choices=("first-use", "signature"),
        default="first-use",
        help="their order, for a module",
    )
    parser.add_argument("--entry", metavar="NAME", help="which program of a bundle")
    parser.add_argument("--shots", metavar="N", type=int, help="run a .qasm or .stim file N times, and sum up its bits")
    parser.add_argument(
        "--method", default="auto", help="how to simulate each register: auto (the default), dense, ..."
    )
    parser.add_argument("--no-optimize", action="store_true", help="skip the dialects' optimizations")
    parser.add_argument("--allow-custom-calls", action="store_true", help="let StableHLO alone call back to PyTorch")


def _add_passes(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--passes", metavar="A,B", default="", help="passes for the IR, or patterns as file.py:name")
    parser.add_argument("--dump-dir", metavar="DIR", help="write the IR after each pass into this folder")


def _add_printing(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-o", "--output", metavar="FILE", help="write to this file, not to standard output")
    parser.add_argument("--locations", action="store_true", help="print each op's source line")
    parser.add_argument(
        "--elide", metavar="N", type=int, nargs="?", const=16, help="hide constants of more than N elements (16)"
    )


def build_parser() -> argparse.ArgumentParser:
    """The parser of all commands."""
    parser = argparse.ArgumentParser(prog="hlo-bridge", description="Compile PyTorch programs through MLIR.")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)

    export = _add_command(commands, "export", "print a program at one stage of the compiler")
    _add_program(export)
    export.add_argument("--stage", default="hybrid", help=_STAGES)
    export.add_argument(
        "--weights",
        choices=("file", "inline", "arguments"),
        help="put the weights in a safetensors file beside the output (the default with -o), in the IR, or nowhere",
    )
    export.add_argument("--keeps", metavar="A,B", default="", help="dialects whose ops stay in stablehlo or linalg")
    export.add_argument("--no-workarounds", action="store_true", help="the plain form of the stablehlo stage")
    export.add_argument(
        "--bytecode", metavar="VERSION", nargs="?", const="", help="write portable StableHLO for this version"
    )
    export.add_argument("--gradients", action="store_true", help="save the gradient too, so that the program trains")
    export.add_argument("--bind", action="store_true", help="make the inputs' values and the weights constants")
    export.add_argument("--backward", action="store_true", help="the program that gives the gradients of its inputs")
    _add_passes(export)
    _add_printing(export)

    run = _add_command(commands, "run", "compile a program, run it and print its results")
    _add_program(run)
    run.add_argument("--target", default="cpu", help="cpu (the default), xla, cuda or stim")
    run.add_argument("--seed", type=int, help="seed the random draws, and the inputs that are given as types")
    run.add_argument("--explain", action="store_true", help="say which method each register gets, and why")
    _add_passes(run)

    draw = _add_command(commands, "draw", "draw a program's circuit and count its gates")
    _add_program(draw)
    draw.add_argument("--stage", default="hybrid", help="hybrid (the default) or optimized")
    draw.add_argument("-o", "--output", metavar="FILE", help="write a .svg picture or a .txt file")
    _add_passes(draw)

    opt = _add_command(commands, "opt", "run passes on a module and print it")
    opt.add_argument("file", metavar="FILE.mlir", help="the module, or - for standard input")
    _add_passes(opt)
    _add_printing(opt)

    ops = _add_command(commands, "ops", "list the primitive ops, or say how an op is handled")
    ops.add_argument("name", metavar="NAME", nargs="?", help="an op, such as gelu or aten.add.Tensor")
    return parser


def _show_warning(message: Warning | str, category: type[Warning], filename: str, *_: Any, **__: Any) -> None:
    if issubclass(category, BridgeWarning) or is_user_file(filename):
        print(f"hlo-bridge: note: {message}", file=sys.stderr)


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command, and return its exit status."""
    arguments = build_parser().parse_args(argv)
    with warnings.catch_warnings():
        if not arguments.debug:
            os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
            warnings.simplefilter("default", BridgeWarning)
            warnings.showwarning = _show_warning
        try:
            with reporting(timings=arguments.timings):
                getattr(importlib.import_module("bridge.cli.commands"), arguments.command)(arguments)
            sys.stdout.flush()
        except BridgeError as error:
            if arguments.debug:
                raise
            print(f"hlo-bridge: error: {error}", file=sys.stderr)
            return 1
        except BrokenPipeError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            return 128 + signal.SIGPIPE
    return 0


def run_as_process() -> int:
    """The entry point: `main`, with Ctrl-C ending the process at once, even while XLA compiles."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    hide_frames(os.path.abspath(sys.argv[0]))  # The script that pip wrote is not the user's code.
    return main()
