"""IR with its weights beside it, and what writing any file keeps and costs."""

import os
import stat
from pathlib import Path

import pytest
import safetensors.torch
import torch
from torch import nn

import bridge
from bridge import BridgeError
from bridge.ir.dtypes import DTYPES
from bridge.saving import tensors
from bridge.support.files import replacing, write_atomically
from tests.helpers import run_python


@pytest.fixture(autouse=True)
def _in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def scaling(factor):
    layer = nn.Linear(1, 1, bias=False)
    nn.init.constant_(layer.weight, factor)
    return bridge.export(layer, (torch.ones(1),))


def factor_of(path):
    return bridge.parse(Path(path).read_text(), file=path).weights["weight"].item()


def test_versions_side_by_side_keep_their_weights():
    for offset in (0, 10):
        for version in (1, 2, 3):
            scaling(version + offset).write_mlir(f"model.v{version}")
        assert [factor_of(f"model.v{version}") - offset for version in (1, 2, 3)] == [1, 2, 3]
    assert Path("model.safetensors").exists()


def test_weights_of_another_export_are_refused_and_unstamped_ones_are_taken():
    scaling(1).write_mlir("old.mlir")
    scaling(2).write_mlir("new.mlir")
    os.replace("new.safetensors", "old.safetensors")
    with pytest.raises(BridgeError, match="different exports"):
        factor_of("old.mlir")
    safetensors.torch.save_file({"weight": torch.full((1, 1), 3.0)}, "old.safetensors")
    assert factor_of("old.mlir") == 3


@pytest.mark.parametrize("name", ["p.mlir", "p.safetensors"])
def test_a_failure_on_either_file_leaves_both(name, monkeypatch):
    scaling(1).write_mlir("p.mlir")
    real_open, newer = os.open, scaling(2)
    monkeypatch.setattr(os, "open", lambda path, *rest: real_open("no/such" if name in str(path) else path, *rest))
    with pytest.raises(BridgeError, match=f"cannot write {name}"):
        newer.write_mlir("p.mlir")
    assert factor_of("p.mlir") == 1 and sorted(os.listdir()) == ["p.mlir", "p.safetensors"]


@pytest.mark.parametrize("mode", [0o600, 0o664, 0o755], ids=oct)
def test_a_file_that_is_replaced_keeps_its_mode(mode):
    exported = scaling(1)
    for _ in range(2):
        for name in os.listdir():
            os.chmod(name, mode)
        exported.write_mlir("p.mlir")
        exported.save("p.hlob")
    assert [stat.S_IMODE(os.stat(name).st_mode) for name in os.listdir()] == [mode] * 3


def test_a_private_files_replacement_is_private_while_it_is_written():
    Path("secret").touch(0o600)
    with replacing("secret") as file:
        assert stat.S_IMODE(os.fstat(file.fileno()).st_mode) == 0o600


def test_long_names_links_and_devices():
    os.symlink("n" * 255, "link")
    write_atomically("link", "text")
    assert Path("link").is_symlink() and Path("n" * 255).read_text() == "text"
    scaling(1).save(os.devnull)
    assert not Path(os.devnull).is_file()


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_the_library_reads_what_is_streamed(dtype, monkeypatch):
    monkeypatch.setattr(tensors, "_PIECE_BYTES", 40)
    x = (torch.randn(3, 4, 17, dtype=torch.complex128 if dtype.is_complex else None) * 9).to(dtype)
    views = [x, x.mH, x[None, :, ::2], x[0, 0, 0], x[:0], x[0, 0].expand(2, 17), x.conj().imag if x.is_complex() else x]
    weights = {f"wé {k}": view for k, view in enumerate([torch.ones(3, dtype=torch.bool), *views])}
    stored = safetensors.torch.load(b"".join(tensors.serialize(weights)))
    want = {k: torch.view_as_real(w.resolve_conj()) if w.dtype is torch.complex128 else w for k, w in weights.items()}
    torch.testing.assert_close(stored, want, rtol=0, atol=0)


PEAKS = """
import resource, torch, bridge

small, large = torch.nn.Linear(2, 2), torch.nn.Linear(4096, 4096)
large.weight.data = large.weight.data.t()
for layer in (small, large):
    exported = bridge.export(layer, (torch.ones(layer.in_features),))
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    exported.save("p.hlob")
    exported.write_mlir("p.mlir")
print((resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) * 1024 / large.weight.nbytes)
"""


def test_saving_makes_no_copy_of_the_weights(tmp_path):
    done = run_python("-c", PEAKS, cwd=tmp_path)
    assert float(done.stdout or "nan") < 0.5, done.stderr
