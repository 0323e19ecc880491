import math
import random
import sys

import pytest
import torch
from torch._higher_order_ops import associative_scan, scan
from torch._higher_order_ops import map as torch_map
from torch._higher_order_ops.associative_scan import associative_scan_op

import bridge
from tests.helpers import assert_matches_eager, blamed_code, filecheck

W = torch.tensor([0.5, -1.5, 2.0], dtype=torch.float64)
LEAVES = (lambda x, y: x.sin() + y, lambda x, y: x * 0.5 - W, lambda x, y: (x + y * W).tanh())
KINDS = ("torch.cond", "bridge.cond", "torch.while", "bridge.while", "bridge.for", "scan", "map")


def random_nest(kinds, rng):
    """The same function twice: with the regions that `kinds` name, outermost first, and in plain Python."""
    leaf, other = rng.choice(LEAVES), rng.choice(LEAVES)
    if not kinds:
        return leaf, leaf
    kind, trips = kinds[0], rng.randrange(1, 4)
    inner, plain_inner = random_nest(kinds[1:], rng)

    def count(x):
        return (x.abs().sum() * 7).long() % trips + 1 - (x[0] > 1).long()

    def regions(x, y):
        if kind == "torch.cond":
            return torch.cond(x.sum() > 0, lambda a: inner(a, y), lambda a: other(a, y), (x,))
        if kind == "bridge.cond":
            return bridge.cond(x.sum() > 0, lambda a: inner(a, y), lambda a: other(a, y), (x,))
        if kind == "scan":
            return scan(lambda a, row: (inner(a, row), a + 1), x, torch.stack([y, -y]))[0]
        if kind == "map":
            return torch_map(lambda row: inner(row, y), torch.stack([x, -x])).sum(0)
        n, zero = count(x), torch.zeros((), dtype=torch.int64)
        if kind == "torch.while":
            return torch.while_loop(lambda i, a: i < n, lambda i, a: (i + 1, inner(a, y)), (zero, x.clone()))[1]
        if kind == "bridge.while":
            return bridge.while_loop(lambda c: c[0] < n, lambda c: (c[0] + 1, inner(c[1], y)), (zero, x))[1]
        return bridge.for_loop(n, lambda i, a: inner(a, y), x)

    def plain(x, y):
        if kind.endswith("cond"):
            return plain_inner(x, y) if x.sum() > 0 else other(x, y)
        if kind == "scan":
            return plain_inner(plain_inner(x, y), -y)
        if kind == "map":
            return plain_inner(x, y) + plain_inner(-x, y)
        for _ in range(count(x)):
            x = plain_inner(x, y)
        return x

    return regions, plain


