"""A compiled call follows the Python state that the program reads, and ignores the rest."""

import argparse
import collections
import contextvars
import copy
import cProfile
import dataclasses
import enum
import functools
import os
import pickle
import random
import sys
import threading
import time
import types

import numpy as np
import pytest
import torch
from torch import nn

import bridge
from dialects import quantum as qu
from tests.helpers import run_python

pytestmark = pytest.mark.filterwarnings("error::bridge.BridgeWarning")
X = torch.tensor([1.0, 2.0])
data = torch.ones(2)


def count_compiles(compiled):
    return len(bridge.explain(compiled).splitlines())


@dataclasses.dataclass(slots=True)
class Slotted:
    t: float


class Mode(enum.Enum):
    LOW = 2
    HIGH = 5


def _attribute(holder):
    holder.t = 2.0
    return lambda x: x / holder.t, lambda: setattr(holder, "t", 0.5)


def _item(holder, key):
    return lambda x: x / float(holder[key]), lambda: holder.__setitem__(key, 5)


def class_attribute():
    class Base:
        t = 2.0

    instance = type("Derived", (Base,), {})()
    return lambda x: x / instance.t, lambda: setattr(Base, "t", 0.5)


def shadowed_class_attribute():
    instance = type("Config", (), {"t": 2.0})()
    return lambda x: x / instance.t, lambda: setattr(instance, "t", 0.5)


def set_membership():
    flags = {"a"}
    return lambda x: x * (2 if "b" in flags else 3), lambda: flags.add("b")


def length_of_a_global():
    globals()["data"] = torch.ones(2)
    return lambda x: x / len(data), lambda: globals().update(data=torch.ones(4))


def swapped_code():
    def helper(x):
        return x * 2

    return lambda x: helper(x), lambda: setattr(helper, "__code__", (lambda x: x * 3).__code__)


def default_argument():
    def helper(x, t=2):
        return x * t

    return lambda x: helper(x), lambda: setattr(helper, "__defaults__", (3,))


def closure_cell():
    t = 2

    def change():
        nonlocal t
        t = 3

    return lambda x: x * t, change


def replaced_method():
    kind = type("Op", (), {"__call__": lambda self, x: x * 2})
    op = kind()
    return lambda x: op(x), lambda: setattr(kind, "__call__", lambda self, x: x * 3)


def through_a_property():
    instance = type("Config", (), {"t": property(lambda self: self._t * 2)})()
    instance._t = 1
    return lambda x: x * instance.t, lambda: setattr(instance, "_t", 4)


def computed_name():
    holder, name = types.SimpleNamespace(scale_a=2), "a"
    return lambda x: x * getattr(holder, f"scale_{name}"), lambda: setattr(holder, "scale_a", 3)


def attribute_that_appears():
    holder = argparse.Namespace()
    return lambda x: x * getattr(holder, "t", 2), lambda: setattr(holder, "t", 3)


def context_variable():
    variable = contextvars.ContextVar("t")
    variable.set(2)
    return lambda x: x * variable.get(), lambda: variable.set(3)


def enum_member():
    holder = types.SimpleNamespace(mode=Mode.LOW)
    return lambda x: x * holder.mode.value, lambda: setattr(holder, "mode", Mode.HIGH)


def reordered():
    steps = collections.OrderedDict(a=torch.sin, b=torch.exp)
    return lambda x: functools.reduce(lambda y, f: f(y), steps.values(), x), lambda: steps.move_to_end("a")


def sign_of_zero():
    holder = types.SimpleNamespace(t=0.0)
    return lambda x: x / holder.t, lambda: setattr(holder, "t", -0.0)


def values_of_a_tensor():
    order = torch.tensor([0, 1])
    return lambda x: torch.stack([x[k] for k in order.tolist()]), lambda: order.copy_(torch.tensor([1, 0]))


def inside_torch_cond():
    holder = types.SimpleNamespace(t=2.0)

    def scaled(x):
        return x * holder.t

    return lambda x: torch.cond(x.sum() > 0, scaled, torch.sin, (x,)), lambda: setattr(holder, "t", 3.0)


def inside_a_loop():
    holder = Slotted(2.0)
    return lambda x: bridge.for_loop(2, lambda i, y: y * holder.t, x), lambda: setattr(holder, "t", 3.0)


def appended_layer():
    model = nn.Sequential(nn.Linear(2, 2))
    return model, lambda: model.append(nn.Linear(2, 2))


def hook_on_a_child():
    model = nn.Sequential(nn.Linear(2, 2))
    return model, lambda: model[0].register_forward_hook(lambda module, args, y: y + 1)


