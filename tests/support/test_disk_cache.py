import os
import sys
import time
import types

import pytest
import torch

import bridge
from bridge.ir.context import mlir_context
from bridge.kernels import library
from bridge.support import disk_cache
from bridge.support.disk_cache import Entry
from dialects import quantum as qu
from tests.helpers import run_python

PROGRAM = """
import torch, bridge
from bridge.adapters import jax
from bridge.kernels import native_module
from dialects import quantum as qu

for owner, name in ((native_module, "_compiled"), (jax.XlaProgram, "serialize")):
    setattr(owner, name, lambda *args, f=getattr(owner, name): print("compiling") or f(*args))
bridge.runtime.compiler._MIN_CACHED_SECONDS = 0
torch.set_num_threads(2)
print(bridge.parse(open("bell.mlir").read()).compile()().tolist())
"""


@pytest.fixture(autouse=True)
def _empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))


def test_a_second_process_compiles_nothing(tmp_path):
    (tmp_path / "bell.mlir").write_text(str(bridge.export(lambda: qu.expval_z(qu.y(qu.alloc(15), 0), [0, 1]))))
    first, second = (run_python("-c", PROGRAM, cwd=tmp_path) for _ in range(2))
    assert first.stdout == "compiling\n" * 5 + "[-1.0, 1.0]\n", first.stderr
    assert second.stdout == "[-1.0, 1.0]\n", second.stderr


def test_kernels_that_name_their_source_are_generated_once_until_it_changes(tmp_path, monkeypatch):
    source, generated = tmp_path / "generator.py", []
    source.write_text("first")
    monkeypatch.setitem(sys.modules, "generator", types.SimpleNamespace(__file__=str(source)))
    monkeypatch.setattr(library, "register_handler", lambda *_: None)

    def kernel(frame):
        generated.append(frame)
        frame.result(0, torch.int64)[0] = 1

    def generates(started_at=time.time() + 3600, **key):  # noqa: B008
        """Load it as a new process would."""
        monkeypatch.setattr(library, "_libraries", {})
        monkeypatch.setattr(disk_cache, "_STARTED_AT", started_at)
        disk_cache._file_digest.cache_clear()
        generated.clear()
        with mlir_context():
            library.Library("cached", {"run": kernel}, **key).load()
        return bool(generated)

    assert [generates(sources=["generator"], parameters=n) for n in (1, 1, 2)] == [True, False, True]
    source.write_text("second")
    assert [generates(0, sources=["generator"], parameters=1) for _ in range(2)] == [True, True]
    assert [generates(sources=["generator"], parameters=1) for _ in range(2)] == [True, False]
    assert [generates() for _ in range(2)] == [True, True]


def test_an_entry_is_found_only_by_its_own_sources():
    Entry("ab", "c").write(b"code")
    assert Entry("ab", "c").read() == b"code"
    assert Entry("a", "bc").read() is None


@pytest.mark.parametrize("damage", [lambda data: data[:-1], lambda data: data[:-1] + b"x", lambda data: b""])
def test_a_damaged_entry_is_a_miss_and_is_replaced(damage):
    Entry("source").write(b"code")
    (path,) = disk_cache.folder().iterdir()
    path.write_bytes(damage(path.read_bytes()))
    assert Entry("source").read() is None
    Entry("source").write(b"code")
    assert Entry("source").read() == b"code"


def test_a_folder_that_cannot_be_written_is_no_error(tmp_path):
    (tmp_path / "hlo-bridge").write_text("a file in the way")
    Entry("source").write(b"code")
    assert Entry("source").read() is None


def test_the_entries_used_longest_ago_make_room(monkeypatch):
    monkeypatch.setenv("HLO_BRIDGE_CACHE_BYTES", "300")
    for name in "ab":
        Entry(name).write(bytes(100))
    for path in disk_cache.folder().iterdir():
        os.utime(path, (0, 0))
    assert Entry("a").read()
    Entry("c").write(bytes(100))
    assert [bool(Entry(name).read()) for name in "abc"] == [True, False, True]
