"""The ops by which a running program calls its device. A register is the number of the `allocate` that made it."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import threading
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

from bridge import BridgeError
from dialects.quantum.ir.gates import GATES
from dialects.quantum.ir.grouping import commuting_groups, turns_to_z
from dialects.quantum.ir.records import Call, on
from dialects.quantum.transforms.decompose import decomposed

Tensor = torch.Tensor


@dataclasses.dataclass
class _Link:
    device: weakref.ref[Any]
    lock: threading.Lock = dataclasses.field(default_factory=threading.Lock)
    register: int = 0
    qubits: int = 0


_links: dict[int, _Link] = {}
_registers = itertools.count(1)


def link(device: object) -> int:
    """The number that stands for a device in the IR, for as long as the device lives."""
    key = id(device)
    if key not in _links:
        _links[key] = _Link(weakref.ref(device, lambda _: _links.pop(key)))
    return key


@contextlib.contextmanager
def _holding(key: int, register: Tensor | None) -> Iterator[Any]:
    if key not in _links:
        raise BridgeError("the program's device is not in this process", fix="compile it with target=device")
    with _links[key].lock:
        if register is not None and int(register) != _links[key].register:
            cause = "a device holds one register at a time, and a later alloc has replaced this one"
            raise BridgeError(cause, fix="finish with each register first, and give each thread its own device")
        yield _links[key].device()


def _answer(values: Any, shape: Sequence[int], method: str, *, is_bits: bool = False) -> Tensor:
    array = np.asarray(values)
    if array.shape != tuple(shape) or array.dtype.kind not in "biuf" or (is_bits and not np.isin(array, (0, 1)).all()):
        wanted = f"{'zeros and ones' if is_bits else 'real numbers'} of shape {tuple(shape)}"
        raise BridgeError(f"the device's {method} returned {values!r:.80}", fix=f"make it return {wanted}")
    return torch.from_numpy(array.astype(np.int64 if is_bits else np.float64))


def _run(device: Any, calls: Sequence[Call]) -> None:
    for part in (part for call in calls for part in decomposed(call, frozenset(device.gates))):
        device.gate(part.name, part.wires, part.angles)


@torch.library.custom_op("quantum_device::allocate", mutates_args=())
def allocate(seed: Tensor, key: int, qubits: int) -> Tensor:
    with _holding(key, None) as device:
        _links[key].register, _links[key].qubits = next(_registers), qubits
        device.allocate(qubits, int(seed) % 2**63)
        return torch.tensor(_links[key].register)


@torch.library.custom_op("quantum_device::apply", mutates_args=())
def apply(register: Tensor, wires: Tensor, angles: Tensor, key: int, names: str) -> Tensor:
    """A run of gates, whose wires and angles follow one another."""
    places, turns = iter(wires.tolist()), iter(angles.tolist())
    with _holding(key, register) as device:
        for gate in map(GATES.__getitem__, names.split()):
            own = tuple(itertools.islice(places, gate.wire_count)), tuple(itertools.islice(turns, len(gate.angles)))
            device.gate(gate.name, *own)
    return register.clone()


@torch.library.custom_op("quantum_device::measure", mutates_args=())
def measure(register: Tensor, wire: Tensor, key: int, reset: bool) -> tuple[Tensor, Tensor]:
    with _holding(key, register) as device:
        bit = _answer(device.measure(int(wire)), (), "measure", is_bits=True).bool()
        _run(device, [on("x", int(wire))] if reset and bit else [])
    return register.clone(), bit


@torch.library.custom_op("quantum_device::error", mutates_args=())
def error(register: Tensor, wires: Tensor, term: Tensor, key: int, words: str) -> Tensor:
    """The one of `words` that a Pauli channel drew."""
    with _holding(key, register) as device:
        letters = zip(words.split()[int(term)], wires.tolist(), strict=True)
        _run(device, [on(letter.lower(), wire) for letter, wire in letters if letter != "I"])
    return register.clone()


@torch.library.custom_op("quantum_device::estimate", mutates_args=())
def estimate(register: Tensor, key: int, words: str, shots: int) -> Tensor:
    """The mean of each word, from one set of samples for those that agree on every wire."""
    listed = tuple(words.split())
    means = torch.ones(len(listed), dtype=torch.float64)
    with _holding(key, register) as device:
        for basis, members in commuting_groups(listed):
            if wires := tuple(wire for wire, letter in enumerate(basis) if letter != "I"):
                _run(device, turns := [call for wire in wires for call in turns_to_z(basis[wire], wire)])
                signs = 1.0 - 2 * _answer(device.sample(wires, shots), [shots, len(wires)], "sample", is_bits=True)
                _run(device, [call.inverse() for call in reversed(turns)])
                for k in members:
                    means[k] = signs[:, [listed[k][wire] != "I" for wire in wires]].double().prod(1).mean()
    return means


@torch.library.custom_op("quantum_device::expval", mutates_args=())
def expval(register: Tensor, key: int, words: str) -> Tensor:
    with _holding(key, register) as device:
        return torch.stack([_answer(device.expval(word), (), "expval") for word in words.split()])


@torch.library.custom_op("quantum_device::expval_z", mutates_args=())
def expval_z(register: Tensor, wires: Tensor, key: int) -> Tensor:
    with _holding(key, register) as device:
        words = (("I" * wire + "Z").ljust(_links[key].qubits, "I") for wire in wires.tolist())
        return torch.stack([_answer(device.expval(word), (), "expval") for word in words])


@torch.library.custom_op("quantum_device::probs", mutates_args=())
def probs(register: Tensor, wires: Tensor, key: int) -> Tensor:
    with _holding(key, register) as device:
        return _answer(device.probs(tuple(wires.tolist())), [2 ** len(wires)], "probs")


@torch.library.custom_op("quantum_device::sample", mutates_args=())
def sample(register: Tensor, wires: Tensor, key: int, shots: int) -> Tensor:
    with _holding(key, register) as device:
        return _answer(device.sample(tuple(wires.tolist()), shots), [shots, len(wires)], "sample", is_bits=True)


allocate.register_fake(lambda seed, key, qubits: seed.new_empty(()))
apply.register_fake(lambda register, wires, angles, key, names: register.new_empty(()))
measure.register_fake(lambda register, wire, key, reset: (register.new_empty(()), wire.new_empty((), dtype=torch.bool)))
expval.register_fake(lambda register, key, words: register.new_empty(len(words.split()), dtype=torch.float64))
error.register_fake(lambda register, wires, term, key, words: register.new_empty(()))
estimate.register_fake(lambda register, key, words, shots: register.new_empty(len(words.split()), dtype=torch.float64))
expval_z.register_fake(lambda register, wires, key: wires.new_empty(wires.shape, dtype=torch.float64))
probs.register_fake(lambda register, wires, key: wires.new_empty(2 ** len(wires), dtype=torch.float64))
sample.register_fake(lambda register, wires, key, shots: wires.new_empty((shots, len(wires))))
