"""The helpers can fail."""

import signal
import subprocess

import pytest

from tests.helpers import filecheck, run_python


@pytest.mark.parametrize("checks", ["CHECK: b\nCHECK: a", "CHECK-NOT: b", "CHECK-COUNT-2: a", "no directive"])
def test_filecheck_sees_a_mismatch(checks):
    filecheck("a\nb\n", "CHECK: a\nCHECK-NEXT: b")
    with pytest.raises(AssertionError):
        filecheck("a\nb\n", checks)


def test_a_forked_child_acts_as_python(tmp_path):
    code = "import os, sys; print(input(), *sys.argv, os.environ['A'], os.getcwd(), 'bridge' in sys.modules); exit(3)"
    done = run_python("-c", code, "x", cwd=tmp_path, stdin="in", A="a")
    assert (done.returncode, done.stdout, done.stderr) == (3, f"in -c x a {tmp_path} False\n", "")
    done = run_python("-c", "1 / 0")
    assert done.returncode == 1 and "ZeroDivisionError" in done.stderr
    assert run_python("-c", "import signal; signal.raise_signal(signal.SIGTERM)").returncode == -signal.SIGTERM
    with pytest.raises(subprocess.TimeoutExpired):
        run_python("-c", "import time; time.sleep(60)", timeout=0.1)
