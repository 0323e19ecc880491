"""Solve u' = -2 t u with u(0) = 1 by a physics-informed network whose hidden layer is a circuit.

The loss holds the network's derivative in t, so training takes second derivatives of the circuit.
"""

import torch
from torch import nn
from tqdm import trange

import bridge
from dialects import quantum as qu

QUBITS = 3


def main() -> float:
    torch.manual_seed(0)
    circuit = nn.Sequential(qu.nn.AngleEmbedding(QUBITS), qu.nn.BasicEntanglingLayers(QUBITS, 2), qu.nn.ExpvalZ())
    network = nn.Sequential(nn.Linear(1, QUBITS), circuit, nn.Linear(QUBITS, 1)).double()

    def solution(t: torch.Tensor) -> torch.Tensor:
        return 1 + t * network(t)

    @bridge.compile
    def residual(t: torch.Tensor) -> torch.Tensor:
        t = t.clone().requires_grad_()
        u = solution(t)
        (slope,) = torch.autograd.grad(u.sum(), t, create_graph=True)
        return (slope + 2 * t * u).square().mean()

    times = torch.linspace(0, 2, 32, dtype=torch.float64)[:, None]
    optimizer = torch.optim.LBFGS(network.parameters(), line_search_fn="strong_wolfe", tolerance_change=1e-14)

    def evaluate() -> torch.Tensor:
        optimizer.zero_grad()
        loss = residual(times)
        loss.backward()
        return loss

    for _ in trange(30, desc="training"):
        optimizer.step(evaluate)

    with torch.no_grad():
        table = torch.hstack([times, solution(times), (-times.square()).exp()])
    print("   t   network  exp(-t²)")
    for t, found, exact in table[::5].tolist():
        print(f"{t:4.2f}  {found:8.5f}  {exact:8.5f}")
    return (table[:, 1] - table[:, 2]).abs().max().item()


if __name__ == "__main__":
    main()
