"""Apply (I + i√2 X)/√3 with Clifford and T gates: try until an ancilla says that it worked, 3 times in 4."""

import torch
from tqdm import trange

import bridge
from dialects import quantum as qu

ANCILLA, DATA = 0, 1


def run() -> tuple[int, torch.Tensor]:
    q, attempts = qu.alloc(2), 0
    while True:
        attempts += 1
        q = qu.t(qu.h(q, ANCILLA), ANCILLA)
        q = qu.cnot(qu.h(qu.cnot(q, ANCILLA, DATA), ANCILLA), ANCILLA, DATA)
        q = qu.h(qu.t(q, ANCILLA), ANCILLA)
        q, failed = qu.measure(q, ANCILLA, reset=True)  # A failure leaves the data as it was.
        if not failed:
            return attempts, qu.expval(q, "IZ")


def main() -> tuple[torch.Tensor, torch.Tensor]:
    torch.manual_seed(0)
    thousand_runs = bridge.compile(qu.shots(run, 1000))
    attempts, z = map(torch.cat, zip(*(thousand_runs() for _ in trange(20, desc="thousands of runs")), strict=True))
    print("attempts  share  expected")
    for count in range(1, 6):
        print(f"{count:8}  {(attempts == count).float().mean():.3f}  {3 / 4**count:8.3f}")
    print(f"<Z> of the data is between {z.min():.9f} and {z.max():.9f}; it should be -1/3")
    return attempts, z


if __name__ == "__main__":
    main()
