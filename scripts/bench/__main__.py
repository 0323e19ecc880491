"""Run each workload on every tool in turn, check that the results agree, and write the table and the plot."""

from __future__ import annotations

import argparse
import itertools
import json
import os
import re
import subprocess
import sys
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from tqdm import tqdm

from scripts.bench import roofline
from scripts.bench.structured import SAMPLING_ERRORS
from scripts.bench.workloads import FAMILIES, FIRST_RESULTS, MAIN

ROOT = Path(__file__).parents[2]
OURS = "hlo-bridge"
TOOLS = {
    OURS: ("ours", None),
    "Catalyst": ("xanadu:catalyst", "bench-catalyst"),
    "PennyLane lightning": ("xanadu:lightning.qubit", "bench-catalyst"),
    "PennyLane default": ("xanadu:default.qubit", "bench-catalyst"),
    "Qulacs": ("qulacs", "bench-simulators"),
    "Aer": ("aer", "bench-simulators"),
    "qsim": ("qsim", "bench-simulators"),
    "TensorCircuit-NG": ("tensorcircuit", "bench-tensorcircuit"),
    "MindQuantum": ("mindquantum", "bench-mindquantum"),
    "TenCirChem": ("tencirchem", "bench-tencirchem"),
    "Clifft": ("clifft", "bench-clifford"),
    "monoprop": ("monoprop", "bench-clifford"),
    "Stim": ("stim", "bench-simulators"),
    "Inductor": ("pytorch:inductor", None),
    "eager PyTorch": ("pytorch:eager", None),
}
_AS_DEVICE = {"hlo.qubit": ("xanadu:hlo.qubit", "peers")}
_IN_FLOAT32 = ("layers, complex64", "gpt2", "tiny call", "transformer")
Times = dict[str, dict[str, float]]
"""Seconds, by workload and then by tool."""


def _run(tool: str, names: list[str], threads: int) -> list[dict[str, Any]]:
    module, environment = (TOOLS | _AS_DEVICE)[tool]
    python = ROOT / f".venv-{environment}" / "bin" / "python" if environment else sys.executable
    settings = {
        **os.environ,
        "OMP_NUM_THREADS": str(threads),
        "QULACS_NUM_THREADS": str(threads),
        "PYTHONPATH": str(ROOT),
    }
    # Catalyst keeps nothing between processes either.
    settings |= {"HLO_BRIDGE_CACHE_BYTES": "0", "TORCHINDUCTOR_FORCE_DISABLE_CACHES": "1"}
    done = subprocess.run(
        [python, "-m", "scripts.bench.worker", module, *names], env=settings, capture_output=True, text=True
    )
    if done.returncode:
        raise SystemExit(f"{tool} failed:\n{done.stderr[-3000:]}")
    return [json.loads(line) for line in done.stdout.splitlines() if line.startswith("{")]


def measure(peers: dict[str, list[str]], threads: int) -> Times:
    """`peers` has the tools to try on each workload."""
    times: Times = {name: {} for name in peers}
    ours: dict[str, list[float]] = {}
    for tool in (progress := tqdm([OURS, *dict.fromkeys(itertools.chain(*peers.values()))])):
        progress.set_description(tool)
        for row in _run(tool, [name for name in peers if tool in (OURS, *peers[name])], threads):
            name, result = row["workload"], row["result"]
            tolerance = 1e-4 if name in _IN_FLOAT32 else 1e-9
            expected = ours.setdefault(name, result)
            if result and not np.allclose(result, expected, rtol=tolerance, atol=SAMPLING_ERRORS.get(name, tolerance)):
                raise SystemExit(f"{name}: {tool} gives {result}, but {OURS} gives {ours[name]}")
            times[name][tool] = row["seconds"]
    return times


def sweep(sizes: list[int], tools: list[str], threads: int) -> Times:
    """A peer that takes over a second and is not the fastest is left out of that family's larger sizes."""
    times: Times = {}
    entrants = dict.fromkeys(FAMILIES, tools)
    for qubits in sorted(sizes):
        times |= measure({f"{family}:{qubits}": peers for family, peers in entrants.items()}, threads)
        for family in FAMILIES:
            fastest, *others = _peers(times[f"{family}:{qubits}"])
            entrants[family] = [fastest[0], *(tool for tool, seconds in others if seconds < 1)]
    return times


