"""The ground energy of an Ising chain in a transverse field, by SciPy and by the quantum natural gradient."""

import math

import numpy as np
import scipy.optimize
import torch

import bridge
from dialects import quantum as qu

SPINS, FIELD, STEPS = 4, 0.8, 150
BONDS = [(k, (k + 1) % SPINS) for k in range(SPINS)]
HAMILTONIAN = [("".join("Z" if k in bond else "I" for k in range(SPINS)), -1.0) for bond in BONDS]
HAMILTONIAN += [("I" * k + "X" + "I" * (SPINS - 1 - k), -FIELD) for k in range(SPINS)]
# The chain is free fermions, whose modes have the odd multiples of pi / SPINS as momenta.
EXACT = -sum(math.sqrt(1 + FIELD**2 - 2 * FIELD * math.cos((2 * k + 1) * math.pi / SPINS)) for k in range(SPINS))


def ansatz(theta: torch.Tensor) -> torch.Tensor:
    q = qu.alloc(SPINS)
    for wire in range(SPINS):
        q = qu.h(q, wire)
    for coupling, field in theta.view(-1, 2):
        for a, b in BONDS:
            q = qu.rzz(q, coupling, a, b)
        for wire in range(SPINS):
            q = qu.rx(q, field, wire)
    return q


def energy(theta: torch.Tensor) -> torch.Tensor:
    return qu.expval(ansatz(theta), HAMILTONIAN)


@bridge.compile
def natural_step(theta: torch.Tensor, rate: float) -> torch.Tensor:
    metric = qu.metric_tensor(ansatz)(theta) + 1e-3 * torch.eye(len(theta), dtype=theta.dtype)
    return theta - rate * torch.linalg.solve(metric, torch.func.grad(energy)(theta))


def main() -> dict[str, float]:
    value, gradient = bridge.compile(energy), bridge.compile(torch.func.grad(energy))
    start = np.full(SPINS, 0.2)
    found = {"SciPy's BFGS": scipy.optimize.minimize(value, start, jac=gradient).x}

    plain = natural = torch.from_numpy(start)
    for step in range(STEPS):
        rate = 0.05 * 0.995**step  # A float that varies compiles only once more.
        plain, natural = plain - rate * gradient(plain), natural_step(natural, rate)
    found |= {"natural gradient": natural, "plain gradient": plain}

    errors = {name: value(theta).item() - EXACT for name, theta in found.items()}
    print(f"the exact ground energy is {EXACT:.9f}\n{'method':18}{'error':>9}")
    for name, error in errors.items():
        print(f"{name:18}{error:9.1e}")
    return errors


if __name__ == "__main__":
    main()
