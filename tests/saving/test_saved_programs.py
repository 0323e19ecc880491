import collections
import enum
import json
import zipfile
from pathlib import Path

import pytest
import safetensors.torch
import torch

import bridge
from bridge import BridgeError
from bridge.cli.main import main
from bridge.saving import archive
from dialects import quantum as qu
from tests.helpers import run_python
from tests.saving.frozen import Classical, hybrid

FILES = Path(__file__).parent / "files"
CLASSICAL, HYBRID = FILES / "classical-1.hlob", FILES / "hybrid-1.hlob"


def reloaded(tmp_path, program, *args, kwargs=None, **options):
    bridge.export(program, args, kwargs, **options).save(tmp_path / "p.hlob")
    return bridge.load(tmp_path / "p.hlob")


def altered(source, target, name, change, compression=zipfile.ZIP_STORED):
    """A copy with one member changed, and sound checksums."""
    with zipfile.ZipFile(source) as old, zipfile.ZipFile(target, "w", compression) as new:
        for member in old.namelist():
            new.writestr(member, change(old.read(member)) if member == name else old.read(member))
    return target


@pytest.mark.parametrize("version", range(1, archive.VERSION + 1))
def test_files_of_every_version_still_run(version):
    classical, rows = bridge.load(FILES / f"classical-{version}.hlob"), torch.tensor([3, -4])
    for x in (torch.randn(2, 3), torch.randn(7, 3)):
        torch.testing.assert_close(classical(x, rows=rows), Classical()(x, rows))
    with pytest.raises(IndexError, match="index 4 is out of bounds"):
        classical(x, torch.tensor([0, 4]))
    inputs = torch.tensor(0.7), torch.randn(3)
    for target in ("cpu", "xla"):
        got = bridge.load(FILES / f"hybrid-{version}.hlob", target=target)(*inputs)
        torch.testing.assert_close(got, hybrid(*inputs), rtol=0, atol=1e-12)


def test_a_new_process_runs_it_without_the_source(tmp_path):
    bridge.export(lambda x: qu.expval(qu.ry(qu.alloc(1), x, 0), "Z"), (torch.tensor(0.1),)).save(tmp_path / "any name")
    assert b"test_saved_programs" not in (tmp_path / "any name").read_bytes()
    done = run_python("-m", "bridge", "run", "any name", "--input", "0.5", cwd=tmp_path)
    assert done.stdout.startswith("f64[] 0.87758256189037"), done.stderr


def test_the_command_line_saves(tmp_path, capsys):
    path = str(tmp_path / "out.hlob")
    assert main(["export", "torch.nn:Tanh", "--input", "f32[n]", "-o", path]) == 0
    assert main(["run", path, "--input", "[0,0,0]"]) == 0
    assert capsys.readouterr().out == "f32[3] [0., 0., 0.]\n"
    assert main(["export", path, "--stage", "runtime", "-o", path]) == 1


def test_state_draws_and_weights_of_odd_types(tmp_path):
    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("calls", torch.zeros((), dtype=torch.int64), persistent=False)
            self.register_buffer("z", torch.randn(2, 3, dtype=torch.complex128).mH)
            self.register_buffer("half_", torch.randn(3).bfloat16())
            self.register_buffer("empty", torch.zeros(0, 2, dtype=torch.bool))

        def forward(self, x):
            self.calls += 1
            return torch.rand(3) + x, self.calls * self.z, self.half_ * 2, ~self.empty

    x = torch.ones(3)
    exported = bridge.export(Model(), (x,))
    exported.save(tmp_path / "p.hlob")
    runs = []
    for program in (bridge.load(tmp_path / "p.hlob"), exported.compile()):
        torch.manual_seed(1)
        runs.append([program(x), program(x)])
    torch.testing.assert_close(*runs, rtol=0, atol=0)
    torch.testing.assert_close(runs[0][1][1], 2 * runs[0][0][1])


def test_the_calling_convention_survives(tmp_path):
    Pair = collections.namedtuple("Pair", "low high")

    def f(batch, scale=1.0, *, mode):
        x = batch["a"] * scale - batch["b"]
        return {"z": [Pair(x, x + 1), None], 3: x.max(0), "n": (x > 0).sum().item(), "dtype": x.dtype}

    a, b = torch.randn(4), torch.randn(4)
    program = reloaded(tmp_path, f, {"a": a, "b": b}, 2.0, kwargs={"mode": "m"})
    got, want = program({"b": a, "a": b}, mode="m", scale=2.0), f({"b": a, "a": b}, 2.0, mode="m")
    assert list(got) == list(want) and (got["n"], got["dtype"], got["z"][1]) == (want["n"], torch.float32, None)
    torch.testing.assert_close((got["z"][0].high, got[3].indices), (want["z"][0].high, want[3].indices))
    with pytest.raises(BridgeError, match="scale was fixed at 2.0"):
        program({"a": a, "b": b}, 3.0, mode="m")