CHANGES = {
    "namespace": lambda: _attribute(argparse.Namespace()),
    "slots": lambda: _attribute(Slotted(0)),
    "thread_local": lambda: _attribute(threading.local()),
    "module": lambda: _attribute(types.ModuleType("settings")),
    "function_attribute": lambda: _attribute(lambda: None),
    "deque": lambda: _item(collections.deque([2]), 0),
    "array": lambda: _item(np.array([2.0]), 0),
    "user_dict": lambda: _item(collections.UserDict(t=2), "t"),
    "chain_map": lambda: _item(collections.ChainMap({}, {"t": 2}), "t"),
    **{
        case.__name__: case
        for case in (
            *(class_attribute, shadowed_class_attribute, set_membership, length_of_a_global, swapped_code),
            *(default_argument, closure_cell, replaced_method, through_a_property, computed_name, context_variable),
            *(attribute_that_appears, enum_member, reordered, sign_of_zero, values_of_a_tensor, inside_torch_cond),
            *(inside_a_loop, appended_layer, hook_on_a_child),
        )
    },
}


@pytest.mark.parametrize("case", CHANGES)
def test_a_change_between_calls_is_followed(case):
    program, change = CHANGES[case]()
    compiled, before = bridge.compile(program), program(X)
    for _ in range(3):  # The third takes the fast path.
        torch.testing.assert_close(compiled(X), before)
    assert count_compiles(compiled) == 1
    change()
    assert not torch.equal(program(X), before)
    torch.testing.assert_close(compiled(X), program(X))


def test_an_environment_variable_is_followed(monkeypatch):
    compiled = bridge.compile(lambda x: x * int(os.environ.get("SCALE_FOR_A_TEST", "2")))
    assert [compiled(X)[0] for _ in range(3)] == [2] * 3
    monkeypatch.setenv("SCALE_FOR_A_TEST", "5")
    assert compiled(X)[0] == 5


def test_a_quantum_layer_follows_double():
    model = nn.Sequential(qu.nn.AngleEmbedding(2), qu.nn.ExpvalZ())
    compiled = bridge.compile(model)
    assert [compiled(X).dtype for _ in range(3)] == [torch.float32] * 3
    model.double()
    torch.testing.assert_close(compiled(X), model(X))
    assert compiled(X).dtype == torch.float64


def test_the_dtype_of_autocast_is_followed():
    compiled = bridge.compile(lambda x: x[None] @ x[:, None])
    for dtype in (torch.bfloat16,) * 3 + (torch.float16,):
        with torch.autocast("cpu", dtype):
            assert compiled(X).dtype == dtype


def test_the_grad_mode_counts_only_if_the_program_asks():
    asks, plain = bridge.compile(lambda x: x * (2 if torch.is_grad_enabled() else 3)), bridge.compile(lambda x: x * 2)
    assert [(asks(X)[0], plain(X)[0]) for _ in range(3)] == [(2, 2)] * 3
    with torch.no_grad():
        assert (asks(X)[0], plain(X)[0]) == (3, 2)
    assert count_compiles(plain) == 1
    by_flag = bridge.compile(lambda x: x * (2 if x.requires_grad else 3))
    assert [by_flag(X.clone().requires_grad_(flag))[0] for flag in (False, False, False, True)] == [3, 3, 3, 2]


def test_a_global_module_hook_runs_once_for_each_module():
    model = nn.Sequential(nn.Linear(2, 2))
    compiled = bridge.compile(model)
    before = [compiled(X) for _ in range(3)][-1]
    with nn.modules.module.register_module_forward_hook(lambda module, args, y: y + 1):
        torch.testing.assert_close(compiled(X), before + 2)
    torch.testing.assert_close(compiled(X), before)


def test_what_the_program_never_names_costs_nothing():
    model = nn.Linear(2, 2)
    model.losses, model.table = [], np.zeros(1000)
    compiled = bridge.compile(model)
    for step in range(4):
        model.losses.append(compiled(X).sum().item())
        model.table[0] = model.epoch = step
    assert count_compiles(compiled) == 1
    held = compiled._compiled._repeat.guards.snapshot.objects.values()
    assert not any(value is model.table or value is model.losses for value in held)


def test_going_back_to_an_earlier_state_compiles_nothing():
    model = nn.Sequential(nn.Linear(2, 2), nn.Dropout(1.0))
    compiled = bridge.compile(model)
    for is_training in (True, False) * 3:
        model.train(is_training)
        model[0].weight = nn.Parameter(torch.randn(2, 2))
        torch.testing.assert_close(compiled(X), model(X))
    assert count_compiles(compiled) == 2


