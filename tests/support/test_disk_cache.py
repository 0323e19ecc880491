import os

import pytest

import bridge
from bridge.ir import disk_cache
from bridge.support.disk_cache import Entry
from dialects import quantum as qu
from tests.helpers import run_python

PROGRAM = """
import torch, bridge
from bridge.adapters import jax
from bridge.kernels import library
from dialects import quantum as qu

for owner, name in ((library, "_compiled"), (jax.XlaProgram, "serialize")):
    setattr(owner, name, lambda *args, f=getattr(owner, name): print("compiling") or f(*args))
bridge.runtime.executable._QUICKEST_CACHED = 0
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
