"""The mean of a function over its measurement outcomes, with a gradient that includes how their chances change."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import torch

import bridge
from bridge import BridgeError, ext
from dialects.quantum import functions, noise
from dialects.quantum.arguments import call, is_recorded, require
from dialects.quantum.ir import ops, validation
from dialects.quantum.ir.definition import DEFINED, is_random
from dialects.quantum.ir.register import Layout

Tensor = torch.Tensor
MAX_BRANCHES = 4096
"""How many sequences of outcomes an exact mean may have, and how many measurements one of them."""
_USE_SHOTS = "estimate the mean with qu.average(fn, shots=...)"
_GOLDEN = (math.sqrt(5) - 1) / 2


_require = functools.partial(require, fix=_USE_SHOTS, error=RuntimeError)


class _Run:
    """One run of the function, whose outcomes are chosen here. Its state changes in place, so regions can change it."""

    def __init__(self) -> None:
        self.weight = torch.ones((), dtype=torch.float64)

    def choose(self, chances: Tensor, least: float) -> Tensor:
        """An outcome that has more than the `least` chance. It also takes that chance into `weight`."""
        bit = (torch.rand((), dtype=torch.float64) * chances.sum() < chances[1]) & (chances[1] > least)
        bit = bit | (chances[0] <= least)
        chance = torch.where(bit, chances[1], chances[0])
        self.weight.mul_(chance / chance.detach())
        return bit

    def measure(self, q: Tensor, wire: Any, reset: bool, error: Tensor | None) -> tuple[Tensor, Tensor]:
        if Layout.of(q).batch:
            raise BridgeError("average cannot measure a register with a batch", fix="put torch.vmap around the average")
        least, chances = 2 * validation.min_probability(Layout.of(q)), call(ops.probs, q, [wire]).double()
        bit = self.choose(chances, least)
        # An impossible outcome adds nothing to the first derivative, but would to the second. That is then NaN.
        least_likely = torch.minimum(chances[0], chances[1])
        is_missed = least_likely <= least
        self.weight.mul_(torch.where(is_missed, least_likely - least_likely.detach(), 1.0) ** 1.5 + is_missed)
        ry, turn = functions.GATE_FUNCTIONS["ry"], math.pi * bit.double()
        q, _ = functions.measure(noise.noiseless(lambda q: ry(q, -turn, wire), q), wire, postselect=0)
        read = bit if error is None else bit ^ self.choose(torch.stack([1 - error, error]).double(), least)
        return q if reset else noise.noiseless(lambda q: ry(q, turn, wire), q), read

    def results(self, function: Callable[[], Any]) -> Any:
        with functions.measuring_by(self.measure):
            return ext.pytree.tree_map(_as_fraction, function())


class _Branch(_Run):
    """Follows the first `known` outcomes of `path`, and then takes 0 where it can. `forks` shows where 1 is left."""

    def __init__(self, path: Tensor, known: Tensor) -> None:
        super().__init__()
        self.path, self.known = path.clone(), known
        self.forks, self.depth = torch.zeros_like(path), torch.zeros((), dtype=torch.int64)

    def choose(self, chances: Tensor, least: float) -> Tensor:
        _require(self.depth < MAX_BRANCHES, f"a branch has more than {MAX_BRANCHES} measurements")
        place = self.depth.clamp(max=MAX_BRANCHES - 1).view(1)
        counts = chances * self.weight.clamp(max=1) > least
        # Once a branch no longer counts, it only has to end, as it does with typical outcomes.
        is_typical = (self.depth.double() * _GOLDEN % 1 < chances[1]) & (chances[1] > least) | (chances[0] <= least)
        bit = torch.where(self.depth < self.known, self.path[place][0], ~counts[0] & (counts[1] | is_typical))
        self.path.index_put_((place,), bit.view(1))
        self.forks.index_put_((place,), (~bit & counts[1]).view(1))
        self.depth.add_(1)
        self.weight.mul_(torch.where(bit, chances[1], chances[0]))
        return bit

    def following(self) -> tuple[Tensor, Tensor]:
        """The `path` and `known` of the next branch. After the last, `known` is 0."""
        places = torch.arange(1, MAX_BRANCHES + 1)
        known = (places * self.forks).max()
        return self.path | (places == known), known


def _as_fraction(result: Any) -> Tensor:
    tensor = result if isinstance(result, Tensor) else torch.tensor(result, dtype=torch.float64)
    return tensor if tensor.is_floating_point() or tensor.is_complex() else tensor.double()


def _other_draws() -> BridgeError:
    cause = "the function of an exact average draws random numbers, or measures inside a compiled program"
    return BridgeError(cause, fix=f"draw outside it, compile the average instead, or {_USE_SHOTS}")


def _refuse_draws(op: Any, arguments: dict[str, Any]) -> None:
    is_seeded = torch.Tag.nondeterministic_seeded in op.tags and arguments.get("dropout_p", 1)
    if is_random(op.name().partition("::")[2], **arguments) if op in DEFINED else is_seeded:
        raise _other_draws()


def _exact_mean(function: Callable[[], Any]) -> Any:
    def add_branch(carry: Any) -> Any:
        count, path, known, total = carry
        _require(count < MAX_BRANCHES, f"the measurements have more than {MAX_BRANCHES} branches")
        results = (branch := _Branch(path, known)).results(function)
        terms = ext.pytree.tree_map(lambda result: (result * branch.weight).to(result.dtype), results)
        return count + 1, *branch.following(), terms if total is None else ext.pytree.tree_map(torch.add, total, terms)

    zero = torch.zeros((), dtype=torch.int64)
    start = zero, torch.zeros(MAX_BRANCHES, dtype=torch.bool), zero.clone(), None
    if is_recorded():
        model = ext.rehearse(lambda: add_branch(start)[3], on_op=_refuse_draws)
        empty = ext.pytree.tree_map(lambda result: torch.zeros(result.shape, dtype=result.dtype), model)
        return bridge.while_loop(lambda carry: (carry[0] == 0) | (carry[2] > 0), add_branch, (*start[:3], empty))[3]
    state, carry = torch.get_rng_state(), add_branch(start)
    while carry[2]:
        carry = add_branch(carry)
    if state.tolist() != torch.get_rng_state().tolist():
        raise _other_draws()
    return carry[3]


def _estimated_mean(function: Callable[[], Any], shots: int) -> Any:
    """Each weight is 1, with the derivatives of its run's chance over that chance. The other runs are its baseline."""

    def shot() -> Any:
        return (run := _Run()).results(function), run.weight

    def mean(rows: Tensor) -> Tensor:
        factors, others = weights.view(-1, *[1] * (rows.ndim - 1)), (rows.sum(0) - rows).detach() / max(shots - 1, 1)
        return (rows * factors + others * (1 - factors)).mean(0).to(rows.dtype)

    results, weights = functions.shots(shot, shots)()
    return ext.pytree.tree_map(mean, results)


def average(fn: Callable[..., Any], shots: int | None = None) -> Callable[..., Any]:
    """Return a function that gives the mean of `fn`'s results over its measurement outcomes, with the right gradient.

    The mean is exact: `fn` runs once for each possible sequence of outcomes, and more than 4,096 of those raise a
    `BridgeError`. With `shots`, it runs so many times at random, and the mean and its gradient are unbiased estimates.
    `fn` returns a tensor or a pytree of them. The mean of bools or integers is in float64.
    """
    validation.shots(shots)

    def mean(*args: Any, **kwargs: Any) -> Any:
        if shots is None:
            return _exact_mean(lambda: fn(*args, **kwargs))
        return _estimated_mean(lambda: fn(*args, **kwargs), shots)

    return mean
