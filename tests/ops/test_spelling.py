"""Ops that are spelled as another tool has them. `tosa`'s and IREE's own tools are the reference."""

from collections.abc import Callable

import pytest
import torch
from torch import Tensor
from torch.testing import assert_close

import bridge
from bridge import BridgeError, ext
from tests.helpers import assert_matches_eager, blamed_code, custom_op, filecheck, op_names, opt

X = torch.linspace(-2, 2, 6).view(2, 3)


@custom_op("exact::start")
def start(
    x: Tensor,
    cores: int,
    gain: float,
    tile: list[int],
    mode: str,
    act: str,
    label: str,
    acc: torch.dtype,
    depth: int,
    wrap: bool,
    pads: list[int],
    rates: list[float],
    mask: int | None = None,
) -> Tensor:
    scale = cores * gain * sum(tile) * len(mode + act + label) * depth * sum(pads) * sum(rates)
    return (x * scale + wrap + (mask or 0)).to(acc)


ext.declare_op(
    start,
    name="NPU.DMA.Start",
    attributes={
        "cores": "i32",
        "gain": "f16",
        "tile": ext.Attribute("array<i16>", name="tileShape"),
        "mode": ext.Attribute("#NPU<mode {}>", cases=["fast", "exact"]),
        "act": ext.Attribute("i8", cases={"none": 0, "relu": 1}),
        "label": "symbol",
        "depth": ext.Attribute("ui4", within="config"),
        "wrap": ext.Attribute("unit", within="config"),
        "pads": "tensor<?x2xi32>",
        "rates": "[f32]",
        "mask": "si128",
    },
    constants={"engine": "#NPU.engine<dma>"},
)
bridge.register_lowering(start)(start._init_fn)
GOOD = {
    "cores": 4,
    "gain": 0.5,
    "tile": [8, 16],
    "mode": "fast",
    "act": "relu",
    "label": 'a"b',
    "acc": torch.float64,
    "depth": 15,
    "wrap": True,
    "pads": [0, 1, 2, 3],
    "rates": [0.25, 2.0],
    "mask": -7,
}


def test_names_and_attributes_are_exact_and_read_back(tmp_path):
    exported = bridge.export(lambda x: start(x, **GOOD), (X,))
    text = exported.mlir()
    assert (
        '"NPU.DMA.Start"(%x) {acc = f64, act = 1 : i8, config = {depth = 15 : ui4, wrap}, cores = 4 : i32, '
        'engine = #NPU.engine<dma>, gain = 5.000000e-01 : f16, label = @"a\\22b", mask = -7 : si128, '
        "mode = #NPU<mode fast>, pads = dense<[[0, 1], [2, 3]]> : tensor<2x2xi32>, "
        "rates = [2.500000e-01 : f32, 2.000000e+00 : f32], tileShape = array<i16: 8, 16>}"
    ) in text
    assert bridge.parse(text).mlir() == text
    exported.save(tmp_path / "p.hlob")
    for program in (exported.compile(), bridge.parse(text).compile(), bridge.load(tmp_path / "p.hlob")):
        assert_close(program(X), start(X, **GOOD))
    edited = text.replace("mode fast", "mode exact").replace(", wrap}", "}").replace("mask = -7 : si128, ", "")
    assert_close(bridge.parse(edited).compile()(X), start(X, **GOOD | {"mode": "exact", "wrap": False, "mask": None}))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("4 : i32", "4 : i64", "cores: 4 : i64 is not of type i32"),
        ("mode fast", "mode slow", "one of 'fast', 'exact'"),
        ("1 : i8", "2 : i8", "attribute act"),
        ("engine<dma>", "engine<alu>", "engine must be"),
        ("ui4, wrap", "ui4, warp", "no attribute warp"),
        ("array<i16", "array<i32", "tileShape"),
        ("(%x) {", "(%x, %x) {", "operand"),
    ],
)
def test_edited_text_is_verified(old, new, message):
    with pytest.raises(BridgeError, match=message):
        bridge.parse(bridge.export(lambda x: start(x, **GOOD), (X,)).mlir().replace(old, new))


