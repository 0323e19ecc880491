"""Teleport a qubit: two measurements decide two corrections, all inside one compiled program.

It is written with `torch.cond`, which `torch.export` and `torch.compile` take too. Here a plain `if` would also do.
"""

import math

import torch

import bridge
from dialects import quantum as qu


@bridge.compile
def teleport(theta: torch.Tensor) -> torch.Tensor:
    q = qu.ry(qu.alloc(3), theta, 0)
    q = qu.cnot(qu.h(q, 1), 1, 2)
    q = qu.h(qu.cnot(q, 0, 1), 0)
    q, m0 = qu.measure(q, 0)
    q, m1 = qu.measure(q, 1)
    q = torch.cond(m1, lambda q: qu.x(q, 2), lambda q: q.clone(), (q,))
    q = torch.cond(m0, lambda q: qu.z(q, 2), lambda q: q.clone(), (q,))
    return qu.expval(q, "IIZ")


def main() -> float:
    result = teleport(torch.tensor(0.3, dtype=torch.float64)).item()
    print(teleport.mlir(), qu.draw(teleport), sep="\n")
    print(f"\n<Z> after teleportation: {result:.12f}\ncos(0.3):                {math.cos(0.3):.12f}")
    return result


if __name__ == "__main__":
    main()
