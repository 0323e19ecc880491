"""Run OpenQASM 3 on Aer and print the counts as JSON. Use the Python of an environment that has Qiskit.

python run_qiskit.py program.qasm SHOTS [input=value ...]
"""

from __future__ import annotations

import collections
import json
import sys
from pathlib import Path

from qiskit import qasm3, transpile
from qiskit_aer import AerSimulator


def counts(text: str, shots: int, inputs: dict[str, float]) -> dict[str, int]:
    """How often each value of `readout` came up, with wire 0 on the left."""
    circuit = qasm3.loads(text)
    circuit = circuit.assign_parameters({parameter: inputs[parameter.name] for parameter in circuit.parameters})
    (readout,) = (register for register in circuit.cregs if register.name == "readout")
    places = [circuit.find_bit(bit).index for bit in readout]
    simulator = AerSimulator(seed_simulator=0, max_parallel_threads=1)
    result = simulator.run(transpile(circuit, simulator, optimization_level=0), shots=shots).result()
    found: collections.Counter[str] = collections.Counter()
    for bits, count in result.data()["counts"].items():
        found["".join(str(int(bits, 16) >> place & 1) for place in places)] += count
    return found


if __name__ == "__main__":
    source, shots, *pairs = sys.argv[1:]
    values = {name: float(value) for name, _, value in (pair.partition("=") for pair in pairs)}
    print(json.dumps(counts(Path(source).read_text(), int(shots), values)))
