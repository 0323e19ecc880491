"""The command line: `python -m scripts.conformance --help`."""

from __future__ import annotations

import argparse
import collections
import dataclasses
import fnmatch
import json
import multiprocessing
import os
import signal
import sys
from collections.abc import Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ProcessPoolExecutor, wait
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path

import torch

from scripts.conformance.judge import Outcome, judge
from scripts.conformance.report import totals, write_tables
from scripts.conformance.samples import entries, supports

_DTYPES = ["float32", "float64", "int64", "bool", "complex64"]
_FAULTS = ("crash", "wrong", "error")
_SECONDS_PER_ENTRY = 900
_ENTRIES_PER_WORKER = 200  # Compiled programs pile up in a worker's memory.
Job = tuple[str, str, int | None]


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m scripts.conformance", description="Compare with eager PyTorch.")
    parser.add_argument("names", nargs="*", default=["*"], help="entries to run, such as add or 'linalg.*'")
    parser.add_argument(
        "--dtypes",
        nargs="+",
        default=_DTYPES,
        metavar="DTYPE[.grad][:N]",
        help="with .grad, compare gradients; with :N, at most N samples of each entry",
    )
    parser.add_argument("--log", type=Path, help="append each outcome to this file, and skip those that it holds")
    parser.add_argument("--retry", action="store_true", help="run the log's entries again unless they matched")
    parser.add_argument("--workers", type=int, default=min(os.cpu_count() or 1, 8), help="each needs about 2 GiB")
    parser.add_argument("--docs", type=Path, help="write the coverage tables into this page")
    return parser.parse_args()


def _work(job: Job) -> Outcome:
    signal.alarm(_SECONDS_PER_ENTRY)  # With no handler, it ends a worker that hangs.
    return judge(*job)


def _new_worker() -> ProcessPoolExecutor:
    return ProcessPoolExecutor(1, multiprocessing.get_context("fork"))


def isolated(jobs: Sequence[Job], workers: int = 1) -> Iterator[Outcome]:
    """Run the jobs in worker processes, one job at a time in each, so that a crash has one culprit."""
    waiting, idle = collections.deque(jobs), [(_new_worker(), 0) for _ in range(workers)]
    running: dict[Future[Outcome], tuple[Job, ProcessPoolExecutor, int]] = {}
    while waiting or running:
        while waiting and idle:
            job, (worker, done) = waiting.popleft(), idle.pop()
            running[worker.submit(_work, job)] = job, worker, done + 1
        for future in wait(running, return_when=FIRST_COMPLETED).done:
            (job, worker, done), error = running.pop(future), future.exception()
            has_died = isinstance(error, BrokenProcessPool)
            if has_died or done == _ENTRIES_PER_WORKER:
                worker.shutdown()
                worker, done = _new_worker(), 0
            idle.append((worker, done))
            if has_died:
                yield Outcome(*job, "crash", "the process died, or ran out of time")
            else:
                yield Outcome(*job, "error", f"the comparison raised {error!r}") if error else future.result()
    for worker, _ in idle:
        worker.shutdown()


def _logged(log: Path | None) -> dict[Job, Outcome]:
    lines = log.read_text().splitlines() if log and log.exists() else []
    return {outcome.job: outcome for outcome in (Outcome(**json.loads(line)) for line in lines)}


def main() -> int:
    arguments = _arguments()
    torch.set_num_threads(1)  # OpenMP's threads do not survive a fork.
    names = [name for name in entries() if any(fnmatch.fnmatch(name, pattern) for pattern in arguments.names)]
    jobs = [
        (name, dtype, int(most) if most else None)
        for dtype, _, most in (text.partition(":") for text in arguments.dtypes)
        for name in names
        if supports(name, dtype)
    ]
    if not jobs:
        sys.exit(f"no entry is named {' or '.join(arguments.names)}")
    known = _logged(arguments.log)
    if arguments.retry:
        known = {key: outcome for key, outcome in known.items() if outcome.verdict in ("match", "unexportable")}
    pending = [job for job in jobs if job not in known]
    for number, outcome in enumerate(isolated(pending, max(arguments.workers, 1)), 1):
        known[outcome.job] = outcome
        print(
            f"[{number}/{len(pending)}] {outcome.verdict} {outcome.dtype} {outcome.name} {outcome.detail}", flush=True
        )
        if arguments.log:
            with arguments.log.open("a") as log:
                print(json.dumps(dataclasses.asdict(outcome)), file=log)
    outcomes = [known[job] for job in jobs]
    print(totals(outcomes))
    if arguments.docs:
        write_tables(arguments.docs, outcomes, f"python -m scripts.conformance --dtypes {' '.join(arguments.dtypes)}")
    return int(any(outcome.verdict in _FAULTS for outcome in outcomes))


if __name__ == "__main__":
    sys.exit(main())
