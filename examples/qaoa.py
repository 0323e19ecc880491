"""MaxCut on the Petersen graph by QAOA."""

import torch
from tqdm import trange

import bridge
from dialects import quantum as qu

NODES, ROUNDS = 10, 4
EDGES = [edge for k in range(5) for edge in ((k, (k + 1) % 5), (k, k + 5), (k + 5, (k + 2) % 5 + 5))]
CUT_SIZE = [("".join("Z" if node in edge else "I" for node in range(NODES)), -0.5) for edge in EDGES]
CUT_SIZE.append(("I" * NODES, len(EDGES) / 2))


def circuit(angles: torch.Tensor) -> torch.Tensor:
    q = qu.alloc(NODES)
    for node in range(NODES):
        q = qu.h(q, node)
    for gamma, beta in angles:
        for a, b in EDGES:
            q = qu.rzz(q, gamma, a, b)
        for node in range(NODES):
            q = qu.rx(q, beta, node)
    return q


def main() -> tuple[float, int]:
    torch.manual_seed(0)
    mean_cut = bridge.compile(lambda angles: qu.expval(circuit(angles), CUT_SIZE))
    ramp = torch.linspace(0.2, 0.8, ROUNDS, dtype=torch.float64)
    angles = torch.stack([ramp, ramp - 1], 1).requires_grad_()
    optimizer = torch.optim.Adam([angles], lr=0.03, maximize=True)
    for _ in (progress := trange(150, desc="QAOA")):
        optimizer.zero_grad()
        cut = mean_cut(angles)
        cut.backward()
        optimizer.step()
        progress.set_postfix(cut=f"{cut.item():.3f}", refresh=False)

    sides = bridge.compile(lambda angles: qu.sample(circuit(angles), 1000))(angles.detach())
    cuts = torch.stack([sides[:, a] != sides[:, b] for a, b in EDGES]).sum(0)
    print("cut  samples")
    for size, count in zip(*cuts.unique(return_counts=True), strict=True):
        print(f"{size:3}  {count:7}")
    return cut.item(), int(cuts.max())


if __name__ == "__main__":
    main()
