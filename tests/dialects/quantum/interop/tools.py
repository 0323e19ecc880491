"""Running the scripts that need another tool's environment. `make interop` names the interpreters."""

import os
import subprocess

import pytest

from tests.helpers import ROOT


def needs(variable):
    return pytest.mark.skipif(variable not in os.environ, reason="`make interop` runs this")


def run_script(variable, name, *arguments, cwd):
    python = os.path.abspath(os.environ[variable])
    command = [python, ROOT / "scripts/interop" / name, *map(str, arguments)]
    return subprocess.run(command, cwd=cwd, capture_output=True, text=True, timeout=600)
