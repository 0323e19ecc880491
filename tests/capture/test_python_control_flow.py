"""Python's own control flow on run-time values, against the same Python in eager."""

import collections
import contextlib
import dataclasses
import importlib.util
import itertools
import math
import types

import numpy as np
import pytest
import torch
from torch import nn

import bridge
from tests.helpers import blamed_code, filecheck

INPUTS = [torch.tensor(row, dtype=torch.float64) for row in ([0.3, -1.2, 2.5], [-0.7, -0.1, 0.4], [4.0, 3.0, 0.5])]
EDGES, WEIGHTS, TABLE = [(0, 1), (1, 2), (2, 0)], (0.1, 2, -0.3), np.array([[1.5, 2.0], [0.25, -1.0], [3.0, 0.1]])
Pair = collections.namedtuple("Pair", "low high")


@dataclasses.dataclass
class Result:
    value: torch.Tensor
    sign: int


def _length(x):
    return (x > 0).sum()


def elif_chain(x):
    if x[0] > 1:
        y = x * 2
    elif x[0] > 0:
        y = x.sin()
    else:
        y = x
    return y + 1


def guard_clauses(x):
    if x.sum() < 0:
        return -x
    y = x.exp()
    if y[0] > 10:
        return y / 2
    return y * x


def nested_return(x):
    if x[0] > 0:
        x = x * 3
        if x[1] > 0:
            return x.cos()
    return x.sin()


def counting_while(x):
    steps = 0
    while x.abs().max() > 0.2:
        x = x / 2
        steps += 1
    return x * steps, steps


def run_time_range(x):
    total = 0
    for i in range(_length(x)):
        total = total + x * x[i] * math.pi / 2**i
    return total


def stepped_ranges(x):
    total = 0.0
    for i in range(1, 2 * _length(x), 2):
        for j in reversed(range(i)):
            total += x[j % 3] * (i - j)
    for k in range(_length(x), -1, -1):
        total = total * x[0] + k
    return total


def break_and_continue(x):
    total = torch.zeros((), dtype=x.dtype)
    for i in range(3):
        if x[i] < -1:
            continue
        if x[i] > 2:
            break
        total += x[i] ** 2
    else:
        total = total - 5
    return total, i


def return_in_loop(x):
    while True:
        x = x * 1.5 + 1
        for k in range(_length(x)):
            y = x[k] * x
            if y.sum() > 40:
                return y, k


def break_among_objects(x):
    for function in (torch.sin, torch.exp, torch.square, torch.exp):
        x = function(x)
        if x.sum() > 4:
            break
    return x


def break_with_a_counter_that_python_needs(x):
    functions = [torch.sin, torch.exp, torch.square, torch.exp]
    for k in range(4):
        x = functions[k](x)
        if x.sum() > 4:
            break
    return x


def endless_count(x):
    for k in itertools.count(3, 2):
        x = x * 1.3
        if x.abs().sum() > 9:
            return x * k


def boolean_operators(x):
    a, b = x[0] > 0, x[1] > 0
    y = x * 2 if (a and not b) or x[2] == 0.4 else x.tanh()
    return y, a and b, a or b, not a, x[0] or x[1], 0 < x[0] < 1, _length(x) in (1, 3), _length(x) not in [2]


def short_circuit_protects_an_index(x):
    i = 0
    while i < len(x) and x[i] > 0:
        i += 1
    return x * i


def tables(x):
    total = 0
    for i in range(_length(x)):
        a, b = EDGES[i]
        total = total + WEIGHTS[i] * x[a] * x[b] + math.hypot(*EDGES[-1 - i]) + TABLE[i, 1] + [x[0], x[2], x[1]][i]
    return total


def builtins(x):
    known = x.detach()
    best = max(x[0], x[1], x[2]) + min(x)
    flags = any(v < 0 for v in x), all(x > -1), bool(x[0] > 1)
    return (
        best,
        flags,
        int(x[2] * 3),
        float(known[1]),
        math.floor(known[1]),
        max(int(x[0]), 1),
        abs(round(float(known[1]))),
    )


def numbers_do_not_alias(x):
    a, b = 0, 1
    while b < x[2] * 9:
        previous = b
        b += a
        a = previous
    return x * (a / b), isinstance(a, int), a // 2, -a % 3, a << 2, 2.0**-a


def bound_on_one_path(x):
    if x[0] > 0:
        y = x * 3
    x = x.sin()
    if x[0] > 0.2:
        x = x + y
    return x


