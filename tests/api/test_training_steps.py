"""A function that calls `backward()` and steps an optimizer is one program."""

import pytest
import torch
from torch import nn, optim
from torch.utils.checkpoint import checkpoint

import bridge
from dialects import quantum as qu

OPTIMIZERS = {
    "sgd": lambda p: optim.SGD(p, lr=0.05),
    "momentum": lambda p: optim.SGD(p, lr=0.05, momentum=0.9, weight_decay=0.01, nesterov=True, foreach=True),
    "dampened": lambda p: optim.SGD(p, lr=0.05, momentum=0.9, dampening=0.3),
    "adamw": lambda p: optim.AdamW(p, lr=0.01),
    "foreach": lambda p: optim.Adam(p, lr=0.01, amsgrad=True, foreach=True),
    "rmsprop": lambda p: optim.RMSprop(p, lr=0.01, momentum=0.5),
}
SCHEDULES = {
    "cosine": lambda opt: optim.lr_scheduler.CosineAnnealingLR(opt, 20),
    "late": lambda opt: optim.lr_scheduler.StepLR(opt, 7, 0.3),
    "one cycle": lambda opt: optim.lr_scheduler.OneCycleLR(opt, 0.05, total_steps=21),
}


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(4, 8, bias=False), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 1))
        self.unused, self.frozen = nn.Linear(1, 1), nn.Parameter(torch.ones(1), requires_grad=False)

    def forward(self, x):
        return self.layers(x) * self.frozen + self.unused.bias.detach()


def trainer(optimizer, model=Net, clears_first=True):
    torch.manual_seed(0)
    model = model().double()
    opt = OPTIMIZERS[optimizer](model.parameters())

    def step(x, y):
        if clears_first:
            opt.zero_grad()
        loss = nn.functional.mse_loss(model(x), y)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        opt.step()
        if not clears_first:
            opt.zero_grad()
        return loss

    return model, opt, step


def batches(count=20):
    generator = torch.Generator().manual_seed(1)
    return [[torch.randn(6, n, generator=generator, dtype=torch.float64) for n in (4, 1)] for _ in range(count)]


def assert_same_training(model, twin):
    torch.testing.assert_close(model.state_dict(), twin.state_dict(), atol=1e-10, rtol=1e-10)
    torch.testing.assert_close([p.grad for p in model.parameters()], [p.grad for p in twin.parameters()])


@pytest.mark.parametrize(
    ("optimizer", "schedule", "clears_first"),
    [
        ("sgd", "late", False),
        ("momentum", "cosine", True),
        ("dampened", "cosine", False),
        ("adamw", "one cycle", True),
        ("foreach", "late", True),
        ("rmsprop", "cosine", False),
    ],
)
def test_twenty_steps_match_eager_with_no_compile_after_the_second(optimizer, schedule, clears_first):
    (model, opt, step), (twin, twin_opt, eager) = (trainer(optimizer, Net, clears_first) for _ in range(2))
    compiled, schedules = bridge.compile(step), [SCHEDULES[schedule](each) for each in (opt, twin_opt)]
    for k, batch in enumerate(batches()):
        torch.testing.assert_close(compiled(*batch), eager(*batch), atol=1e-10, rtol=1e-10)
        for each in schedules:
            each.step()
        if k == 1:
            compiles = bridge.explain(compiled)
    assert bridge.explain(compiled) == compiles and not compiled.callbacks
    assert_same_training(model, twin)
    for p, q in zip(model.layers.parameters(), twin.layers.parameters(), strict=True):
        torch.testing.assert_close(opt.state[p], twin_opt.state[q])


@pytest.mark.parametrize("clears_first", [True, False])
def test_a_step_exports_and_trains_from_a_file(tmp_path, clears_first):
    (_, _, step), (twin, _, eager) = (trainer("adamw", Net, clears_first) for _ in range(2))
    bridge.export(step, tuple(batches(1)[0])).save(tmp_path / "step.hlob")
    loaded = bridge.load(tmp_path / "step.hlob")
    for batch in batches():
        torch.testing.assert_close(loaded(*batch), eager(*batch), atol=1e-10, rtol=1e-10)
    torch.testing.assert_close(loaded.exported.weights["model.layers.0.weight"], twin.layers[0].weight)