def test_explain_names_what_changed_and_many_compiles_warn_once():
    args = argparse.Namespace(temperature=2.0)
    compiled = bridge.compile(lambda x, power=1: x**power / args.temperature)
    assert bridge.explain(compiled) == "not compiled yet"
    compiled(X)
    args.temperature = 0.5
    compiled(X)
    compiled(torch.ones(3))
    assert bridge.explain(compiled).splitlines() == [
        "compile 1: the first call",
        "compile 2: args.temperature changed from 2.0 to 0.5",
        "compile 3: x changed from f32[2] to f32[3]",
    ]
    with pytest.warns(bridge.RecompileWarning, match="args.temperature changed") as caught:
        for args.temperature in range(1, 11):
            compiled(X)
    assert len(caught) == 1
    with pytest.raises(bridge.BridgeError, match="pass what bridge.compile returned"):
        bridge.explain(torch.sin)


@pytest.mark.parametrize(
    ("draw", "message"),
    [
        (np.random.rand, "random draw"),
        (random.random, "random draw"),
        (functools.partial(np.random.default_rng(0).uniform, 0, 1), "random draw"),
        (lambda: time.time() % 1, "the time"),
        (functools.partial(next, iter([0.1, 0.2, 0.3])), "iterator"),
        (functools.partial(next, (k / 10 for k in range(9))), "iterator"),
    ],
)
def test_state_that_no_guard_can_see_warns(draw, message):
    def shot():
        q = qu.alloc(1)
        return qu.measure(qu.x(q, 0) if draw() < 0.3 else q, 0)[1]

    with pytest.warns(bridge.StateWarning, match=f"{message}.* is fixed at capture"):
        bridge.compile(qu.shots(shot, 4))()


def test_an_iterator_that_is_left_alone_does_not_warn():
    state = {"scale": 2, "batches": iter([1, 2]), "steps": (k for k in range(3))}
    assert bridge.compile(lambda x: x * state["scale"])(torch.ones(())) == 2


def test_profilers_survive_a_capture():
    events = []
    sys.setprofile(watcher := lambda frame, event, value: events.append(frame.f_code.co_name))
    try:
        bridge.compile(CHANGES["closure_cell"]()[0])(X)
        assert sys.getprofile() is watcher
    finally:
        sys.setprofile(None)
    assert "<lambda>" in events
    program, change = closure_cell()
    compiled = bridge.compile(program)
    with cProfile.Profile() as profile:
        compiled(X)
        change()
    assert any("change" in str(entry.code) for entry in profile.getstats())
    assert compiled(X)[0] == 3


class Doubling(nn.Module):
    @bridge.compile
    def forward(self, x):
        return x * 2


class Shifted(Doubling):
    def forward(self, x):
        return super().forward(x) + 100


@bridge.compile
def decorated(x):
    return x + 1


def test_a_decorated_method_does_not_hide_its_override():
    model = Shifted()
    assert [model(X)[0] for _ in range(3)] == [102] * 3
    assert bridge.compile(model)(X)[0] == 102


def test_compiled_callables_can_be_pickled_and_copied():
    model, program = Doubling(), bridge.export(nn.Linear(2, 2), (X,)).compile()
    model(X)
    assert "multiply" in model.forward.mlir()
    assert pickle.loads(pickle.dumps(decorated)) is decorated
    for twin in (pickle.loads(pickle.dumps(model)), copy.deepcopy(model), copy.copy(model)):
        assert twin(X)[0] == 2
        assert twin.forward.__wrapped__.__self__ is twin
    assert pickle.loads(pickle.dumps(bridge.compile(torch.neg)))(X)[0] == -1
    twin, expected = copy.deepcopy(program), program(X)
    with torch.no_grad():
        next(iter(program.exported.weights.values())).zero_()
    torch.testing.assert_close(twin(X), expected)
    with pytest.raises(bridge.BridgeError, match="cannot be pickled"):
        pickle.dumps(program)


def test_a_script_follows_its_globals_and_its_imports(tmp_path):
    (tmp_path / "settings.py").write_text("SCALE = 2\n")
    (tmp_path / "script.py").write_text(
        "import torch, bridge\n"
        "shift = 1\n"
        "@bridge.compile\n"
        "def f(x):\n"
        "    from settings import SCALE\n"
        "    return x * SCALE + shift\n"
        "x = torch.ones(())\n"
        "seen = [f(x), f(x), f(x)]\n"
        "shift = 5\n"
        "seen += [f(x)]\n"
        "import settings\n"
        "settings.SCALE = 10\n"
        "print(*map(int, [*seen, f(x)]))\n"
    )
    assert run_python(tmp_path / "script.py").stdout == "3 3 3 7 15\n"