@pytest.mark.parametrize(
    ("changed", "message"),
    [
        ({"cores": 2**31}, "cores .* i32 cannot hold 2147483648"),
        ({"depth": -1}, "ui4 cannot hold -1"),
        ({"gain": 1e6}, "f16 cannot hold"),
        ({"tile": [1 << 15]}, "i16 cannot hold"),
        ({"pads": [1, 2, 3]}, "cannot hold 3 numbers"),
        ({"mode": "a>, b = #x<y"}, "not one of its cases"),
    ],
)
def test_a_value_that_its_type_cannot_hold_is_refused(changed, message):
    with pytest.raises(BridgeError, match=message) as caught:
        bridge.export(lambda x: start(x, **GOOD | changed), (X,))
    assert "start(x" in blamed_code(caught.value)


def test_an_attribute_is_never_a_run_time_number():
    with pytest.raises(BridgeError, match="known only at run time"):
        bridge.export(lambda x, n: start(x, **GOOD | {"cores": n.item()}), (X, torch.tensor(2)))
    compiled = bridge.compile(lambda x, gain: start(x, **GOOD | {"gain": gain}))
    for gain in (0.5, 0.25, 2.0):
        assert_close(compiled(X, gain), start(X, **GOOD | {"gain": gain}))


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"name": "nodot"}, "not a name"),
        ({"name": 'a.b"c'}, "not a name"),
        ({"name": "NPU.DMA.Start"}, "already"),
        ({"name": "scf.if"}, "the compiler itself builds"),
        ({"name": "tosa.nothing"}, "no op tosa.nothing"),
        ({"name": "tosa.abs"}, "has no attribute n"),
        ({"attributes": {"m": "i32"}}, "no constant argument m"),
        ({"attributes": {"n": "int32"}}, "not a type"),
        ({"constants": {"n": "1"}}, "two attributes named n"),
    ],
)
def test_a_wrong_declaration_is_refused_at_once(given, message):
    @custom_op("exact::undeclared")
    def op(x: Tensor, n: int) -> Tensor:
        return x + n

    with pytest.raises(BridgeError, match=message):
        ext.declare_op(op, **given)


def test_a_list_of_different_types_is_plain_operands():
    @custom_op("exact::regroup")
    def regroup(xs: list[Tensor], bias: Tensor | None) -> list[Tensor]:
        return [torch.cat(xs) + bias, xs[0].sum()]

    ext.declare_op(regroup, name="NPU.Regroup")
    exported = bridge.export(lambda x: regroup([x, x[:1] * 2], x[0]), (X,))
    text = exported.mlir()
    assert "tuple" not in text and "operandSegmentSizes = array<i32: 2, 1>" in text
    assert opt("iree-opt", text, "--allow-unregistered-dialect") == ""
    assert bridge.parse(text).mlir() == text
    with pytest.warns(bridge.CallbackWarning):
        assert_close(bridge.parse(text).compile()(X), regroup([X, X[:1] * 2], X[0]))


def test_an_opaque_type_has_typed_parameters(tmp_path):
    @custom_op("exact::load")
    def load(x: Tensor) -> Tensor:
        return x.clone()

    @custom_op("exact::store")
    def store(tile: Tensor) -> Tensor:
        return tile.clone()

    parameters = {"shape": "array<i32>", "element": "type", "space": "#NPU.space<{}>", "banks": "ui8"}
    kind = ext.OpaqueType(
        "NPU.Tile",
        parameters,
        lambda shape, dtype: [list(shape), dtype, "sram", 4],
        lambda shape, element, space, banks: (shape, ext.torch_dtype(element)),
        load,
    )
    ext.declare_op(load, name="NPU.Load", results={0: kind})
    ext.declare_op(store, name="NPU.Store", operands={"tile": kind})
    exported = bridge.export(lambda x: store(load(x)), (X,))
    text = exported.mlir("stablehlo", keeps=["NPU"])
    assert "!NPU.Tile<array<i32: 2, 3>, f32, #NPU.space<sram>, 4 : ui8>" in text
    assert bridge.parse(text).mlir() == text
    exported.save(tmp_path / "p.hlob")
    with pytest.raises(BridgeError, match="NPU.Load has no lowering for its opaque type"):
        bridge.load(tmp_path / "p.hlob")


@custom_op("as_tosa::clamp")
def clamp(x: Tensor, low: float, high: float, nans: str = "PROPAGATE") -> Tensor:
    return x.clamp(low, high)


