"""Checks of the device, for a process of their own. Prints each one's traceback, or None, as JSON."""

import copy
import io
import json
import pickle
import sys
import threading
import traceback
import warnings

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import bridge


def same(on_device, expected):
    assert on_device.device == torch.device("xyz:0")
    assert_close(on_device.cpu(), expected)


def matches_cpu(function, *inputs):
    """Results, and what is left in the inputs."""
    ours, theirs = [x.to("xyz") for x in inputs], [x.clone() for x in inputs]
    assert_close((function(*ours), ours), (function(*theirs), theirs), check_device=False, equal_nan=True)


def check_factories_and_methods():
    x = torch.ones((20, 10), device="xyz:0", requires_grad=True)
    assert x.is_xyz and x.is_leaf and not x.cpu().is_xyz and torch.xyz.is_available()
    same(torch.arange(3).xyz(), torch.arange(3))
    same(torch.arange(1, 7, 2, device="xyz"), torch.tensor([1, 3, 5]))
    same(torch.tensor([[1.5, 2]], device="xyz").to(torch.int32), torch.tensor([[1, 2]], dtype=torch.int32))
    same(torch.eye(2, device="xyz"), torch.eye(2))
    same(torch.zeros(0, 2, device="xyz") + 1, torch.zeros(0, 2))
    assert nn.Linear(2, 2).xyz().weight.is_xyz and x.tolist()[0][0] == 1
    assert_close(x.to("cpu", non_blocking=True), torch.ones(20, 10))
    assert torch.equal(x, x) and not torch.equal(x, x * 2)
    with pytest.raises(bridge.BridgeError, match="no device xyz:1"):
        torch.ones(1, device="xyz:1")


def check_a_seed_gives_the_cpus_numbers():
    for draw in (
        lambda device: torch.rand(3, device=device),
        lambda device: torch.randperm(5, device=device),
        lambda device: torch.randn(3, device=device, generator=torch.Generator().manual_seed(1)),
        lambda device: nn.functional.dropout(torch.ones(40, device=device), 0.3),
    ):
        torch.manual_seed(5)
        drawn = draw("xyz")
        torch.manual_seed(5)
        same(drawn, draw("cpu"))


def check_printing_compiles_nothing():
    x, before = torch.tensor([1.5, -2.0, float("nan")]).xyz(), torch.xyz.statistics()
    assert repr(x) == "tensor([ 1.5000, -2.0000,     nan], device='xyz:0')"
    assert "..." in str(torch.rand(2000).xyz())
    assert torch.xyz.statistics() == before


def check_views_and_changes_in_place():
    def program(x, y):
        row, column = x[1], x.t()[2]
        row.mul_(2.5)
        column += y
        x[:, ::3] = 7
        x.add_(x)
        x.view(-1)[1:3].neg_()
        x[torch.tensor([0, -1])] *= 0.5
        return row, column, x.diagonal(), x.unfold(1, 2, 2), (x.t() + 1).t().view(-1)

    matches_cpu(program, torch.randn(3, 4), torch.randn(3))
    matches_cpu(lambda z: (z.conj() * z, z.conj().imag.clone(), z.real.add_(1)), torch.randn(3, dtype=torch.cfloat))


def check_numbers_that_cpp_passes_as_tensors():
    matches_cpu(lambda n: n % 4, torch.tensor([-11, 11]))
    matches_cpu(lambda x, n: torch.take_along_dim(x, n, 0), torch.randn(3), torch.tensor([2, 0]))


def check_out_arguments_and_resizing():
    matches_cpu(lambda x, out: torch.add(x, x, out=out), torch.randn(3), torch.empty(0))
    matches_cpu(lambda x, a, b: tuple(torch.max(x, 0, out=(a, b))), torch.randn(3, 2), torch.ones(2), torch.arange(2))
    x = torch.arange(4.0).xyz()
    view = x[:2]
    x.resize_(100).fill_(3)
    same(view, torch.full((2,), 3.0))


