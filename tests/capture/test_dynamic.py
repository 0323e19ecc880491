import pytest
import torch
from torch import nn
from torch._higher_order_ops import scan
from torch.export import Dim

import bridge
from tests.helpers import filecheck

BATCH = Dim("batch", max=16)


@torch.library.custom_op("dynamic_test::mix", mutates_args=())
def mix(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    return torch.cat([a + b, a])


mix.register_fake(lambda a, b: a.new_empty(2 * a.shape[0], *a.shape[1:]))
bridge.register_lowering(mix)(lambda a, b: torch.cat([a + b, a]))


def regions(x):
    y = bridge.for_loop(x.shape[0], lambda i, c: c + x[i] * x.shape[0], x)
    y = torch.cond(y.sum() > 0, lambda: y.reshape(-1)[1:].sum() * y, lambda: -y, ())
    return y, scan(lambda c, row: (c + row, c * 2), torch.zeros(4), x)[1]


def sizes(x):
    n = x.shape[0]
    y = x.clone()
    y[:, 1] = torch.arange(n) / n
    return torch.cond(n > 3, torch.sin, torch.cos, (y,)).mean(0), x.flatten()[::2], n * 2


PROGRAMS = {
    "mlp": nn.Sequential(nn.Linear(4, 5), nn.GELU(), nn.LayerNorm(5), nn.Softmax(0)),
    "regions": regions,
    "sizes": sizes,
    "custom op": lambda x: mix(x, x.sin()),
}


@pytest.mark.parametrize("name", PROGRAMS)
@torch.no_grad()
def test_one_capture_and_its_text_run_at_every_size(name):
    program = PROGRAMS[name]
    exported = bridge.export(program, (torch.randn(1, 4),), dynamic_shapes=({0: BATCH},))
    text = exported.mlir("stablehlo")
    filecheck(text, 'CHECK: "0 <= batch <= 16"\nCHECK: tensor<?x4xf32> {bridge.shape = ["batch", "4"]}')
    compiled, from_text = exported.compile(), bridge.parse(exported.mlir(inline_weights=True)).compile()
    for x in (torch.randn(n, 4) for n in (1, 5)):
        expected = program(x)
        torch.testing.assert_close((compiled(x), from_text(x)), (expected, expected))


def test_compile_captures_once_and_shows_dynamic_ir(capsys):
    def program(batch, *, scale):
        print("captured")
        return batch["a"] @ batch["b"] * scale

    compiled = bridge.compile(program, dynamic_shapes={"batch": {"a": {0: "m", 1: "k"}, "b": {0: "k"}}})
    for m, k in ((1, 1), (3, 2), (0, 4), (3, 2)):
        batch = {"a": torch.randn(m, k), "b": torch.randn(k, 3)}
        torch.testing.assert_close(compiled(batch, scale=2), batch["a"] @ batch["b"] * 2)
    assert capsys.readouterr().out == "captured\n"
    assert "tensor<?x?xf32>" in compiled.mlir()
    assert "tensor<3x2xf32>" in compiled.mlir("runtime")


@pytest.mark.parametrize("route", ["export", "text", "archive"])
def test_ranges_and_equalities_are_checked_at_each_call(route, tmp_path):
    class Program(nn.Module):
        def forward(self, x, y):
            return x.sum() + y.sum()

    n = Dim("n", min=3, max=6)
    example, shapes = (torch.ones(4, 2), torch.ones(9)), {"x": {0: n}, "y": {0: 2 * n + 1}}
    exported = bridge.export(Program(), example, dynamic_shapes=shapes)
    if route == "archive":
        torch.export.save(torch.export.export(Program(), example, dynamic_shapes=shapes), tmp_path / "p.pt2")
        exported = bridge.export(torch.export.load(tmp_path / "p.pt2"))
    compiled = (bridge.parse(exported.mlir()) if route == "text" else exported).compile()
    assert compiled(torch.ones(6, 2), torch.ones(13)) == 25
    for x, y, message in (
        ((7, 2), 15, "<= 6"),
        ((2, 2), 5, "3 <="),
        ((4, 2), 8, "of y has size 8"),
        ((4, 3), 9, r"\?,2"),
    ):
        with pytest.raises(bridge.BridgeError, match=message):
            compiled(torch.ones(x), torch.ones(y))


@pytest.mark.parametrize("program", [lambda x: x * 2 if x.shape[0] == 1 else x + 5, lambda x: x.squeeze()])
def test_code_that_goes_another_way_at_size_one_is_captured_again_or_refused(program):
    compiled = bridge.compile(program, dynamic_shapes=({0: BATCH},))
    for x in (torch.ones(3, 2), torch.ones(1, 2)):
        torch.testing.assert_close(compiled(x), program(x))
    with pytest.raises(bridge.BridgeError, match="holds only for batch != 1"):
        bridge.export(program, (torch.ones(3, 2),), dynamic_shapes=({0: BATCH},)).compile()(torch.ones(1, 2))
    with pytest.raises(bridge.BridgeError, match="<= 16"):
        compiled(torch.ones(17, 2))


def in_torch_cond(function):
    return lambda x: torch.cond(x.sum() > -1, function, function, (x,))


SMALL_SIZES = {
    "equal to 0": (0, lambda x: x.sum() + (5 if x.shape[0] == 0 else 0)),
    "truth": (0, lambda x: x.sum() + (0 if x.numel() else 5)),
    "max": (0, lambda x: x.sum() / max(x.shape[0], 1)),
    "flag": (1, lambda x: x.sum() + int(x.shape[0] == 1)),
    "short slice": (1, lambda x: x[:2] * 2),
    "empty slice": (1, lambda x: x[2:] * 2),
    "1 in torch.cond": (1, in_torch_cond(lambda x: x * 2 if x.shape[0] == 1 else x + 5)),
    "0 in torch.cond": (0, in_torch_cond(lambda x: x.sum() + (0 if x.shape[0] else 5))),
    "0 in a part": (
        1,
        lambda x: in_torch_cond(lambda x: x.sum() + (5 if x.shape[0] == 0 else 0))(x[1:]),
    ),
}


@pytest.mark.parametrize("name", SMALL_SIZES)
def test_what_pytorch_takes_for_granted_about_small_sizes_is_right_or_refused(name):
    size, program = SMALL_SIZES[name]
    usual, small, shapes = torch.ones(5, 2), torch.ones(size, 2), ({0: Dim.DYNAMIC},)
    compiled = bridge.compile(program, dynamic_shapes=shapes)
    torch.testing.assert_close((compiled(usual), compiled(small)), (program(usual), program(small)))
    with pytest.raises(bridge.BridgeError, match=r"holds only for|does not hold"):
        bridge.export(program, (usual,), dynamic_shapes=shapes).compile()(small)


def test_a_row_that_a_small_input_lacks_is_an_error():
    compiled = bridge.compile(lambda x: x[1], dynamic_shapes=({0: BATCH},))
    assert compiled(torch.arange(3)) == 1
    with pytest.raises(IndexError):
        compiled(torch.arange(1))


def test_what_an_archive_assumed_is_still_checked(tmp_path):
    class Program(nn.Module):
        def forward(self, x):
            return x * 2 if x.shape[0] % 2 else x

    torch.export.save(
        torch.export.export(Program(), (torch.ones(3),), dynamic_shapes=({0: Dim.AUTO},)), tmp_path / "p.pt2"
    )
    compiled = bridge.compile(torch.export.load(tmp_path / "p.pt2"))
    assert compiled(torch.ones(5)).sum() == 10
    with pytest.raises(bridge.BridgeError, match="holds only for"):
        compiled(torch.ones(4))


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ({"y": {0: BATCH}}, "names 'y'"),
        ({"x": {2: BATCH}}, "dimension 2 of x"),
        (({0: BATCH}, None), "2 entries"),
        ({"x": BATCH}, "for x"),
        ({"x": {1: BATCH}}, "does not work for every size"),
    ],
)
def test_bad_dynamic_shapes(shapes, message):
    with pytest.raises(bridge.BridgeError, match=message):
        bridge.export(lambda x: x @ torch.ones(4), (torch.ones(3, 4),), dynamic_shapes=shapes)


def test_a_scan_of_dynamic_length_over_a_trained_weight():
    weight = torch.tensor(2.0, requires_grad=True)

    def horner(xs):
        return scan(lambda c, x: (c * weight + x, c * 1), torch.zeros(()), xs)[0]

    compiled = bridge.compile(horner, dynamic_shapes=[{0: "n"}])
    with torch.no_grad():
        assert (compiled(torch.ones(3)), compiled(torch.ones(4))) == (7, 15)
    assert torch.autograd.grad(compiled(torch.ones(3)), weight)[0] == 5  # Of w * w + w + 1.
