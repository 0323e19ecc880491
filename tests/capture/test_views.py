"""Results and inputs share memory as they do in eager."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils import _pytree as pytree

import bridge


@torch.library.custom_op("views::swap", mutates_args=("a", "b"))
def swap(a: torch.Tensor, b: torch.Tensor) -> None:
    first = a.clone()
    a.copy_(b)
    b.copy_(first)


def _twice(x):
    y = x * 2
    return y, y[0], y


RETURNED = {
    "itself": lambda x: x,
    "slice": lambda x: x[:1],
    "chain": lambda x: (x.sum(), x.t()[1:].unsqueeze(0).diagonal()),
    "changed": lambda x: x.mul_(2)[1],
    "parts": lambda x: x.unbind(),
    "reshape": lambda x: x.reshape(-1),
    "contiguous": lambda x: x.contiguous(),
    "detached": lambda x: x.detach(),
    "bits": lambda x: x.view(torch.int32),
    "transposed_in_place": lambda x: x[:].t_(),
    "of_a_result": _twice,
    "copies": lambda x: (x.clone(), x + 0, x[[0]]),
}


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("name", RETURNED)
def test_a_change_of_a_result_reaches_what_it_does_in_eager(name, transposed):
    def observe(program):
        x = torch.arange(6.0).view(2, 3)
        x = x.t() if transposed else x
        results = pytree.tree_leaves(program(x))
        results[0].add_(1), results[-1].add_(10)
        return x, results, [y is x for y in results]

    if name == "of_a_result" and transposed:
        pytest.skip("views of a result are kept only if that is contiguous")
    compiled = bridge.compile(RETURNED[name])
    for _ in range(3):
        torch.testing.assert_close(observe(compiled), observe(RETURNED[name]))


def test_views_by_dynamic_sizes_and_run_time_indices_and_of_weights():
    compiled = bridge.compile(lambda x, k: (x[x.shape[0] // 2 :], x[k]), dynamic_shapes={"x": {0: "n"}})
    for size in (4, 7):
        x = torch.zeros(size, 2)
        for view in compiled(x, torch.tensor(1)):
            view.add_(1)
        assert x[:, 0].tolist() == [0, 1] + [0] * (size // 2 - 2) + [1] * (size - size // 2)
    layer = nn.Linear(2, 2)
    assert bridge.export(lambda: layer.weight[1], ()).compile()().data_ptr() == layer.weight[1].data_ptr()


def test_gradients_go_through_a_view_that_is_changed_later():
    def slope(program):
        a = torch.tensor([0.5, 0.7], requires_grad=True)
        x = a * 1
        view, y = program(x)
        view.mul_(3)
        return torch.autograd.grad((x * y).sum(), a)

    def program(x):
        return x[:1], x + 2

    torch.testing.assert_close(slope(bridge.compile(program)), slope(program))


def _from_one_array():
    array = np.arange(4.0)
    return torch.from_numpy(array[:3]), torch.from_numpy(array[1:])


SHARED = {
    "same": lambda: (torch.arange(3.0),) * 2,
    "from_numpy": _from_one_array,
    "row_and_column": lambda: ((m := torch.arange(9.0).view(3, 3))[1], m[:, 2]),
    "expanded": lambda: (v := torch.arange(3.0), v[1:2].expand(3)),
    "rows": lambda: torch.arange(6.0).view(2, 3).unbind(),
}


@pytest.mark.parametrize("name", SHARED)
def test_inputs_that_share_memory_see_each_others_changes(name):
    def program(a, b):
        before = b * 1
        a.mul_(2).add_(1)
        return before + 10 * b, a[:1]

    def observe(function):
        a, b = SHARED[name]()
        result, view = function(a, b)
        view.sub_(5)
        return result, a, b

    compiled = bridge.compile(program)
    for _ in range(3):
        compiled(*(x.clone() for x in SHARED[name]()))
    for _ in range(2):
        torch.testing.assert_close(observe(compiled), observe(program))


def test_an_argument_that_is_a_view_of_a_buffer():
    def observe(wrap):
        state = torch.arange(4.0)
        return wrap(lambda x: state.add_(1)[:2] * x)(state[2:]), state

    torch.testing.assert_close(observe(bridge.compile), observe(lambda f: f))


def test_gradients_through_shared_inputs():
    def slope(program):
        leaf = torch.tensor([0.5, 0.7, 0.9], requires_grad=True)
        x = leaf * 1
        return torch.autograd.grad(program(x[:2], x[1:]).sum() + x.square().sum(), leaf)

    def program(a, b):
        a.mul_(3)
        return b.sin()

    torch.testing.assert_close(slope(bridge.compile(program)), slope(program))


@pytest.mark.filterwarnings("ignore::bridge.CallbackWarning")
@pytest.mark.parametrize("inside", [False, True])
def test_a_custom_op_changes_two_rows_of_one_matrix(inside):
    m = torch.arange(6.0).view(2, 3)
    bridge.compile(lambda m: swap(m[0], m[1]))(m) if inside else bridge.compile(lambda a, b: swap(a, b))(m[0], m[1])
    assert m.tolist() == [[3, 4, 5], [0, 1, 2]]
