"""Run each OpenQASM file in a folder, and compare its distribution with Aer's.

Where Qiskit cannot read a file, the likeliest outcome is printed, for a comparison with what its authors expect.
"""

from __future__ import annotations

import argparse
import collections
import re
import time
from pathlib import Path

import numpy as np
import torch
from qiskit import QuantumCircuit, qasm3, transpile
from qiskit_aer import AerSimulator
from scipy import stats

import bridge
from dialects import quantum as qu

_SHOTS, _LEAST_COUNT, _SIGNIFICANCE = 4000, 10, 1e-4


def _theirs(text: str) -> dict[str, np.ndarray] | None:
    try:
        circuit = QuantumCircuit.from_qasm_str(text) if re.search(r"OPENQASM\s+2|qelib1", text) else qasm3.loads(text)
    except Exception:  # Its readers fail in many ways, on valid files too.
        return None
    simulator = AerSimulator(seed_simulator=0, shot_branching_enable=True)
    result = simulator.run(transpile(circuit, simulator, optimization_level=0), shots=_SHOTS, memory=True).result()
    bits = np.array([[int(x, 16) >> k & 1 for k in range(circuit.num_clbits)] for x in result.data()["memory"]])
    return {own.name: bits[:, [circuit.find_bit(bit).index for bit in own]] for own in circuit.cregs}


def _ours(text: str, path: Path) -> dict[str, np.ndarray]:
    circuit = qu.from_qasm(text, file=path.name)
    bits = bridge.compile(qu.shots(lambda: circuit(qu.alloc(circuit.qubits))[1], _SHOTS))()
    return {name: own.reshape(_SHOTS, -1).long().numpy() for name, own in bits.items()}


def _counts(rows: np.ndarray) -> collections.Counter[str]:
    return collections.Counter("".join(map(str, row)) for row in rows)


def _p_value(ours: np.ndarray, theirs: np.ndarray) -> float:
    """That both have one distribution. Rare outcomes are pooled."""
    first, second = _counts(ours), _counts(theirs)
    table = np.array([[own[key] for key in first | second] for own in (first, second)])
    is_rare = table.sum(0) < _LEAST_COUNT
    pooled = np.column_stack([table[:, ~is_rare], table[:, is_rare].sum(1)])
    return stats.chi2_contingency(pooled[:, pooled.any(0)]).pvalue


def check(path: Path) -> tuple[bool, str]:
    theirs, start = _theirs(text := path.read_text("utf-8-sig")), time.perf_counter()
    try:
        ours = _ours(text, path)
    except bridge.BridgeError as error:
        return theirs is None and f"{path.name}:" in str(error), "refused: " + " ".join(str(error).split())
    seconds = f"{time.perf_counter() - start:.1f} s"
    if theirs is None:
        likeliest = (f"{name} = {_counts(rows).most_common(1)[0]}" for name, rows in ours.items())
        return True, f"{seconds}, Qiskit cannot read it; {', '.join(likeliest)}"
    joined = [np.hstack([bits[name] for name in theirs]) for bits in (ours, theirs)]
    parts = [slice(None), *(slice(k, k + 2) for k in range(joined[0].shape[1]))]
    least = min(_p_value(*(rows[:, part] for rows in joined)) for part in parts)
    return least > _SIGNIFICANCE, f"{seconds}, against Aer p ≥ {least:.2g}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    if not (paths := sorted(parser.parse_args().folder.rglob("*.qasm"))):
        parser.error("the folder has no .qasm file")
    torch.manual_seed(0)
    failures = 0
    for path in paths:
        is_right, remark = check(path)
        failures += not is_right
        print(f"{'ok' if is_right else 'FAILED':6} {path.name:22} {remark}", flush=True)
    return failures


if __name__ == "__main__":
    raise SystemExit(bool(main()))