def temporaries_may_differ(x):
    if x[0] > 0:
        part = x[:2]
        y = part.sum()
    else:
        part = "none"
        y = x.prod()
    return y


def containers(x):
    state, box, rows = {"h": x, "n": 0}, types.SimpleNamespace(scale=1.0), [x, x]
    while state["h"].sum() < 3:
        state["h"] = state["h"].exp()
        state["n"] += 1
        box.scale *= 0.5
        rows[1] = rows[1] + 1
    pair = Pair(x, x * 2) if x[1] > 0 else Pair(-x, x)
    return state, box.scale, rows, pair.high


def dataclass_result(x):
    if x[0] > 0:
        return vars(_signed(x))
    return vars(_signed(-x * 2))


def _signed(x):
    if x[1] > 0:
        return Result(x, 1)
    return Result(x.abs(), -1)


def closures(x):
    total = x[0]

    def add(v):
        nonlocal total
        if v > 0:
            total = total * v

    for v in x:
        add(v)
    clip = lambda v: v if v < 1 else v.log()  # noqa: E731
    return total, torch.stack([clip(v) if v > 0 else -v for v in x])


def changes_in_place(x):
    y = x.clone()
    for i in range(_length(x)):
        y[i] = y[i] * y[-1]
        if y[i] > 1:
            y += 1
    return y


def with_and_try(x):
    with contextlib.nullcontext():
        for k in range(3):
            with torch.no_grad():
                if x[k] > 2:
                    return x * k
            try:
                if x[k] < -1:
                    break
            finally:
                x = x * 1.1
    return x


def walrus_and_match(x):
    while (norm := x.norm()) > 1:
        x = x / 2
    match x.ndim:
        case 1:
            if norm > 0.8:
                return x * norm
    return x


def read_into_python(x):
    value = x[0].item()
    if value > 0 and torch.allclose(x, x.abs()):
        return x * value
    return x


def beside_other_regions(x):
    y = torch.cond(x[0] > 0, lambda v: v.sin() if v.ndim else v, lambda v: v.cos(), (x,))
    if y[1] > 0:
        y = bridge.for_loop(2, lambda i, v: v * WEIGHTS[i] if v[i] > 0 else v + i, y)
    for k in range(_length(x)):
        y = bridge.switch(k, [torch.sin, torch.cos, torch.exp], (bridge.cond(k > 0, torch.neg, None, (y,)),))
    return y


def recursion(x, depth=2):
    if depth and x.sum() < 3:
        return recursion(x + 1, depth - 1) * 2
    return x


PROGRAMS = [
    *(elif_chain, guard_clauses, nested_return, counting_while, run_time_range, stepped_ranges, break_and_continue),
    *(return_in_loop, break_among_objects, break_with_a_counter_that_python_needs, endless_count, boolean_operators),
    *(short_circuit_protects_an_index, tables, builtins, numbers_do_not_alias, bound_on_one_path, containers),
    *(temporaries_may_differ, dataclass_result, closures, changes_in_place, with_and_try, walrus_and_match),
    *(read_into_python, beside_other_regions, recursion),
]
WITHOUT_GRADIENT = (changes_in_place, read_into_python)  # Eager has none for the first, and the second detaches.


def _types(tree):
    return [type(leaf) for leaf in torch.utils._pytree.tree_leaves(tree)]


def _slope(program, x):
    x = x.clone().requires_grad_()
    leaves = [y for y in torch.utils._pytree.tree_leaves(program(x)) if getattr(y, "requires_grad", False)]
    return torch.autograd.grad(sum((y.sum() for y in leaves), x.sum()), x)[0]


@pytest.mark.parametrize("program", PROGRAMS)
def test_values_and_gradients_match_eager(program):
    compiled, code = bridge.compile(program), program.__code__
    for x in INPUTS:
        torch.testing.assert_close(compiled(x), program(x), rtol=1e-12, atol=1e-12)
        assert _types(compiled(x)) == _types(program(x))
        if program not in WITHOUT_GRADIENT:
            torch.testing.assert_close(_slope(compiled, x), _slope(program, x), rtol=1e-12, atol=1e-12)
    assert bridge.explain(compiled) == "compile 1: the first call"
    assert program.__code__ is code


