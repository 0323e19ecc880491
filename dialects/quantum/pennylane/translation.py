"""From PennyLane's operators to steps. Their numbers become the inputs of the program."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import pennylane as qml
import torch

from dialects.quantum.ir.channels import MAX_KRAUS_WIRES, NOISE_OPS
from dialects.quantum.ir.gates import GATES
from dialects.quantum.ir.validation import MAX_UNITARY_WIRES
from dialects.quantum.pennylane import frameworks
from dialects.quantum.pennylane.programs import Input, Readout, Step, Structure, program_of

MAX_TESTED_OUTCOMES = 16
_SHARED, _BATCHED = range(2)
_ON_WIRES = {getattr(qml, gate.catalyst): name for name, gate in GATES.items() if gate.catalyst}
_ON_WIRES |= {qml.SX: "sx", qml.ISWAP: "iswap", qml.U1: "phase"}
_CHANNELS = {
    qml.BitFlip: "bit_flip",
    qml.PhaseFlip: "phase_flip",
    qml.DepolarizingChannel: "depolarize",
    qml.AmplitudeDamping: "amplitude_damp",
    qml.PhaseDamping: "phase_damp",
}


def _tensor(value: Any, dtype: torch.dtype) -> Any:
    """An array of Autograd's or JAX's stays one."""
    if isinstance(value, torch.Tensor):
        return value.to(dtype)
    if frameworks.framework_of(value):
        return value * (1 + 0j) if dtype.is_complex else qml.math.real(value) * 1.0
    return torch.from_numpy(np.array(value.toarray() if hasattr(value, "toarray") else value)).to(dtype)


def stacked(values: Sequence[Any], dtype: torch.dtype) -> Any:
    if framework := next(filter(None, map(frameworks.framework_of, values)), None):
        return _tensor(frameworks.stack(values, framework), dtype)
    if not any(isinstance(value, torch.Tensor) for value in values):
        return _tensor(values, dtype)
    return torch.stack([torch.scalar_tensor(x, dtype=dtype) if type(x) is float else _tensor(x, dtype) for x in values])


def _excitation(self: Translator, op: Any) -> Step:
    """PennyLane puts a string on the wires between those that it is given, in their order there."""
    parts = [op.hyperparameters[key] for key in ("wires1", "wires2")] if op.hyperparameters else [op.wires]
    ends = [(part[0], part[-1]) for part in parts]
    string = [wire for part in parts for wire in part[1:-1]]
    word = ("-+" if len(parts) == 1 else "++--") + "Z" * len(string)
    return Step("excite", (self.number(op.data[0]), word, self.wires([*itertools.chain(*ends), *string])))


def _rotation(word: Callable[[Any], str]) -> Callable[[Translator, Any], Step]:
    return lambda self, op: Step("pauli_rot", (self.number(op.data[0]), word(op), self.wires(op.wires)))


_UNITARIES: dict[type, Callable[[Translator, Any], Step]] = {
    qml.PauliRot: _rotation(lambda op: op.hyperparameters["pauli_word"]),
    qml.MultiRZ: _rotation(lambda op: "Z" * len(op.wires)),
    qml.FermionicSingleExcitation: _excitation,
    qml.FermionicDoubleExcitation: _excitation,
}
_IDLE = (qml.Identity, qml.Snapshot, qml.WireCut, qml.Barrier)


def _is_unitary(op: Any) -> bool:
    if type(op) in _ON_WIRES or type(op) in _IDLE or type(op) is qml.GlobalPhase:
        return True
    if isinstance(op, qml.ops.Adjoint | qml.ops.Controlled):
        return _is_unitary(op.base)
    return type(op) in _UNITARIES or _is_matrix(op)


def _is_matrix(op: Any) -> bool:
    is_gate = isinstance(op, qml.operation.Operation) and not isinstance(op, qml.Projector) and op.has_matrix
    return is_gate and (type(op) is qml.QubitUnitary or not op.has_decomposition) and len(op.wires) <= MAX_UNITARY_WIRES


def is_supported(op: Any) -> bool:
    """Whether an operator needs no decomposition. An initial state is not asked about."""
    if isinstance(op, qml.ops.Conditional):
        return _is_unitary(op.base) and len(op.meas_val.measurements) <= MAX_TESTED_OUTCOMES
    if isinstance(op, qml.operation.Channel):
        return len(op.wires) <= MAX_KRAUS_WIRES
    is_postselection = isinstance(op, qml.Projector) and len(op.data[0]) == len(op.wires)
    return _is_unitary(op) or isinstance(op, qml.ops.MidMeasure | qml.BasisState) or is_postselection


@functools.lru_cache(64)
def _words(factors: tuple[Any, ...], wires: tuple[Any, ...]) -> tuple[str, ...]:
    return tuple("".join(word.get(wire, "I") for wire in wires) for word in factors)


class Translator:
    """One tape's steps and inputs. `wires` are the labels in order."""

    def __init__(self, tape: Any, wires: Sequence[Any]) -> None:
        self.labels = tuple(wires)
        self._places = {label: place for place, label in enumerate(wires)}
        self._inputs: list[Any] = [[], []]
        self.outcomes: dict[Any, int] = {}
        """The number of each measurement on the way."""
        self._steps = self.steps(tape.operations)
        has_arrays = self._inputs[_BATCHED] or self._inputs[_BATCHED + 1 :]
        self._batch = tape.batch_size if has_arrays else None  # Asking takes PennyLane longer than the circuit runs.
        self.is_mixed = any(step.name in NOISE_OPS for step in self._steps)

    def wires(self, labels: Iterable[Any]) -> tuple[int, ...]:
        return tuple(map(self._places.__getitem__, labels))

    def number(self, value: Any) -> Input:
        rows = self._inputs[
            argument := _BATCHED if getattr(value, "ndim", isinstance(value, list | tuple)) else _SHARED
        ]
        rows.append(value)
        return Input(argument, len(rows) - 1)

    def array(self, value: Any, dtype: torch.dtype = torch.complex128) -> Input:
        self._inputs.append(_tensor(value, dtype))
        return Input(len(self._inputs) - 1)

    def terms(self, sentence: Any) -> tuple[Input, tuple[str, ...]]:
        sentence = sentence or {qml.pauli.PauliWord({}): 0.0}
        weights = stacked(list(sentence.values()), torch.complex128)
        return self.array(qml.math.real(weights), torch.float64), _words(tuple(sentence), self.labels)

    def steps(self, ops: Iterable[Any]) -> tuple[Step, ...]:
        return tuple(step for op in ops for step in self._steps_of(op))

    def _controlled(self, op: Any) -> list[Step]:
        controls = self.wires(op.control_wires)
        flips = [Step("x", (wire,)) for wire, value in zip(controls, op.control_values, strict=True) if not value]
        if type(op.base) is qml.GlobalPhase:
            inner = [Step("phase", (self.number(-op.base.data[0]), controls[-1]), controls[:-1])]
        else:  # A global phase may lie on any wire, even on a control.
            inner = [_under(step, controls, self.labels) for step in self._steps_of(op.base)]
        return [*flips, *inner, *flips]

    def _steps_of(self, op: Any) -> list[Step]:
        if (kind := type(op)) in _ON_WIRES:
            return [Step(_ON_WIRES[kind], (*map(self.number, op.data), *self.wires(op.wires)))]
        if kind in _UNITARIES:
            return [_UNITARIES[kind](self, op)]
        if kind in _IDLE:
            return []
        if kind is qml.GlobalPhase:
            return [Step("pauli_rot", (self.number(2 * op.data[0]), "I", (0,)))]
        if isinstance(op, qml.ops.Adjoint):
            return [step._replace(adjoint=not step.adjoint) for step in reversed(self._steps_of(op.base))]
        if isinstance(op, qml.ops.Controlled):
            return self._controlled(op)
        if isinstance(op, qml.ops.Conditional):
            numbers = tuple(self.outcomes[each] for each in op.meas_val.measurements)
            table = tuple(bool(op.meas_val.processing_fn(*x)) for x in itertools.product((0, 1), repeat=len(numbers)))
            return [step._replace(condition=(numbers, table)) for step in self._steps_of(op.base)]
        if _is_matrix(op):
            return [
                Step(
                    "unitary",
                    (self.array(op.data[0] if kind is qml.QubitUnitary else op.matrix()), self.wires(op.wires)),
                )
            ]
        return self._irreversible(op, self.wires(op.wires))

    def _irreversible(self, op: Any, wires: tuple[int, ...]) -> list[Step]:
        if isinstance(op, qml.ops.MidMeasure):
            self.outcomes[op] = len(self.outcomes)
            return [Step("measure", (wires[0], op.reset, None))]
        if isinstance(op, qml.BasisState):
            return [Step("basis_state", (tuple(map(int, op.data[0])), wires))]
        if isinstance(op, qml.Projector):
            return [Step("postselect", (int(bit), wire)) for bit, wire in zip(op.data[0], wires, strict=True)]
        if type(op) in _CHANNELS:
            return [Step(_CHANNELS[type(op)], (self.number(op.data[0]), wires))]
        if isinstance(op, qml.operation.Channel):
            return [Step("kraus", (self.array(stacked(op.kraus_matrices(), torch.complex128)), wires))]
        vector = op.data[0] if isinstance(op, qml.StatePrep) else op.state_vector()
        return [
            Step(
                "prepare",
                (
                    self.array(
                        _tensor(vector, torch.complex128).reshape(*[-1][: bool(op.batch_size)], 2 ** len(wires))
                    ),
                    wires,
                ),
            )
        ]

    def run(self, readouts: Sequence[Readout]) -> list[Any]:
        shared, batched, *arrays = self._inputs
        program = program_of(Structure(len(self.labels), self._batch, self.is_mixed, self._steps, tuple(readouts)))
        inputs = stacked(shared, torch.float64), stacked(batched, torch.float64), *arrays
        return frameworks.call(program, inputs, list(map(self._shape, readouts)))

    def _shape(self, readout: Readout) -> frameworks.Shape:
        """That of an exact result."""
        rank = {"probs": 1, "state": 1, "density_matrix": 2}.get(readout.name, 0)
        size = 2 ** len(readout.arguments[0] if rank and readout.arguments else self.labels)
        sizes = (*filter(None, [self._batch]), *[size] * rank)
        return frameworks.Shape(sizes, readout.name in ("state", "density_matrix"))


def _under(step: Step, controls: tuple[int, ...], labels: Sequence[Any]) -> Step:
    step = step._replace(controls=(*controls, *step.controls))
    if step.name == "pauli_rot" and step.arguments[1] == "I":
        free = next(wire for wire in range(len(labels)) if wire not in step.controls)
        return step._replace(arguments=(*step.arguments[:2], (free,)))
    return step