class Hybrid(nn.Module):
    def __init__(self):
        super().__init__()
        self.angles, self.head, self.scale = nn.Parameter(torch.rand(2)), nn.Linear(4, 1), nn.Parameter(torch.ones(()))

    def forward(self, x):
        q = qu.cnot(qu.ry(qu.rx(qu.alloc(2), self.angles[0], 0), self.angles[1], 1), 0, 1)
        y = torch.zeros(len(x), 1, dtype=x.dtype)
        y[:, 0] = self.head(x)[:, 0] * qu.expval(q, "IZ")
        if y.sum() > 0:
            return y * self.scale
        return y - self.scale


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.sin()

    @staticmethod
    def backward(ctx, gradient):
        return 2 * gradient


class Derived(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b, self.c, self.d = (nn.Parameter(torch.rand(4)) for _ in range(4))

    def forward(self, x):
        slopes = torch.vmap(torch.func.grad(lambda row: (row * self.a).tanh().sum()))(x)
        chosen = torch.cond(x.sum() > 0, lambda: self.b * 2, lambda: self.b.cos())
        return (slopes * chosen + Doubled.apply(self.c) * checkpoint(torch.exp, self.d, use_reentrant=False))[:, :1]


@pytest.mark.parametrize("kind", [Hybrid, Derived])
def test_gradients_reach_through_circuits_regions_and_derivatives(kind):
    (model, _, step), (twin, _, eager) = (trainer("adamw", kind) for _ in range(2))
    compiled = bridge.compile(step)
    for batch in batches(5):
        torch.testing.assert_close(compiled(*batch), eager(*batch))
    assert_same_training(model, twin)


def test_gradients_accumulate_and_freezing_is_noticed():
    def accumulate(model):
        def step(x, y):
            for part in (slice(3), slice(3, 6)):
                (model(x[part]) - y[part]).square().sum().backward()

        return step

    model, twin = (trainer("sgd")[0] for _ in range(2))
    steps = bridge.compile(accumulate(model)), accumulate(twin)
    for k, batch in enumerate(batches(4)):
        for net, step in zip((model, twin), steps, strict=True):
            net.layers[0].requires_grad_(k != 2)
            step(*batch)
        assert_same_training(model, twin)


def test_what_a_step_cannot_do_is_refused():
    with pytest.raises(bridge.BridgeError, match="no parameter, such as an argument"):
        bridge.compile(lambda x: x.sin().sum().backward())(torch.ones(2, requires_grad=True))
    _, opt, step = trainer("sgd")
    schedule = SCHEDULES["cosine"](opt)
    with pytest.raises(bridge.BridgeError, match="scheduler"):
        bridge.compile(lambda x, y: (step(x, y), schedule.step()))(*batches(1)[0])


def test_a_parameter_of_one_branch_is_reported():
    w, v = (torch.ones(2, requires_grad=True) for _ in range(2))

    def step(x):
        (x * w if x.sum() > 0 else x * v).sum().backward()

    with pytest.warns(bridge.GradientWarning, match="only in some branches"):
        bridge.compile(step)(torch.full((2,), 3.0))
    assert w.grad.tolist() == [3, 3] and v.grad.tolist() == [0, 0]


def test_an_optimizer_that_is_handed_to_a_helper_exports_too():
    def update(loss, opt):
        opt.zero_grad()
        loss.backward()
        opt.step()
        return loss.detach()

    def step_of(model, opt, _):
        return lambda x, y: update((model(x) - y).square().mean(), opt)

    program, eager = bridge.export(step_of(*trainer("adamw")), batches(1)[0]).compile(), step_of(*trainer("adamw"))
    for batch in batches(3):
        torch.testing.assert_close(program(*batch), eager(*batch))