def test_each_construct_is_one_region():
    filecheck(bridge.export(run_time_range, (INPUTS[0],)).mlir(), "CHECK: scf.for\nCHECK-NOT: scf.if")
    filecheck(bridge.export(counting_while, (INPUTS[0],)).mlir(), "CHECK: scf.while\nCHECK-NOT: scf.if")
    assert bridge.export(guard_clauses, (INPUTS[0],)).mlir().count("scf.if") == 2


def test_ops_keep_their_lines():
    line = elif_chain.__code__.co_firstlineno + 4
    assert f'test_python_control_flow.py":{line}:' in bridge.export(elif_chain, (INPUTS[0],)).mlir(locations=True)


class _Base(nn.Module):
    def forward(self, x):
        return x.tanh()


class _Gated(_Base):
    def __init__(self):
        super().__init__()
        self.a, self.b, self.__gain = nn.Linear(3, 3).double(), nn.Linear(3, 3).double(), 2.0
        self.last = torch.zeros(3, dtype=torch.float64)

    def forward(self, x):
        if x[0] > 0:
            self.last = x.detach() * self.__gain
            return super().forward(self.a(x))
        return self.b(x) + self.last


def test_modules_train_and_assign_attributes():
    ours, theirs = (nn.Sequential(_Gated(), _Gated()) for _ in range(2))
    theirs.load_state_dict(ours.state_dict())
    compiled = bridge.compile(ours)
    for x in INPUTS:
        for model in (compiled, theirs):
            model(x).square().sum().backward()
        torch.testing.assert_close([m.last for m in ours], [m.last for m in theirs])
    for a, b in zip(ours.parameters(), theirs.parameters(), strict=True):
        torch.testing.assert_close(a.grad, torch.zeros_like(b) if b.grad is None else b.grad)


def test_state_that_a_rewritten_function_reads_is_guarded():
    scale = 2

    def make():
        return lambda x: x * scale if x[0] > 0 else x

    compiled = bridge.compile(lambda x: make()(x) if x[2] > 0 else x)
    torch.testing.assert_close(compiled(INPUTS[0]), INPUTS[0] * 2)
    scale = 3
    torch.testing.assert_close(compiled(INPUTS[0]), INPUTS[0] * 3)


def test_an_except_clause_does_not_hide_the_condition():
    def program(x):
        try:
            return x if x[0] > 0 else -x
        except Exception:
            return x * 0

    torch.testing.assert_close(bridge.compile(program)(INPUTS[1]), -INPUTS[1])


class _OwnError(KeyError):
    pass


def asserting(x):
    assert x[0] > 0, f"{x[0]:.2f} is negative"
    return x


def raising(x):
    for i in range(_length(x)):
        if x[i] < -0.5 and i == 0:
            raise _OwnError("too low")
    return x


def unbound(x):
    if x[0] > 0:
        y = x
    return y + 1


def past_the_list(x):
    return x * (1, 2)[4 - 2 * _length(x)]


def dividing(x):
    return x * (1 / (int(_length(x)) - 1))


def overflowing(x):
    product = 1
    for i in range(1, 50 - 20 * _length(x)):
        product *= i
    return x * float(product)


@pytest.mark.parametrize(
    ("program", "kind", "message", "code"),
    [
        (asserting, AssertionError, r"<x\[0\]> is negative", "assert x[0] > 0"),
        (raising, KeyError, "too low", "raise _OwnError"),
        (unbound, UnboundLocalError, "y is assigned in a run-time branch, and has no value", "return y + 1"),
        (past_the_list, IndexError, "index 2 is out of range for a tuple of 2", "(1, 2)["),
        (dividing, ZeroDivisionError, "division by zero", "1 / ("),
        (overflowing, OverflowError, "64 bits", "product *= i"),
    ],
)
def test_a_call_raises_on_the_path_that_does(program, kind, message, code):
    compiled = bridge.compile(program)
    torch.testing.assert_close(compiled(INPUTS[0]), program(INPUTS[0]))
    with pytest.raises(kind, match=message) as caught:
        compiled(INPUTS[1])
    assert code in blamed_code(caught.value)


def other_shapes(x):
    y = x
    if x[0] > 0:
        y = x[:2]
    return y


def growing(x):
    while x.sum() < 9:
        x = torch.cat([x, x])
    return x


def none_on_one_path(x):
    if x[0] > 0:
        return x


def appending(x):
    kept = []
    for value in x:
        if value > 0:
            kept.append(value)
    return torch.stack(kept)


def appending_in_a_helper(x):
    box = types.SimpleNamespace(inner=types.SimpleNamespace(log=[]))
    while x.sum() < 9:
        x = x + _logged(box)
    return x * len(box.inner.log)


