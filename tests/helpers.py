"""What many tests share."""

import inspect
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
import torch
from filecheck.matcher import Matcher
from filecheck.options import Options
from torch.utils import _pytree as pytree

import bridge
from tests import forked

ROOT = Path(__file__).parent.parent
_READ_AT_START = ("PYTHON", "OMP_", "MKL_", "JAX_", "TORCH", "TF_")
only_in_interop = pytest.mark.skipif("LONG_TESTS" not in os.environ, reason="`make interop` runs this")


def copies(tree):
    return pytree.tree_map_only(torch.Tensor, lambda tensor: tensor.detach().clone(), tree)


def assert_matches_eager(program, *args, target="cpu", rtol=None, atol=None, **options):
    """Compare results, and what is left in the inputs, at PyTorch's default tolerances. Returns what it compiled."""
    compiled = bridge.compile(program, target=target, **options)
    ours, theirs = copies(args), copies(args)
    with torch.no_grad():
        torch.testing.assert_close(
            (compiled(*ours), ours), (program(*theirs), theirs), rtol=rtol, atol=atol, equal_nan=True
        )
    if compiled.latest.exported.convention.views:  # PyTorch made those, so the rules for views have not run yet.
        assert_matches_eager(
            lambda *args: pytree.tree_map_only(torch.Tensor, torch.clone, program(*args)),
            *args, target=target, rtol=rtol, atol=atol, **options,
        )  # fmt: skip
    return compiled


def filecheck(text, checks):
    """Assert that `text` matches these FileCheck directives. A failure's details are in the captured output."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "checks").write_text(inspect.cleandoc(checks) + "\n")
        Path(folder, "input").write_text(text)
        assert Matcher.from_opts(Options(f"{folder}/checks", f"{folder}/input")).run() == 0, text


def blamed_code(error):
    """The text of the source line that a BridgeError names."""
    return Path(error.where.file).read_text().splitlines()[error.where.line - 1]


def run_python(*arguments, cwd=ROOT, stdin=None, fresh=False, timeout=600, **environment):
    """Run Python in a child process that imports this checkout.

    The child is forked with torch and JAX imported. It is a new interpreter if `fresh`, for a test of how a process
    starts or ends, or if it gets an option or a variable that is read at the start.
    """
    arguments = [*map(str, arguments)]
    settings = {"cwd": cwd, "env": {**os.environ, "PYTHONPATH": str(ROOT), **environment}, "input": stdin}
    has_option = arguments[0].startswith("-") and arguments[0] not in ("-c", "-m")
    if fresh or has_option or any(name.startswith(_READ_AT_START) for name in environment):
        return subprocess.run([sys.executable, *arguments], capture_output=True, text=True, timeout=timeout, **settings)
    return forked.run(arguments, timeout=timeout, **settings)


def seeds(quick):
    """The seeds of a property test: `quick` of them, or as many as FUZZ_SEEDS says, as in `make fuzz`."""
    return range(int(os.environ.get("FUZZ_SEEDS", quick)))


def opt(tool, text, *flags):
    """Run another project's `opt` tool on IR text. Returns its errors, which are empty if it verifies the text."""
    done = subprocess.run([Path(sys.executable).with_name(tool), *flags], input=text, capture_output=True, text=True)
    return done.stderr or "failed" if done.returncode else ""


def on_iree(code):
    """`main` of a module's text or bytecode on IREE, as a function from tensors to a list of them."""
    import iree.compiler
    import iree.runtime

    flags = ["--iree-llvmcpu-target-cpu=generic"]
    binary = iree.compiler.compile_str(code, target_backends=["llvm-cpu"], extra_args=flags)
    main = iree.runtime.load_vm_flatbuffer(binary, driver="local-sync").main

    def run(*tensors):
        results = main(*(x.detach().contiguous().numpy() for x in tensors))
        return [torch.tensor(y.to_host()) for y in (results if isinstance(results, tuple) else [results])]

    return run


def op_names(text):
    """The name of each op in IR text."""
    return re.findall(r'^\s*(?:%[^=]+ = )?"?((?:\w+\.)+\w+)', text, re.MULTILINE)


def custom_op(name, fake=None):
    """Decorator: a `torch.library` op whose body also gives its shapes, unless `fake` does."""

    def define(function):
        op = torch.library.custom_op(name, function, mutates_args=())
        op.register_fake(fake or function)
        return op

    return define
