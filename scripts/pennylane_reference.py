"""Write what PennyLane gives for each gate and for some circuits. Run it in an environment of `make bench`."""

import json
import random
from pathlib import Path
from typing import Any

import numpy as np
import pennylane as qml

NAMES = {
    "h": "Hadamard",
    "x": "PauliX",
    "y": "PauliY",
    "z": "PauliZ",
    "s": "S",
    "t": "T",
    "sx": "SX",
    "cnot": "CNOT",
    "cz": "CZ",
    "swap": "SWAP",
    "toffoli": "Toffoli",
    "cswap": "CSWAP",
    "rx": "RX",
    "ry": "RY",
    "rz": "RZ",
    "phase": "PhaseShift",
    "rot": "Rot",
    "crx": "CRX",
    "cry": "CRY",
    "crz": "CRZ",
    "cphase": "ControlledPhaseShift",
    "rxx": "IsingXX",
    "ryy": "IsingYY",
    "rzz": "IsingZZ",
    "iswap": "ISWAP",
    "single_excitation": "SingleExcitation",
    "double_excitation": "DoubleExcitation",
}
QUBITS = 4


def _pairs(array: Any) -> Any:
    return np.stack([np.real(array), np.imag(array)], -1).round(15).tolist()


def _step(rng: random.Random, name: str) -> dict[str, Any]:
    kind = getattr(qml, NAMES[name])
    order = rng.sample(range(QUBITS), QUBITS)
    angles = [round(rng.uniform(-4, 4), 3) for _ in range(kind.num_params)]
    return {
        "name": name,
        "angles": angles,
        "wires": order[: kind.num_wires],
        "adjoint": rng.random() < 0.3,
        "controls": order[kind.num_wires :][: rng.random() < 0.3],
    }


def _operator(step: dict[str, Any]) -> Any:
    plain = getattr(qml, NAMES[step["name"]])(*step["angles"], wires=step["wires"])
    plain = qml.adjoint(plain) if step["adjoint"] else plain
    return qml.ctrl(plain, step["controls"]) if step["controls"] else plain


def _state(operators: list[Any]) -> Any:
    return _pairs(qml.matrix(qml.tape.QuantumScript(operators), wire_order=range(QUBITS))[:, 0])


def main() -> None:
    rng, wires = random.Random(0), range(QUBITS)
    gates = [_step(rng, name) | {"adjoint": False, "controls": []} for name in NAMES]
    circuits = [
        [_step(rng, name) for name in ["h", "ry", "rot"] * 2 + rng.sample(list(NAMES), len(NAMES))] for _ in range(3)
    ]
    weights = np.sin(np.arange(3.0 * QUBITS * 3)).reshape(3, QUBITS, 3)
    layers = [
        qml.AngleEmbedding(weights[0, :, 0], wires, "Y"),
        qml.StronglyEntanglingLayers(weights, wires),
        qml.BasicEntanglerLayers(weights[:, :, 1], wires),
        qml.PauliRot(0.7, "YXIZ", [2, 0, 1, 3]),
    ]
    reference = {
        "source": f"computed with PennyLane {qml.__version__}",
        "gates": [step | {"matrix": _pairs(qml.matrix(_operator(step)))} for step in gates],
        "circuits": [{"steps": steps, "state": _state([_operator(step) for step in steps])} for steps in circuits],
        "layers": _state(layers),
    }
    (Path(__file__).parents[1] / "tests/dialects/quantum/pennylane.json").write_text(json.dumps(reference) + "\n")


if __name__ == "__main__":
    main()
