"""PennyLane's measurements: the readouts that they need, and their results from those."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pennylane as qml
import torch
from pennylane import measurements as kinds
from pennylane.transforms.dynamic_one_shot import gather_mcm

from dialects.quantum.pennylane.programs import Readout
from dialects.quantum.pennylane.translation import Translator, is_supported

Finish = Callable[[torch.Tensor], Any]
_PAULIS = {"X": qml.X, "Y": qml.Y, "Z": qml.Z}


def _turns(tape: Translator, gates: Sequence[Any]) -> tuple[Any, ...]:
    (plain,), _ = qml.devices.preprocess.decompose(qml.tape.QuantumScript(gates), is_supported, name="hlo.qubit")
    return tape.steps(plain.operations)


def _sparse_mean(matrix: Any, state: torch.Tensor) -> torch.Tensor:
    entries = matrix.tocoo()
    products = (
        qml.math.conj(state[..., entries.row]) * qml.math.convert_like(entries.data, state) * state[..., entries.col]
    )
    return qml.math.sum(qml.math.real(products), -1)


def _exact(tape: Translator, wanted: Any) -> tuple[Readout, Finish | None]:
    obs, wires = wanted.obs, tape.wires(wanted.wires or tape.labels)
    if obs is not None and (name := {kinds.ExpectationMP: "expval", kinds.VarianceMP: "var"}.get(type(wanted))):
        if (sentence := obs.pauli_rep) is not None:
            return Readout(name, tape.terms(sentence)), None
        if isinstance(obs, qml.SparseHamiltonian) and name == "expval" and not tape.is_mixed:
            return Readout("state"), functools.partial(_sparse_mean, obs.sparse_matrix(wire_order=tape.labels))
        matrix = obs.sparse_matrix() if isinstance(obs, qml.SparseHamiltonian) else qml.matrix(obs)
        return Readout(name, (tape.array(matrix), wires)), None
    turns = _turns(tape, wanted.diagonalizing_gates()) if obs is not None else ()
    if type(wanted) is kinds.ProbabilityMP:
        return Readout("probs", (wires,), turns), None
    if type(wanted) is kinds.DensityMatrixMP:
        return Readout("density_matrix", (wires,)), None
    process = wanted.process_density_matrix if tape.is_mixed else wanted.process_state
    order = qml.wires.Wires(tape.labels)
    return Readout("density_matrix" if tape.is_mixed else "state", (), turns), lambda found: process(found, order)


def exact_results(tape: Translator, measurements: Sequence[Any]) -> list[Any]:
    readouts, finishes = zip(*(_exact(tape, wanted) for wanted in measurements), strict=True)
    return [finish(found) if finish else found for finish, found in zip(finishes, tape.run(readouts), strict=True)]


def is_estimated(circuit: Any) -> bool:
    """Whether all its measurements are means of Pauli terms, which the program itself sorts into sets."""
    is_static = not any(isinstance(op, qml.ops.MidMeasure | qml.Projector) for op in circuit.operations)
    are_means = (type(x) is kinds.ExpectationMP and x.obs is not None and x.obs.pauli_rep for x in circuit.measurements)
    return is_static and all(are_means)


def _diagonalizing_gates(measurements: Sequence[Any]) -> list[Any]:
    """The measurements agree on each wire that they share, and each turn is needed once."""
    factors: dict[Any, Any] = {}
    for obs in (wanted.obs for wanted in measurements if wanted.obs is not None):
        words = list(obs.pauli_rep or ())
        parts = [_PAULIS[letter](wire) for wire, letter in words[0].items()] if len(words) == 1 else [obs]
        factors |= {part.wires: part for part in parts}
    return [gate for part in factors.values() for gate in part.diagonalizing_gates()]


def _from_samples(tape: Translator, wanted: Any, bits: np.ndarray, wires: Any) -> Any:
    count = len(tape.outcomes)
    is_valid = np.ones(bits.shape[-2], bool)
    for measurement, number in tape.outcomes.items():
        is_valid &= measurement.postselect is None or bits[:, number] == measurement.postselect
    if not is_valid.any():
        return np.nan if wanted.numeric_type is float else np.zeros(0, int)
    if count and wanted.mv is not None:
        return gather_mcm(wanted, {x: bits[:, number, None] for x, number in tape.outcomes.items()}, is_valid)
    return wanted.process_samples(bits[..., is_valid, count:], wires)


def sampled_results(tape: Translator, circuit: Any) -> list[list[Any]]:
    """A list of results for each entry of the circuit's shots."""
    measurements = circuit.measurements
    if is_estimated(circuit):
        terms = [tape.terms(wanted.obs.pauli_rep) for wanted in measurements]
        return [tape.run([Readout("expval", (*each, shots)) for each in terms]) for shots in circuit.shots]
    read = (x.wires or tape.labels for x in measurements if x.mv is None or not tape.outcomes)
    wires = qml.wires.Wires(list(dict.fromkeys(wire for each in read for wire in each)))
    turns = _turns(tape, _diagonalizing_gates(measurements))
    (bits,) = tape.run([Readout("sample", (circuit.shots.total_shots, tape.wires(wires)), turns)])
    return [
        [_from_samples(tape, wanted, bits.numpy()[..., start:stop, :], wires) for wanted in measurements]
        for start, stop in circuit.shots.bins()
    ]
