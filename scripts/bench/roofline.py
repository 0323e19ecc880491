"""This CPU's limits, from two small kernels, and how much of them `layers` uses."""

from __future__ import annotations

import timeit
from collections.abc import Callable
from typing import Any

import torch

import bridge
from bridge import kernels as k

_LANES = k.vector_bytes() // 8
_CHAINS, _STEPS = 12, 10_000_000
_STREAMED, _ROUNDS = 1 << 25, 8
_GATES, _AMPLITUDES = 200, 1 << 20
_FLOPS_PER_AMPLITUDE = 14


torch.library.define("roofline::arithmetic", "(Tensor seeds) -> Tensor")
torch.library.define("roofline::stream", "(Tensor seeds, int rounds) -> Tensor")
torch.library.register_fake("roofline::arithmetic", torch.empty_like)
torch.library.register_fake("roofline::stream", lambda seeds, rounds: seeds.new_empty(_STREAMED))
arithmetic, stream = torch.ops.roofline.arithmetic.default, torch.ops.roofline.stream.default


def _multiply_and_add(thread: k.Value, start: k.Value, stop: k.Value, out: k.Pointer, seeds: k.Pointer) -> None:
    factor, chains = k.splat(seeds[0], _LANES), [k.variable(k.splat(seeds[0] + j, _LANES)) for j in range(_CHAINS)]
    with k.loop(start, stop):
        for chain in chains:
            chain.set(chain * factor + factor)
    for chain in chains:
        out[thread] = out[thread] + k.vector_sum(chain)


def _add_one(thread: k.Value, start: k.Value, stop: k.Value, out: k.Pointer) -> None:
    with k.loop(start, stop) as j:
        out[j * _LANES] = out.load(j * _LANES, _LANES) + 1


@bridge.register_kernel(arithmetic)
def _(out: Any, seeds: Any) -> None:
    k.parallel(_STEPS, _multiply_and_add, out, seeds)


@bridge.register_kernel(stream)
def _(out: Any, seeds: Any, rounds: int) -> None:
    with k.loop(rounds):
        k.parallel(_STREAMED // _LANES, _add_one, out)


def _seconds(function: Callable[..., Any], *args: Any) -> float:
    compiled, seeds = (
        bridge.compile(lambda x: function(x, *args)),
        torch.full([k.MAX_THREADS], 0.5, dtype=torch.float64),
    )
    return min(timeit.repeat(lambda: compiled(seeds), number=1, repeat=8))


def shares(seconds: float, threads: int) -> str:
    """For `layers` in so many seconds, counted as its fused gates, each a full matrix and a pass over the state."""
    torch.set_num_threads(threads)
    peak = 2 * _LANES * _CHAINS * _STEPS / _seconds(arithmetic)
    # The difference leaves out the first touch of the memory.
    bandwidth = 16 * _STREAMED * _ROUNDS / (_seconds(stream, _ROUNDS + 1) - _seconds(stream, 1))
    flops, traffic = (_GATES * _AMPLITUDES * each / seconds for each in (_FLOPS_PER_AMPLITUDE, 32))
    return (
        f"That is {flops / 1e9:.0f} GFLOP/s, or {flops / peak:.0%} of the measured FMA peak, "
        f"and {traffic / 1e9:.0f} GB/s, or {traffic / bandwidth:.1f} times the bandwidth of main memory."
    )
