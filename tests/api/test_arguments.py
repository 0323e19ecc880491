"""NumPy arrays as arguments, and floats that vary from call to call."""

import dataclasses
import math
import types

import numpy as np
import pytest
import scipy.optimize
import torch
from torch import nn

import bridge
from dialects import quantum as qu

X = torch.tensor([0.3, -1.2, 2.5])
VALUES = [0.5, 0.1, 1e-3, -2.75, 7.0, 1 / 3]


def compiles(compiled):
    return len(bridge.explain(compiled).splitlines())


def energy(x):
    return qu.expval(qu.cnot(qu.ry(qu.ry(qu.alloc(2), x[0], 0), x[1], 1), 0, 1), [("ZI", 1.0), ("IZ", 0.5)])


def test_scipy_minimizes_a_compiled_energy():
    compiled = bridge.compile(energy)
    found = scipy.optimize.minimize(compiled, np.array([2.0, 0.5]))
    assert found.fun == pytest.approx(-1.5, abs=1e-8)  # Its default tolerance on the gradient is 1e-5.
    assert compiles(compiled) == 1


BASE = np.arange(12.0).reshape(3, 4)
ARRAYS = {
    "0-d": np.array(1.5),
    "transposed": BASE.T,
    "reversed": BASE[::-1],
    "broadcast": np.broadcast_to(BASE[0], (3, 4)),
    "big-endian": BASE.astype(">f4"),
    "a field": np.array([(1, 2.5), (3, 4.5)], dtype="i1,f8")["f1"],
    "integers": BASE.astype(np.int32),
    "empty": np.zeros((0, 2)),
}


@pytest.mark.parametrize("name", ARRAYS)
def test_an_array_is_an_input(name, tmp_path):
    def program(given, *, more):
        return given["x"] * 2 + more

    array = ARRAYS[name]
    bridge.export(program, ({"x": array},), {"more": array}).save(tmp_path / "saved")
    for call in (bridge.compile(program), bridge.load(tmp_path / "saved")):
        for value in (array, np.asarray(array + 1)):
            np.testing.assert_array_equal(call({"x": value}, more=value).numpy(), value * 3)


@pytest.mark.parametrize("step", [1, -1])
def test_a_change_in_place_reaches_the_array(step):
    array = np.arange(4.0)
    with torch.inference_mode():
        bridge.compile(lambda x: x[:2].add_(10))(array[::step])
    assert array.tolist() == ([10, 11, 2, 3] if step > 0 else [0, 1, 12, 13])


@pytest.mark.parametrize(
    ("array", "message"),
    [
        (np.array(["a"]), "an array of <U1"),
        (np.ma.masked_array([1.0], [True]), "a MaskedArray"),
        (np.broadcast_to(1.0, [2]), "a read-only array"),
    ],
)
def test_arrays_that_are_refused(array, message):
    with pytest.raises(bridge.BridgeError, match=message):
        bridge.compile(lambda x: x.add_(1))(array)


def test_a_compiled_function_gets_an_array_inside_another():
    inner, table = bridge.compile(lambda x, y: x * y.sin()), np.array([1.0, 2.0, 3.0])
    outer = bridge.compile(lambda x: inner(x, table))
    for _ in range(2):
        torch.testing.assert_close(outer(X), X * torch.from_numpy(np.sin(table)))
        table += 1


def in_a_region(x, t):
    while x.sum() < 10:
        x = x.abs() + t * t + 1
    return x


FREE = {
    "promotes": lambda x, t: (x * t, x.long() * t, t / x.double(), x.sum() + t, torch.full((2,), t)),
    "returns": lambda x, t: (x, t, 2 * t + 1, t > 0),
    "alpha": lambda x, t: torch.add(x, x, alpha=t).clamp(max=t),
    "isinstance": lambda x, t: x * t if isinstance(t, float) else x,
    "angle": lambda x, t: energy([t / 2, x[0]]),
    "region": in_a_region,
}
NEEDED = {
    "if": lambda x, t: x + 1 if t > 0.2 else x,
    "math": lambda x, t: x * math.sin(t),
    "numpy": lambda x, t: x * np.sin(t),
    "size": lambda x, t: x.repeat(int(abs(t)) + 1),
    "type": lambda x, t: x * t if type(t) is float else x,
    "half": lambda x, t: x.bfloat16() * t,
    "key": lambda x, t: x + len(f"{t}") + len({t}),
}


