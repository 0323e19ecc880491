"""Seeded random programs of nested Python control flow, against eager."""

import importlib.util
import random

import pytest
import torch

import bridge
from tests.helpers import seeds

VECTORS, COUNTS = ("a", "b", "c"), ("m", "n")


class Writer:
    """Writes one function. Its vectors stay bounded, and each `while` has a count of its own, so that it ends."""

    def __init__(self, seed):
        self.rng, self.loops = random.Random(seed), 0

    def scalar(self, counters):
        index = self.rng.choice([*map(str, range(3)), *(f"{name} % 3" for name in (*counters, *COUNTS))])
        return f"{self.rng.choice(VECTORS)}[{index}]"

    def test(self, counters, depth=1):
        rng = self.rng
        if depth and rng.random() < 0.4:
            first, second = self.test(counters, depth - 1), self.test(counters, depth - 1)
            return rng.choice([f"({first} and {second})", f"({first} or {second})", f"(not {first})"])
        count = rng.choice([*counters, *COUNTS])
        return rng.choice(
            [f"{self.scalar(counters)} > {rng.uniform(-0.5, 0.5):.2f}"] * 3
            + [f"{count} % 2 == 0", f"-0.6 < {self.scalar(counters)} < 0.7"]
        )

    def vector(self, counters):
        rng = self.rng
        x, y, count = rng.choice(VECTORS), rng.choice(VECTORS), rng.choice([*counters, *COUNTS])
        return rng.choice(
            [
                f"({x} * 2 + {y}.roll(1)).sin()",
                f"({x} * {self.scalar(counters)} + 0.3 * {count}).cos()",
                f"{x} * TABLE[{count} % 3]",
                f"-{x} if {self.test(counters)} else {y}.tanh()",
                f"helper({x}, {y})",
                x,
            ]
        )

    def statement(self, counters, depth, in_loop):
        rng = self.rng
        kinds = ["vector"] * 3 + ["count", "swap", "log"] + ["if", "if", "for", "while", "jump"] * bool(depth)
        match rng.choice(kinds + ["jump"] * 2 * in_loop):
            case "vector":
                return [f"{rng.choice(VECTORS)} = {self.vector(counters)}"]
            case "count":
                return [f"{rng.choice(COUNTS)} {rng.choice(['+= 1', '-= 2', '= (m + n) // 2'])}"]
            case "swap":
                return ["{0}, {1} = {1}, {0}".format(*rng.sample(VECTORS, 2))]
            case "log":
                return [f"log[{rng.randrange(3)}] += {self.scalar(counters)}.detach()"]
            case "jump":
                jump = rng.choice(["return b, a * c, m"] + ["break", "continue"] * 2 * in_loop)
                return [f"if {self.test(counters)}:", f"    {jump}"]
            case "if":
                heads = [f"if {self.test(counters)}:", f"elif {self.test(counters)}:", "else:"]
                heads = [heads[0], *(head for head in heads[1:] if rng.random() < 0.4)]
                return [line for head in heads for line in (head, *self.block(counters, depth - 1, in_loop))]
            case kind:
                self.loops += 1
                name = f"i{self.loops}"
                body = self.block((*counters, name), depth - 1, True)
                rest = ["else:", *self.block(counters, 0, in_loop)] if rng.random() < 0.2 else []
                if kind == "for":
                    bounds = rng.choice(["2", "trips", "1, trips + 2, 2", f"({rng.choice(VECTORS)} > 0).sum()"])
                    return [f"for {name} in range({bounds}):", *body, *rest]
                return [f"{name} = 0", f"while {name} < 3 and {self.test(counters)}:", f"    {name} += 1", *body, *rest]

    def block(self, counters, depth, in_loop, size=None):
        statements = (self.statement(counters, depth, in_loop) for _ in range(size or self.rng.randint(1, 2)))
        return [f"    {line}" for lines in statements for line in lines]


START = """
TABLE = (0.5, -1, 0.9)

def helper(x, y):
    if x[0] > y[1]:
        return x * y
    return (x - y).sin()

def program(a, b, trips, log):
    c, m, n = a * b, 0, 1
"""


@pytest.mark.parametrize("seed", sorted({*seeds(6), 10, 21}))  # The last two have found faults.
def test_values_gradients_and_writes_match_eager(seed, tmp_path):
    text = START + "\n".join([*Writer(seed).block((), 2 + seed % 2, False, 4), "    return a + b, c, m + n\n"])
    (path := tmp_path / "generated.py").write_text(text)
    print(text)
    spec = importlib.util.spec_from_file_location("generated", path)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    compiled = bridge.compile(module.program)

    def run(program, start, trips):
        start, log = start.clone().requires_grad_(), torch.zeros(3, dtype=torch.float64)
        x, y, count = program(*start, torch.tensor(trips), log)
        return x, y, count, type(count), log, torch.autograd.grad((x * y.cos()).sum(), start)

    for trips, start in enumerate(torch.rand(8, 2, 3, dtype=torch.float64) * 2 - 1):
        ours, theirs = (run(program, start, trips % 4) for program in (compiled, module.program))
        assert ours[3] is theirs[3]
        torch.testing.assert_close(ours[:3] + ours[4:], theirs[:3] + theirs[4:], rtol=1e-9, atol=1e-11)
