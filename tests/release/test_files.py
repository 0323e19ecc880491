"""The second promise: what users saved with the release opens, whole."""

import pickle
import zipfile
from pathlib import Path

import pytest
import torch

import bridge
from bridge.cli.main import main
from dialects import quantum as qu
from tests.release import programs

FILES = Path(__file__).parent / "files"


def assert_runs_as_eager(program, name):
    """Twice, so that a buffer which the program changes counts too."""
    make, inputs, _ = programs.SAVED[name]
    eager = make()
    for _ in range(2):
        want = torch.utils._pytree.tree_leaves(eager(*inputs))
        torch.testing.assert_close(torch.utils._pytree.tree_leaves(program(*inputs)), want)


@pytest.mark.parametrize("name", programs.SAVED)
def test_saved_programs(name):
    assert_runs_as_eager(bridge.load(FILES / f"{name}.hlob"), name)


@pytest.mark.parametrize("name", programs.TEXTS)
def test_ir_with_its_weights(name):
    path = FILES / f"{name}.mlir"
    assert_runs_as_eager(bridge.parse(path.read_text(), file=str(path)).compile(), name)


def unpickled(name):
    return pickle.loads((FILES / f"{name}.pickle").read_bytes())


def test_a_pickled_module_keeps_its_options():
    compiled, x = unpickled("network"), programs.values(5, 3)
    assert isinstance(compiled, bridge.CompiledModule)
    with torch.no_grad():
        torch.testing.assert_close(compiled(x), programs.network()(x))
    assert "stablehlo.composite" in compiled.mlir() and "tensor<?x3xf32>" in compiled.mlir()


@pytest.mark.parametrize(("name", "make"), [("layers", programs.layers), ("device", programs.Circuit)])
def test_pickled_quantum_modules_train(name, make):
    found = []
    for module in (unpickled(name), make()):
        result = module(programs.values(2))
        found.append((result, torch.autograd.grad(result.sum(), list(module.parameters()))))
    torch.testing.assert_close(*found)


def test_a_pickled_layer():
    embedding = unpickled("embedding")
    want = torch.tensor([0.36, 0.64, 0, 0], dtype=torch.float64)
    torch.testing.assert_close(qu.probs(embedding(torch.tensor([3.0, 4.0]))), want)


def test_an_archive_with_quantum_ops(capsys):
    x = programs.values(2)
    with torch.no_grad():
        got = bridge.compile(torch.export.load(FILES / "circuit.pt2"))(x)
        torch.testing.assert_close(got, programs.Circuit()(x))
    assert main(["export", str(FILES / "circuit.pt2")]) == 0
    assert "quantum.crx" in capsys.readouterr().out


def test_a_dynamo_recording_is_read_compared_and_continued(tmp_path):
    with zipfile.ZipFile(FILES / "recording.zip") as archive:
        archive.extractall(tmp_path)
    first, resumed = bridge.dynamo.read_recording(tmp_path)
    assert (first.cause, resumed.cause, resumed.function) == ("first call", "graph break", "with_a_break")
    assert first.decomposed_ops["aten.sin.default"] == 1 and "y.sum() > 0" in first.ends_at
    assert bridge.dynamo.compare(tmp_path, tmp_path).same_dynamo_graphs
    torch.compiler.reset()
    torch.compile(programs.with_a_break, backend=bridge.dynamo.Recorder("eager", tmp_path))(torch.ones(3))
    assert [record.folder for record in bridge.dynamo.read_recording(tmp_path)] == ["000", "001", "002", "003"]