@pytest.mark.filterwarnings("ignore::bridge.RecompileWarning")
@pytest.mark.parametrize("name", FREE | NEEDED)
def test_a_varying_argument_acts_as_a_python_float(name):
    program = (FREE | NEEDED)[name]
    compiled = bridge.compile(program)
    for value in VALUES[: 6 if name in FREE else 3]:
        found, expected = compiled(X, value), program(X, value)
        torch.testing.assert_close(found, expected)
        assert [type(x) for x in found] == [type(x) for x in expected] if type(found) is tuple else True
    assert compiles(compiled) == (2 if name in FREE else 3)


def test_only_the_float_whose_value_is_needed_is_specialised():
    compiled = bridge.compile(lambda x, *, a, b: x * a + math.exp(b))
    for a, b in [(0.1, 0.2), (0.3, 0.4), (np.float64(0.5), 0.4), (0.6, 0.4)]:
        torch.testing.assert_close(compiled(X, a=a, b=b), X * a + math.exp(b))
    assert compiles(compiled) == 2


def test_a_varying_float_divides_as_pythons_does():
    compiled = bridge.compile(lambda x, t: x * (1 / t))
    compiled(X, 1.0), compiled(X, 2.0)
    with pytest.raises(ZeroDivisionError):
        compiled(X, 0.0)


@dataclasses.dataclass(slots=True)
class Slots:
    rate: float


SETTINGS = {"rate": 1.0}


def test_floats_of_the_state_vary():
    holder, slots, rates, cell = types.SimpleNamespace(rate=1.0), Slots(1.0), [1.0], 1.0

    def program(x):
        return (x * holder.rate + slots.rate) * rates[0] - cell / SETTINGS["rate"]

    compiled = bridge.compile(program)
    for value in (*VALUES, 2, 0.25):
        holder.rate, slots.rate, rates[0], cell, SETTINGS["rate"] = value, value + 1, value + 2, value + 3, value + 4
        torch.testing.assert_close(compiled(X), program(X))
        assert type(holder.rate) is type(value)
    assert compiles(compiled) == 3  # The int is a constant.


class Annealed(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.temperature = nn.Parameter(X.clone()), 2.0

    def forward(self, x):
        self.temperature *= 0.9
        return (x * self.weight / self.temperature).softmax(0)[0]


def test_a_module_anneals_its_own_temperature_and_trains():
    ours, theirs = Annealed(), Annealed()
    compiled = bridge.compile(ours)
    for _ in range(12):
        compiled(X).backward(), theirs(X).backward()
    assert type(ours.temperature) is float and ours.temperature == theirs.temperature
    torch.testing.assert_close(ours.weight.grad, theirs.weight.grad)
    assert compiles(compiled) == 2


def test_a_count_settles_beside_a_varying_float():
    state = types.SimpleNamespace(calls=0, time=0.0)

    @bridge.compile
    def step(x):
        state.calls += 1
        state.time += 0.5
        return x * state.time

    with pytest.warns(bridge.StateWarning, match="calls changes at every call"):
        results = [step(X) for _ in range(12)]
    torch.testing.assert_close(results[-1], X * 6)
    assert (state.calls, state.time, compiles(step)) == (12, 6.0, 3)


def test_other_tools_get_the_latest_value_as_a_constant(tmp_path):
    compiled = bridge.compile(lambda t: qu.expval(qu.rx(qu.alloc(1), t, 0), "Z"))
    for value in (0.1, 0.2, 0.375):
        compiled(value)
    assert "rx(0.375)" in compiled.mlir("qasm")
    assert "@main()" in compiled.mlir("stablehlo")
    compiled.latest.exported.save(tmp_path / "saved")
    loaded = bridge.load(tmp_path / "saved")
    assert not loaded.exported.weights
    assert [loaded(0.375).item(), compiled.latest(0.375).item()] == pytest.approx([math.cos(0.375)] * 2, rel=1e-14)
    with pytest.raises(bridge.BridgeError, match=r"fixed at 0\.375"):
        loaded(0.2)