@custom_op("as_tosa::transpose")
def transpose(x: Tensor, perms: list[int]) -> Tensor:
    return x.permute(perms).clone(memory_format=torch.contiguous_format)


@custom_op("as_tosa::concat")
def concat(xs: list[Tensor], axis: int) -> Tensor:
    return torch.cat(xs, axis)


BOUNDS = {"low": ext.Attribute("f32", name="min_val"), "high": ext.Attribute("f32", name="max_val")}
ext.declare_op(clamp, name="tosa.clamp", attributes=BOUNDS | {"nans": ext.Attribute("#tosa.nan_mode<{}>", "nan_mode")})
ext.declare_op(transpose, name="tosa.transpose", attributes={"perms": "array<i32>"})
ext.declare_op(concat, name="tosa.concat", attributes={"axis": "i32"})
for each in (clamp, transpose, concat):
    bridge.register_lowering(each)(each._init_fn)


def in_tosa(x):
    return transpose(concat([clamp(x, -0.5, 1.0, "IGNORE"), x[:1].sin()], 0), [1, 0])


def test_tosas_own_verifier_takes_ops_that_are_bound_to_it():
    exported = assert_matches_eager(in_tosa, X).latest.exported
    text = exported.mlir("stablehlo", keeps=["tosa"])
    assert {"tosa.clamp", "tosa.concat", "tosa.transpose"} < set(op_names(text)) and "IGNORE" in text
    assert opt("torch-mlir-opt", text) == ""
    assert "min/max attributes types" in opt("torch-mlir-opt", text.replace("e-01 : f32", "e-01 : f64"))
    assert_close(bridge.parse(text).compile()(X), in_tosa(X))
    assert "tosa" not in exported.mlir("stablehlo")
    with pytest.raises(BridgeError, match="tosa.clamp") as caught:
        bridge.export(in_tosa, (X.double(),))
    assert "clamp(x" in blamed_code(caught.value)
    with pytest.raises(BridgeError, match="nan_mode<SOMETIMES> is not a valid attribute"):
        bridge.export(lambda x: clamp(x, 0.0, 1.0, "SOMETIMES"), (X,))


def test_two_torch_ops_may_be_one_op_of_mlirs():
    @custom_op("as_tosa::clamp_integers")
    def clamp_integers(x: Tensor, min_val: int, max_val: int) -> Tensor:
        return x.clamp(min_val, max_val)

    ext.declare_op(clamp_integers, name="tosa.clamp", attributes={"min_val": "i8", "max_val": "i8"})
    bridge.register_lowering(clamp_integers)(clamp_integers._init_fn)
    compiled = assert_matches_eager(lambda x: clamp(x, 0.0, 1.0) + clamp_integers(x.to(torch.int8), -1, 1), X)
    assert op_names(compiled.mlir()).count("tosa.clamp") == 2 and opt("torch-mlir-opt", compiled.mlir()) == ""
    with pytest.raises(BridgeError, match="no attribute nan_mode"):  # The torch op could not say that.
        bridge.parse(compiled.mlir().replace("min_val = -1 : i8", "min_val = -1 : i8, nan_mode = IGNORE")).compile()


def test_an_op_of_stablehlos_needs_no_rule():
    @custom_op("exact::cube_root")
    def cube_root(x: Tensor) -> Tensor:
        return x.sign() * x.abs() ** (1 / 3)

    ext.declare_op(cube_root, name="stablehlo.cbrt")
    assert "stablehlo.cbrt" in assert_matches_eager(lambda x: cube_root(x), X).mlir("stablehlo")


@ext.region_op(
    "flow.dispatch.region",
    regions=["body", None],
    terminator="flow.return",
    constants={"operandSegmentSizes": "array<i32: 0, 0>"},
)
def dispatch(body: Callable) -> Tensor:
    return body()


