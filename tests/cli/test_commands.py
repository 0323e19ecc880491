import math
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import bridge
from bridge import BridgeError
from bridge.cli.inputs import dynamic_dims, read_input
from bridge.cli.main import build_parser, main
from tests.helpers import filecheck, on_iree, run_python

SOURCE = """
import torch, bridge

def wave(x):
    return torch.cond(x.sum() > 0, lambda: x.sin(), lambda: x * torch.tensor([1.0, 2.0]), ())

def branching(x):
    return x if x.sum() > 0 else x[0]

def noise():
    return torch.rand(2)

layer = torch.nn.Linear(2, 1)
layer.load_state_dict({"weight": torch.tensor([[2.0, 3.0]]), "bias": torch.tensor([0.5])})
norm = torch.nn.BatchNorm1d(2)
"""


@pytest.fixture
def cli(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    Path("model.py").write_text(SOURCE)

    def run(line, fails=False):
        status = main(line.split())
        output, errors = capsys.readouterr()
        assert (status, output if fails else errors) == (int(fails), ""), errors
        return errors if fails else output

    return run


def test_every_stage_prints(cli):
    expected = {
        "fx": "higher_order.cond",
        "hybrid": "scf.if",
        "optimized": "scf.if",
        "runtime": "stablehlo.if",
        "kernels": "no native kernels",
        "stablehlo": "stablehlo.if",
    }
    for stage, text in expected.items():
        assert text in cli(f"export model.py:wave --input f32[2] --stage {stage}")


def test_text_parses_back_and_runs_after_an_edit(cli):
    cli("export model.py:wave --input f32[2] -o wave.mlir")
    text = Path("wave.mlir").read_text()
    assert cli("export wave.mlir") == cli("opt wave.mlir") == text
    assert cli("run wave.mlir --input [-1,-2]") == "f32[2] [-1., -4.]\n"
    Path("wave.mlir").write_text(text.replace("stablehlo.sine", "stablehlo.negate"), encoding="utf-16", newline="\r\n")
    np.save("x.npy", np.array([1, 2], "float32"))
    assert cli("run wave.mlir --input x.npy --target xla") == "f32[2] [-1., -2.]\n"
    filecheck(cli("opt wave.mlir --passes scf-to-stablehlo,cse"), "CHECK: stablehlo.if")


def test_elided_text_is_not_run(cli):
    cli("export model.py:wave --input f32[2] --elide 1 -o wave.mlir")
    assert "elided" in cli("run wave.mlir --input [1,2]", fails=True)


def test_dump_dir_has_the_ir_after_each_pass(cli):
    cli("run model.py:wave --input f32[2] --dump-dir dump")
    names = sorted(path.name for path in Path("dump").iterdir())
    assert names[0] == "000-hybrid.mlir"
    assert any("scf-to-stablehlo" in name for name in names)
    assert cli(f"run dump/{names[-1]} --input [-1,-2]") == "f32[2] [-1., -4.]\n"


def test_the_seed_repeats_a_run(cli):
    first, again, other = (cli(f"run model.py:noise --seed {seed}") for seed in (1, 1, 2))
    assert first == again != other


@pytest.mark.parametrize("stage", ["hybrid", "stablehlo"])
@pytest.mark.parametrize("place", ["file", "inline"])
def test_weights_travel_with_dynamic_ir(cli, stage, place):
    cli(f"export model.py:layer --input f32[batch,2] --stage {stage} --weights {place} -o out.mlir")
    assert Path("out.safetensors").exists() == (place == "file")
    assert "tensor<?x2xf32>" in Path("out.mlir").read_text()
    assert cli("run out.mlir --input [[1,1]]") == "f32[1,1] [[5.5]]\n"


def test_trouble_with_the_weights_file(cli):
    export = "export model.py:layer --input f32[2] -o out.mlir"
    cli(export)
    cli(export)
    weights = Path("out.safetensors")
    weights.write_bytes(weights.read_bytes()[:-3])
    assert "truncated" in cli("run out.mlir --input [1,1]", fails=True)
    assert "did not write" in cli(export, fails=True)
    weights.unlink()
    assert "missing" in cli("run out.mlir --input [1,1]", fails=True)
    assert "changes" in cli("export model.py:norm --input f32[3,2] --weights inline", fails=True)


def test_archives_need_no_other_argument(cli):
    torch.export.save(torch.export.export(nn.ReLU(), (torch.tensor([-1.0, 2.0]),)), "relu.pt2")
    assert cli("run relu.pt2") == "f32[2] [0., 2.]\n"
    assert cli("run relu.pt2 --input [3,-4]") == "f32[2] [3., 0.]\n"
    assert 'composite "aten.relu"' in cli("export relu.pt2 --keep-whole aten.relu")
    Path("cut.pt2").write_bytes(Path("relu.pt2").read_bytes()[:500])
    torch.save({"weight": torch.ones(1)}, "checkpoint.pt2")
    with zipfile.ZipFile("other.pt2", "w") as archive:
        archive.writestr("notes.txt", "nothing")
    for name in ("cut.pt2", "checkpoint.pt2", "other.pt2"):
        message = cli(f"run {name}", fails=True)
        assert message.startswith(f"hlo-bridge: error: {name} is ")
        assert "torch.export.save" in message


@pytest.mark.parametrize(
    "text",
    [
        "f32[4,8]",
        "float32[4, 8]",
        "4x8xf32",
        "tensor<4x8xf32>",
        "torch.float32[4,8]",
        "F32(4, 8)",
        "f32[n=4,8]",
        "?x8xf32",
    ],
)
def test_shapes_as_people_type_them(text):
    tensor = read_input(text)
    assert (tensor.shape, tensor.dtype) == ((4, 8), torch.float32)
    assert list(dynamic_dims(text)) == ([0] if "?" in text or "=" in text else [])


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("run absent.py:f", "no file absent.py"),
        ("run absent.mlir", "cannot read absent.mlir"),
        ("run absent.pt2", "cannot read absent.pt2"),
        ("run model.py:wav", "it has wave"),
        ("run model.py", "does not name a program"),
        ("run model.py:wave", "missing a required argument"),
        ("run model.py:wave --input f33[2]", "no dtype"),
        ("run model.py:wave --input f32[-2]", "not whole numbers"),
        ("run model.py:wave --input 0,3", "ambiguous"),
        ("run model.py:layer --input f32[3]", "cannot be captured"),
        ("run model.py:branching --input f32[2]", "model.py:8: return x if"),
        ("export model.py:wave --input f32[2] --stage llvm", "no stage"),
        ("export model.py:wave --input f32[2] -o absent/out.mlir", "cannot write"),
        ("run broken.mlir", "at broken.mlir:"),
        ("opt model.py", "not valid IR"),
    ],
)
def test_mistakes_get_a_short_message(cli, line, message):
    Path("broken.mlir").write_text("func.func @main() {\n  stablehlo.add\n}")
    errors = cli(line, fails=True)
    assert message in errors
    assert len(errors.splitlines()) <= 4