def _logged(box):
    box.inner.log.append(1)
    return 1


def new_attribute(x):
    box = types.SimpleNamespace()
    if x[0] > 0:
        box.seen = True
    return x * hasattr(box, "seen")


def advancing(x):
    gains = (2**k for k in range(9))
    if x[0] > 0:
        x = x * next(gains)
    return x * next(gains)


def choosing_a_function(x):
    function = torch.sin
    if x[0] > 0:
        function = torch.cos
    return function(x)


def changing_an_alias(x):
    a, b = x * 2, x * 3
    y = a if x[0] > 0 else b
    y += 1
    return a


def changing_the_input_perhaps(x):
    while x.sum() < 3:
        x = x.exp()
    x *= 2
    return x


def changing_a_chosen_list(x):
    a, b = [x], [x * 2]
    chosen = a if x[0] > 0 else b
    chosen[0] = -x
    return a[0]


def catching_a_failure(x):
    try:
        if x[0] > 0:
            x = x * {}["gain"]
    except KeyError:
        x = -x
    return x


def whole_vector(x):
    if x > 0:
        return x
    return -x


def generating(x):
    def positives():
        for value in x:
            if value > 0:
                yield value

    return sum(positives())


def listing_a_range(x):
    return [x[i] for i in range(_length(x))]


def formatting(x):
    for i in range(_length(x)):
        x = x * {"0": 1, "1": 2}.get(f"{i}", 3)
    return x


def converting_to_text(x):
    for i in range(_length(x)):
        x = x * {"0": 1, "1": 2}.get(str(i), 3)
    return x


@pytest.mark.parametrize(
    ("program", "message", "code"),
    [
        (other_shapes, r"y is f64\[2\] on one path of a run-time branch, and f64\[3\]", "if x[0] > 0"),
        (growing, r"x is f64\[3\] before a trip of a run-time loop, and f64\[6\] after", "while x.sum()"),
        (none_on_one_path, r"the result is f64\[3\] on one path .* None", "if x[0] > 0"),
        (appending, "kept is changed under a condition", "kept.append"),
        (appending_in_a_helper, "box.inner.log is changed", "log.append"),
        (new_attribute, "box.seen is True on one path .* not set", "if x[0] > 0"),
        (advancing, "gains is changed", "gains"),
        (choosing_a_function, "function is a builtin.* and another", "if x[0] > 0"),
        (changing_an_alias, "changed in place", "y += 1"),
        (changing_the_input_perhaps, "changed in place.* x ", "x *= 2"),
        (changing_a_chosen_list, "which container", "chosen = a if"),
        (catching_a_failure, "KeyError", '{}["gain"]'),
        (whole_vector, "more than one value is ambiguous", "if x > 0"),
        (generating, "the generator positives", "if value > 0"),
        (listing_a_range, "outside a `for` statement", "for i in range"),
        (formatting, "needs a tensor's value", 'f"{i}"'),
        (converting_to_text, "needs a tensor's value", "str(i)"),
    ],
)
def test_what_no_region_can_do_is_refused_by_name_and_line(program, message, code):
    with pytest.raises(bridge.BridgeError, match=message) as caught:
        bridge.compile(program)(INPUTS[0].clone())
    assert code in blamed_code(caught.value)


SOURCE = "def program(x):\n    if x[0] > 0:\n        return x * 2\n    return x\n"


def test_a_function_without_source_is_refused():
    scope = {}
    exec(compile(SOURCE, "<typed>", "exec"), scope)
    with pytest.raises(bridge.BridgeError, match=r"(?s)program needs .* Python does not have.*<typed>:2"):
        bridge.compile(scope["program"])(INPUTS[0])


def test_a_file_that_was_edited_since_its_import_is_refused(tmp_path):
    (path := tmp_path / "edited.py").write_text(SOURCE)
    spec = importlib.util.spec_from_file_location("edited", path)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    path.write_text(SOURCE.replace("x * 2", "x * 3"))
    with pytest.raises(bridge.BridgeError, match="has changed since it was loaded"):
        bridge.compile(module.program)(INPUTS[0])


def test_with_dynamic_sizes():
    compiled = bridge.compile(counting_while, dynamic_shapes={"x": {0: torch.export.Dim("n")}})
    for x in (INPUTS[0], torch.cat(INPUTS)):
        torch.testing.assert_close(compiled(x), counting_while(x))
