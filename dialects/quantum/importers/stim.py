"""The instructions of a Stim circuit. A `REPEAT` stays a loop, and the record of measurements is one tensor."""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import stim
import torch

import bridge
from bridge import BridgeError, ext
from dialects.quantum import functions, noise
from dialects.quantum.arguments import Register, is_fresh
from dialects.quantum.importers import limits
from dialects.quantum.importers.circuit import Bits, ImportedCircuit
from dialects.quantum.importers.statements import Operation, operate
from dialects.quantum.ir import ops
from dialects.quantum.ir.channels import CHANNELS
from dialects.quantum.ir.gates import GATES
from dialects.quantum.ir.grouping import turns_to_z
from dialects.quantum.ir.matrices import pauli_basis
from dialects.quantum.ir.records import Call, on
from dialects.quantum.ir.register import Layout

Tensor = torch.Tensor
_GATES = {gate.stim: name for name, gate in GATES.items() if gate.stim}
_CHANNELS = {channel.stim: name for name, channel in CHANNELS.items() if channel.stim}
_IDLE = ("TICK", "QUBIT_COORDS", "SHIFT_COORDS", "DETECTOR", "OBSERVABLE_INCLUDE", "I", "II", "I_ERROR", "II_ERROR")
_FEEDBACK = {"CX": "x", "CY": "y", "CZ": "z", "XCZ": "x", "YCZ": "y"}
_MEASUREMENT = re.compile(r"(M?)(R?)(X|Y|XX|YY|ZZ|PP|PAD)?")


class _Channel(NamedTuple):
    name: str
    probability: float
    wires: tuple[int, ...]


class _Measurements(NamedTuple):
    """Each of `products` is a Pauli product as pairs of a letter and a wire. An empty one gives 0."""

    products: Sequence[Sequence[tuple[str, int]]]
    inverted: Sequence[bool] | None
    """None if the outcomes are not recorded."""
    resets: bool
    error: float


class _Feedback(NamedTuple):
    """Pauli gates, if the measurement `back` places before was 1, or else with a `probability`."""

    gates: Sequence[Operation]
    back: int = 0
    probability: float = 0.0


class _Repeat(NamedTuple):
    trips: int
    body: Sequence[Any]
    measurements: int


def _operations(calls: Sequence[Call]) -> list[Operation]:
    return [Operation(call.name, call.wires, adjoint=call.adjoint) for call in calls]


def _unitary(name: str, targets: Sequence[Any]) -> Iterator[Any]:
    if controls := [target for target in targets if not target.is_qubit_target and target.pauli_type == "I"]:
        wires = [target.value for target in targets if target.is_qubit_target]
        is_misplaced = name != "CZ" and targets[name.startswith("C")] in controls
        if name not in _FEEDBACK or is_misplaced:
            raise ValueError(f"{name} cannot change a measurement")
        if wires and controls[0].is_measurement_record_target:  # A sweep bit is 0.
            yield _Feedback([Operation(_FEEDBACK[name], (wires[0],))], -controls[0].value)
    elif name.removesuffix("_DAG") in _GATES:
        wires = [target.value for target in targets]
        yield Operation(_GATES[name.removesuffix("_DAG")], tuple(wires), adjoint=name.endswith("_DAG"))
    else:
        circuit = stim.Circuit()
        circuit.append(
            name, [x for target in targets for x in (stim.target_combiner(), target)][1:] if "PP" in name else targets
        )
        yield from _steps(circuit.decomposed())


def _measurements(name: str, groups: Sequence[Any], error: float) -> _Measurements:
    is_recorded, resets, letters = _MEASUREMENT.fullmatch(name).groups()  # type: ignore[union-attr]
    if letters == "PAD":
        return _Measurements([[] for _ in groups], [bool(group[0].value) for group in groups], False, error)
    products = [
        [(x.pauli_type if letters == "PP" else (letters or "Z")[0], x.value) for x in group] for group in groups
    ]
    if any(len({wire for _, wire in product}) < len(product) for product in products):
        raise ValueError(f"{name} of a product with one qubit twice is not supported")
    inverted = [sum(x.is_inverted_result_target for x in group) % 2 == 1 for group in groups]
    return _Measurements(products, inverted if is_recorded else None, bool(resets), error)


