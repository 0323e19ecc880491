"""What many tests share."""

import inspect
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
import torch
from torch.utils import _pytree as pytree

import bridge

ROOT = Path(__file__).parent.parent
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
    return compiled


def filecheck(text, checks):
    with tempfile.NamedTemporaryFile("w", suffix=".mlir") as file:
        file.write(inspect.cleandoc(checks) + "\n")
        file.flush()
        done = subprocess.run(
            [sys.executable, "-m", "filecheck", file.name], input=text, capture_output=True, text=True
        )
    assert done.returncode == 0, f"{done.stdout}{done.stderr}\n{text}"


def blamed_code(error):
    """The text of the source line that a BridgeError names."""
    return Path(error.where.file).read_text().splitlines()[error.where.line - 1]


def run_python(*arguments, cwd=ROOT, stdin=None, **environment):
    """A fresh process that imports this checkout."""
    return subprocess.run(
        [sys.executable, *map(str, arguments)],
        cwd=cwd,
        env={**os.environ, "PYTHONPATH": str(ROOT), **environment},
        input=stdin,
        capture_output=True,
        text=True,
        timeout=600,
    )
