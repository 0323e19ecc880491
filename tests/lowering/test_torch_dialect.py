import subprocess
import sys
from pathlib import Path

import pytest
import torch

import bridge
from dialects import quantum as qu
from tests.helpers import filecheck


class Branching(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = torch.nn.Linear(4, 4)

    def forward(self, x):
        def positive(x):
            return bridge.cond(x.max() > 1, self.linear, None, (x,)) + torch.tensor([1.0, 2, 3, 4])

        return bridge.cond(x.sum() > 0, positive, torch.cos, (x,))


def looping(x, w):
    return bridge.for_loop(3, lambda i, y: y * w[i] + i, x)


def feedback(x):
    q, bit = qu.measure(qu.ry(qu.alloc(2), x[0], 0), 0)
    return qu.expval(bridge.cond(bit, lambda q: qu.x(q, 1), None, (q,)), "ZZ")


def optimized(text, *flags):
    tool = Path(sys.executable).with_name("torch-mlir-opt")
    done = subprocess.run([tool, *flags], input=text, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_branches_keep_their_sides():
    text = bridge.export(Branching(), (torch.ones(4),)).mlir("torch")
    checks = """
        CHECK-LABEL: func.func @main
        CHECK: torch.aten.Bool.Tensor
        CHECK: torch.prim.If
        CHECK: torch.prim.If
        CHECK: torch.aten.{{linear|addmm|mm}}
        CHECK: } else {
        CHECK: torch.aten.add
        CHECK: } else {
        CHECK: torch.aten.cos
    """
    filecheck(optimized(text, "--inline"), checks)


@pytest.mark.parametrize(
    ("program", "count", "options", "op"),
    [
        (looping, 2, {}, "torch.prim.Loop"),
        (feedback, 1, {}, 'torch.operator "torch.quantum.measure"'),
        (lambda x: x.relu() * x.shape[0], 1, {"dynamic_shapes": [{0: torch.export.Dim("n")}]}, "vtensor<[?],f32>"),
    ],
)
def test_torch_mlir_accepts_it(program, count, options, op):
    assert op in optimized(bridge.export(program, [torch.ones(4) for _ in range(count)], **options).mlir("torch"))