def test_a_fresh_process_prints_the_same_text_and_no_noise(cli, tmp_path):
    done = run_python("-m", "bridge", "export", "model:wave", "--input", "f32[2]", cwd=tmp_path, PYTHONHASHSEED="1")
    assert (done.stdout, done.stderr) == (cli("export model.py:wave --input f32[2]"), "")


def test_help_imports_no_library():
    done = run_python("-X", "importtime", "-m", "bridge", "run", "--help")
    assert "--input" in done.stdout
    assert not {"torch", "jax", "numpy"} & {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}


@pytest.mark.parametrize(
    ("text", "shape", "dynamic"),
    [
        ("fp32[4x8]", (4, 8), []),
        ("'4X8Xf32'", (4, 8), []),
        ("f32[None, -1, 2]", (4, 4, 2), [0, 1]),
        ("f32[?x3]", (4, 3), [0]),
    ],
)
def test_types_as_other_libraries_write_them(text, shape, dynamic):
    assert (read_input(text).shape, read_input(text).dtype) == (shape, torch.float32)
    assert dynamic_dims(text) == dict.fromkeys(dynamic, torch.export.Dim.DYNAMIC)


def test_a_thousands_separator_is_not_taken_for_two_sizes():
    with pytest.raises(BridgeError, match="not whole numbers"):
        read_input("f32[1,000]")


def test_an_archive_with_a_damaged_weight_is_refused(tmp_path, capsys):
    layer, path = torch.nn.Linear(4, 4), tmp_path / "layer.pt2"
    torch.export.save(torch.export.export(layer, (torch.ones(4),)), path)
    weight = layer.weight.detach().numpy().tobytes()
    path.write_bytes(path.read_bytes().replace(weight, weight[::-1]))
    assert main(["run", str(path)]) == 1
    assert "checksums do not match" in capsys.readouterr().err