@pytest.mark.parametrize("seed", range(14))
def test_random_nests_match_pythons_own_control_flow(seed):
    rng = random.Random(seed)
    regions, plain = random_nest([KINDS[seed % len(KINDS)], *rng.choices(KINDS, k=1 + seed // len(KINDS))], rng)
    compiled = bridge.compile(regions)
    for x, y in torch.randn(12, 2, 3, dtype=torch.float64):
        torch.testing.assert_close(compiled(x, y), plain(x, y), rtol=1e-12, atol=1e-12)


def test_regions_are_in_the_ir_and_its_size_ignores_the_trip_count():
    def program(xs):
        total = scan(lambda c, x: (c + x, c * 2), torch.zeros(2), xs)[1]
        total = bridge.for_loop(xs.shape[0], lambda i, c: c + xs[i], total)
        return bridge.cond(total.sum() > 0, torch.sin, None, (total,))

    short, long = (bridge.export(program, (torch.ones(n, 2),)).mlir() for n in (3, 3000))
    assert len(short.splitlines()) == len(long.splitlines())
    filecheck(short, "CHECK: scf.for\nCHECK: scf.for\nCHECK: scf.if\nCHECK: stablehlo.sine")


def test_scan_with_pytrees_reversed_along_a_later_dimension():
    def step(carry, x):
        return {"sum": carry["sum"] + x[0] * W, "n": carry["n"] + 1}, (carry["sum"] * x[1], carry["n"] * 2)

    def program(a, b):
        return scan(step, {"sum": torch.zeros_like(W), "n": torch.tensor(0)}, (a, b), dim=1, reverse=True)

    assert_matches_eager(program, *torch.randn(2, 3, 5, dtype=torch.float64))


def test_associative_scans_keep_the_order_of_their_operands():
    xs = torch.randn(6, 2, 2, dtype=torch.float64)
    expected = torch.stack([xs[0], *(torch.linalg.multi_dot(list(xs[:k])) for k in range(2, 7))])
    looped = bridge.compile(lambda xs: associative_scan_op(lambda a, b: [a @ b], [xs], ())[0])
    torch.testing.assert_close(looped(xs), expected)
    filecheck(looped.mlir(), "CHECK: scf.for")


def tree_shaped(xs):
    """Not associative, so the result tells which pairs were combined, and in which order."""
    return associative_scan(lambda a, b: a + a - b, xs, 0, combine_mode="generic")


def test_pytorchs_associative_scan_is_a_loop_over_eagers_own_tree():
    compiled, sizes = bridge.compile(tree_shaped), set()
    for length in (1, 3, 45, 1024):
        xs = torch.randint(-99, 99, (length, 2))
        assert torch.equal(compiled(xs), tree_shaped(xs))
        sizes.add((compiled.mlir().count("stablehlo.gather"), compiled.mlir().count("scf.for")))
    assert len(sizes) == 1
    dynamic = bridge.export(tree_shaped, (xs,), dynamic_shapes=[{0: "n"}]).compile()
    for length in (1, 2, 23):
        assert torch.equal(dynamic(xs[:length]), tree_shaped(xs[:length]))


def test_pytorchs_associative_scan_inside_torch_cond():
    xs = torch.randint(1, 99, (19,))
    compiled = bridge.compile(lambda xs: torch.cond(xs[0] > 0, tree_shaped, lambda xs: -xs, (xs,)))
    assert torch.equal(compiled(xs), tree_shaped(xs))
    filecheck(compiled.mlir(), "CHECK: scf.if\nCHECK: scf.for")


def test_torch_cond_inside_pytorchs_associative_scan():
    def larger(a, b):
        return torch.cond(a.sum() > b.sum(), lambda: a.clone(), lambda: b.clone(), ())

    xs = torch.randn(11, 1)
    compiled = bridge.compile(lambda xs: associative_scan(larger, xs, 0, combine_mode="generic"))
    assert torch.equal(compiled(xs), xs.cummax(0).values)


def test_vmap_inside_regions():
    def body(x):
        return torch.vmap(lambda row: row * (row @ W).sin())(x)

    def program(x):
        return torch.cond(x.sum() > 0, body, torch.cos, (bridge.for_loop(2, lambda i, c: body(c), x),))

    x = torch.rand(4, 3, dtype=torch.float64)
    torch.testing.assert_close(bridge.compile(program)(x), body(body(body(x))))
    around = bridge.compile(torch.vmap(lambda row: bridge.for_loop(2, lambda i, c: c * row, row)))
    torch.testing.assert_close(around(x), x**3)


def test_our_associative_scan_is_one_loop_for_every_length():
    def affine(first, second):
        return first[0] * second[0], first[1] * second[0] + second[1]

    def program(a, b):
        return bridge.associative_scan(affine, (a, b), 1, reverse=True)

    compiled, sizes = bridge.compile(program), set()
    for length in (3, 40):
        leaves = [torch.rand(2, length, dtype=torch.float64, requires_grad=True) for _ in range(2)]
        found = compiled(*leaves), associative_scan(affine, tuple(leaves), 1, reverse=True, combine_mode="generic")
        torch.testing.assert_close(*((ys, torch.autograd.grad(ys[1].sin().sum(), leaves)) for ys in found))
        sizes.add(compiled.mlir().count("\n"))
    assert len(sizes) == 1
    dynamic = bridge.export(program, leaves, dynamic_shapes=[{1: "n"}] * 2).compile()
    assert dynamic(torch.ones(2, 3).double(), torch.ones(2, 3).double())[1][0].tolist() == [3, 2, 1]


def test_numbers_as_carries_items_and_run_time_slices():
    def program(x, n):
        trips, y = torch.while_loop(lambda i, y: i < 3, lambda i, y: (i + 1, y * i + 1), (0, x))
        start = n.item()
        return trips, y * start, bridge.cond(start > 1, lambda: y + start, lambda: y - start, ())

    for n in (0, 2):
        assert_matches_eager(program, torch.randn(4), torch.tensor(n))


def test_asserts_raise_from_inside_regions_and_the_next_call_works():
    def body(i, x):
        torch._assert_async(x.sum() < 10, "too large")
        return x * 2

    @bridge.compile
    def program(x, n):
        torch._check(n.item() >= 0)
        torch._assert(n != 1, "not one")
        return bridge.cond(n > 0, lambda: bridge.for_loop(n, body, x), lambda: x)

    with pytest.raises(RuntimeError, match="too large") as caught:
        program(torch.ones(2), torch.tensor(9))
    assert "_assert_async" in blamed_code(caught.value)
    with pytest.raises(RuntimeError, match=">= 0"):
        program(torch.ones(2), torch.tensor(-1))
    with pytest.raises(AssertionError, match="not one"):
        program(torch.ones(2), torch.tensor(1))
    assert program(torch.ones(2), torch.tensor(2)).tolist() == [4, 4]


def test_a_failed_check_ends_a_loop_that_would_not_end():
    program = bridge.compile(lambda x: bridge.while_loop(lambda i: x[i] > 0, lambda i: i + 1, 0))
    assert program(torch.tensor([1, 1, 0])) == 2
    with pytest.raises(IndexError, match="index 3"):
        program(torch.tensor([1, 1, 1]))


def test_the_seed_runs_through_regions():
    def body(i, rows):
        rows[i] = bridge.cond(i % 2 == 0, lambda: torch.rand(2), lambda: -torch.rand(2))
        return rows

    def program():
        return bridge.for_loop(4, body, torch.zeros(4, 2)), torch.rand(2)

    native, portable = bridge.compile(program), bridge.compile(program, target="xla")
    torch.manual_seed(1)
    first, second = (torch.cat([part.flatten() for part in native()]) for _ in range(2))
    assert torch.cat([first, second]).abs().unique().numel() == 20
    torch.manual_seed(1)
    assert torch.equal(portable()[0].flatten(), first[:8])
    filecheck(portable.mlir("stablehlo"), "CHECK: tensor<i64> {bridge.seed{{.*}}tensor<2xi64> {bridge.status")
    assert "bridge." not in bridge.export(torch.sin, (first,)).mlir("stablehlo")


@pytest.mark.parametrize("cond", [torch.cond, bridge.cond])
def test_branches_with_no_operands_capture_weights_and_literals(cond):
    first, second = torch.nn.Linear(2, 2), torch.nn.Linear(2, 2)

    def program(x):
        return cond(x.sum() > 0, lambda: first(x) + torch.tensor([1.0, 2.0]), lambda: second(x), ())

    compiled = bridge.compile(program)
    for x in (torch.ones(2), -torch.ones(2)):
        torch.testing.assert_close(compiled(x), first(x) + torch.tensor([1.0, 2.0]) if x[0] > 0 else second(x))


def test_a_carry_that_the_body_also_captures():
    def program(x):
        return torch.while_loop(lambda i, c: i < 3, lambda i, c: (i + 1, c * x), (torch.tensor(0), x))[1]

    assert bridge.compile(program)(torch.tensor(2.0)) == 16
    assert bridge.compile(lambda x: bridge.for_loop(3, lambda i, c: c * x, x))(torch.tensor(2.0)) == 16


@pytest.mark.parametrize(
    "loop",
    [
        lambda x: bridge.for_loop(0, lambda i, c: c + 1, x),
        lambda x: torch.while_loop(lambda c: c.sum() > 9, lambda c: (c - 1,), (x,))[0],
    ],
)
def test_changing_the_result_of_zero_trips_leaves_the_input(loop):
    x = torch.ones(2)
    bridge.compile(loop)(x).add_(1)
    assert bridge.compile(lambda x: loop(x).add_(1))(x).tolist() == [2, 2]
    assert x.tolist() == [1, 1]


def test_vmap_and_autocast_are_spelled_out():
    def program(x):
        with torch.autocast("cpu"):
            low = x @ x.t()
            with torch.autocast("cpu", enabled=False):
                full = x @ x.t()
        return low, full, torch.vmap(torch.dot, (0, None))(x, x[0] * 2)

    assert_matches_eager(program, torch.randn(3, 4))
    with torch.autocast("cpu"):
        assert_matches_eager(torch.nn.Linear(4, 2), torch.randn(3, 4))


@pytest.mark.parametrize(
    ("program", "message"),
    [
        (lambda x: x.repeat(math.gcd(x.sum().long(), 6)), "known only at run time"),
        (lambda x: bridge.cond(x > 0, torch.sin, None, (x,)), "one element"),
        (lambda x: bridge.cond(x.sum() > 0, torch.sum, None, (x,)), r"f32\[\] and the other f32\[2\]"),
        (lambda x: bridge.for_loop(2, lambda i, c: c.double(), x), r"starts as f32\[2\]"),
        (lambda x: bridge.while_loop(lambda c: x.add_(1).sum() < 9, torch.sin, x * 2), "test changes"),
    ],
)
def test_mistakes_name_the_line(program, message):
    with pytest.raises(bridge.BridgeError, match=message) as caught:
        bridge.export(program, (torch.ones(2),))
    assert "lambda x:" in blamed_code(caught.value)


def elif_chain(x, k, length):
    return x if k == length else bridge.cond(x < k, lambda: x * 0 - k, lambda: elif_chain(x, k + 1, length))


@pytest.mark.skipif((3, 12) <= sys.version_info < (3, 12, 3), reason="these allow few nested calls through C")
def test_a_long_elif_chain_and_the_limit_of_nesting():
    compiled = bridge.compile(lambda x: elif_chain(x, 0, 20))
    assert [compiled(torch.tensor(x)) for x in (0.5, 18.5, 25.0)] == [-1, -19, 25]
    with pytest.raises(bridge.BridgeError, match="nest more than 128 deep"):
        bridge.export(lambda x: elif_chain(x, 0, 500), (torch.ones(()),))


def test_endless_recursion_in_a_branch_names_the_depth():
    def endless():
        return endless()

    with pytest.raises(bridge.BridgeError, match="limit on recursion is reached where branches and loops nest 1 deep"):
        bridge.export(lambda x: bridge.cond(x > 0, endless, lambda: x), (torch.ones(()),))


@pytest.mark.parametrize("trips", [0, 2])
def test_a_body_that_returns_an_outer_tensor_or_one_tensor_twice(trips):
    def program(x, y, count):
        outer = x * y
        first = bridge.for_loop(count, lambda i, _: outer, x)
        twice = bridge.for_loop(count, lambda i, pair: (pair[0].sin(),) * 2, (x, y))
        return first, outer + 1, twice, bridge.for_loop(count, lambda i, pair: pair[::-1], (x, outer)), x + 1

    assert_matches_eager(program, torch.randn(3), torch.randn(3), torch.tensor(trips))