def test_dynamic_sizes_keep_their_range(tmp_path):
    sizes = [{0: torch.export.Dim("n", max=8)}]
    program = reloaded(tmp_path, lambda x: x.softmax(0), torch.ones(3), dynamic_shapes=sizes)
    torch.testing.assert_close(program(x := torch.randn(5)), x.softmax(0))
    with pytest.raises(BridgeError, match="holds only for"):
        program(torch.ones(9))


def test_saving_a_loaded_program_changes_nothing(tmp_path):
    bridge.load(HYBRID).exported.save(tmp_path / "a.hlob")
    bridge.load(tmp_path / "a.hlob").exported.save(tmp_path / "b.hlob")
    assert (tmp_path / "a.hlob").read_bytes() == (tmp_path / "b.hlob").read_bytes()


def test_what_cannot_be_saved_leaves_the_old_file(tmp_path):
    path = tmp_path / "p.hlob"
    path.write_text("old")
    with pytest.raises(BridgeError, match="cannot take or return a Mode"):
        bridge.export(lambda x, mode: x + 1, (torch.ones(1), enum.Enum("Mode", "A").A)).save(path)
    batched = bridge.export(
        lambda x: qu.probs(qu.rx(qu.alloc(1, batch=x.shape[0]), x, 0)),
        (torch.ones(3),),
        dynamic_shapes=[{0: torch.export.Dim("n")}],
    )
    with pytest.raises(BridgeError, match="cannot be saved with dynamic sizes"):
        batched.save(path)
    assert path.read_text() == "old" and list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize("source", [CLASSICAL, HYBRID])
def test_truncation_and_changed_bytes_are_refused(source, tmp_path):
    data, path = source.read_bytes(), tmp_path / "p.hlob"
    for size in range(0, len(data), 97):
        path.write_bytes(data[:size])
        with pytest.raises(BridgeError, match="damaged|not a saved program"):
            bridge.load(path)
    with zipfile.ZipFile(source) as file:
        starts = [data.index(file.read(name)) for name in file.namelist()]
    for place in (start + offset for start in starts for offset in (0, 9)):
        path.write_bytes(data[:place] + bytes([data[place] ^ 1]) + data[place + 1 :])
        with pytest.raises(BridgeError, match="damaged"):
            bridge.load(path)


def manifest_with(**changes):
    return lambda data: json.dumps(json.loads(data) | changes)


def replacing(old, new):
    return lambda data: data.replace(old, new)


NATIVE = b"""func.func @main(%x: tensor<f32>) -> tensor<f32> {
  %0 = stablehlo.custom_call @anything(%x) : (tensor<f32>) -> tensor<f32>
  return %0 : tensor<f32> }"""
REFUSALS = [
    (HYBRID, archive.MANIFEST, manifest_with(version=archive.VERSION + 1), f"format version {archive.VERSION + 1}"),
    (HYBRID, archive.MANIFEST, manifest_with(dialects=["optics"]), "dialect optics, which is not installed"),
    (HYBRID, archive.MANIFEST, manifest_with(signature=[]), "signature is malformed"),
    (HYBRID, archive.MANIFEST, manifest_with(weights=["w"]), "signature does not match"),
    (HYBRID, archive.MANIFEST, replacing(b'"result": 1', b'"result": 0'), "results do not match"),
    (HYBRID, archive.MANIFEST, lambda _: b"[" * 100_000, "nests too deeply"),
    (HYBRID, archive.MANIFEST, lambda data: data + b" " * (16 << 20), "too large"),
    (HYBRID, archive.HYBRID, replacing(b"quantum.ry", b"acme.absent"), "not registered: acme.absent"),
    (HYBRID, archive.HYBRID, replacing(b"wires = [1, 2]", b"wires = [1, 9]"), "wire 9 is out of range"),
    (HYBRID, archive.HYBRID, lambda _: NATIVE, "custom call"),
    (HYBRID, archive.HYBRID, lambda _: b"module {" * 10_000, "more than 200 brackets"),
    (CLASSICAL, archive.PORTABLE, lambda data: data[: len(data) // 2], "cannot be read"),
    (CLASSICAL, archive.PORTABLE, replacing(b"StableHLO_v1", b"StableHLO_v9"), "needs StableHLO 9"),
    (CLASSICAL, archive.WEIGHTS, lambda data: data[:-4], "cannot be read"),
    (CLASSICAL, archive.WEIGHTS, lambda _: safetensors.torch.save({"weight": torch.ones(2)}), "no weight weight"),
]


@pytest.mark.parametrize(("source", "name", "change", "message"), REFUSALS, ids=[row[3] for row in REFUSALS])
def test_a_sound_archive_with_bad_contents_is_refused(source, name, change, message, tmp_path):
    with pytest.raises(BridgeError, match=message):
        bridge.load(altered(source, tmp_path / "p.hlob", name, change))


def test_other_files_are_refused(tmp_path):
    torch.save(torch.ones(1), tmp_path / "pickled")
    altered(HYBRID, tmp_path / "deflated", None, None, zipfile.ZIP_DEFLATED)
    cases = {"pickled": "not a saved program", "deflated": "compressed", "absent": "cannot read", "": "regular file"}
    for name, message in cases.items():
        with pytest.raises(BridgeError, match=message):
            bridge.load(tmp_path / name)
