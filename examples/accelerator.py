"""A whole small accelerator: three ops, a fusion pattern, a backend that gets them, and a model to run on it."""

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

import bridge
from bridge import ext


@torch.library.custom_op("npu::matmul", mutates_args=())
def matmul(x: Tensor, weight: Tensor, bias: Tensor, activation: str, cores: int) -> Tensor:
    y = functional.linear(x, weight, bias)
    return y.relu() if activation == "relu" else y


@torch.library.custom_op("npu::softmax", mutates_args=())
def softmax(x: Tensor, axis: int) -> Tensor:
    return x.softmax(axis)


@torch.library.custom_op("npu::norm", mutates_args=())
def norm(x: Tensor, gain: Tensor, shift: Tensor, epsilon: float) -> Tensor:
    return functional.layer_norm(x, x.shape[-1:], gain, shift, epsilon)


matmul.register_fake(lambda x, weight, *_: x.new_empty(*x.shape[:-1], len(weight)))
softmax.register_fake(lambda x, axis: x.new_empty(x.shape))
norm.register_fake(lambda x, *_: x.new_empty(x.shape))

activation = ext.Attribute("#npu.activation<{}>", cases=["none", "relu"])
ext.declare_op(matmul, name="npu.MatMul", attributes={"activation": activation, "cores": "i32"})
ext.declare_op(softmax, name="npu.Softmax", attributes={"axis": "si32"})
ext.declare_op(norm, name="npu.LayerNorm", attributes={"epsilon": "f32"})


def fits_the_array(x, weight, bias):
    return weight.shape[0] % 8 == 0


fusion = bridge.pattern(
    lambda x, weight, bias: functional.linear(x, weight, bias).relu(),
    lambda x, weight, bias: matmul(x, weight, bias, "relu", 4),
    when=fits_the_array,
)
patterns = [
    fusion,
    bridge.pattern(
        lambda x, weight, bias: functional.linear(x, weight, bias),
        lambda x, weight, bias: matmul(x, weight, bias, "none", 4),
        when=fits_the_array,
    ),
    bridge.pattern(lambda x, axis: x.softmax(axis), softmax),
    bridge.pattern(
        lambda x, gain, shift, epsilon: functional.layer_norm(x, x.shape[-1:], gain, shift, epsilon),
        norm,
    ),
]


def run_matmul(x, weight, bias, activation, cores):
    y = np.concatenate([x @ rows.T for rows in np.split(weight, cores)], -1) + bias
    return np.maximum(y, 0) if activation == "relu" else y


def run_softmax(x, axis):
    powers = np.exp(x - x.max(axis, keepdims=True))
    return powers / powers.sum(axis, keepdims=True)


def run_norm(x, gain, shift, epsilon):
    return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + epsilon) * gain + shift


KERNELS = {"npu.MatMul": run_matmul, "npu.Softmax": run_softmax, "npu.LayerNorm": run_norm}


def compile_for_npu(module):
    """Turn a module of npu ops into a list of commands on numbered buffers."""
    block = ext.main_function(module).regions[0].blocks[0]
    *ops, end = ext.operations(block)
    numbers = {value: k for k, value in enumerate([*block.arguments, *(op.result for op in ops)])}
    commands = []
    for op in ops:
        attributes = {name: x for name, x in ext.arguments_of(op).items() if not isinstance(x, bridge.hlo.Tensor)}
        commands.append((KERNELS[op.name], [numbers[x] for x in op.operands], attributes))
    results = [numbers[x] for x in end.operands]

    def run(*arrays):
        buffers = list(arrays)
        for kernel, operands, attributes in commands:
            buffers.append(kernel(*(buffers[k] for k in operands), **attributes))
        return [buffers[k] for k in results]

    return run


bridge.register_backend(
    "npu", compiler=compile_for_npu, keeps=["npu"], fallback="cpu", to_array=Tensor.numpy, to_tensor=torch.from_numpy
)


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.norm, self.qkv = nn.Embedding(100, 32), nn.LayerNorm(32), nn.Linear(32, 96)
        self.mlp = nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 32))
        self.head = nn.Linear(32, 3)

    def forward(self, tokens):
        x = self.embed(tokens)
        q, k, v = self.qkv(self.norm(x)).chunk(3, -1)
        x = x + (q @ k.mT / 32**0.5).softmax(-1) @ v
        return self.head((x + self.mlp(x)).mean(1))


model, tokens = Classifier(), torch.randint(100, (4, 10))
compiled = bridge.compile(model, target="npu", passes=patterns)
results = compiled(tokens), model(tokens)
torch.testing.assert_close(*results)
torch.testing.assert_close(*(torch.autograd.grad(y.square().sum(), [*model.parameters()]) for y in results))
assert bridge.backends.first_difference("npu", model, (tokens,), passes=patterns) is None

print("matches:", [pattern.matches for pattern in patterns])
print("on the npu:", *compiled.placement["npu"])
print(*(line for line in compiled.mlir("stablehlo", keeps=["npu"]).splitlines() if "npu." in line), sep="\n")
