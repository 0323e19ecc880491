"""Write the `stablehlo` stage of the `layers` workload and of its gradient, beside the script that checks them."""

from __future__ import annotations

import argparse
import shutil
from pathlib import Path

import torch

import bridge
from dialects import quantum as qu

LAYERS = 10


def layers(theta: torch.Tensor) -> torch.Tensor:
    q = qu.alloc(qubits := theta.shape[1])
    for layer in theta:
        for wire, (x, y, z) in enumerate(layer):
            q = qu.rz(qu.ry(qu.rx(q, x, wire), y, wire), z, wire)
        for wire in range(qubits):
            q = qu.cnot(q, wire, (wire + 1) % qubits)
    return qu.expval_z(q).sum()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--qubits", type=int, default=28)
    parser.add_argument(
        "--gradient-qubits", type=int, default=22, help="plain JAX keeps a state for each gate of a layer"
    )
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    programs = ("value", layers, options.qubits), ("gradient", torch.func.grad(layers), options.gradient_qubits)
    for name, program, qubits in programs:
        exported = bridge.export(program, (torch.zeros(LAYERS, qubits, 3, dtype=torch.float64),), method="dense")
        (options.folder / f"{name}-{LAYERS}-{qubits}.mlir").write_text(exported.mlir("stablehlo"))
    shutil.copy(Path(__file__).with_name("check.py"), options.folder)


if __name__ == "__main__":
    main()