def _pauli_channel(name: str, chances: list[float], groups: Sequence[Any]) -> Iterator[Operation]:
    chances = [0, chances[0], 0] if name == "Y_ERROR" else chances
    terms = zip([max(1 - sum(chances), 0), *chances], pauli_basis(len(groups[0])).values(), strict=True)
    matrices = [(math.sqrt(chance) * matrix).tolist() for chance, matrix in terms if chance]
    return (Operation("kraus", tuple(x.value for x in group), (matrices,)) for group in groups)


def _instruction(name: str, numbers: list[float], groups: Sequence[Any]) -> Iterator[Any]:
    if name in _IDLE or not groups:
        return
    if name in _CHANNELS:
        yield _Channel(_CHANNELS[name], numbers[0], tuple(x.value for group in groups for x in group))
    elif name in ("Y_ERROR", "PAULI_CHANNEL_1", "PAULI_CHANNEL_2"):
        yield from _pauli_channel(name, numbers, groups)
    elif name == "E":
        yield _Feedback([Operation(x.pauli_type.lower(), (x.value,)) for x in groups[0]], probability=numbers[0])
    elif stim.gate_data(name).is_unitary:
        yield from (step for group in groups for step in _unitary(name, group))
    elif _MEASUREMENT.fullmatch(name):
        yield _measurements(name, groups, numbers[0] if numbers else 0.0)
    else:
        raise ValueError(f"{name} is not supported")


def _steps(circuit: Any) -> Iterator[Any]:
    for each in circuit:
        if isinstance(each, stim.CircuitRepeatBlock):
            yield _Repeat(each.repeat_count, list(_steps(body := each.body_copy())), body.num_measurements)
        else:
            yield from _instruction(each.name, each.gate_args_copy(), each.target_groups())


def _size(circuit: Any) -> int:
    sizes = (x.repeat_count * _size(x.body_copy()) if x.name == "REPEAT" else len(x.targets_copy()) for x in circuit)
    return 1 + sum(sizes)


def _parity_tables(circuit: Any) -> list[list[list[int]]]:
    """The measurements of each detector and of each observable."""
    detectors, observables, done = [], [list[int]() for _ in range(circuit.num_observables)], 0
    for each in circuit.flattened():
        if any(x.is_measurement_record_target and done + x.value < 0 for x in each.targets_copy()):
            raise ValueError(f"{each.name} looks back past the first measurement")
        if each.name in ("DETECTOR", "OBSERVABLE_INCLUDE"):
            if not all(x.is_measurement_record_target for x in each.targets_copy()):
                raise ValueError(f"{each.name} of a Pauli is not supported")
            places = [done + x.value for x in each.targets_copy()]
            if each.name == "DETECTOR":
                detectors.append(places)
            else:
                observables[int(each.gate_args_copy()[0])] += places
        done += each.num_measurements
    return [detectors, observables]


