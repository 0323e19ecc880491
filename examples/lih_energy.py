"""The energy of lithium hydride in its Hartree-Fock state: 631 Pauli terms on 12 qubits."""

import json
from pathlib import Path

import torch

import bridge
from dialects import quantum as qu

LIH = json.loads((Path(__file__).parent / "data" / "lih.json").read_text())


@bridge.compile
def hartree_fock_energy() -> torch.Tensor:
    q = qu.alloc(LIH["qubits"])
    for wire in range(LIH["electrons"]):
        q = qu.x(q, wire)
    return qu.expval(q, LIH["terms"])


def main() -> float:
    energy = hartree_fock_energy().item()
    error = abs(energy - LIH["hartree_fock_energy"])
    print(f"LiH, Hartree-Fock: {energy:.12f} Ha\nthe data file has: {LIH['hartree_fock_energy']:.12f} Ha")
    print(f"difference:        {error:.1e} Ha")
    return error


if __name__ == "__main__":
    raise SystemExit(main() > 1e-9)
