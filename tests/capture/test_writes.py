"""A compiled call writes to Python objects as eager does, or says that it does not."""

import collections
import functools
import types

import pytest
import torch
from torch import nn

import bridge
from tests.helpers import blamed_code

pytestmark = pytest.mark.filterwarnings("error::bridge.BridgeWarning")
ONE = torch.tensor(1.0)


def test_a_flag_that_the_program_clears():
    state = {"first": True}

    @bridge.compile
    def program(x):
        k = 0 if state["first"] else 7
        state["first"] = False
        return x * k

    assert [program(ONE) for _ in range(3)] == [0, 7, 7]
    state["first"] = True
    assert [program(ONE) for _ in range(2)] == [0, 7]


@pytest.mark.parametrize("kind", [collections.deque, list, lambda items: dict(enumerate(items))])
def test_a_sum_in_a_container(kind):
    q = kind([torch.zeros(())])

    @bridge.compile
    def program(x):
        q[0] = q[0] + x
        return q[0]

    results = [program(ONE) for _ in range(3)]
    assert results == [1, 2, 3]
    assert q[0] is results[-1]
    assert len(bridge.explain(program).splitlines()) == 1


class Penalized(nn.Module):
    def __init__(self):
        super().__init__()
        self.w = nn.Parameter(torch.tensor(0.5))

    def forward(self, x):
        self.kl = 10 * self.w**2
        return x * self.w


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.w, self.h = nn.Parameter(torch.tensor(2.0)), torch.tensor(1.0)

    def forward(self, x):
        self.h = self.h * self.w + x
        return self.h


class Averaging(nn.Module):
    def __init__(self):
        super().__init__()
        self.w, self.mean = nn.Parameter(torch.tensor(2.0)), torch.zeros(())

    def forward(self, x):
        y = (x * self.w) ** 2
        self.mean = 0.9 * self.mean + 0.1 * y
        return y


def test_a_stored_tensor_keeps_its_gradient():
    model = Penalized()
    compiled = bridge.compile(model)
    for _ in range(3):
        assert torch.autograd.grad(compiled(6 * ONE) + model.kl, model.w) == (16,)
    assert bridge.explain(compiled) == "compile 1: the first call"


def test_a_gradient_goes_back_through_earlier_calls():
    model = Recurrent()
    compiled = bridge.compile(model)
    compiled(ONE)
    assert torch.autograd.grad(compiled(ONE), model.w) == (5,)


def test_freed_history_is_a_constant_and_warns_only_if_it_matters():
    averaging, recurrent = bridge.compile(Averaging()), bridge.compile(Recurrent())
    for _ in range(3):
        assert torch.autograd.grad(averaging(ONE), averaging.w) == (4,)
    torch.testing.assert_close(averaging.mean, 4 * (1 - 0.9**3) * ONE)
    with pytest.warns(bridge.GradientWarning, match="freed the history of h") as caught:
        assert [torch.autograd.grad(recurrent(ONE), recurrent.w)[0] for _ in range(3)] == [1, 3, 7]
    assert len(caught) == 1


def test_no_fake_tensor_stays_behind():
    box = types.SimpleNamespace()

    @functools.cache
    def table(size):
        return torch.arange(size)

    def program(x, fails=False):
        box.last = {"doubled": x * 2, "size": x.shape}
        return x + table(2) + (undefined if fails else 0)  # noqa: F821

    with pytest.raises(NameError):
        bridge.compile(program)(ONE, True)
    assert vars(box) == {}
    with pytest.warns(bridge.StateWarning, match="does not update box.last"):
        bridge.export(program, (ONE,))
    assert vars(box) == {}
    bridge.compile(program)(ONE)
    assert box.last == {"doubled": 2, "size": ()}
    assert type(box.last["doubled"]) is type(table(2)) is torch.Tensor


def test_a_cache_that_grows_in_a_closure():
    def decoder():
        cache = types.SimpleNamespace(keys=[], length=0)

        def step(token):
            cache.keys = [torch.cat([*cache.keys, token[None] * (1 + cache.length)])]
            cache.length += 1
            return (cache.keys[0] @ token).softmax(0) @ cache.keys[0]

        return step

    eager, compiled = decoder(), bridge.compile(decoder())
    for token in torch.randn(4, 3):
        torch.testing.assert_close(compiled(token), eager(token))


