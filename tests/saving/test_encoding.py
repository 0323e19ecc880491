"""Format version 2: ops, regions and types of other dialects inside a portable artifact."""

import json
import zipfile

import pytest
import torch

import bridge
from bridge import BridgeError
from bridge.adapters.mlir import stablehlo
from bridge.api.saved import read_saved
from bridge.ir.context import mlir_context
from bridge.ir.walk import dialects_in
from bridge.ops.parsing import parse_module
from bridge.runtime.executable import portable_artifact
from bridge.saving import archive, encoding
from bridge.saving.values import MalformedError
from tests.saving.corpus import assert_reads_back
from tests.saving.test_saved_programs import FILES, altered, manifest_with

HYBRID = FILES / "hybrid-2.hlob"


@torch.library.custom_op("saved::everything", mutates_args=("log",))
def everything(
    xs: list[torch.Tensor],
    log: torch.Tensor,
    absent: torch.Tensor | None,
    sizes: list[int],
    limit: float,
    text: str,
    dtype: torch.dtype,
) -> list[torch.Tensor]:
    log += len(text) + sum(sizes)
    return [x.clamp(max=limit).to(dtype) for x in xs]


everything.register_fake(lambda xs, log, absent, sizes, limit, text, dtype: [x.to(dtype).clone() for x in xs])


@pytest.mark.filterwarnings("ignore::bridge.CallbackWarning")
def test_every_kind_of_argument(tmp_path):
    def program(x, log, n):
        return everything([x, x[:1].double()], log, None, [2, n.item()], float("inf"), 'é"\\\0{', torch.float16)

    x, logs, n = torch.randn(3), [torch.zeros(1), torch.zeros(1)], torch.tensor(4)
    exported = bridge.export(program, (x, logs[0], n))
    exported.save(tmp_path / "p.hlob")
    loaded = assert_reads_back(exported, tmp_path / "p.hlob").compile()
    torch.testing.assert_close((loaded(x, logs[0], n), logs[0]), (program(x, logs[1], n), logs[1]))


REGIONS = """
!q = !quantum.register<1 : i64, complex<f64>>
func.func private @pass_on(%q: !q) -> !q { return %q : !q }
func.func @main(%k: tensor<i64>, %b: tensor<i1>) -> tensor<i64> {
  %q = "quantum.alloc"() {qubits = 1, acme.note = {tags = ["a", 1.5]}} : () -> !q
  %scalar = tensor.extract %k[] : tensor<i64>
  %index = arith.index_cast %scalar : i64 to index
  %r = scf.index_switch %index {acme.flag, acme.sizes = array<i32: 1>} -> !q
  case 4 { scf.yield %q : !q }
  default {
    %s = func.call @pass_on(%q) : (!q) -> !q
    scf.yield %s : !q
  }
  %truth = tensor.extract %b[] : tensor<i1>
  scf.if %truth {
    scf.for %i = %scalar to %scalar step %scalar : i64 {} {quantum.shots = true}
  }
  return %k : tensor<i64>
}"""


def through_an_artifact(old="", new=""):
    module = parse_module(REGIONS)
    schemas = encoding.encode(module)
    assert dialects_in(module) == {"stablehlo", "func"}
    text = str(stablehlo.deserialize_portable_artifact(module.context, portable_artifact(module)))
    assert old in text
    module = parse_module(text.replace(old, new))
    encoding.decode(module, schemas)
    return module


def test_regions_types_and_attributes_come_back_as_they_were():
    with mlir_context():
        printed = [module.get_asm() for module in (through_an_artifact(), parse_module(REGIONS))]
    assert printed[0] == printed[1] and "quantum.shots = true" in printed[0]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("mlir.scf.if", "mlir.scf.unknown", "scf.unknown is no op"),
        ("torch.quantum::alloc", "torch.quantum::unlisted", "malformed"),
        (r"\22regions\22: 2", r"\22regions\22: [", "malformed"),
        (r"{\22arguments", r"{\22regions\22: 1, \22arguments", "regions of .* are missing"),
        ("hlo_bridge.block_arguments", "other", "has no arguments"),
        (r"\22index\22", r"\22!acme.type\22", "is not a type"),
        ("quantum.register", "acme.register", "acme.register, which is not registered"),
        (r"\22qubits\22", r"\22wires\22", "was saved with the op quantum::alloc"),
    ],
)
def test_what_was_never_encoded_is_refused(old, new, message):
    with mlir_context(), pytest.raises((MalformedError, BridgeError), match=message):
        through_an_artifact(old, new)


def test_an_op_may_gain_an_argument_with_a_default():
    with mlir_context():
        module = through_an_artifact(r", \22batch\22: null", "")
        assert module.get_asm() == parse_module(REGIONS).get_asm()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"requires": ["time travel"]}, "needs time travel, which this release lacks"),
        ({"entries": []}, "no entry main"),
        ({"entries": {"main": {"weights": [], "program": "absent"}}}, "it has no absent"),
        ({"ops": None}, "no table of ops"),
        ({"ops": {"acme::absent": ""}}, "not registered: acme::absent"),
    ],
)
def test_a_manifest_that_does_not_fit_is_refused(changes, message, tmp_path):
    with pytest.raises(BridgeError, match=message):
        bridge.load(altered(HYBRID, tmp_path / "p.hlob", archive.MANIFEST, manifest_with(**changes)))


def test_entries_keys_and_members_of_a_later_release_are_passed_over(tmp_path):
    def extended(data):
        manifest = json.loads(data)
        manifest["entries"]["main"]["gradient"] = {"backward": "backward"}
        manifest["entries"]["backward"] = {"program": "backward.stablehlo"}
        return json.dumps(manifest | {"state": []})

    path = altered(HYBRID, tmp_path / "p.hlob", archive.MANIFEST, extended)
    with zipfile.ZipFile(path, "a") as file:
        file.writestr("backward.stablehlo", "anything")
    assert [parameter.name for parameter in read_saved(path).parameters] == ["theta", "layers"]


def nested_branches(depth):
    return (
        "func.func @main(%b: tensor<i1>) { %t = tensor.extract %b[] : tensor<i1>\n"
        + "scf.if %t {\n" * depth
        + '"bridge.check"(%b) {message = "", error = "", operandSegmentSizes = array<i32: 1, 0>} : (tensor<i1>) -> ()\n'
        + "}" * depth
        + "return }"
    )


def test_what_would_not_load_is_not_saved(tmp_path):
    layer = torch.nn.Linear(2, 2)
    changed = bridge.export(layer, (torch.ones(2),))
    layer.double()
    with pytest.raises(BridgeError, match=r"is f64\[2\], but was exported as f32\[2\]"):
        changed.write_mlir(tmp_path / "p.mlir")
    elided = bridge.export(lambda x: x * torch.tensor([1.0, 2.0]), (torch.ones(2),)).mlir(elide=1)
    for exported, message in [
        (changed, "but was exported as"),
        (bridge.parse(elided), "no portable form"),
        (bridge.parse(nested_branches(120)), "more than 200 brackets"),
    ]:
        with pytest.raises(BridgeError, match=message):
            exported.save(tmp_path / "p.hlob")
    assert not list(tmp_path.iterdir())


def test_a_constant_may_be_a_dtype_that_no_tensor_can_have(tmp_path):
    bridge.export(lambda x, dtype: (x + 1, dtype), (torch.ones(1), torch.float8_e5m2)).save(tmp_path / "p.hlob")
    assert bridge.load(tmp_path / "p.hlob")(torch.ones(1), torch.float8_e5m2) == (2, torch.float8_e5m2)