def check_a_stale_saved_tensor_is_noticed():
    for change in (lambda y: y.mul_(2), bridge.compile(lambda y: y.mul_(2))):
        y = torch.ones(2, device="xyz", requires_grad=True).exp()
        with torch.no_grad():
            change(y)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            y.sum().backward()


def check_copying_and_saving():
    x = torch.arange(6.0).xyz()
    file = io.BytesIO()
    torch.save([x, x[2:4]], file)
    loaded = torch.load(io.BytesIO(file.getvalue()))
    for whole, part in (copy.deepcopy([x, x[2:4]]), loaded):
        part.zero_()
        same(whole, torch.tensor([0.0, 1, 0, 0, 4, 5]))
    same(x, torch.arange(6.0))
    same(pickle.loads(pickle.dumps(x)), torch.arange(6.0))
    assert_close(torch.load(io.BytesIO(file.getvalue()), map_location="cpu")[0], torch.arange(6.0))
    layer = nn.Linear(2, 2).xyz()
    same(copy.deepcopy(layer).weight.detach(), layer.weight.detach().cpu())
    assert torch.UntypedStorage(8, device="xyz").nbytes() == 8


def check_tied_weights_stay_tied():
    first, second = nn.Linear(2, 2), nn.Linear(2, 2)
    second.weight = first.weight
    nn.Sequential(first, second).to("xyz")
    assert first.weight is second.weight and first.weight.is_xyz


def check_a_generator_for_the_device_is_refused():
    with pytest.raises(RuntimeError, match="(?i)generator|PrivateUse1Hooks"):
        torch.Generator("xyz")


def check_a_loader_that_pins_memory():
    for workers in (0, 1):
        loader = torch.utils.data.DataLoader(torch.arange(4.0), batch_size=4, pin_memory=True, num_workers=workers)
        same(next(iter(loader)).to("xyz", non_blocking=True), torch.arange(4.0))


def check_backward_on_another_thread():
    x = torch.ones(2, device="xyz", requires_grad=True)
    thread = threading.Thread(target=lambda: (x * 3).sum().backward())
    thread.start()
    thread.join()
    same(x.grad, torch.full((2,), 3.0))


def check_mistakes_raise_as_in_eager():
    x = torch.ones(3, device="xyz")
    with pytest.raises(bridge.BridgeError, match="both xyz:0 and cpu"):
        x + torch.ones(3)
    with pytest.raises(RuntimeError, match="must match the size"):
        x + x[:2]
    with pytest.raises(bridge.BridgeError, match="only dense tensors"), pytest.warns(bridge.FallbackWarning):
        x.to_sparse()
    with pytest.raises(IndexError):
        x[torch.tensor([3], device="xyz")]
    with pytest.raises(RuntimeError, match="can't be cast"):
        x.long().add_(0.5)


def check_fallbacks_are_reported():
    with pytest.warns(bridge.FallbackWarning, match="aten.nonzero.default falls back to the CPU") as caught:
        matches_cpu(torch.nonzero, torch.tensor([0, 2, 0, 1]))
    assert caught[0].filename == __file__ and torch.xyz.statistics().fallbacks["aten.nonzero.default"] == 1


def check_custom_ops():
    @torch.library.custom_op("on_device::double", mutates_args=(), device_types="cpu")
    def double(x: torch.Tensor) -> torch.Tensor:
        return torch.from_numpy(x.numpy() * 2)

    double.register_fake(torch.empty_like)
    with pytest.warns(bridge.FallbackWarning, match="on_device.double"):
        matches_cpu(double, torch.randn(3))


def trains_as_on_the_cpu(model, inputs, labels, optimizer):
    def train(device):
        torch.manual_seed(1)
        own = copy.deepcopy(model).to(device)
        steps, compiles = optimizer(own.parameters()), []
        for _ in range(3):
            steps.zero_grad()
            nn.functional.cross_entropy(own(inputs.to(device)), labels.to(device)).backward()
            steps.step()
            compiles.append(torch.xyz.statistics().compiles)
        return own.state_dict(), compiles

    (ours, compiles), (theirs, _) = train("xyz"), train("cpu")
    assert_close(ours, theirs, check_device=False)
    assert compiles[1] == compiles[2]


