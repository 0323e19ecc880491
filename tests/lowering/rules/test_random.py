import pytest
import scipy.stats
import torch
import torch.nn.functional as F

import bridge

COUNT = 4000
WEIGHTS = [0.1, 0.0, 0.6, 0.3]
DRAWS = {
    "uniform": lambda x: x.clone().uniform_(-2, 3),
    "normal": lambda x: torch.normal(x, 2.0),
    "complex normal": lambda x: torch.randn(COUNT, dtype=torch.complex64).abs(),
    "exponential": lambda x: x.clone().exponential_(2),
    "geometric": lambda x: x.clone().geometric_(0.3),
    "randint": lambda x: torch.randint(-3, 4, x.shape),
    "random_": lambda x: x.to(torch.int8).random_(),
    "bernoulli": lambda x: torch.bernoulli(x * 0.3),
    "dropout": lambda x: F.dropout(x, 0.2),
    "rrelu": lambda x: F.rrelu(-x, training=True),
    "multinomial": lambda x: torch.tensor(WEIGHTS).multinomial(COUNT, True),
    "multinomial without replacement": lambda x: (x[:, None] * torch.tensor(WEIGHTS)).multinomial(2)[:, 1],
    "randperm": lambda x: torch.randperm(COUNT).diff(),
    "small poisson": lambda x: torch.poisson(x * 3),
    "large poisson": lambda x: torch.poisson(x * 40),
    "small binomial": lambda x: torch.binomial(x * 12, x * 0.7),
    "large binomial": lambda x: torch.binomial(x * 90, x * 0.2),
    "gamma": lambda x: torch._standard_gamma(x * 0.4),
    "dirichlet": lambda x: torch._sample_dirichlet(torch.stack([x, 3 * x], 1))[:, 0],
}


@pytest.mark.parametrize("name", DRAWS)
def test_draws_follow_eagers_distribution_and_its_seed(name):
    compiled, x = bridge.compile(DRAWS[name]), torch.ones(COUNT)
    torch.manual_seed(1)
    first, second, expected = compiled(x), compiled(x), DRAWS[name](x)
    torch.manual_seed(1)
    assert torch.equal(compiled(x), first)
    assert not torch.equal(first, second)
    assert first.dtype == expected.dtype
    assert scipy.stats.ks_2samp(first, expected, method="asymp").pvalue > 1e-3


def test_a_probability_out_of_range_raises():
    with pytest.raises(bridge.BridgeError, match="between 0 and 1"):
        bridge.compile(torch.bernoulli)(torch.tensor([0.5, 1.5]))


def test_a_generator_is_refused():
    generator = torch.Generator()
    with pytest.raises(bridge.BridgeError, match="(?i)generator"):
        bridge.compile(lambda x: torch.bernoulli(x, generator=generator))(torch.rand(2))


def test_the_gradient_of_a_gamma_draw_holds_its_quantile_fixed():
    concentration = torch.tensor([0.3, 1.0, 4.0, 90.0], dtype=torch.float64).repeat(8).requires_grad_()
    draws = bridge.compile(lambda a: torch.distributions.Gamma(a, 1.0).rsample())(concentration)
    (slopes,) = torch.autograd.grad(draws.sum(), concentration)
    a = concentration.detach().numpy()
    quantiles = scipy.stats.gamma.cdf(draws.detach().numpy(), a)
    expected = (scipy.stats.gamma.ppf(quantiles, a + 1e-5) - scipy.stats.gamma.ppf(quantiles, a - 1e-5)) / 2e-5
    torch.testing.assert_close(slopes, torch.tensor(expected), rtol=1e-5, atol=0)  # Both are central differences.
