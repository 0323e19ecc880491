"""The programs in `files/`. Those files are never rewritten: a new format version adds its own."""

import sys
from pathlib import Path

import torch

import bridge
from bridge.saving.archive import VERSION
from dialects import quantum as qu


class Classical(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.arange(12.0).reshape(4, 3) / 10)

    def forward(self, x, rows):
        y = torch.tanh(x @ self.weight.T)
        return {"y": y, "picked": (self.weight[rows], 0.5)}


def hybrid(theta, layers):
    q = qu.ry(qu.alloc(3), theta, 0)
    q = qu.cnot(qu.h(q, 1), 1, 2)
    q = qu.h(qu.cnot(q, 0, 1), 0)
    q, m0 = qu.measure(q, 0, reset=True)
    q, m1 = qu.measure(q, 1, reset=True)
    q = bridge.cond(m1, lambda q: qu.x(q, 2), None, (q,))
    q = bridge.cond(m0, lambda q: qu.z(q, 2), None, (q,))
    q = bridge.for_loop(3, lambda i, q: qu.cnot(qu.rx(q, layers[i], i), i, (i + 1) % 3), q)
    q = qu.ctrl(qu.adjoint(lambda q: qu.pauli_rot(q, theta, "XY", [0, 1])), 2)(q)
    return qu.expval(q, [("IIZ", 2.0), ("XYI", 0.5)]), qu.probs(q, [2, 0])


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    dynamic = {"x": {0: torch.export.Dim("batch")}, "rows": None}
    classical = bridge.export(Classical(), (torch.ones(2, 3), torch.tensor([0, 1])), dynamic_shapes=dynamic)
    classical.save(folder / f"classical-{VERSION}.hlob")
    bridge.export(hybrid, (torch.tensor(0.3), torch.ones(3))).save(folder / f"hybrid-{VERSION}.hlob")