def check_a_cnn_trains():
    layers = nn.Conv2d(1, 2, 3), nn.BatchNorm2d(2), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(18, 2)
    data = torch.randn(4, 1, 8, 8), torch.tensor([0, 1, 1, 0])
    trains_as_on_the_cpu(nn.Sequential(*layers), *data, lambda weights: torch.optim.SGD(weights, 0.1, momentum=0.9))
    assert torch.xyz.statistics().on_backend["aten.convolution_backward.default"] == 3


def check_a_transformer_trains():
    # In float64: Adam divides by the gradient's size, and that of the keys' bias is rounding noise.
    encoder = nn.TransformerEncoderLayer(8, 2, 8, dropout=0.0, batch_first=True)
    model = nn.Sequential(nn.Embedding(8, 8), encoder, nn.Dropout(0.2), nn.Linear(8, 8)).double()
    data = torch.randint(8, (2, 8)), torch.randint(8, (2, 8))
    trains_as_on_the_cpu(model, *data, lambda weights: torch.optim.AdamW(weights, 0.01))


def check_compiled_programs_take_device_tensors():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.linear, self.norm = nn.Linear(3, 3), nn.BatchNorm1d(3)

        def forward(self, x):
            return self.norm(self.linear(x)) * torch.arange(3, device=x.device) + torch.ones(3).to(x.device)

    for compile in (bridge.compile, lambda model: torch.compile(model, backend="bridge")):
        theirs, x = Model(), torch.randn(4, 3)
        ours = copy.deepcopy(theirs).xyz()
        result, expected = compile(ours)(x.xyz()), theirs(x)
        same(result.detach(), expected.detach())
        for y in (result, expected):
            y[0].sum().backward()
        same(ours.linear.weight.grad, theirs.linear.weight.grad)
        same(ours.norm.running_mean, theirs.norm.running_mean)
    same(bridge.compile(lambda x: x + torch.ones(2, device="xyz"))(torch.ones(2).xyz()), torch.full((2,), 2.0))


def check_a_graph_that_moves_tensors():
    x = torch.ones(2, requires_grad=True)
    there, back = torch.compile(lambda x, w: (x.to("xyz") * w, (w + 1).cpu()), backend="bridge")(
        x, x.detach().xyz() * 3
    )
    there.sum().backward()
    assert there.is_xyz
    assert_close((back, x.grad), (torch.full((2,), 4.0), torch.full((2,), 3.0)))


def check_a_branch_that_names_the_device():
    def f(x):
        return torch.cond(x.sum() > 0, lambda x: x + torch.ones(2, device=x.device), lambda x: x * 3, (x,))

    same(torch.compile(f, backend="bridge")(torch.ones(2).xyz()), torch.full((2,), 2.0))


def check_any_backend_sees_the_device():
    seen = []

    def backend(module, inputs):
        seen.extend(x.device.type for x in inputs)
        return module.forward

    same(torch.compile(lambda x: x * 3, backend=backend)(torch.ones(2, device="xyz")), torch.full((2,), 3.0))
    assert seen == ["xyz"]


def check_a_second_name_is_refused():
    assert bridge.register_device("xyz") == torch.device("xyz:0")
    with pytest.raises(bridge.BridgeError, match="has the device xyz already"):
        bridge.register_device("abc")


CHECKS = {name.removeprefix("check_"): check for name, check in globals().items() if name.startswith("check_")}


def outcome(check):
    torch.manual_seed(0)
    try:
        check()
    except BaseException:
        return traceback.format_exc()
    return None


if __name__ == "__main__":
    warnings.simplefilter("error", bridge.BridgeWarning)
    torch.ones(1, requires_grad=True).sum().backward()  # Autograd now has no thread for a later device.
    with pytest.raises(bridge.BridgeError, match="not a name for a device"):
        bridge.register_device("XYZ")  # That must leave room for another.
    bridge.register_device("xyz")
    print(json.dumps({name: outcome(CHECKS[name]) for name in sys.argv[1:] or CHECKS}))