def _milliseconds(seconds: float) -> str:
    return f"{seconds * 1e3:.0f}" if seconds >= 0.1 else f"{seconds * 1e3:.3g}"


def _peers(row: dict[str, float]) -> list[tuple[str, float]]:
    return sorted(((tool, seconds) for tool, seconds in row.items() if tool != OURS), key=lambda pair: pair[1])


def _ratio(row: dict[str, float]) -> float:
    return _peers(row)[0][1] / row[OURS]


def main_table(times: Times) -> list[str]:
    lines = ["| workload | hlo-bridge, ms | peers, ms | against the fastest |", "|---|--:|---|--:|"]
    for name, row in times.items():
        peers = ", ".join(f"{tool} {_milliseconds(seconds)}" for tool, seconds in _peers(row))
        lines.append(f"| `{name}` | {_milliseconds(row[OURS])} | {peers} | {_ratio(row):.1f}× |")
    return lines


def device_table(threads: int) -> list[str]:
    """The same QNodes on our PennyLane device and on theirs."""
    lines = ["| workload | `hlo.qubit`, ms | against `lightning.qubit` |", "|---|--:|--:|"]
    devices = ["hlo.qubit", "PennyLane lightning"]
    for name, row in measure(dict.fromkeys(("vqe", "qaoa", "classifier"), devices), threads).items():
        ours, theirs = map(row.__getitem__, devices)
        lines.append(f"| `{name}` | {_milliseconds(ours)} | {theirs / ours:.1f}× |")
    return lines


def sweep_table(times: Times, sizes: list[int]) -> list[str]:
    lines = [f"| qubits | {' | '.join(f'`{family}`' for family in FAMILIES)} |", "|--:" * (len(FAMILIES) + 1) + "|"]
    for qubits in sizes:
        rows = (times[f"{family}:{qubits}"] for family in FAMILIES)
        lines.append(f"| {qubits} | {' | '.join(f'{_ratio(row):.1f}× {_peers(row)[0][0][0]}' for row in rows)} |")
    return lines


def plot(times: Times, path: Path) -> None:
    figure = Figure(figsize=(7, 6), layout="constrained")
    axes, ratios = figure.subplots(), [_ratio(row) for row in times.values()]
    bars = axes.barh(list(times), ratios, color=["#3b6fb6" if ratio >= 1 else "#b6563b" for ratio in ratios], log=True)
    axes.bar_label(
        bars, [f" {ratio:.1f}× {_peers(row)[0][0]}" for ratio, row in zip(ratios, times.values(), strict=True)]
    )
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(xlabel="speed against the fastest peer", xlim=(0.2, 20 * max(ratios)))
    axes.invert_yaxis()
    figure.savefig(path, dpi=110)


def publish(marker: str, lines: list[str]) -> None:
    page = ROOT / "docs" / "benchmarks.md"
    section = "\n".join([f"<!-- {marker} -->", *lines, f"<!-- end of {marker} -->"])
    page.write_text(re.sub(rf"<!-- {marker} -->.*<!-- end of {marker} -->", section, page.read_text(), flags=re.DOTALL))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", help="only these, such as layers or qft:20; the docs stay as they are")
    parser.add_argument("--sweep", nargs="+", type=int, metavar="QUBITS", help="every circuit family at these sizes")
    parser.add_argument("--peers", nargs="+", choices=list(TOOLS)[1:], default=list(TOOLS)[1:])
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    options = parser.parse_args()
    if options.sweep:
        times = sweep(options.sweep, options.peers, options.threads)
        print("\n".join(main_table(times)))
        return publish("sweep", sweep_table(times, options.sweep))
    times = measure(dict.fromkeys(options.workloads or MAIN, options.peers), options.threads)
    print("\n".join(main_table(times)))
    if not options.workloads:
        first_results = main_table(measure(dict.fromkeys(FIRST_RESULTS, options.peers), options.threads))
        print("\n".join(first_results))
        publish("first results", first_results)
        publish("main table", main_table(times))
        publish("device", device_table(options.threads))
        publish("shares", [roofline.shares(times["layers"][OURS], options.threads)])
        plot(times, ROOT / "docs" / "benchmarks.png")
    return None


main()
