"""IRDL out, against a stock `torch-mlir-opt`, and IRDL in."""

import pytest
import torch
from torch import Tensor

import bridge
from bridge import BridgeError, ext
from dialects import dsp
from dialects import quantum as qu
from tests.helpers import assert_matches_eager, blamed_code, custom_op, opt

X = torch.ones(2, 3)


def hybrid(x, wire):
    q, m = qu.measure(qu.cnot(qu.ry(qu.alloc(2), dsp.decimate(x, 2).sum(), 0), 0, 1), 0)
    q = bridge.cond(m, lambda q: qu.x(q, wire), None, (q,))
    return qu.expval(q, "IZ"), x[wire]


@pytest.fixture(scope="module")
def verify(tmp_path_factory):
    exported, path = bridge.export(hybrid, (X, torch.tensor(1))), tmp_path_factory.mktemp("irdl") / "ops.irdl"
    exported.write_mlir(path, "irdl")
    return exported.mlir(), lambda text: opt("torch-mlir-opt", text, f"--irdl-file={path}")


def test_a_stock_tool_verifies_the_hybrid_stage_with_the_irdl(verify):
    text, errors = verify
    assert errors(text) == "" and "unregistered" in opt("torch-mlir-opt", text)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"dsp.decimate"', '"dsp.decimal"', "unregistered operation"),
        ("{factor = 2 : i64}", "", '"factor" is expected'),
        ("factor = 2 : i64", "factor = 2.0 : f64", "does not satisfy the constraint"),
        ('"dsp.decimate"(%x) {factor = 2 : i64} : (', '"dsp.fir"(%x) : (', "expects exactly 2 operands"),
        ('"dsp.decimate"(%x) {factor = 2 : i64}', '"quantum.state"(%x)', "expected base type 'quantum.register'"),
    ],
)
def test_a_stock_tool_rejects_wrong_text_with_the_irdl(verify, old, new, message):
    text, errors = verify
    assert old in text and message in errors(text.replace(old, new))


def test_what_irdl_cannot_hold_is_refused():
    @custom_op("unholdable::first")
    def first(x: Tensor) -> Tensor:
        return x + 1

    @custom_op("unholdable::second")
    def second(x: Tensor, mode: str) -> Tensor:
        return x + 1

    ext.declare_op(first, name="unholdable.First")
    ext.declare_op(second, attributes={"mode": "#unholdable.mode<{}>"})
    with pytest.raises(BridgeError, match="cannot hold the name unholdable.First") as caught:
        bridge.export(lambda x: first(x), (X,)).mlir("irdl")
    assert "first(x)" in blamed_code(caught.value)
    with pytest.raises(BridgeError, match="the keyword in #unholdable.mode<a>"):
        bridge.export(lambda x: second(x, "a"), (X,)).mlir("irdl")


THEIRS = """
irdl.dialect @chip {
  irdl.attribute @mode {
    %name = irdl.base "#builtin.string"
    irdl.parameters(name: %name)
  }
  irdl.type @buffer {
    %size = irdl.base "#builtin.integer"
    irdl.parameters(size: %size)
  }
  irdl.operation @mac {
    %t = irdl.base "!builtin.tensor"
    %integer = irdl.base "#builtin.integer"
    %mode = irdl.base @chip::@mode
    irdl.operands(a: %t, b: %t, c: optional %t)
    irdl.results(out: %t)
    irdl.attributes {"shift" = %integer, "mode" = %mode}
  }
  irdl.operation @negate {
    %t = irdl.base "!builtin.tensor"
    irdl.operands(x: %t)
    irdl.results(out: %t)
  }
  irdl.operation @fill {
    %t = irdl.base "!builtin.tensor"
    %buffer = irdl.base @chip::@buffer
    irdl.operands(x: %t)
    irdl.results(out: %buffer)
  }
}
"""


@pytest.fixture(scope="module")
def _chip():
    assert ext.load_irdl(THEIRS) == ["chip.mac", "chip.negate", "chip.fill"]


