"""The forms for other tools, each run by a real consumer: IREE, StableHLO's interpreter and JAX."""

import jax
import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import bridge
from bridge import BridgeError, ext
from bridge.adapters.mlir import stablehlo
from dialects import dsp
from dialects import quantum as qu
from scripts.ir_size import DYNAMIC, Block
from tests.helpers import blamed_code, on_iree, op_names, opt

X = torch.tensor([[0.5, -1.0, 2.0, 0.5, 3.0], [4.0, -0.25, -2.0, 1.0, 0.0]])


def many_kinds(x, rows):
    y = x.sin() if x.sum() > 0 else x * 2
    while y.abs().sum() < 50:
        y = y * 2
    y = bridge.switch(rows[0], [torch.neg, torch.exp, torch.tanh], (y,))
    values, order = x.sort(descending=True, stable=True)
    added = x.index_add(0, rows, x[[0, 0, 1]])
    factor = torch.linalg.cholesky(x @ x.T)
    return y, values, order, added, x.cumsum(1), (x * 9).abs().to(torch.uint8) // 2, x.argmax(1), x.erf(), factor


def test_the_linalg_stage_runs_on_iree():
    rows = torch.tensor([1, 0, 1])
    text = bridge.export(many_kinds, (X, rows)).mlir("linalg")
    assert {name.partition(".")[0] for name in op_names(text)} <= {"arith", "func", "linalg", "math", "scf", "tensor"}
    assert {"scf.if", "scf.while"} < set(op_names(text))
    main = on_iree(text)
    for x in (X, -X):
        *results, status = main(x, rows)
        assert_close(tuple(results), many_kinds(x, rows))
        assert status[0] == 0
    assert main(X, torch.tensor([1, 0, 7]))[-1][1] == 7


def test_a_circuit_runs_on_iree_in_linalg():
    def circuit(x):
        return qu.probs(qu.cnot(qu.ry(qu.alloc(2, dtype=torch.complex64), x, 0), 0, 1))

    x = torch.tensor(0.7)
    assert_close(on_iree(bridge.export(circuit, (x,)).mlir("linalg"))(x)[0], circuit(x))


def test_what_linalg_cannot_say_is_refused_by_name():
    with pytest.raises(BridgeError, match="no form for stablehlo.fft") as caught:
        bridge.export(lambda x: torch.fft.rfft(x).abs(), (X,)).mlir("linalg")
    assert "rfft" in blamed_code(caught.value)


def test_a_transformer_block_is_short_and_runs_at_several_sizes():
    block = Block().eval()
    exported = bridge.export(block, (torch.randn(3, 5, 64),), dynamic_shapes=DYNAMIC)
    plain = exported.mlir("stablehlo", workarounds=False, inline_weights=True)
    assert len(op_names(plain)) < 250 and "gather" not in plain and "gather" in exported.mlir("stablehlo")
    assert op_names(plain).count("stablehlo.get_dimension_size") == 2
    main, parsed = on_iree(exported.mlir("linalg", inline_weights=True)), bridge.parse(plain).compile()
    for sizes in ((3, 5), (1, 1), (2, 9)):
        x = torch.randn(*sizes, 64)
        assert_close((main(x)[0], parsed(x)), (block(x),) * 2)


def in_a_loop(x):
    return bridge.for_loop(2, lambda i, y: (y * x).sin() + y.mean(0), x)[:, 0].sum(0) * x.shape[0]


@pytest.mark.parametrize("make", [Block, lambda: in_a_loop, lambda: lambda x: x.flatten(0, 1).softmax(0)[1:].square()])
def test_the_backward_program_has_dynamic_sizes_too(make):
    program = make()
    derivative = bridge.export(program, (torch.randn(3, 5, 64),), dynamic_shapes=DYNAMIC).differentiate()
    weights = list(derivative.forward.weights.values())
    forward = derivative.forward.compile()
    text = derivative.backward.mlir("stablehlo", workarounds=False)
    assert "tensor<?x?x64xf32>" in text
    # StableHLO cannot refine the sizes of a loop's results.
    parsed = derivative.backward if program is in_a_loop else bridge.parse(text)
    for backward, sizes in ((parsed.compile(), (2, 7)), (derivative.backward.compile(), (4, 2))):
        inputs = [torch.randn(*sizes, 64, requires_grad=True), *weights]
        with torch.no_grad():
            y, *more = torch.utils._pytree.tree_leaves(forward(inputs[0]))
            saved = [*(inputs[k] for k in derivative.split.saved_inputs), *more]
            names = [parameter.name.partition("_") for parameter in derivative.backward.parameters]
            found = backward(*(saved[int(k)] if kind == "saved" else y.cos() for kind, _, k in names))
        expected = torch.autograd.grad(program(inputs[0]), inputs, y.cos())
        assert_close(tuple(torch.utils._pytree.tree_leaves(found)), expected, atol=1e-4, rtol=1e-4)  # Sums in float32.


def feedback(x):
    q, m = qu.measure(qu.ry(qu.alloc(1), dsp.decimate(x, 2).sum(), 0), 0)
    q = bridge.for_loop(3, lambda i, q: qu.rx(q, x[0, i], 0), q)
    return qu.expval(bridge.cond(m, lambda q: qu.x(q, 0), None, (q,)), "Z")


