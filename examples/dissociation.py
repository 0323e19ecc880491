"""The dissociation curve of H2 by UCCSD. The coefficients are inputs, so one program serves every bond length."""

import json
from pathlib import Path

import torch

import bridge
from dialects import quantum as qu

H2 = json.loads((Path(__file__).parent / "data" / "h2_curve.json").read_text())
QUBITS, ELECTRONS = 4, 2


@bridge.compile
def energy(angles: torch.Tensor, coefficients: torch.Tensor) -> torch.Tensor:
    q = qu.uccsd(qu.alloc(QUBITS), angles, ELECTRONS)
    return qu.expval(q, list(zip(H2["words"], coefficients, strict=True)))


def main() -> float:
    singles, doubles = qu.excitations(ELECTRONS, QUBITS)
    angles = torch.zeros(len(singles) + len(doubles), dtype=torch.float64, requires_grad=True)
    optimizer, errors = torch.optim.SGD([angles], lr=1.0, momentum=0.5), []
    print("bond, Å  Hartree-Fock       UCCSD       exact")
    for bond in H2["bonds"]:
        coefficients = torch.tensor(bond["coefficients"], dtype=torch.float64)
        for _ in range(60):  # Each bond starts from the angles of the one before.
            optimizer.zero_grad()
            (found := energy(angles, coefficients)).backward()
            optimizer.step()
        mean_field = energy(0 * angles, coefficients).item()
        print(f"{bond['angstrom']:7.2f}  {mean_field:12.6f}  {found.item():10.6f}  {bond['ground_energy']:10.6f}")
        errors.append(abs(found.item() - bond["ground_energy"]))
    return max(errors)


if __name__ == "__main__":
    raise SystemExit(main() > 1e-8)
