"""Learn to protect a qubit from phase flips by a weak measurement and a correction that its outcome chooses.

The qubit is one of two states that are not orthogonal, so measuring it also disturbs it. The best strength lies
between none and a full measurement. Finding it takes the gradient of the outcomes' chances, which `qu.average` has.
"""

import math

import torch
from tqdm import trange

import bridge
from dialects import quantum as qu

TILT, FLIP_CHANCE = 0.7, 0.15
DATA, METER = 0, 1


def fidelity(protocol: torch.Tensor) -> torch.Tensor:
    strength, after_zero, after_one = protocol
    q, which = qu.measure(qu.h(qu.alloc(2), METER), METER, reset=True)
    start = math.pi / 2 + (TILT if which else -TILT)
    q = qu.ry(q, start, DATA)

    q, is_flipped = qu.measure(qu.ry(q, 2 * math.asin(math.sqrt(FLIP_CHANCE)), METER), METER, reset=True)
    if is_flipped:
        q = qu.z(q, DATA)

    q, outcome = qu.measure(qu.cnot(qu.ry(q, strength, METER), DATA, METER), METER)
    q = qu.ry(q, after_one if outcome else after_zero, DATA)
    return qu.probs(qu.ry(q, -start, DATA), [DATA])[0]


def best_fidelity() -> float:
    """The fidelity at the best strength and corrections, in closed form."""
    x, z = math.cos(TILT) ** 2, math.sin(TILT) ** 2
    return (1 + math.sqrt(x + z**2 / (1 - (1 - 2 * FLIP_CHANCE) ** 2 * x))) / 2


def main() -> tuple[float, float]:
    mean = bridge.compile(qu.average(fidelity))
    protocol = torch.tensor([0.8, -0.1, 0.1], dtype=torch.float64, requires_grad=True)
    optimizer = torch.optim.Adam([protocol], lr=0.03, maximize=True)
    for _ in trange(400, desc="training"):
        optimizer.zero_grad()
        mean(protocol).backward()
        optimizer.step()

    found, untouched = mean(protocol).item(), 1 - FLIP_CHANCE * math.cos(TILT) ** 2
    print("strength {:.3f}, corrections {:+.3f} and {:+.3f}".format(*protocol.tolist()))
    print(f"doing nothing: {untouched:.6f}\nlearned:       {found:.6f}\nclosed form:   {best_fidelity():.6f}")
    return found, best_fidelity()


if __name__ == "__main__":
    main()