@pytest.mark.usefixtures("_chip")
def test_torch_ops_are_bound_to_a_users_irdl(tmp_path):
    @custom_op("mine::multiply")
    def multiply(a: Tensor, b: Tensor, shift: int = 0, mode: str = "wrap") -> Tensor:
        return a * b * 2**shift

    @custom_op("chip::negate")
    def negate(x: Tensor) -> Tensor:
        return -x

    @custom_op("chip::fill")
    def fill(x: Tensor) -> Tensor:
        return x.flatten().clone()

    buffer = ext.OpaqueType(
        "chip.buffer", {"size": "i32"}, lambda shape, _: shape, lambda n: ([n], torch.float32), fill
    )
    ext.declare_op(fill, results={0: buffer})
    ext.declare_op(multiply, name="chip.mac", attributes={"shift": "i8", "mode": '#chip.mode<"{}">'})
    for op in (multiply, negate):
        bridge.register_lowering(op)(op._init_fn)
    assert ext.load_irdl("\N{BYTE ORDER MARK}// again\r\n" + THEIRS.replace("\n", "\r\n"))[0] == "chip.mac"
    text = assert_matches_eager(lambda x: negate(multiply(x, x + 1, 2)), X).mlir()
    assert '{mode = #chip.mode<"wrap">, shift = 2 : i8}' in text and bridge.parse(text).mlir() == text
    exported = bridge.export(lambda x: (fill(x), negate(x))[1], (X,))
    assert "!chip.buffer<6 : i32>" in exported.mlir()
    for irdl in (THEIRS, exported.mlir("irdl")):
        (tmp_path / "chip.irdl").write_text(irdl)
        assert opt("torch-mlir-opt", text + exported.mlir(), f"--irdl-file={tmp_path}/chip.irdl") == ""
    with pytest.raises(BridgeError, match="not valid: .*tensor<3xf32>") as caught:
        bridge.export(lambda x: multiply(x, x[0]), (X,))
    assert "multiply(x" in blamed_code(caught.value)


@pytest.mark.usefixtures("_chip")
@pytest.mark.parametrize(
    ("schema", "name", "message"),
    [
        ("(Tensor a, int shift, str mode) -> Tensor", "chip.mac", r"operands \(single\), but"),
        ("(Tensor a, Tensor b, int shift) -> Tensor", "chip.mac", r"the IRDL has \['mode', 'shift'\]"),
        ("(Tensor a) -> (Tensor, Tensor)", "chip.negate", "the results"),
        ("(Tensor[] a) -> Tensor", "chip.negate", r"\(variadic\)"),
        ("(Tensor a) -> Tensor", "chip.other", "has no op chip.other"),
    ],
)
def test_an_op_that_does_not_fit_is_refused_by_name(schema, name, message):
    op = torch.library.custom_op("mine::misfit", lambda *_: None, mutates_args=(), schema=schema)
    with pytest.raises(BridgeError, match=message) as caught:
        ext.declare_op(op, name=name)
    assert "mine.misfit" in caught.value.cause and name in caught.value.cause


def one_op(body, dialect="broken"):
    return f"irdl.dialect @{dialect} {{\n irdl.operation @op {{\n {body}\n irdl.operands(x: %t)\n }}\n}}"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "must hold irdl.dialect"),
        ("func.func @f() { return }", "must hold irdl.dialect"),
        (b"irdl", "not a bytes"),
        ("irdl.dialect @broken {", "not valid IRDL"),
        ("[" * 10**5, "nests more than"),
        (one_op("%t = irdl.any") * 2, "redefinition"),
        (one_op("%t = irdl.any", "math"), "a dialect named math"),
        (one_op("%t = irdl.any", "vhlo"), "a dialect named vhlo"),
        (one_op('%t = irdl.base "!no.such"'), "cannot load .*no.such"),
        (one_op('%t = irdl.c_pred "true"'), "cannot load"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_bad_irdl_is_refused_and_defines_nothing(text, message):
    with pytest.raises(BridgeError, match=message):
        ext.load_irdl(text)
    with ext.mlir_context() as context:
        assert not context.is_dialect_loaded("broken")
