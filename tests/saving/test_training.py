"""Programs that are saved with their gradients, against the same training in eager."""

import json
import zipfile

import pytest
import torch
from torch import nn

import bridge
from dialects import quantum as qu

X = torch.linspace(-1, 1, 12, dtype=torch.float64).view(4, 3)


class Hybrid(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.norm = nn.Linear(3, 2).double(), nn.BatchNorm1d(2).double()
        self.frozen = nn.Parameter(torch.tensor(0.3).double(), requires_grad=False)

    def forward(self, x):
        angles = self.norm(self.layer(x))
        q = qu.rx(qu.alloc(2, batch=4), angles[:, 0] + self.frozen, 0)
        for _ in range((x[0] < 0).sum()):
            q = qu.cry(q, angles[:, 1], 0, 1)
        return {"energy": qu.expval(q, "ZZ"), "unused": angles.sqrt().isnan(), "angles": angles}


def train(model, steps):
    optimizer, x = torch.optim.SGD(model.parameters(), lr=0.3), X.clone().requires_grad_()
    for _ in range(steps):
        optimizer.zero_grad()
        (loss := model(x)["energy"].square().sum()).backward()
        optimizer.step()
    return loss.detach(), x.grad


def test_a_loaded_program_trains_and_is_saved_again(tmp_path):
    model, path = Hybrid(), tmp_path / "model.hlob"
    bridge.export(model, (X,)).save(path, gradients=True)
    for _ in range(2):
        loaded = bridge.load(path)
        torch.testing.assert_close(train(loaded, 3), train(model, 3))
        state = model.state_dict()
        torch.testing.assert_close(
            dict(loaded.exported.weights), {name: state[name] for name in loaded.exported.weights}
        )
        assert len(loaded.parameters()) == 4
        loaded.exported.save(path, gradients=True)
    with pytest.raises(bridge.BridgeError, match="read from IR"):
        torch.autograd.grad(loaded(X)["energy"].sum(), loaded.parameters(), create_graph=True)


def test_draws_and_warnings_are_kept(tmp_path):
    def program(x):
        q, bit = qu.measure(qu.ry(qu.alloc(1), x[0], 0), 0)
        return nn.functional.dropout(x * x) + bit * qu.expval(q, "X")

    x = torch.ones(64, requires_grad=True)
    bridge.export(program, (x,)).save(tmp_path / "saved", gradients=True)
    result = bridge.load(tmp_path / "saved")(x)
    with pytest.warns(bridge.GradientWarning, match="average"):
        result.sum().backward()
    torch.testing.assert_close(x.grad, 2 * result.detach())


def test_the_weights_train_where_an_input_has_no_gradient(tmp_path):
    def features(x):
        return torch.special.zeta(x + 3, 2.0)  # PyTorch has no derivative in its first argument.

    layer, path = nn.Linear(3, 1).double(), tmp_path / "saved"
    bridge.export(lambda x: layer(features(x)), (X,)).save(path, gradients=True)
    loaded = bridge.load(path)
    loaded(X).sum().backward()
    torch.testing.assert_close(loaded.parameters()[0].grad[0], features(X).sum(0))
    with pytest.raises(bridge.BridgeError, match="without a gradient for x"):
        loaded(X.clone().requires_grad_())
    with pytest.raises(bridge.BridgeError, match="zeta"):
        bridge.export(features, (X,)).save(path, gradients=True)


@pytest.mark.parametrize("change", [{"reads": [9]}, {"gives": []}, {"active": None}, {"wanted": [True]}])
def test_a_damaged_gradient_is_refused(change, tmp_path):
    bridge.export(torch.sin, (X,)).save(tmp_path / "good", gradients=True)
    with zipfile.ZipFile(tmp_path / "good") as good, zipfile.ZipFile(tmp_path / "bad", "w") as bad:
        manifest = json.loads(good.read("manifest.json"))
        manifest["entries"]["backward"] |= change
        for name in good.namelist():
            bad.writestr(name, json.dumps(manifest) if name == "manifest.json" else good.read(name))
    with pytest.raises(bridge.BridgeError, match="is damaged"):
        bridge.load(tmp_path / "bad")
