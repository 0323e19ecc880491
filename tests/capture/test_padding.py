"""Sizes that depend on the data, and dynamic sizes that share one padded program, against eager."""

import random

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

import bridge
from bridge import BridgeError
from scripts.ir_size import Block
from tests.helpers import blamed_code, seeds

W = torch.linspace(0.5, 2, 12, dtype=torch.float64).view(3, 4)


def assigned(x):
    y = x.clone()
    y[x > 0] = x[x > 0].log() * 2
    y[x[:, 0] < 0] += 1
    return y


def experts(x):
    total = torch.zeros_like(x)
    for k in range(2):
        rows, _ = torch.where(x[:, k : k + 2] > 0)
        total.index_add_(0, rows, x[rows] * W[k, :3])
    return total


def in_regions(x):
    kept = x[x > -0.5]
    return bridge.for_loop(2, lambda i, y: y + (kept * y).sum() + x[x > y].sum(), x.mean())


PROGRAMS = {
    "mask": lambda x: x[x > 0],
    "rows": lambda x: F.layer_norm(x[x[:, 0] > 0] @ W, [4]).relu().T,
    "columns": lambda x: x[:, x[0] > 0].softmax(1),
    "nonzero": lambda x: ((x > 0).nonzero(), torch.where(x > 0), x.sum().nonzero()),
    "masked_select": lambda x: torch.masked_select(x, x[0] > 0).flip(0).cumsum(0),
    "unique": lambda x: (torch.unique(x.detach().round(), return_inverse=True, return_counts=True), x.long().unique()),
    "consecutive": lambda x: torch.unique_consecutive(x.long()[x > -1], return_counts=True),
    "reductions": lambda x: ((y := x[x > 0]).sum(), y.mean(), y.prod(), (y > 1).all(), y.numel() * x, y.var()),
    "a pole in the padding": lambda x: (x[0, 0] / x[x > 0]).log1p().sum() + (x[x > 0] * x[1, 1] ** 2).log().sum(),
    "joined and cut": lambda x: torch.cat([x[x > 0], x[0], x[x < 0]])[1:-1:2],
    "sorted": lambda x: (x[x > 0].sort(descending=True), x[x < 1].sort()),
    "twice": lambda x: (y := x[x > 0])[y < 1],
    "reshaped": lambda x: (x[x[:, 0] > 0].T.reshape(-1), x[x[:, 0] > 0].flatten()),
    "a gram matrix": lambda x: ((y := x[x[:, 1] > 0]) @ y.T, y.T @ y),
    "a loss": lambda x: F.cross_entropy(x[x[:, 0] > 0], x.argmin(1)[x[:, 0] > 0], reduction="sum"),
    "a prefix": lambda x: x[: (x[:, 0] > 0).sum().item()] * 2,
    "new tensors": lambda x: torch.arange(n := x[x > 0].shape[0]) + torch.ones(n),
    "assigned": assigned,
    "experts": experts,
    "in regions": in_regions,
}


@pytest.mark.parametrize("name", PROGRAMS)
@pytest.mark.filterwarnings("ignore:var")
def test_results_and_gradients_have_eagers_sizes_and_values(name):
    program, x = PROGRAMS[name], torch.randn(5, 3, dtype=torch.float64)
    compiled = bridge.compile(program)
    for given in (x, -x, -x.abs() - 1, x.abs()):
        found = []
        for f in (compiled, program):
            results = torch.utils._pytree.tree_leaves(f(leaf := given.clone().requires_grad_()))
            losses = [y.nan_to_num().sin().sum() for y in results if y.requires_grad and y.isfinite().all()]
            found.append((results, losses and torch.autograd.grad(sum(losses), leaf)))
        assert_close(*found, equal_nan=True)
    assert len(bridge.explain(compiled).splitlines()) == 1


