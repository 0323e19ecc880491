import shutil
from xml.etree import ElementTree

import pytest
import torch

import bridge
from bridge.dynamo import Recorder, compare, read_recording
from bridge.dynamo.pictures import draw, to_dot
from tests.helpers import run_python

needs_graphviz = pytest.mark.skipif(not shutil.which("dot"), reason="Graphviz is not installed")


def program(x):
    y = torch.nn.functional.silu(x)
    if y.sum() > 0:
        return y * 2
    return y - 1


def record(backend, *sizes, **settings):
    torch.compiler.reset()
    f = torch.compile(program, backend=backend, **settings)
    for size in sizes:
        torch.testing.assert_close(f(torch.ones(size)), program(torch.ones(size)))


@pytest.fixture(scope="module")
def recording(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bridge")
    record("bridge", 3, 4, options={"dump_dir": folder})
    return folder


def test_the_index_says_why_each_graph_exists(recording):
    records = read_recording(recording)
    assert [record.cause for record in records] == ["first call", "graph break", "recompile", "recompile"]
    first, resumed, again, _ = records
    assert "if y.sum() > 0" in first.ends_at and resumed.cause_at == first.ends_at and resumed.reason == first.ends_with
    assert "size mismatch at index 0" in again.reason and __file__ in again.cause_at
    index = (recording / "index.txt").read_text()
    assert again.reason in index and first.ends_at in index


def test_each_stage_is_written(recording):
    assert "silu" in (recording / "000/dynamo.py").read_text() and "silu" in (recording / "000/dynamo.dot").read_text()
    program = recording / "000/programs/000"
    assert "aten.silu" in (program / "aten.py").read_text()
    assert "aten.mul" in (program / "decomposed.py").read_text()
    for stage in ("hybrid", "optimized", "runtime"):
        assert "stablehlo.multiply" in (program / f"{stage}.mlir").read_text()


def test_the_backward_program_is_written(tmp_path):
    torch.compile(lambda x: x.sin(), backend=Recorder("bridge", tmp_path))(torch.ones(2, requires_grad=True))
    assert "stablehlo.cosine" in (tmp_path / "000/programs/000/backward-hybrid.mlir").read_text()


def test_nothing_is_overwritten_and_graphviz_is_optional(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", "")
    record(Recorder("eager", tmp_path), 3)
    first = (tmp_path / "000/dynamo.py").read_text()
    record(Recorder(lambda module, inputs: module.forward, tmp_path), 5)
    assert [record.backend for record in read_recording(tmp_path)] == ["eager", "eager", "<lambda>", "<lambda>"]
    assert (tmp_path / "000/dynamo.py").read_text() == first
    assert sorted(path.suffix for path in (tmp_path / "000").glob("dynamo.*")) == [".dot", ".py"]


def test_comparing_recordings(recording, tmp_path):
    record(Recorder("eager", tmp_path / "same"), 3, 4)
    record(Recorder("eager", tmp_path / "fewer"), 3)
    assert compare(recording, tmp_path / "same").same_dynamo_graphs
    different = compare(recording, tmp_path / "fewer")
    assert not different.same_dynamo_graphs and "002 only in the first" in str(different)


@needs_graphviz
def test_pictures(recording):
    assert (recording / "000/dynamo.png").read_bytes().startswith(b"\x89PNG")
    assert "aten.mul.Tensor" in (recording / "000/programs/000/decomposed.svg").read_text()


def graph_with(text):
    graph = torch.fx.Graph()
    graph.output(graph.call_function(print, (text,)))
    return graph


def test_quotes_are_escaped():
    assert r"""'a\"]; b'""" in to_dot(graph_with('a"]; b'))


@needs_graphviz
def test_users_text_stays_text(tmp_path):
    text = '"] <b>&lt; \\N {x|y}'
    draw(graph_with(text), tmp_path / "picture")
    assert repr(text) in [element.text for element in ElementTree.parse(tmp_path / "picture.svg").iter()]


def test_mistakes(tmp_path):
    with pytest.raises(bridge.BridgeError, match="no backend 'nothing'"):
        Recorder("nothing", tmp_path)
    with pytest.raises(bridge.BridgeError, match="not a recording"):
        compare(tmp_path / "absent", tmp_path)
    (tmp_path / "file").touch()
    with pytest.raises(RuntimeError, match="cannot use the folder"):
        record("bridge", 3, options={"dump_dir": tmp_path / "file"})


def test_the_example(tmp_path):
    done = run_python("examples/graph_dumps.py", tmp_path, "--other=eager", "--layers=1", "--tokens=2", PATH="")
    assert done.returncode == 0, done.stderr
    assert "Dynamo handed over the same graphs" in done.stdout and "why:  recompile" in done.stdout
