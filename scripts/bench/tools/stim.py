"""Stim's own detector sampler."""

from __future__ import annotations

import stim

from scripts.bench.structured import Memory
from scripts.bench.workloads import Call, Workload


def prepare(workload: Workload) -> Call | None:
    if not isinstance(workload, Memory):
        return None
    sampler = stim.Circuit(workload.text).compile_detector_sampler()
    return lambda: workload.means(*sampler.sample(workload.shots, separate_observables=True))
