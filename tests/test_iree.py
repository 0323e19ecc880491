"""IREE, which shares no code with this compiler or with XLA's backends, runs the `stablehlo` stage."""

import re

import iree.compiler
import iree.runtime
import pytest
import torch
from torch import nn

import bridge


def branch_and_loop(x):
    y = torch.cond(x.sum() > 0, lambda: x.sin(), lambda: x * 2, ())
    y = bridge.for_loop(3, lambda i, c: c * 0.5 + x, y)
    return bridge.while_loop(lambda c: c.abs().sum() < 50, lambda c: c * 2, y)


def cnn():
    features = [nn.Conv2d(3, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(4, 4, 3)]
    return nn.Sequential(*features, nn.ReLU(), nn.Flatten(), nn.Linear(16, 2), nn.LogSoftmax(1)).eval()


CASES = {
    "mlp": (lambda: nn.Sequential(nn.Linear(4, 8), nn.GELU(), nn.Linear(8, 2), nn.Softmax(-1)), [(3, 4)]),
    "cnn": (cnn, [(2, 3, 8, 8), (1, 3, 8, 8), (5, 3, 8, 8)]),
    "pooled": (
        lambda: nn.Sequential(nn.AvgPool2d(2), nn.GELU(), nn.AdaptiveAvgPool2d(1)),
        [(2, 3, 4, 4), (3, 3, 4, 4)],
    ),
    "transformer": (lambda: nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).eval(), [(2, 5, 8)]),
    "control flow": (lambda: branch_and_loop, [(4,)]),
}


@pytest.mark.parametrize("name", CASES)
@torch.no_grad()
def test_iree_gives_eagers_result(name):
    make, shapes = CASES[name]
    program, dynamic = make(), [{0: torch.export.Dim("batch")}] if len(shapes) > 1 else None
    text = bridge.export(program, (torch.randn(shapes[0]),), dynamic_shapes=dynamic).mlir(
        "stablehlo", inline_weights=True
    )
    assert set(re.findall(r'^\s*(?:%\S+ = )?"?(\w+)\.\w', text, re.MULTILINE)) == {"func", "stablehlo"}
    assert "custom_call" not in text
    binary = iree.compiler.compile_str(
        text, input_type="stablehlo", target_backends=["llvm-cpu"], extra_args=["--iree-llvmcpu-target-cpu=generic"]
    )
    module = iree.runtime.load_vm_flatbuffer(binary, driver="local-sync")
    for shape in shapes:
        x = torch.randn(shape)
        for signed in (x, -x):
            torch.testing.assert_close(torch.tensor(module.main(signed.numpy()).to_host()), program(signed))
