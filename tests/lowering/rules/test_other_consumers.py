"""What the `stablehlo` stage must say, or avoid, for consumers that are less forgiving than XLA on a CPU."""

import iree.compiler
import iree.runtime
import numpy as np
import torch
import torch.nn.functional as F

import bridge


def test_every_float32_product_asks_for_full_precision():
    def program(x):
        return x @ x, F.conv1d(x[None], x[..., None]), torch.linalg.cholesky(x), torch.complex(x, x) @ (x * 1j)

    lines = bridge.export(program, (torch.eye(3),)).mlir("stablehlo").splitlines()
    products = [line for line in lines if "dot_general" in line or "convolution" in line]
    assert len(products) == 4
    assert all(line.count("HIGHEST") == 2 for line in products)


def test_an_index_that_fails_its_check_is_not_used():
    def program(x, index):
        return x[index], x.gather(0, index), x.index_put((index,), -x[:2])

    x = torch.arange(1.0, 5.0)
    text = bridge.export(program, (x, torch.tensor([0, 1]))).mlir("stablehlo")
    binary = iree.compiler.compile_str(text, input_type="stablehlo", target_backends=["vmvx"])
    module = iree.runtime.load_vm_flatbuffer(binary, driver="local-sync")
    *results, status = (y.to_host().tolist() for y in module.main(x.numpy(), np.array([2, 2**30])))
    assert status == [1, 2**30]
    assert results == [y.tolist() for y in program(x, torch.tensor([2, 0]))]
