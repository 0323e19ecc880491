"""Run by test_mesh.py, since JAX's devices are set once a process: `on_mesh.py [PORT PROCESS]`."""

import sys

import jax
import pytest
import torch

import bridge
from dialects import quantum as qu


def circuit(x):
    q = qu.alloc(10, batch=len(x))
    for wire in range(3):
        q = qu.cnot(qu.ry(q, x[:, wire], wire), wire, wire + 1)
    q, bit = qu.measure(q, 1)
    return qu.expval(q, "ZIZ" + "I" * 7), bit


def run(program, x, devices):
    compiled = bridge.compile(program, target=bridge.Mesh(devices))
    torch.manual_seed(1)
    with torch.no_grad():
        return compiled(x), compiled.latest.executable.bytes_needed


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", 2 if sys.argv[1:] else 4)
    if sys.argv[1:]:
        address = f"127.0.0.1:{sys.argv[1]}"
        jax.distributed.initialize(address, 2, int(sys.argv[2]), coordinator_bind_address=address)
    assert jax.device_count() == 4
    torch.manual_seed(0)
    net = torch.nn.Sequential(torch.nn.Linear(3, 256), torch.nn.Tanh(), torch.nn.Linear(256, 1)).double()
    for program, x in ((net, torch.randn(512, 3).double()), (circuit, torch.randn(32, 3).double())):
        got, share = run(program, x, jax.devices())
        _, whole = run(program, x, jax.local_devices()[:1])
        torch.manual_seed(1)
        with torch.no_grad():
            torch.testing.assert_close(got, bridge.compile(program, target="xla")(x), rtol=0, atol=1e-12)
        print(share / whole)
    if not sys.argv[1:]:
        on_mesh = bridge.compile(net, target=bridge.Mesh())
        gradients = [torch.autograd.grad(f(x).square().sum(), list(net.parameters())) for f in (on_mesh, net)]
        torch.testing.assert_close(*gradients, rtol=0, atol=1e-10)  # Sums in another order.
        with pytest.warns(bridge.BridgeWarning, match="every device does all the work"):
            torch.testing.assert_close(on_mesh(x[:3]), net(x[:3]))
        with pytest.raises(bridge.BridgeError, match="needs a GPU, and JAX finds none"):
            bridge.compile(net, target="cuda")