def test_a_count_and_a_log_go_on_with_one_graph_and_one_warning_each():
    state = types.SimpleNamespace(calls=0, log=[])

    @bridge.compile
    def program(x):
        state.calls += 1
        state.log.append((x * 2, x.item()))
        return x + 1

    with pytest.warns(bridge.StateWarning) as caught:
        assert [program(k * ONE) for k in range(6)] == [1, 2, 3, 4, 5, 6]
    assert (state.calls, state.log) == (6, [(2 * k, k) for k in range(6)])
    assert len(bridge.explain(program).splitlines()) == 2
    named = {str(w.message).split()[0]: w.lineno - program.__wrapped__.__code__.co_firstlineno for w in caught}
    assert (named, len(caught)) == ({"state.calls": 2, "state.log": 3}, 2)


def test_a_count_that_the_graph_depends_on_is_followed():
    state = {"step": 0}

    @bridge.compile
    def program(x):
        state["step"] += 1
        return x * state["step"]

    assert [program(ONE) for _ in range(4)] == [1, 2, 3, 4]


def test_a_write_to_an_argument_reaches_the_callers_object():
    @bridge.compile
    def program(batch, seen):
        batch["y"] = batch.pop("x") * 2
        seen.append(batch["y"])

    for k in range(3):
        batch, seen = {"x": k * ONE}, []
        program(batch, seen)
        assert (batch, seen) == ({"y": 2 * k}, [2 * k])
        assert seen[0] is batch["y"]


def test_a_call_that_fails_stores_nothing():
    box = types.SimpleNamespace(last=None)

    @bridge.compile
    def program(x, index):
        box.last = x * 2
        return x[index]

    program(torch.ones(2), torch.tensor([0]))
    with pytest.raises(IndexError):
        program(torch.zeros(2), torch.tensor([5]))
    assert box.last.tolist() == [2, 2]


def test_a_write_in_a_region_is_reported_with_its_line():
    log, model = [], Recurrent()

    def branch(x):
        log.append(x)
        return x * 2

    with pytest.warns(bridge.StateWarning, match="a branch or a loop body changes branch.log"):
        assert bridge.compile(lambda x: bridge.cond(x > 0, branch, torch.neg, (x,)))(ONE) == 2
    assert log == []
    with pytest.raises(bridge.BridgeError, match="assigns to Recurrent.h") as caught:
        bridge.compile(lambda x: bridge.for_loop(2, lambda i, y: model(y), x))(ONE)
    assert "self.h = " in blamed_code(caught.value)
    assert model.h == 1


def test_a_change_by_the_user_is_not_taken_for_the_programs_own():
    seen = set()

    def program(x):
        is_known = 2 in seen
        seen.add(2)
        return x + is_known

    compiled, x = bridge.compile(program), torch.zeros(())
    assert compiled(x) == 0
    seen ^= {1, 2}
    assert (compiled(x), compiled(x), seen) == (0, 1, {1, 2})


@pytest.mark.parametrize(
    "change",
    [
        lambda norm: norm.running_mean.add_(1),
        lambda norm: norm.running_mean[0].add_(1),
        lambda norm: norm.running_mean.data.add_(1),
        lambda norm: torch._foreach_add_([norm.running_mean], 1),
        lambda norm: norm(torch.ones(3, 2)),
    ],
)
@pytest.mark.parametrize("in_a_region", [False, True])
def test_the_values_of_a_changed_buffer_are_not_read_into_python(change, in_a_region):
    norm = nn.BatchNorm1d(2)

    def scaled(x):
        return x * float(norm.running_mean.numpy()[0])

    def program(x):
        change(norm)
        return bridge.for_loop(2, lambda _, x: scaled(x), x) if in_a_region else scaled(x)

    with pytest.raises(bridge.BridgeError, match="that the program has changed") as raised:
        bridge.compile(program)(ONE)
    assert ".numpy()" in blamed_code(raised.value)


def test_nor_are_those_of_a_tensor_that_shares_its_memory():
    counts = torch.tensor([1, 2])
    first = counts[:1]
    with pytest.raises(bridge.BridgeError, match="shares memory"):
        bridge.compile(lambda: counts.add_(1) * first.tolist()[0])()
