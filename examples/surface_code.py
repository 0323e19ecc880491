"""The surface code's logical error rate: shots on the Stim target, decoded by PyMatching. See surface_code.png."""

from collections.abc import Sequence
from pathlib import Path

import pymatching
import stim
import torch
from matplotlib.figure import Figure

import bridge
from dialects import quantum as qu

NOISE = (
    "after_clifford_depolarization",
    "after_reset_flip_probability",
    "before_measure_flip_probability",
    "before_round_data_depolarization",
)


def logical_error_rate(distance: int, p: float, shots: int) -> float:
    source = stim.Circuit.generated(
        "surface_code:rotated_memory_z", distance=distance, rounds=distance, **dict.fromkeys(NOISE, p)
    )
    circuit = qu.from_stim(source)

    def shot() -> tuple[torch.Tensor, torch.Tensor]:
        _, bits = circuit(qu.alloc(circuit.qubits))
        return bits["detectors"], bits["observables"]

    events, flips = bridge.compile(qu.shots(shot, shots), target="stim")()
    decoder = pymatching.Matching.from_detector_error_model(source.detector_error_model(decompose_errors=True))
    return float((decoder.decode_batch(events.numpy()) != flips.numpy()).mean())


def main(
    plot: Path = Path("surface_code.png"),
    distances: Sequence[int] = (3, 5, 7),
    chances: Sequence[float] = (0.002, 0.004, 0.007, 0.012),
    shots: int = 50_000,
) -> list[list[float]]:
    torch.manual_seed(0)
    rates = [[logical_error_rate(distance, p, shots) for p in chances] for distance in distances]
    figure = Figure(figsize=(5, 3.5), layout="constrained")
    axes = figure.subplots()
    print("    p", *(f"{p:8}" for p in chances))
    for distance, row in zip(distances, rates, strict=True):
        print(f"d = {distance}", *(f"{rate:8.5f}" for rate in row))
        axes.loglog(chances, row, "o-", label=f"distance {distance}")
    axes.set(xlabel="physical error rate", ylabel="logical error rate")
    axes.legend()
    figure.savefig(plot)
    return rates


if __name__ == "__main__":
    below, *_, above = zip(*main(), strict=True)
    # A larger code helps below the threshold of about 0.7%, and harms above it.
    raise SystemExit(not (below[0] > below[1] > below[2] and above[0] < above[1] < above[2]))