def test_irees_own_verifier_takes_ops_that_are_bound_to_it():
    @custom_op("as_iree::winograd", lambda x, out, *_: torch.empty_like(out))
    def winograd(x: Tensor, out: Tensor, output_tile_size: int, kernel_size: int, dims: list[int]) -> Tensor:
        raise NotImplementedError

    @custom_op("as_iree::barrier")
    def barrier(x: Tensor) -> Tensor:
        return x.clone()

    ext.declare_op(barrier, name="util.optimization_barrier")
    ext.declare_op(
        winograd,
        name="iree_linalg_ext.winograd.input_transform",
        attributes={"dims": ext.Attribute("array<i64>", name="image_dimensions")},
        constants={"operandSegmentSizes": "array<i32: 1, 1>"},
    )

    def program(x, tiles):
        return winograd(dispatch(lambda: barrier(x).sin()), torch.zeros(8, 8, 1, tiles, 2, 4), 6, 3, [1, 2])

    good, bad = (bridge.export(program, (torch.ones(1, 10, 10, 4), tiles)).mlir() for tiles in (2, 3))
    assert opt("iree-opt", good) == "" and "incompatible output shape" in opt("iree-opt", bad)


@ext.region_op("NPU.Repeat", regions=["body"], terminator="NPU.Yield", attributes={"count": "i32"})
def repeat(body: Callable, x: Tensor, total: Tensor, count: int) -> tuple[Tensor, Tensor]:
    for _ in range(count):
        x, total = body(x, total)
    return x, total


@ext.region_op("tosa.cond_if", regions=["then", "otherwise"], terminator="tosa.yield")
def cond_if(test: Tensor, x: Tensor, then: Callable, otherwise: Callable) -> Tensor:
    return bridge.cond(test, then, otherwise, (x,))


@ext.region_op("NPU.Fold", regions=["combine"], terminator="NPU.Yield")
def fold(x: Tensor, combine: Callable) -> Tensor:
    return combine(x[0, 0], x[1, 2]).expand(4).clone()


def with_regions(x, w):
    y, total = repeat(lambda x, total: ((x * w).sin(), total + fold(x, torch.mul).sum()), x, x.sum(), count=3)
    return y * total


def test_an_op_with_regions_is_traced_from_functions(tmp_path):
    inputs = X.clone().requires_grad_(), torch.tensor(0.7, requires_grad=True)
    compiled = bridge.compile(with_regions)
    assert_close(*((y, torch.autograd.grad(y.sum(), inputs)) for y in (compiled(*inputs), with_regions(*inputs))))
    filecheck(
        text := compiled.mlir(),
        """
        CHECK: %[[R:.*]]:2 = "NPU.Repeat"(%x, %{{.*}}) ({
        CHECK-NEXT: ^bb0(%[[X:.*]]: tensor<2x3xf32>, %{{.*}}: tensor<f32>):
        CHECK: stablehlo.broadcast_in_dim %w
        CHECK: "NPU.Fold"(%[[X]]) ({
        CHECK-NEXT: ^bb0(%[[A:.*]]: tensor<f32>, %[[B:.*]]: tensor<f32>):
        CHECK-NEXT: stablehlo.multiply %[[A]], %[[B]]
        CHECK-NEXT: "NPU.Yield"
        CHECK: "NPU.Yield"({{.*}}) : (tensor<2x3xf32>, tensor<f32>) -> ()
        CHECK-NEXT: }) {count = 3 : i32}
        """,
    )
    assert op_names(text).count("stablehlo.sine") == 1 and bridge.parse(text).mlir() == text
    compiled.latest.exported.save(tmp_path / "p.hlob")
    with torch.no_grad():
        for program in (bridge.parse(text).compile(), bridge.load(tmp_path / "p.hlob")):
            assert_close(program(*inputs), with_regions(*inputs))


def test_an_op_of_tosas_with_regions():
    def program(x):
        return cond_if(x.sum() > 0, x, lambda x: clamp(x, 0.0, 1.0), torch.neg)

    for x in (X + 1, X - 1):
        text = assert_matches_eager(program, x).mlir("stablehlo", keeps=["tosa"])
    assert "tosa.cond_if" in text and opt("torch-mlir-opt", text) == ""


def test_what_regions_cannot_do_is_refused():
    with pytest.raises(BridgeError, match="never runs its region body"):
        bridge.export(lambda x: repeat(lambda *xs: xs, x, x, 0), (X,))
    with pytest.raises(BridgeError, match="changes an outer tensor in place"):
        bridge.export(lambda x, y: repeat(lambda a, b: (a + y.add_(1), b), x, x, 2), (X, X.clone()))
