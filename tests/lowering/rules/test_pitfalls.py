"""Kinds of fault that users met in similar tools."""

import itertools
import math

import pytest
import torch
import torch.nn.functional as F

import bridge
from tests.helpers import assert_matches_eager, blamed_code

NAN, INF = math.nan, math.inf
INTEGERS = [torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64]
FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]


def assert_exact(program, *args):
    assert_matches_eager(program, *args, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.int64, torch.float16, torch.float32], ids=str)
def test_sign_rules_of_division(dtype):
    def divisions(a, b):
        return [(a % d, a.fmod(d), a // d, a.div(d, rounding_mode="trunc"), a / d) for d in (b, 4, -4)], 11 % b

    assert_exact(divisions, torch.tensor([11, 11, -11, -11, 8, 0], dtype=dtype), torch.tensor([4, -4] * 3, dtype=dtype))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_a_quotient_that_is_whole_stays_whole(dtype):
    def quotients(x, d):
        return [(x / by, (x / by).long(), x // by, x.div(by, rounding_mode="trunc")) for by in (49, 41, d)]

    assert_exact(quotients, torch.arange(2100, dtype=dtype), torch.tensor(49, dtype=dtype))
    assert_exact(lambda x: (x[:41].mean(), x.mean()), torch.ones(49, dtype=dtype))


def test_halves_round_to_even():
    assert_exact(lambda x: (x.round(), x.trunc(), x.int(), x.floor()), torch.tensor([2.5, -2.5, 3.5, 0.5, -0.7]))


def test_logarithms_of_exact_powers_are_whole():
    powers = torch.arange(20, dtype=torch.float64)
    assert_exact(lambda a, b: (a.log2(), b.log10(), a.float().log2()), 2**powers, 10**powers)


def test_powers():
    x = torch.tensor([-INF, -2, -0.0, 0, 3, INF, NAN])
    assert_matches_eager(lambda x: [x**p for p in (0, 2, 3, 0.5, -0.5, -1, -2, 1.5)], x)
    assert_exact(torch.pow, torch.tensor([[-2], [-1], [0], [1], [3]]), torch.tensor([-3, -2, 0, 5, 39, 64, 65]))


def test_integer_division_by_zero_raises():
    with pytest.raises(bridge.BridgeError, match="ZeroDivisionError"):
        bridge.compile(lambda a, b: a // b)(torch.tensor([1, 2]), torch.tensor([1, 0]))


def test_negative_indices():
    def indexed(x, rows):
        return x[rows], x[:, rows[:2]], x.take(rows), x.index_put((rows,), x[0]), x.put(rows, x[1])

    assert_exact(indexed, torch.randn(4, 3), torch.tensor([-1, 1, -4]))


INDEXERS = {
    "index": lambda x, i: x[i],
    "index_put": lambda x, i: x.index_put((i,), x[0]),
    "index_select": lambda x, i: x.index_select(0, i),
    "index_add": lambda x, i: x.index_add(0, i, x[:1]),
    "index_fill": lambda x, i: x.index_fill(0, i, 1.0),
    "gather": lambda x, i: x.gather(0, i[:, None]),
    "scatter": lambda x, i: x.scatter(0, i[:, None], 1.0),
    "take": lambda x, i: x[:, 0].take(i),
    "take_along_dim": lambda x, i: x.take_along_dim(i[:, None], 0),
    "embedding": lambda x, i: F.embedding(i, x),
    "one_hot": lambda x, i: F.one_hot(i, 4),
    "cross_entropy": lambda x, i: F.cross_entropy(x.T[:1], i),
    "max_unpool": lambda x, i: F.max_unpool1d(x[:1, :1], i[None], 4),
    "multi_margin_loss": lambda x, i: F.multi_margin_loss(x.T[:1], i),
}


@pytest.mark.parametrize("name", INDEXERS)
def test_an_index_out_of_range_raises_when_eager_does(name):
    x, compiled = torch.randn(4, 3), bridge.compile(INDEXERS[name])
    for index in map(torch.tensor, ([3], [4], [-1], [-5])):
        try:
            expected = INDEXERS[name](x, index)
        except (IndexError, RuntimeError):
            with pytest.raises(bridge.BridgeError):
                compiled(x, index)
        else:
            torch.testing.assert_close(compiled(x, index), expected)


def test_nans_infinities_and_ties():
    def ordered(x):
        extremes = x.max(1), x.min(1), x.argmax(1), x.argmin(1), x.amax(1), x.max(), x.cummax(1), x.cummin(1)
        sorts = x.sort(1), x.sort(1, descending=True), x.topk(3).values, x.median(1), x.nanmedian(1)
        pooled = F.max_pool1d(x, 3, 2, 1, return_indices=True), F.adaptive_max_pool1d(x, 4, return_indices=True)
        others = x.relu(), x.clamp(0, 2), x.maximum(x.flip(0)), x.fmax(x.flip(0)), x.sign(), x.bool()
        return extremes, sorts, pooled, others, torch.bucketize(x, torch.tensor([0.0, 3.0]))

    rows = [[1, NAN, 3, NAN, 3, 0], [3, 1, 3, 1, -0.0, 0], [-INF] * 6, [INF, -INF, INF, 2, 2, NAN]]
    assert_exact(ordered, torch.tensor(rows))


def test_promotion_between_every_two_dtypes():
    dtypes = [torch.bool, *INTEGERS, *FLOATS, torch.complex64, torch.complex128]

    def mixed(*xs):
        sums = [(a + b, a == b) for a, b in itertools.combinations(xs, 2)]
        return sums, [(x * 2.5, x * xs[5][0], x * xs[9][0]) for x in xs]

    assert_exact(mixed, *(torch.tensor([3, 0, 100]).to(dtype) for dtype in dtypes))


def test_bool_and_unsigned_types():
    def program(flags, small, byte, wide):
        return flags.max(), flags.max(1), flags.sum(), flags.cumsum(1), small.sum(), small.prod(), wide - byte, -byte

    flags, small = torch.tensor([[False, True], [False, False]]), torch.tensor([100, 100, 100], dtype=torch.int8)
    assert_exact(program, flags, small, torch.tensor([255], dtype=torch.uint8), torch.tensor([1], dtype=torch.int32))


def test_empty_and_0d_tensors():
    def program(table, indices, scalar):
        empty = F.embedding(indices, table)
        reduced = empty.sum(1), empty.prod(1), empty.mean(1), empty.cumsum(1), empty.sort(1), empty.softmax(1)
        single = scalar.sum(0), scalar.argmax(), scalar.sort(), scalar.cumsum(0), scalar.softmax(0), scalar.median()
        return empty, empty.mT @ empty, table[indices], torch.cat([empty[0], table]), reduced, single

    assert_exact(program, torch.randn(4, 3), torch.zeros(2, 0, dtype=torch.int64), torch.tensor(2.0))


@pytest.mark.parametrize("ceil_mode", [False, True])
@pytest.mark.parametrize(("size", "stride", "padding"), [(3, 2, 1), (2, 2, 1), (1, 4, 0)])
def test_window_edges(size, stride, padding, ceil_mode):
    def pooled(x):
        averages = [F.avg_pool2d(x, size, stride, padding, ceil_mode, counts) for counts in (False, True)]
        return averages, F.max_pool2d(x, size, stride, padding, ceil_mode=ceil_mode, return_indices=True)

    assert_matches_eager(pooled, -torch.rand(1, 2, 5, 6))


def test_a_shape_with_no_bound_is_refused_by_name():
    with pytest.raises(bridge.BridgeError, match=r"aten\.bincount.* depends on the data") as raised:
        bridge.compile(lambda x: x.long().bincount())(torch.ones(3))
    assert "lambda x" in blamed_code(raised.value)


def test_assignment_through_a_mask():
    def assign(x, values):
        x[x[:, 0] > 0] = values
        return x

    compiled = assert_matches_eager(assign, torch.tensor([[1.0, 2], [-1, 3], [4, 5]]), torch.randn(2, 2))
    with pytest.raises(bridge.BridgeError, match="selects 3 places"):
        compiled(torch.ones(3, 2), torch.randn(2, 2))


def test_as_strided_reads_the_memory_behind_a_view():
    def strided(x):
        doubled = x.T * 2
        return doubled[1:].as_strided((2, 3), (1, 2)), doubled[2].as_strided((4,), (2,), 1), x[1].as_strided((5,), (1,))

    assert_exact(strided, torch.randn(3, 4))


def test_conversions_round_and_wrap():
    def converted(x):
        return x.bfloat16().float(), x.half().float(), x.to(torch.uint8), x.to(torch.int8)

    assert_exact(converted, torch.tensor([-1.3, 200.7, 300.1]))


@pytest.mark.parametrize("dtype", [torch.uint16, torch.uint32, torch.uint64], ids=str)
def test_wide_unsigned_integers(dtype):
    x = torch.tensor([3, torch.iinfo(dtype).max, 0], dtype=dtype)
    assert_exact(lambda x: (x * x, x == x[0], x.double(), x.long(), x.sort(), torch.cat([x, x])), x)
