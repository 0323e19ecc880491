"""A device of your own, with no C++: an unmodified model trains on it in eager mode."""

import copy

import torch
from torch import nn

import bridge

bridge.register_device("xyz")

x = torch.ones((20, 10), device="xyz:0", requires_grad=True)
(x * x).sum().backward()
print(x.is_xyz, x.grad[0, :3])

torch.manual_seed(0)
on_cpu = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4))
on_device, data = copy.deepcopy(on_cpu).to("xyz"), torch.randn(4, 4)
for model, batch in ((on_cpu, data), (on_device, data.xyz())):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(10):
        optimizer.zero_grad()
        loss = nn.functional.mse_loss(model(batch), batch)
        loss.backward()
        optimizer.step()
    print(loss.detach())
torch.testing.assert_close(on_device.state_dict(), on_cpu.state_dict(), check_device=False)

with torch.no_grad():
    print("a compiled program returns a tensor on", bridge.compile(on_device)(data.xyz()).device)
assert all(weight.grad.is_xyz for weight in on_device.parameters())
done = torch.xyz.statistics()
print(f"{done.on_backend.total()} ops ran on {done.compiles} programs; {done.fallbacks.total()} fell back to the CPU")