@pytest.mark.parametrize("stage", ["stablehlo", "linalg"])
def test_a_kept_dialect_stays_while_all_else_is_lowered(stage, tmp_path):
    exported = bridge.export(feedback, (X,))
    exported.write_mlir(tmp_path / "ops.irdl", "irdl")
    text = exported.mlir(stage, keeps=["quantum"])
    dialects = {name.partition(".")[0] for name in op_names(text)}
    assert {"quantum", "scf", stage} <= dialects and not dialects & {"dsp", "bridge"}
    assert opt("torch-mlir-opt", text, f"--irdl-file={tmp_path}/ops.irdl") == ""
    assert [name for name in op_names(exported.mlir(stage, keeps=["dsp"])) if name.startswith(("dsp", "quantum"))] == [
        "dsp.decimate"
    ]


def test_wrong_forms_are_refused():
    exported = bridge.export(torch.sin, (X,))
    for stage, keeps, message in (("hybrid", ["dsp"], "one form"), ("linalg", ["dps"], "no dialect dps")):
        with pytest.raises(BridgeError, match=message):
            exported.mlir(stage, keeps=keeps)


def interpreted(artifact, *tensors):
    with ext.mlir_context() as context:
        module = stablehlo.deserialize_portable_artifact(context, artifact)
        results = stablehlo.eval_module(module, [ext.ir.DenseElementsAttr.get(x.numpy()) for x in tensors])
        return [torch.tensor(np.array(ext.ir.DenseElementsAttr(y))) for y in results]


@pytest.mark.parametrize("version", [None, "1.8.0", "0.9.0"])
def test_bytecode_runs_on_stablehlos_interpreter(version):
    model = nn.Sequential(nn.Linear(5, 3), nn.Tanh())
    artifact = bridge.export(model, (X,)).bytecode(version, inline_weights=True)
    assert f"StableHLO_v{version or stablehlo.get_current_version()}".encode() in artifact[:40]
    assert_close(interpreted(artifact, X), [model(X)])


def test_a_version_that_cannot_hold_the_program_is_refused():
    exported = bridge.export(lambda x: x.tan(), (X,), keep_whole=[torch.ops.aten.tan])
    with pytest.raises(BridgeError, match="0.9.0 cannot hold .*composite") as caught:
        exported.bytecode("0.9.0")
    assert "tan()" in blamed_code(caught.value)
    for version in ("1.8", "99.0.0", "0.1.0", 1.8):
        with pytest.raises(BridgeError, match="not a version"):
            exported.bytecode(version)


def as_torch(tree):
    return jax.tree.map(lambda array: torch.from_numpy(np.array(array)), tree)


class Lookup(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.wide = nn.Embedding(6, 4), nn.Parameter(torch.rand(4, dtype=torch.float64))

    def forward(self, ids, scale):
        y = (self.table(ids) * self.wide).float()
        return {"y": y * scale if y.sum() > 0 else y - scale, "best": y.argmax(-1).int()}


@torch.no_grad()
def test_a_jax_function_closes_over_its_weights_and_reports_a_failed_check():
    model, ids, scale = Lookup(), torch.tensor([[1, 5, 2]]), torch.tensor(2.0)
    function = bridge.export(model, (ids, scale), dynamic_shapes=[{0: torch.export.Dim("rows")}, None]).to_jax()
    for given in (ids, torch.tensor([[0, 0, 1], [3, 4, 5]])):
        for run in (function, jax.jit(function)):
            assert_close(as_torch(run(jax.numpy.array(given.numpy()), scale=scale.numpy())), model(given, scale))
    batched = jax.vmap(function, (None, 0))(ids.numpy(), jax.numpy.array([2.0, 3.0]))
    assert_close(as_torch(batched["y"][1]), model(ids, scale + 1)["y"])
    with pytest.raises(IndexError, match="6"):
        function(np.array([[0, 6, 0]]), scale.numpy())
    with pytest.raises(Exception, match="IndexError.* 6"):
        jax.block_until_ready(jax.jit(function)(np.array([[0, 6, 0]]), scale.numpy()))
    with pytest.raises(BridgeError, match=r"ids is int64\[2\], but the program takes i64\[\?,3\]"):
        function(np.array([0, 1]), scale.numpy())


def test_a_jax_function_takes_a_seed_and_returns_changed_inputs():
    exported = bridge.export(lambda x, count: (x + torch.rand(5), count.add_(1) * 2), (X, torch.tensor(1)))
    function = jax.jit(exported.to_jax())
    y, doubled, count = function(X.numpy(), np.int32(-3), seed=7)
    assert (doubled, count) == (-4, -2)
    assert_close(as_torch(y), exported.compile().executable([X, torch.tensor(1)], torch.tensor(7))[0])
    with pytest.raises(BridgeError, match="seed="):
        function(X.numpy(), np.int32(0))
    with pytest.raises(BridgeError, match="does not fit in JAX's 32 bits"):
        exported.to_jax()(X.numpy(), np.int64(2**40), seed=2**63)


def test_a_jax_function_never_rounds_64_bits():
    def circuit(angle):
        return qu.state(qu.rx(qu.alloc(1), angle, 0))

    angle = torch.tensor(0.3, dtype=torch.float64)
    function = bridge.export(circuit, (angle,)).to_jax()
    for given in (angle.numpy(), jax.numpy.array(0.3)):
        with pytest.raises(BridgeError, match="jax_enable_x64"):
            function(given)
    with jax.enable_x64(True):
        assert_close(as_torch(jax.jit(function)(angle.numpy())), circuit(angle), atol=1e-15, rtol=0)
