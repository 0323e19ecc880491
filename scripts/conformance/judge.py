"""Running one entry in one dtype."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import io
import logging
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch

import bridge
from bridge.adapters.torch import pytree
from scripts.conformance.comparison import compare, compare_values, determined
from scripts.conformance.samples import Sample, gradients, parse_kind, samples_of

VERDICTS = ("crash", "wrong", "error", "refused", "inexact", "match", "unexportable")
"""From worst to best. An entry has the worst verdict of its samples. `error` is an exception that is no BridgeError;
`unexportable` means that eager or torch.export itself fails, so that there is nothing to compare."""
_SAMPLES_PER_PROGRAM = 12
_COARSE_IN_16_BITS = {
    "matrix_exp",
    "grid_sampler_2d",
    "grid_sampler_3d",
    "nn.functional.grid_sample",
    "nn.functional.soft_margin_loss",
}
"""Eager rounds each step of these to 16 bits, and overflows or picks other pixels. Its float32 is the reference."""
Finding = tuple[Sample, str, str, bool]
"""A sample, its verdict, the details, and whether it draws random numbers."""


@dataclasses.dataclass
class Outcome:
    name: str
    dtype: str
    most_samples: int | None
    verdict: str
    detail: str = ""
    is_random: bool = False
    samples: dict[str, int] = dataclasses.field(default_factory=dict)

    @property
    def job(self) -> tuple[str, str, int | None]:
        return self.name, self.dtype, self.most_samples


class _Program(torch.nn.Module):
    def __init__(self, samples: Sequence[Sample]) -> None:
        super().__init__()
        self.samples = samples

    def run(self, inputs: list[list[torch.Tensor]]) -> list[Any]:
        """Copies, since it is PyTorch that makes a returned view of an input, and not the op's rule."""
        results = [sample.run(tensors) for sample, tensors in zip(self.samples, inputs, strict=True)]
        return pytree.tree_map_only(torch.Tensor, torch.clone, results)

    def forward(self, inputs: list[list[torch.Tensor]]) -> list[Any]:
        return self.run(inputs)


def _exports(sample: Sample) -> bool:
    try:
        torch.export.export(_Program([sample]), ([sample.tensors()],), strict=False)
    except Exception:
        return False
    return True


def _results(samples: Sequence[Sample]) -> list[Any]:
    """Each sample's results, or its exception. The `xla` target refuses any call back to PyTorch."""
    try:
        return bridge.compile(_Program(samples).run, target="xla")([sample.tensors() for sample in samples])
    except Exception as error:
        return [error] if len(samples) == 1 else [_results([sample])[0] for sample in samples]


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stderr(io.StringIO()), torch.no_grad():
            yield
    finally:
        logging.disable(logging.NOTSET)


def _failure(sample: Sample, ours: Exception) -> tuple[str, str]:
    if not _exports(sample):
        return "unexportable", ""
    if isinstance(ours, bridge.BridgeError):
        return "refused", " ".join(line.strip() for line in ours.cause.splitlines() if not line.startswith("    at "))
    return "error", repr(ours)


def _findings(
    samples: Iterable[Sample],
    eager: Callable[[Sample], Any],
    compiled: Callable[[Sequence[Sample]], Sequence[Any]],
    verdict: Callable[[Sample, Any, Any, bool], tuple[str, str]],
) -> Iterator[Finding]:
    runnable = []
    for sample in samples:
        try:
            runnable.append((sample, eager(sample), sample.is_random()))
        except Exception:
            yield sample, "unexportable", "", False
    for start in range(0, len(runnable), _SAMPLES_PER_PROGRAM):
        batch = runnable[start : start + _SAMPLES_PER_PROGRAM]
        for (sample, theirs, is_random), ours in zip(batch, compiled([row[0] for row in batch]), strict=True):
            if isinstance(ours, Exception):
                yield sample, *_failure(sample, ours), is_random
            else:
                yield sample, *verdict(sample, ours, theirs, is_random), is_random


def _of_values(name: str, dtype: torch.dtype, most: int | None) -> Iterator[Finding]:
    def verdict(sample: Sample, ours: Any, theirs: Any, is_random: bool) -> tuple[str, str]:
        return compare(sample, dtype, ours, theirs, is_random=is_random)

    def eager(sample: Sample) -> list[Any]:
        if name in _COARSE_IN_16_BITS and dtype in (torch.float16, torch.bfloat16):
            return [y.to(dtype) for y in sample.run([x.float() for x in sample.tensors()])]
        return sample.run(sample.tensors())

    return _findings(samples_of(name, dtype, most), eager, _results, verdict)


def _gradients(samples: Sequence[Sample], run: Callable[..., Any]) -> list[list[torch.Tensor]]:
    with torch.enable_grad():
        inputs = [sample.tensors() for sample in samples]
        results = [determined(sample, own) for sample, own in zip(samples, run(inputs), strict=True)]
        return gradients(inputs, results)


def _our_gradients(samples: Sequence[Sample]) -> list[Any]:
    try:
        return _gradients(samples, bridge.compile(_Program(samples).run, target="xla"))
    except Exception as error:
        return [error] if len(samples) == 1 else [_our_gradients([sample])[0] for sample in samples]


def _of_gradients(name: str, dtype: torch.dtype, most: int | None) -> Iterator[Finding]:
    def eager(sample: Sample) -> list[torch.Tensor]:
        return _gradients([sample], _Program([sample]).run)[0]

    def verdict(sample: Sample, ours: Any, theirs: Any, is_random: bool) -> tuple[str, str]:
        return ("match", "") if is_random else compare_values(sample, dtype, ours, theirs)

    return _findings(samples_of(name, dtype, most, requires_grad=True), eager, _our_gradients, verdict)


def judge(name: str, kind: str, most: int | None = None) -> Outcome:
    """`kind` is a dtype's name, or one such as `float64.grad` to compare the gradients in that dtype."""
    outcome, counts = Outcome(name, kind, most, "unexportable"), collections.Counter[str]()
    dtype, is_gradient = parse_kind(kind)
    with _quiet():
        for sample, verdict, detail, is_random in (_of_gradients if is_gradient else _of_values)(name, dtype, most):
            counts[verdict] += 1
            outcome.is_random |= is_random
            if VERDICTS.index(verdict) < VERDICTS.index(outcome.verdict):
                outcome.verdict, outcome.detail = verdict, detail and f"{detail[:400]} [{str(sample)[:300]}]"
    outcome.samples = dict(counts)
    return outcome
