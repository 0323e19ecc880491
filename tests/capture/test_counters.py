"""Arithmetic on a loop's counter gives what Python's ints give."""

import math

import pytest
import torch

import bridge
from dialects import quantum as qu

F64 = torch.zeros((), dtype=torch.float64)


def accumulated(i):
    scale = 0.1 * i
    scale += 1 / 3
    return scale


TERMS = {
    "power": lambda i, x: x + 0.3 * 2**i,
    "negative_power": lambda i, x: x + 2**-i,
    "large_power": lambda i, x: x + 0.1 * 3 ** (5 * i) / 10.0 ** (2 * i),
    "quotient": lambda i, x: x + 1 / (i + 3) - (i / 7) % 0.3,
    "complex": lambda i, x: x + (x + (0.1 + 0.3j) * i).real / 9,
    "comparison": lambda i, x: x + (0.1 * i == 0.3) + (i / 10 == 0.7),
    "in_place": lambda i, x: x + accumulated(i),
    "conversion": lambda i, x: x + torch.as_tensor(i * 0.1, dtype=torch.float64),
    "in_a_branch": lambda i, x: (lambda step: bridge.cond(x >= 0, lambda: x + step, lambda: x))(0.1 * i),
}


@pytest.mark.parametrize("name", TERMS)
def test_a_float64_sum_has_pythons_digits(name):
    body, expected = TERMS[name], F64
    for i in range(24):
        expected = body(i, expected)

    def program(x):
        counted = bridge.while_loop(lambda c: c[0] < 24, lambda c: (c[0] + 1, body(*c)), (0, x))[1]
        return bridge.for_loop(24, body, x), counted

    for found in (program(F64), bridge.compile(program)(F64)):
        torch.testing.assert_close(found, (expected, expected), rtol=1e-14, atol=0)


def test_a_float32_carry_stays_float32():
    def program(x):
        return bridge.for_loop(3, lambda i, y: y + 0.5 * i + 2**-i, x)

    for found in (program(torch.zeros(())), bridge.compile(program)(torch.zeros(()))):
        assert (found.dtype, found) == (torch.float32, 3.25)


def test_the_angle_of_a_gate():
    def program():
        q = bridge.for_loop(24, lambda i, q: qu.phase(q, 2 * math.pi * 0.3 * 2**i, 0), qu.h(qu.alloc(1), 0))
        return qu.expval(q, "X")

    assert [program().item(), bridge.compile(program)().item()] == pytest.approx([-1, -1], abs=1e-12)
