"""Child processes that start with the libraries imported, which saves most of a small script's time."""

import gc
import multiprocessing
import os
import runpy
import subprocess
import sys
import tempfile
import types
from pathlib import Path

# Nothing of this project is preloaded, and no thread or backend has started when the server forks.
_SERVER = multiprocessing.get_context("forkserver")
_SERVER.set_forkserver_preload(["torch._dynamo", "torch.export._trace", "jax", "scipy.linalg", "torch_mlir.ir"])


def _act_as_python(arguments, cwd, environment, streams):
    gc.freeze()
    multiprocessing.set_start_method(None, force=True)
    for descriptor, path in enumerate(streams):
        os.dup2(os.open(path, os.O_RDWR), descriptor)
    sys.stdin = os.fdopen(0, closefd=False)
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(environment)
    sys.orig_argv, (first, *rest) = [sys.executable, *arguments], arguments
    sys.path.insert(0, os.getcwd() if first in ("-c", "-m") else os.path.dirname(os.path.abspath(first)))
    sys.argv = [first, *rest[1:]] if first in ("-c", "-m") else arguments
    if first == "-c":
        main = sys.modules["__main__"] = types.ModuleType("__main__")
        exec(compile(rest[0], "<string>", "exec"), vars(main))
    elif first == "-m":
        runpy.run_module(rest[0], run_name="__main__", alter_sys=True)
    else:
        runpy.run_path(os.path.abspath(first), run_name="__main__")


def run(arguments, *, cwd, env, input, timeout):
    """`subprocess.run` of Python on a script, `-c` or `-m`, with its output captured as text."""
    with tempfile.TemporaryDirectory() as folder:
        streams = [Path(folder, name) for name in ("stdin", "stdout", "stderr")]
        for path, text in zip(streams, (input or "", "", ""), strict=True):
            path.write_text(text)
        child = _SERVER.Process(target=_act_as_python, args=(arguments, cwd, env, streams))
        child.start()
        try:
            child.join(timeout)
            if child.exitcode is None:
                raise subprocess.TimeoutExpired(arguments, timeout)
        finally:
            child.kill()
        return subprocess.CompletedProcess(arguments, child.exitcode, *(path.read_text() for path in streams[1:]))
