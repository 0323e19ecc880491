"""Clifft, for circuits that are nearly Clifford. It compiles its angles in, and they are in half turns."""

from __future__ import annotations

import math
import os

import clifft

from scripts.bench.structured import Memory
from scripts.bench.workloads import Call, Feedback, Workload


def prepare(workload: Workload) -> Call | None:
    if isinstance(workload, Memory):
        memory, threads = clifft.compile(workload.text, normalize_syndromes=True), int(os.environ["OMP_NUM_THREADS"])
        return lambda: workload.means(
            *clifft.sample_detectors(memory, workload.shots, threads=threads, separate_observables=True)
        )
    if not isinstance(workload, Feedback):
        return None
    lines = [f"R_Y({workload.angle / math.pi!r}) 0"]
    for a, b, c in (range(source, source + 3) for source in range(0, 2 * workload.hops, 2)):
        lines += [f"H {b}", f"CX {b} {c} {a} {b}", f"H {a}", f"M {a} {b}", f"CX rec[-1] {c}", f"CZ rec[-2] {c}"]
    program = clifft.compile("\n".join([*lines, f"EXP_VAL Z{2 * workload.hops}"]))
    return lambda: [clifft.sample(program, workload.shots).exp_vals.mean()]
