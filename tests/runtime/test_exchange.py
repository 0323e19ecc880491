"""The `cuda` target is a mesh of one device. These run its code on JAX's CPU device."""

import jax
import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.utils.checkpoint import checkpoint

import bridge
from bridge.ir.dtypes import DTYPES
from bridge.runtime import exchange
from tests.helpers import assert_matches_eager


@pytest.fixture
def mesh():
    return bridge.Mesh(jax.local_devices(backend="cpu")[:1])


def test_inputs_weights_and_results_cross_without_a_copy(mesh, monkeypatch):
    net, x, addresses = torch.nn.Linear(4, 3).double().requires_grad_(False), torch.randn(1, 4).double(), []
    program = bridge.export(net, (x,)).compile(mesh)
    executable = program.executable._executable

    def watched(*arrays, run=executable.partitioned):
        results = run(*arrays)
        addresses.extend(array.unsafe_buffer_pointer() for array in (*arrays, *results))
        return results

    monkeypatch.setattr(executable, "partitioned", watched)
    y = program(x)
    assert addresses == [tensor.data_ptr() for tensor in (x, net.weight, net.bias, y)]
    torch.testing.assert_close(y, net(x))


@pytest.mark.parametrize("is_shared", [True, False])
def test_every_dtype_and_layout_crosses(mesh, monkeypatch, is_shared):
    if not is_shared:  # As between a CPU tensor and a GPU.
        monkeypatch.setattr(exchange, "_TORCH_TYPES", {})
    z = torch.randn(4, 5, dtype=torch.complex128)
    odd = [z.T, z.conj(), z.conj().imag, z[1:], z[:, :1], z[:0], z[0, 0], z[0].expand(2, 5)]
    tensors = [*odd, *(torch.arange(3).to(dtype) for dtype in DTYPES)]
    assert_matches_eager(lambda xs: [x.clone() for x in xs], tensors, target=mesh)
    torch.testing.assert_close(bridge.compile(lambda xs: [-x for x in xs], target=mesh)(odd), [-x for x in odd])


def test_changes_checks_and_gradients(mesh):
    def program(x, count, index):
        count += 1
        return (x.sin().exp() * x[index]).sum()

    compiled, count = bridge.compile(program, target=mesh), torch.tensor(0)
    x, index = torch.randn(3, dtype=torch.float64, requires_grad=True), torch.tensor([1])
    expected = torch.autograd.grad(program(x, torch.tensor(0), index), x)
    torch.testing.assert_close(torch.autograd.grad(compiled(x, count, index), x), expected)
    assert count == 1
    # Both read what the forward program left on the device.
    with torch.autograd.graph.saved_tensors_hooks(torch.clone, torch.clone):
        torch.testing.assert_close(torch.autograd.grad(compiled(x, count, index), x), expected)
    recomputed = checkpoint(lambda x: compiled(x, torch.tensor(0), index), x, use_reentrant=False)
    torch.testing.assert_close(torch.autograd.grad(recomputed, x), expected)
    with pytest.raises(IndexError):
        compiled(x, count, index + 5)


def test_a_cuda_example_is_captured_as_for_the_cpu():
    def program(x):
        return x + torch.ones(3, device="cuda") + torch.arange(3).cuda() * torch.ones(3).to(x.device)

    with FakeTensorMode():
        example = torch.empty(3, device="cuda")
    torch.testing.assert_close(bridge.export(program, (example,)).compile()(torch.ones(3)), torch.tensor([2.0, 3, 4]))
