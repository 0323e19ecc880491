import dataclasses
import re

import pytest
import safetensors.torch
import torch
from torch import nn

import bridge
from bridge import ext, hlo
from tests.helpers import assert_matches_eager, blamed_code, filecheck


def test_changed_and_replaced_weights_need_no_recompile():
    model, x = nn.Linear(3, 2), torch.randn(3)
    compiled = bridge.compile(model)
    compiled(x)
    program = compiled.latest
    for change in (
        lambda: model.weight.data.mul_(2),
        lambda: setattr(model, "bias", nn.Parameter(torch.ones(2))),
        lambda: compiled.load_state_dict(nn.Linear(3, 2).state_dict()),
    ):
        change()
        torch.testing.assert_close(compiled(x), model(x))
        assert compiled.latest is program
    assert compiled.state_dict().keys() == model.state_dict().keys()
    assert compiled.weight is model.weight


def test_a_parameter_of_the_closure_is_a_weight():
    weight = nn.Parameter(torch.ones(2))
    derived = weight * 3
    compiled = bridge.compile(lambda x: x * weight + derived[0] + x[weight.long()])
    assert compiled(torch.ones(2)).tolist() == [5, 5]
    assert compiled.latest.exported.weights["weight"] is weight


def test_python_state_that_changes_is_captured_again():
    model, settings = nn.Dropout(1.0), {"shift": 1}
    compiled = bridge.compile(lambda x: model(x) + settings["shift"])
    assert compiled(torch.ones(())) == 1
    model.eval()
    assert compiled(torch.ones(())) == 2
    settings["shift"] = 5
    assert compiled(torch.ones(())) == 6


def test_calling_conventions():
    def program(batch, y, *, scale=1.0):
        return {"out": (batch["a"] - batch["b"]) * y * scale, "none": None}

    a, b = torch.randn(2, 3, 3)
    exported = bridge.export(program, ({"a": a, "b": b}, a), {"scale": 2.0}).compile()
    for compiled in (bridge.compile(program), exported):
        for y in (a.t(), a[0].expand(3, 3), torch.randn(3, 7)[:, 1:7:2]):
            expected = program({"a": a, "b": b}, y, scale=2.0)
            torch.testing.assert_close(compiled({"a": a, "b": b}, y, scale=2.0), expected)
            torch.testing.assert_close(compiled(scale=2.0, y=y, batch={"b": b, "a": a}), expected)
    with pytest.raises(bridge.BridgeError, match="scale was fixed at 2.0"):
        exported({"a": a, "b": b}, a, scale=3.0)


def test_plain_objects_come_back_as_results():
    @dataclasses.dataclass
    class Pair:
        value: torch.Tensor
        label: str

    result = bridge.compile(lambda x: [Pair(x + 1, "next")])(torch.ones(()))
    assert result == [Pair(torch.tensor(2.0), "next")]


@pytest.mark.parametrize("decomposed", [False, True])
def test_exported_programs(decomposed):
    model, x = nn.Sequential(nn.Linear(3, 2), nn.BatchNorm1d(2)), torch.randn(4, 3)
    exported = torch.export.export(model.eval(), (x,))
    torch.testing.assert_close(bridge.compile(exported.run_decompositions() if decomposed else exported)(x), model(x))


def test_a_wrong_input_is_named():
    compiled = bridge.export(lambda image: image + 1, (torch.ones(2),)).compile()
    for wrong, message in (
        (torch.ones(3), r"image is f32\[3\]"),
        (torch.ones(2).long(), r"i64\[2\]"),
        (1.0, "not a tensor"),
    ):
        with pytest.raises(bridge.BridgeError, match=message) as caught:
            compiled(wrong)
        assert "compiled(wrong)" in blamed_code(caught.value)


def test_ops_with_no_rule_are_listed_at_once():
    def program(x):
        first = torch.ops.aten._test_optional_floatlist(x, [1.0])
        return first, bridge.cond(x.sum() > 0, lambda: torch.ops.aten._foobar(x), lambda: x)

    library = torch.library.Library("aten", "IMPL")
    for name in ("_test_optional_floatlist", "_foobar"):
        library.impl(name, lambda x, *_, **__: torch.empty_like(x), "Meta")
    with pytest.raises(bridge.BridgeError, match="(?s)_floatlist.*first =.*_foobar.*return first.*register_lowering"):
        bridge.export(program, (torch.ones(1),))


def test_every_op_has_the_users_line():
    def program(x):
        y = torch.nn.functional.softplus(x)
        return torch.cond(y.sum() > 0, lambda: y.sin(), lambda: bridge.for_loop(2, lambda i, c: c * x[i], y), ())

    exported = bridge.export(program, (torch.ones(2),))
    first = program.__code__.co_firstlineno
    for stage in ("hybrid", "stablehlo"):
        text = exported.mlir(stage, locations=True)
        assert {int(line) for line in re.findall(rf'"{re.escape(__file__)}":(\d+)', text)} == {first + 1, first + 2}
        assert text.count("loc(unknown)") == 1  # The module itself.


def test_user_passes_run_and_are_verified():
    @bridge.register_pass("sine-to-cosine")
    def swap(module):
        for op in ext.walk(module):
            if op.name == "stablehlo.sine":
                with ext.before(op):
                    ext.replace(op, [hlo.unary("cosine", hlo.Tensor(op.operands[0])).value])

    @bridge.register_pass("break-types")
    def spoil(module):
        ext.walk(module)[0].result.set_type(hlo.tensor_type([7], torch.int8))

    x = torch.randn(2)
    compiled = bridge.compile(torch.sin, passes=["sine-to-cosine", "canonicalize"])
    torch.testing.assert_close(compiled(x), x.cos())
    filecheck(compiled.mlir() + compiled.mlir("optimized"), "CHECK: stablehlo.sine\nCHECK: stablehlo.cosine")
    for passes, message in (([spoil], "break-types left invalid IR"), (["nothing"], "no pass 'nothing'")):
        with pytest.raises(bridge.BridgeError, match=message):
            bridge.compile(torch.sin, passes=passes)(x)


def test_weights_mapped_from_a_file_are_aligned_once_and_keep_their_views(tmp_path):
    path = tmp_path / "weights.safetensors"
    safetensors.torch.save_file({"bias": torch.ones(3), "weight": torch.randn(3, 3)}, path)
    model = nn.Linear(3, 3)
    model.load_state_dict(safetensors.torch.load_file(path), assign=True)
    view = model.bias.detach()
    assert any(weight.data_ptr() % 64 for weight in model.parameters())
    compiled = assert_matches_eager(model, torch.randn(3))
    assert not any(weight.data_ptr() % 64 for weight in model.parameters())
    view.fill_(7)
    assert compiled(torch.zeros(3)).tolist() == [7, 7, 7]
