"""The structure of a PennyLane tape, apart from its numbers, and the compiled program for each structure."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

import bridge
from dialects.quantum import algorithms, functions, information, noise, observables
from dialects.quantum.arguments import Register

Tensor = torch.Tensor
MAX_PROGRAMS = 256
_FUNCTIONS: dict[str, Any] = {
    **functions.GATE_FUNCTIONS,
    **noise.CHANNEL_FUNCTIONS,
    **{name: getattr(functions, name) for name in ("pauli_rot", "unitary", "prepare", "barrier")},
    "kraus": noise.kraus,
    "basis_state": algorithms.basis_state,
    "excite": lambda q, angle, word, wires: torch.ops.quantum.fermionic_excitation.default(q, angle, word, wires),
    "postselect": lambda q, bit, wire: functions.measure(q, wire, postselect=bit)[0],
}


class Input(NamedTuple):
    """A row of the program's first or second argument, or with no `row` one of its other arguments."""

    argument: int
    row: int | None = None


class Step(NamedTuple):
    """A call of one of the dialect's functions. The step `measure` adds an outcome to those so far."""

    name: str
    arguments: tuple[Any, ...]
    controls: tuple[int, ...] = ()
    adjoint: bool = False
    condition: tuple[tuple[int, ...], tuple[bool, ...]] | None = None
    """Some outcomes by their numbers, and for each of their values whether the step is taken."""


class Readout(NamedTuple):
    name: str
    arguments: tuple[Any, ...] = ()
    turns: tuple[Step, ...] = ()
    """Gates for it alone."""


class Structure(NamedTuple):
    qubits: int
    batch: int | None
    is_mixed: bool
    steps: tuple[Step, ...]
    readouts: tuple[Readout, ...]


def _filled(arguments: Sequence[Any], inputs: Sequence[Tensor]) -> list[Any]:
    return [
        (inputs[x.argument] if x.row is None else inputs[x.argument][x.row]) if type(x) is Input else x
        for x in arguments
    ]


def _run(q: Register, steps: Sequence[Step], inputs: Sequence[Tensor]) -> tuple[Register, list[Tensor]]:
    bits: list[Tensor] = []
    for name, arguments, controls, adjoint, condition in steps:
        if name == "measure":
            q, bit = functions.measure(q, arguments[0], reset=arguments[1], postselect=arguments[2])
            bits.append(bit)
            continue
        function = functions.adjoint(_FUNCTIONS[name]) if adjoint else _FUNCTIONS[name]
        function, given = functions.ctrl(function, controls) if controls else function, _filled(arguments, inputs)
        if condition is None:
            q = function(q, *given)
        else:
            index = sum(bits[number].long() << k for k, number in enumerate(reversed(condition[0])))
            is_taken = torch.tensor(condition[1])[torch.as_tensor(index).view(1)][0]
            q = bridge.cond(is_taken, functools.partial(_call, function, given), None, (q,))
    return q, bits


def _call(function: Any, given: Sequence[Any], q: Register) -> Register:
    return function(q, *given)


def _moment(name: str, q: Register, given: Tensor, place: Any, shots: int | None = None) -> Tensor:
    """`place` has the words of the coefficients, or the wires of the matrix."""
    is_matrix = isinstance(place[0], int)
    obs: Any = observables.hermitian(given, place) if is_matrix else observables.PauliSum(given, place)
    return functions.var(q, obs) if name == "var" else functions.expval(q, obs, shots=shots)


_READOUTS: Mapping[str, Any] = {
    "expval": functools.partial(_moment, "expval"),
    "var": functools.partial(_moment, "var"),
    "probs": functions.probs,
    "state": functions.state,
    "density_matrix": information.density_matrix,
    "sample": functions.sample,
}


@functools.lru_cache(MAX_PROGRAMS)
def program_of(structure: Structure) -> Any:
    """A compiled function that returns a list with each readout.

    With measurements on the way, the one readout is a sample, and their outcomes come before its bits.
    """
    qubits, batch, is_mixed, steps, readouts = structure

    def start(inputs: Sequence[Tensor]) -> tuple[Register, list[Tensor]]:
        return _run(functions.alloc(qubits, batch=batch, mixed=is_mixed), steps, inputs)

    def circuit(*inputs: Tensor) -> list[Tensor]:
        q, _ = start(inputs)
        return [
            _READOUTS[name](_run(q.clone(), turns, inputs)[0] if turns else q, *_filled(arguments, inputs))
            for name, arguments, turns in readouts
        ]

    def shot(*inputs: Tensor) -> list[Tensor]:
        q, bits = start(inputs)
        q, _ = _run(q, readouts[0].turns, inputs)
        _, last = _run(q, [Step("measure", (wire, False, None)) for wire in readouts[0].arguments[1]], inputs)
        return [torch.stack([*bits, *last]).long()]

    is_dynamic = any(step.name == "measure" for step in steps)
    return bridge.compile(functions.shots(shot, readouts[0].arguments[0]) if is_dynamic else circuit)