@pytest.mark.parametrize(
    "line",
    [
        "export model.py:layer --input f32[2] -o model.py",
        "export model:layer --input f32[2] -o ./model.py",
        "export model.py:layer --input f32[2] -o link",
        "export model.py:layer --input x.npy -o x.npy",
        "export model.py:layer --input f32[2] --import extra_ops.py -o extra_ops.py",
        "export in.mlir --stage stablehlo -o in.mlir",
        "export in.mlir --weights inline -o in.safetensors",
        "draw in.mlir -o in.mlir",
        "opt in.mlir --elide -o in.mlir",
        "opt in.mlir -o in.safetensors",
    ],
)
def test_the_output_never_replaces_an_input(cli, line, monkeypatch):
    monkeypatch.delitem(sys.modules, "model", raising=False)
    bridge.export(nn.Linear(2, 1), (torch.ones(2),)).write_mlir("in.mlir")
    np.save("x.npy", np.ones(2, "float32"))
    Path("extra_ops.py").write_text("# Ops.")
    Path("link").symlink_to("model.py")
    before = {path: path.read_bytes() for path in Path().glob("*.*")}
    assert "which this command reads" in cli(line, fails=True)
    assert {path: path.read_bytes() for path in Path().glob("*.*")} == before


def test_opt_may_rewrite_its_module_in_place(cli):
    cli("export model.py:layer --input f32[2] -o in.mlir")
    cli("opt in.mlir --passes cse -o in.mlir")
    assert cli("run in.mlir --input [1,1]") == "f32[1] [5.5]\n"


@pytest.mark.parametrize("text", ["f32[3]", "tensor<3xf32>", "3xf32", "torch.float32[3]", "F32(3)", "'f32[3]'", "f32"])
def test_bind_takes_no_type_in_any_spelling(cli, text):
    assert "needs values" in cli(f"export torch:sin --input {text} --bind", fails=True)


def test_values_that_look_like_options():
    texts = ["-Inf", "-INF:f64", "-Infinity", "-∞", "-NaN", "-nan", "-.5", "-1E3", "\ufeff-2", "'-2'"]
    arguments = build_parser().parse_args(["run", "p.py:f", "--input", *texts, "--seed", "-1"])
    want = [-math.inf] * 4 + [math.nan] * 2 + [-0.5, -1000, -2, -2]
    assert [read_input(text).item() for text in arguments.inputs] == pytest.approx(want, nan_ok=True, rel=0)


def test_a_program_is_saved_with_its_gradients(cli):
    cli("export model.py:layer --input f32[2] --gradients -o layer.hlob")
    x = torch.ones(2, requires_grad=True)
    assert torch.autograd.grad(bridge.load("layer.hlob")(x), x)[0].tolist() == [2, 3]
    assert "only a saved program" in cli("export model.py:layer --input f32[2] --gradients", fails=True)


def test_each_way_out_has_a_flag(cli):
    linalg = cli("export model.py:layer --input f32[2] --stage linalg --weights inline")
    cli("export model.py:layer --input f32[2] --bytecode 1.8.0 --weights inline -o layer.bc")
    assert b"StableHLO_v1.8.0" in Path("layer.bc").read_bytes()[:40]
    assert [on_iree(code)(torch.ones(2))[0].item() for code in (linalg, Path("layer.bc").read_bytes())] == [5.5, 5.5]
    cli("export model.py:layer --input f32[2] --bytecode -o other.bc")
    assert Path("other.safetensors").exists()
    assert "goes to a file" in cli("export model.py:layer --input f32[2] --bytecode", fails=True)
    Path("own.py").write_text("from dialects import dsp\ndef thin(x):\n    return dsp.decimate(x.flatten(), 2)")
    text = cli("export own.py:thin --input f32[n,4] --stage stablehlo --keeps dsp --no-workarounds")
    assert '"dsp.decimate"' in text and "dynamic_reshape" in text
    Path("fuse.py").write_text("import bridge, torch\nall = [bridge.pattern(lambda x: x.sin(), torch.tanh)]")
    assert "tanh" in cli("export model.py:wave --input f32[2] --passes fuse.py:all,cse")
    assert "irdl.operation @decimate" in cli("export own.py:thin --input f32[8] --stage irdl")
    assert "tensor<?x2xf32>" in cli("export model.py:layer --input f32[n,2] --backward")
