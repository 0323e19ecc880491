"""Random programs that read and write Python state through random holders, with random changes between calls."""

import random
import warnings

import pytest
import torch

import bridge
from tests.helpers import seeds

PRELUDE = """
import argparse, collections, dataclasses, functools, types
import numpy as np
import torch

@dataclasses.dataclass(slots=True)
class Slots:
    item: object

class Wrapped:
    def __init__(self, item):
        self._item = item
    item = property(lambda self: self._item, lambda self, new: setattr(self, "_item", new))

class Forwarding:
    def __init__(self, item):
        vars(self)["table"] = {"item": item}
    def __getattr__(self, name):
        if name not in self.table:
            raise AttributeError(name)
        return self.table[name]
    def __setattr__(self, name, new):
        self.table[name] = new

def in_module(item):
    module = torch.nn.Module()
    module.item = item
    return module

def in_cell(item):
    def get():
        return item
    def put(new):
        nonlocal item
        item = new
    return type("Cell", (), {"item": property(lambda self: get(), lambda self, new: put(new))})()

w = torch.tensor(0.5, dtype=torch.float64, requires_grad=True)
number = functools.partial(torch.tensor, dtype=torch.float64)
"""
HOLDERS = [
    *((f"{kind}({{}})", ".item") for kind in ("Slots", "Wrapped", "Forwarding", "in_module", "in_cell")),
    ("argparse.Namespace(item={})", ".item"),
    ("type('Holder', (), dict(item={}))", ".item"),
    ("[None, {}]", "[1]"),
    ("collections.deque([{}])", "[-1]"),
    ("dict(item={})", "['item']"),
    ("collections.OrderedDict(first=0, item={})", "['item']"),
    ("collections.UserList([{}])", "[0]"),
]
VALUES = {
    "number": lambda rng: repr(rng.choice([-1.5, 0.0, 2, 3.25])),
    "flag": lambda rng: repr(rng.random() < 0.5),
    "tensor": lambda rng: f"number({rng.choice([rng.random(), [rng.random(), 0.25]])})",
    "array": lambda rng: f"np.array([{rng.randrange(3)}.0])",
    "set": lambda rng: rng.choice(["{1}", "{1, 2}", "set()"]),
    "function": lambda rng: rng.choice(["[torch.sin]", "[torch.cos, torch.tanh]", "[lambda y: y * 2]"]),
}
STATEMENTS = {
    "number": ["y = y * 0.5 + {}", "y = y + (1 if {} > 0 else 2)", "{} = 2"],
    "flag": ["y = y.sin() if {} else y * 2", "{0} = not {0}", "{} = False"],
    "tensor": ["y = y + {}", "{0} = ({0} * w + y).tanh()", "{} = y * w", "y = y * {}.ndim", "y = y + {}.sum()"],
    "array": ["y = y + float({}[0])", "{0}[0] = ({0}[0] + 1) % 2"],
    "set": ["y = y + (2 in {})", "y = y * (1 + len({}))", "{}.add(2)"],
    "function": ["for f in {}: y = f(y)"],
}
CHANGES = {
    "array": "{}[0] += 1",
    "set": "{} ^= {{2}}",
    "function": "{}.append(torch.sin)",
    "tensor": "{} = number(3.0)",
}


def generate(rng):
    """The source, and for each place its kind, its expression and how to build its root anew."""
    lines, places = [PRELUDE], []
    for k, kind in enumerate(rng.choices(list(VALUES), weights=[2, 2, 4, 1, 1, 1], k=4)):
        build, access = "{}", ""
        for template, step in rng.choices(HOLDERS, k=rng.randint(1, 3)):
            build, access = template.format(build), step + access
        places.append((kind, f"root{k}{access}", f"root{k} = {build}"))
        lines.append(places[-1][2].format(VALUES[kind](rng)))
    for name in ("helper", "program"):
        chosen = (rng.choice(STATEMENTS[kind]).format(place) for kind, place, _ in rng.choices(places, k=3))
        lines += [
            f"def {name}(y):",
            *(f"    {line}" for line in chosen),
            "    return y" + " * w + helper(y)" * (name == "program"),
        ]
    return "\n".join(lines), places


def change(rng, places):
    kind, place, rebuild = rng.choice(places)
    value = VALUES[kind](rng)
    return rng.choice(["pass", f"{place} = {value}", rebuild.format(value), CHANGES.get(kind, "pass").format(place)])


def observe(scope, program, places):
    y = program(scope["number"](0.3))
    state = [eval(place, scope) for kind, place, _ in places if kind != "function"]
    total = y.sum() + sum(value.sum() for value in state if torch.is_tensor(value))
    plain = [sorted(value) if isinstance(value, set) else value for value in state]
    return y, plain, torch.autograd.grad(total, scope["w"], retain_graph=True)


@pytest.mark.parametrize("seed", seeds(6))
def test_results_state_and_gradients_follow_eager(seed, tmp_path):
    rng = random.Random(seed)
    source, places = generate(rng)
    (path := tmp_path / "program.py").write_text(source)
    eager, ours = {}, {}
    for scope in (eager, ours):
        exec(compile(source, path, "exec"), scope)
    compiled = bridge.compile(ours["program"])
    for _ in range(8):
        with warnings.catch_warnings(action="ignore", category=bridge.RecompileWarning):
            try:
                found = observe(ours, compiled, places)
            except bridge.StateWarning as warning:  # A count in an array, which no result depends on, is given up.
                assert "changes at every call" in str(warning) and "+ 1) % 2" in source
                return
        torch.testing.assert_close(found, observe(eager, eager["program"], places), rtol=1e-11, atol=1e-11)
        statement = change(rng, places)
        for scope in (eager, ours):
            exec(compile(statement, path, "exec"), scope)