def test_the_ir_has_a_bound_and_a_count(tmp_path):
    x = torch.tensor([[1.0, -2.0], [3.0, 4.0]])
    exported = bridge.export(lambda x: {"kept": x[x > 0]}, (x,))
    assert "(tensor<4xf32>, tensor<i64> {bridge.count = array<i64: 0, 0>}" in exported.mlir("stablehlo")
    exported.save(tmp_path / "p.hlob", gradients=True)
    assert bridge.parse(exported.mlir()).compile()(x).tolist() == [1, 3, 4]
    kept = bridge.load(tmp_path / "p.hlob")(x.requires_grad_())["kept"]
    assert torch.autograd.grad(kept.square().sum(), x)[0].tolist() == [[2, 0], [6, 8]]


def test_what_eager_refuses_at_run_time_is_refused():
    x = torch.tensor([1.0, -2.0, 3.0])
    for program, error in (
        (lambda x: x[x > 2][1], (IndexError, RuntimeError)),
        (lambda x: x[x > 5].max(), RuntimeError),
        (lambda x: x[x > 0] + x, RuntimeError),
        (lambda x: x[x > 0][torch.tensor([-3])], IndexError),
    ):
        for f in (program, bridge.compile(program)):
            with pytest.raises(error):
                f(x)


@pytest.mark.parametrize(
    ("program", "message"),
    [
        (lambda x: torch.fft.fft(x[x > 0]), "fft.* cannot take or give a size that depends on the data"),
        (lambda x: torch.zeros(x.sum().long().item()), "no bound"),
        (lambda x: (x > 2).nonzero().squeeze(), "squeeze would drop"),
        (lambda x: nn.utils.rnn.pack_padded_sequence(x[:, None], (x[:1] > 0).long()).data, "packed sequences"),
    ],
)
def test_what_cannot_be_padded_is_refused_by_name(program, message):
    with pytest.raises(BridgeError, match=message) as caught:
        bridge.compile(program)(torch.tensor([1.0, -2.0, 3.0]))
    assert "lambda x" in blamed_code(caught.value)


def programs_for(compiled, calls, reference):
    seen = set()
    for args in calls:
        assert_close(compiled(*args), reference(*args))
        seen.add(compiled.latest._latest)
    return len(seen)


@torch.no_grad()
def test_sizes_that_keep_changing_share_a_program_for_each_power_of_two():
    block = Block().double().eval()
    compiled = bridge.compile(block, dynamic_shapes=[{0: "batch", 1: "length"}])
    calls = [(torch.randn(1, length, 64, dtype=torch.float64),) for length in range(2, 65)]
    assert programs_for(compiled, calls, block) == 3
    with torch.enable_grad():
        x = calls[-1][0].requires_grad_()
        assert_close(*(torch.autograd.grad(f(x).square().sum(), x) for f in (compiled, block)))


STEPS = [
    lambda x: x.softmax(0),
    lambda x: x - x.mean(0) + x.amax(),
    lambda x: torch.cat([x, x[1:].flip(0)]),
    lambda x: x.T.reshape(-1, 3),
    lambda x: x @ x.T @ x / x.shape[0],
    lambda x: x[torch.arange(x.shape[0]) // 2] + x[-1],
    lambda x: x.cumsum(0).sort(0).values,
    lambda x: F.pad(x, (0, 0, 1, 2), value=0.5)[::2],
    lambda x: torch.cond(x.sum() > 0, lambda x: x / x.std(0), torch.cos, (x,)),
    lambda x: x.index_put((torch.tensor([-1]),), x.sum(0)) * x.shape[0] ** -0.5,
    lambda x: x * (7 // torch.arange(1, x.shape[0] + 1))[:, None] + x.argmax(0),
]


@pytest.mark.parametrize("seed", seeds(3))
def test_random_programs_agree_when_padded(seed):
    steps = random.Random(seed // 3).sample(STEPS, len(STEPS))[seed % 3 :: 3]

    def program(x):
        for step in steps:
            x = step(x)
        return x

    compiled = bridge.compile(program, dynamic_shapes=[{0: torch.export.Dim.AUTO}])
    calls = [(torch.randn(n, 3, dtype=torch.float64),) for n in (8, 9, 10, 11, 12, 13, 31, 32, 7)]
    assert programs_for(compiled, calls, program) == 3
