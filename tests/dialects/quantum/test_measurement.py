import math

import pytest
import torch
from scipy import stats

import bridge
from dialects import quantum as qu
from tests.dialects.quantum.circuits import angles, assert_close, every_way, spread

SHOTS = 20_000
# Seeds are fixed, so each of these statistical tests has one outcome; a wrong distribution gives far less than this.
LEAST_P_VALUE = 1e-3


def entangled(theta, **register):
    return qu.cnot(spread(qu.alloc(3, **register), theta, 3), 0, 2)


def assert_drawn_from(counts, chances):
    assert stats.chisquare(counts, chances / chances.sum() * counts.sum()).pvalue > LEAST_P_VALUE


def test_samples_counts_and_estimates_follow_the_probabilities():
    def run(theta):
        q = entangled(theta, batch=2)
        estimates = qu.expval(q, [("XIZ", 2.0)], shots=SHOTS) / 2, qu.expval_z(q, [1], shots=SHOTS)[:, 0]
        return qu.sample(q, SHOTS, [2, 0]), qu.counts(q, SHOTS, [2, 0]), qu.probs(q, [2, 0], shots=SHOTS), estimates

    theta = angles(6, 2) / 4 + 0.8
    q = entangled(theta, batch=2)
    for way in every_way(run, theta):
        bits, counts, shares, estimates = way(theta)
        for member, chances in enumerate(qu.probs(q, [2, 0])):
            assert_drawn_from((bits[member] @ torch.tensor([2, 1])).bincount(), chances)
            assert_drawn_from(counts[member], chances)
            assert_drawn_from((shares[member] * SHOTS).round(), chances)
        # Four standard deviations of a mean of ±1.
        assert_close(estimates, (qu.expval(q, "XIZ"), qu.expval(q, "IZI")), 4 / math.sqrt(SHOTS))


def test_measurements_follow_the_probabilities_and_collapse():
    def shot(theta):
        q, first = qu.measure(entangled(theta), 2)
        q, second = qu.measure(q, 0, reset=True)
        return 2 * first + second, qu.expval_z(q, [2, 0]) - torch.stack([1 - 2 * first, torch.tensor(1)])

    theta = angles() / 4 + 0.8
    for way in every_way(qu.shots(shot, 400), theta):
        outcomes, errors = way(theta)
        assert_drawn_from(outcomes.bincount(), qu.probs(entangled(theta), [2, 0]))
        assert errors.abs().max() < 1e-12


def test_a_seed_repeats_the_draws_on_both_targets():
    def run():
        q = qu.h(qu.h(qu.alloc(2, batch=50), 0), 1)
        return qu.sample(q, 5), qu.measure(qu.reset(q, 0), 1)[1]

    _, portable, native = every_way(run)
    first, second, third = (
        torch.manual_seed(seed) and way() for way, seed in ((portable, 1), (native, 1), (native, 2))
    )
    assert_close(first, second, 0)
    assert not torch.equal(first[1], third[1])
    assert not torch.equal(third[1], native()[1])


def test_an_unlikely_outcome_is_normalised_exactly():
    for way in every_way(lambda: qu.state(qu.measure(qu.ry(qu.alloc(1), 1e-9, 0), 0, postselect=1)[0])):
        assert_close(way(), torch.tensor([0, 1], dtype=torch.complex128))


def test_a_loop_whose_test_reads_the_register():
    def run(step):
        q, turns = bridge.while_loop(
            lambda carry: qu.expval(carry[0], "Z") > 0,
            lambda carry: (qu.ry(carry[0], step, 0), carry[1] + 1),
            (qu.alloc(1), 0),
        )
        return qu.expval(q, "Z"), turns

    step = torch.tensor(0.4, dtype=torch.float64)
    for way in every_way(run, step):
        assert_close(way(step), ((4 * step).cos(), torch.tensor(4)))


def test_modifiers_inside_and_around_torch_cond():
    def run(theta):
        q = qu.h(entangled(theta), 1)
        q = torch.cond(theta[0] > 0, lambda q: qu.ctrl(qu.adjoint(qu.t), 0)(q, 1), lambda q: q.clone(), (q,))
        branching = lambda q: qu.s(torch.cond(theta[1] > 0, lambda q: qu.sx(q, 1), lambda q: q.clone(), (q,)), 1)  # noqa: E731
        return qu.state(qu.adjoint(branching)(q))

    theta = angles()
    q = qu.ctrl(qu.phase, 0)(qu.h(entangled(theta), 1), -math.pi / 4, 1)
    expected = qu.state(qu.adjoint(qu.sx)(qu.phase(q, -math.pi / 2, 1), 1))
    for way in every_way(run, theta):
        assert_close(way(theta), expected)


def test_a_dynamic_batch_size():
    def run(theta):
        return qu.expval_z(entangled(theta, batch=theta.shape[0]))

    compiled = bridge.compile(run, dynamic_shapes=({0: torch.export.Dim("batch")},))
    for size in (3, 1, 5):
        theta = angles(6, size).requires_grad_()
        ours, theirs = compiled(theta), run(theta)
        assert_close((ours, torch.autograd.grad(ours.sum(), theta)), (theirs, torch.autograd.grad(theirs.sum(), theta)))
    assert "tensor<?xcomplex<f64>>" in compiled.mlir()


@pytest.mark.parametrize("target", ["cpu", "xla"])
def test_single_precision_gives_single_precision_results(target):
    def run(theta):
        q, _ = qu.measure(entangled(theta, dtype=torch.complex64), 1, postselect=0)
        return qu.state(q), qu.probs(q), qu.expval(q, "XYZ"), qu.var(q, "ZIZ")

    theta = angles()
    results = bridge.compile(run, target=target)(theta)
    assert [result.dtype for result in results] == [torch.complex64, *[torch.float32] * 3]
    assert_close(results, run(theta), 1e-6)