def _parities(record: Tensor, rows: Sequence[Sequence[int]], reference: Sequence[bool]) -> Tensor:
    """Whether each row's parity differs from that in the reference sample. The record's last bit is 0."""
    if not rows:
        return record[..., :0]
    width = 1 << (max(1, *map(len, rows)) - 1).bit_length()
    bits = record[..., torch.tensor([[*row, *[len(reference)] * (width - len(row))] for row in rows])]
    while (width := width // 2) > 0:
        bits = bits[..., :width] ^ bits[..., width:]
    return bits[..., 0] ^ torch.tensor([sum(reference[k] for k in row) % 2 == 1 for row in rows])


def _gates(operations: Sequence[Operation], q: Register) -> Register:
    for operation in operations:
        q = operate(q, operation, {})
    return q


def _measure(q: Register, product: Sequence[tuple[str, int]], resets: bool, is_clear: bool) -> tuple[Register, Tensor]:
    zero = functools.partial(torch.zeros, Layout.of(q).batch, dtype=torch.bool)
    if not product:
        return q, zero()
    (_, first), *others = product
    turns = [call for letter, wire in product for call in turns_to_z(letter, wire)]
    turns += [on("cnot", wire, first) for _, wire in others]
    q, bit = (q, zero()) if is_clear else functions.measure(_gates(_operations(turns), q), first, reset=resets)
    return _gates(_operations([call.inverse() for call in reversed(turns)]), q), bit


def _flipped(bits: Tensor, probability: float) -> Tensor:
    return ops.misread(bits, noise.probability_of(probability)) if probability else bits


def _run(steps: Sequence[Any], q: Register, record: Tensor, done: Any, clear: set[int]) -> tuple[Register, Tensor]:
    """`done` measurements are in the `record`, which has them in its first dimension. The `clear` wires are 0."""
    for step in steps:
        match step:
            case Operation():
                q = operate(q, step, {})
                clear.difference_update(step.wires)
            case _Channel(name, probability, wires):
                q = noise.apply_channel(name, q, noise.probability_of(probability), wires)
                clear.difference_update(wires)
            case _Measurements(products, inverted, resets, error):
                bits = []
                for product in products:
                    q, bit = _measure(q, product, resets, inverted is None and product[0][1] in clear)
                    clear.difference_update(wire for _, wire in product)
                    bits.append(bit)
                if inverted is not None:
                    found = _flipped(torch.stack(bits), error)
                    found = found ^ torch.tensor(inverted).view(-1, *[1] * (found.ndim - 1)) if any(inverted) else found
                    record, done = record.index_put((torch.arange(len(bits)) + done,), found), done + len(bits)
            case _Feedback(gates, back, probability):
                bit = record[done - back] if back else _flipped(torch.zeros((), dtype=torch.bool), probability)
                q = bridge.cond(bit, functools.partial(_gates, gates), None, (q,))
                clear.clear()
            case _Repeat(trips, _, measurements):
                q, record = bridge.for_loop(trips, functools.partial(_trip, step, done), (q, record))
                done = done + trips * measurements
                clear.clear()
    return q, record


def _trip(loop: _Repeat, done: Any, i: Tensor, carry: tuple[Register, Tensor]) -> tuple[Register, Tensor]:
    return _run(loop.body, *carry, done + i * loop.measurements, set())


def _blamed_line(text: str, error: Exception) -> int:
    """Stim names no line: this is the first that fails alone, or else the first with the instruction at fault."""
    lines = [line.partition("#")[0].strip() for line in text.split("\n")]
    for number, line in enumerate(lines, 1):
        try:
            list(_steps(stim.Circuit(line + "\n}" * line.endswith("{") if line != "}" else "")))
        except (ValueError, IndexError):
            return number
    name = str(error).partition(" ")[0]
    return next((number for number, line in enumerate(lines, 1) if line.upper().startswith(name)), len(lines))


def read(text: str, file: str) -> ImportedCircuit:
    braces = [1 if x == "{" else -1 for x in re.findall(r"#[^\n]*|\[[^\]\n]*\]|([{}])", text) if x]
    if np.cumsum(braces).max(initial=0) > limits.MAX_NESTING:
        raise limits.too_deep().at(ext.SourceLine(file, 1))
    try:
        circuit = stim.Circuit(text)
        limits.require_operations(_size(circuit))
        limits.require_bits(max(circuit.num_qubits, circuit.num_observables))
        steps, tables = list(_steps(circuit)), _parity_tables(circuit)
        reference = circuit.reference_sample().tolist() if any(tables) else [False] * circuit.num_measurements
    except (ValueError, IndexError) as error:
        where = ext.SourceLine(file, _blamed_line(text, error))
        raise BridgeError(f"this Stim circuit cannot be read: {error}", fix="correct that line", where=where) from None

    parts = ext.Sealed((steps, tables, reference))

    def apply(q: Register, inputs: Any) -> tuple[Register, Bits]:
        layout, (steps, tables, reference) = Layout.of(q), parts.value
        empty = torch.zeros(len(reference) + 1, *layout.batch, dtype=torch.bool)
        q, record = _run(steps, q, empty, 0, set(range(layout.qubits) if is_fresh(q) else ()))
        record = record.T if layout.batch else record
        detectors, observables = (_parities(record, rows, reference) for rows in tables)
        return q, {"measurements": record[..., :-1], "detectors": detectors, "observables": observables}

    return ImportedCircuit(circuit.num_qubits, {}, bool(reference), apply)
