"""Programs that torch.export alone fails on, or gets wrong."""

import pytest
import torch
from torch import distributions, nn
from torch.export import Dim
from torch.nn.utils import prune

import bridge
from tests.helpers import assert_matches_eager, blamed_code


def test_distributions_validate_at_run_time_and_inside_regions(monkeypatch):
    monkeypatch.setattr(distributions.Distribution, "_validate_args", True)  # Dynamo's first use turns it off.

    def likelihood(x, scale):
        return distributions.Normal(x.data.mean(), scale).log_prob(x) + distributions.Exponential(scale).log_prob(x)

    def program(x, scale):
        return bridge.for_loop(2, lambda i, total: total + likelihood(x, scale), likelihood(x, scale))

    x, scale = torch.rand(2, 3) + 0.1
    compiled = assert_matches_eager(program, x, scale)
    with pytest.raises(ValueError, match="Normal: the parameter scale"):
        compiled(x, -scale)
    with pytest.raises(ValueError, match="Exponential: a value is out of support"):
        compiled(-x, scale)


def test_comparisons_and_statistics_that_read_values_in_python():
    def program(x, y, weights):
        torch._assert(x.shape == y.shape, "shapes")
        same = torch.equal(x, y), x.allclose(y, atol=0.5), torch.equal(x, y[0])
        return same, torch.cov(x, aweights=weights), x.corrcoef(), torch.combinations(weights, 3)

    x, weights = torch.randn(3, 5), torch.rand(5)
    compiled = assert_matches_eager(program, x, x.clone(), weights)
    assert compiled(x, x + 0.1, weights)[0] == (False, True, False)
    with pytest.raises(RuntimeError, match="weights cannot be negative"):
        compiled(x, x, -weights)


@pytest.mark.parametrize("program", [lambda x: x.t_() * 2, lambda x: x.unsqueeze_(0) * 2])
def test_reshaping_an_input_in_place_is_refused(program):
    with pytest.raises(bridge.BridgeError, match="strides of an input"):
        bridge.compile(program)(torch.ones(2, 2))
    assert_matches_eager(lambda x: program(x + 1), torch.randn(2, 2))


def test_data_changes_in_place_but_is_not_replaced():
    def program(x, replaces):
        x.data *= 3
        if replaces:
            x.data = x * 2
        return x + 1

    compiled = assert_matches_eager(program, torch.ones(2), False)
    with pytest.raises(bridge.BridgeError, match="copy_") as raised:
        compiled(torch.ones(2), True)
    assert "x.data =" in blamed_code(raised.value)


@pytest.mark.filterwarnings("error::bridge.BridgeWarning", "ignore::FutureWarning")
def test_weights_that_a_hook_recomputes_train():
    pruned = prune.l1_unstructured(nn.Linear(3, 3), "weight", 4)
    model = nn.Sequential(nn.utils.weight_norm(nn.Linear(3, 3)), pruned, nn.utils.spectral_norm(nn.Linear(3, 2))).eval()
    x = torch.randn(2, 3)
    results = bridge.compile(model)(x), model(x)
    torch.testing.assert_close(*((y, torch.autograd.grad(y.sin().sum(), [*model.parameters()])) for y in results))


def test_an_exported_program_with_a_dynamic_number():
    class Scaled(nn.Module):
        def forward(self, x, n):
            return x * n

    x = torch.randn(3)
    exported = torch.export.export(Scaled(), (x, 4), dynamic_shapes=({0: Dim.DYNAMIC}, Dim.DYNAMIC))
    compiled, fixed = bridge.compile(exported), bridge.export(exported).compile()
    torch.testing.assert_close((compiled(x, 4), compiled(x[:2], 7), fixed(x[:2], 4)), (x * 4, x[:2] * 7, x[:2] * 4))
    with pytest.raises(bridge.BridgeError):
        fixed(x, 7)
