"""A register's whole life, from `alloc` to its readouts, as data and as one op: `quantum.circuit`.

A program that is differentiated has that op wherever a method other than the dense one applies. Its backward op runs
the circuit again, so no state is saved between the two programs.
"""

from __future__ import annotations

import dataclasses
import functools
import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from bridge import BridgeError
from dialects.quantum.ir import validation
from dialects.quantum.ir.calls import angle_names
from dialects.quantum.ir.channels import CHANNELS
from dialects.quantum.ir.definition import define
from dialects.quantum.ir.grouping import letter_mask
from dialects.quantum.ir.register import Layout
from dialects.quantum.ir.tables import Placed, is_well_formed

MAX_OUTCOME_WIRES = 8
"""Chances come from a Pauli term for each outcome."""


class Term(NamedTuple):
    """A Pauli word as masks, with bit w for wire w: its X and Y letters, and its Y and Z letters."""

    flips: int
    signs: int
    weight: float = 1.0

    @staticmethod
    def of(word: str, weight: float = 1.0) -> Term:
        return Term(letter_mask(word, "XY"), letter_mask(word, "YZ"), weight)


Output = tuple[Term, ...]
"""The expectation value of a sum of terms."""


def wires_in(mask: int) -> list[int]:
    return [wire for wire, digit in enumerate(reversed(bin(mask))) if digit == "1"]


@functools.cache
def parameter_count(name: str) -> int:
    return 0 if name == "kraus" else 1 if name in CHANNELS else len(angle_names(name))


def kraus_word(matrices: np.ndarray) -> str:
    """Constant Kraus matrices as the `word` of a `Placed`."""
    return np.ascontiguousarray(matrices, complex).tobytes().hex()


def kraus_matrices(gate: Placed) -> np.ndarray:
    return np.frombuffer(bytes.fromhex(gate.word or ""), complex).reshape(-1, *[2 ** len(gate.wires)] * 2)


@dataclasses.dataclass(frozen=True)
class Circuit:
    """Gates from the zero state, and on a mixed register channels too. Their angles and probabilities are apart."""

    layout: Layout
    gates: Sequence[Placed]
    outputs: Sequence[Output]


class Places(NamedTuple):
    """Where each parameter of a circuit is, in order: at `shared[k]`, or for a negative k at `batched[~k]`.

    `shared` goes on with `numbers`.
    """

    positions: np.ndarray
    numbers: np.ndarray


def outputs_of(name: str, arguments: Mapping[str, Any], qubits: int, weights: Sequence[float] | None) -> list[Output]:
    """What a readout needs. An `expval` is one output if its `weights` are known, and else one for each word."""
    if name == "expval":
        terms = list(map(Term.of, arguments["words"], weights or [1.0] * len(arguments["words"])))
        return [(term,) for term in terms] if weights is None else [tuple(terms)]
    masks = [1 << wire for wire in arguments["wires"] or range(qubits)]
    if name != "expval_z" or arguments["shots"]:
        masks = functools.reduce(lambda sums, mask: [x ^ y for x in sums for y in (0, mask)], masks, [0])
    return [(Term(0, mask),) for mask in masks]


def walsh_matrix(size: int) -> np.ndarray:
    """From the `outputs_of` some wires to the chance of each of their outcomes."""
    return (1.0 - 2 * (np.bitwise_count(np.arange(size)[:, None] & np.arange(size)) & 1)) / size


def describe(circuit: Circuit, places: Places) -> str:
    gates: dict[Placed, int] = {}
    order, layout = [gates.setdefault(gate, len(gates)) for gate in circuit.gates], circuit.layout
    register = layout.qubits, layout.dtype.itemsize, layout.batch, layout.is_mixed
    parts = register, list(gates), order, circuit.outputs, *(array.tolist() for array in places)
    return json.dumps(parts, separators=(",", ":"))


def _is_sound(gate: Placed, layout: Layout) -> bool:
    validation.wires(layout, [*gate.wires, *gate.controls])
    if gate.name == "kraus":
        return layout.is_mixed and len(kraus_matrices(gate)) > 0
    is_channel = layout.is_mixed and gate.name in CHANNELS and len(gate.wires) == CHANNELS[gate.name].wire_count
    return is_channel or is_well_formed(gate)


@functools.lru_cache(4)
def parse(description: str) -> tuple[Circuit, Places]:
    """The inverse of `describe`. The kernels trust a circuit, and its text may have been typed by hand."""
    try:
        (qubits, size, batch, is_mixed), listed, order, outputs, positions, numbers = json.loads(description)
        layout = Layout(int(qubits), {8: torch.complex64, 16: torch.complex128}[size], tuple(batch), bool(is_mixed))
        gates = [
            Placed(name, word, tuple(own), tuple(controls), bool(flag)) for name, word, own, controls, flag in listed
        ]
        sums = [tuple(Term(int(x), int(z), float(c)) for x, z, c in output) for output in outputs]
        circuit = Circuit(layout, [gates[k] for k in order], sums)
        places = Places(np.array(positions, np.int64).reshape(-1), np.array(numbers, np.float64).reshape(-1))
        if (
            all(_is_sound(gate, layout) for gate in gates)
            and all(output and all(0 <= x | z < 1 << qubits for x, z, _ in output) for output in sums)
            and sum(parameter_count(gate.name) for gate in circuit.gates) == len(places.positions)
            and sums
        ):
            return circuit, places
    except (ValueError, TypeError, KeyError, IndexError):
        pass
    raise BridgeError("the description of a circuit is malformed")


def _fake_circuit(shared: torch.Tensor, batched: torch.Tensor, description: str) -> torch.Tensor:
    circuit, (positions, numbers) = parse(description)
    shapes = [(*shared.shape, shared.dtype), (*batched.shape, batched.dtype)]
    is_inside = ((-len(batched) <= positions) & (positions < len(shared) + len(numbers))).all()
    if not is_inside or shapes != [(len(shared), torch.float64), (len(batched), circuit.layout.copies, torch.float64)]:
        raise BridgeError("the angles of a circuit are a vector and a matrix with a column for each copy, in float64")
    return shared.new_empty(circuit.layout.copies, len(circuit.outputs))


def _fake_backward(cotangent: torch.Tensor, **arguments: Any) -> tuple[torch.Tensor, torch.Tensor]:
    if cotangent.shape != _fake_circuit(**arguments).shape or cotangent.dtype is not torch.float64:
        raise BridgeError("the cotangent does not fit the circuit's result")
    return torch.empty_like(arguments["shared"]), torch.empty_like(arguments["batched"])


_PARAMETERS = "Tensor shared, Tensor batched, str description"
circuit_op = define(f"circuit({_PARAMETERS}) -> Tensor", _fake_circuit)
"""Each output of each copy."""
circuit_backward = define(f"circuit_backward(Tensor cotangent, {_PARAMETERS}) -> (Tensor, Tensor)", _fake_backward)
