"""Circuits from OpenQASM, Qiskit and Stim. Each is read by that project's own parser, which is an optional extra."""

from __future__ import annotations

import importlib
import inspect
import keyword
from collections.abc import Callable
from typing import Any

import torch

from bridge import BridgeError
from dialects.quantum import functions
from dialects.quantum.importers.circuit import ImportedCircuit
from dialects.quantum.importers.limits import MAX_CHARACTERS

_MAX_COUNTED_BITS, _MAX_LISTED_QUBITS = 9, 20


def _reader(name: str, package: str) -> Any:
    try:
        importlib.import_module(package)
    except ImportError:
        raise BridgeError(f"{package} is not installed", fix=f'pip install ".[{name}]" in a clone') from None
    return importlib.import_module(f"{__name__}.{name}").read


def _source(text: Any, file: str) -> str:
    if not isinstance(text, str):
        raise BridgeError(f"a {type(text).__name__} is not the text of a circuit", fix="pass Path(name).read_text()")
    if len(text) > MAX_CHARACTERS:
        raise BridgeError(f"{file} has more than {MAX_CHARACTERS:,} characters", fix="write its repeats as loops")
    return text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


def from_qasm(text: str, *, file: str = "<qasm>") -> ImportedCircuit:
    """Return the circuit in the `text` of an OpenQASM 2 or 3 program. Its `input`s become the circuit's.

    Raises a `BridgeError`, with the line of `file`, for a mistake, a construct that is not supported, or a program past
    the limits of size, nesting or expansion.
    """
    return _reader("qasm", "openqasm3.parser")(_source(text, file), file)


def from_qiskit(circuit: Any) -> ImportedCircuit:
    """Return a Qiskit `QuantumCircuit` as a circuit. Its parameters become inputs, and a `ParameterVector` one input.

    Raises a `BridgeError` for an instruction that has neither a definition nor a matrix.
    """
    return _reader("qiskit", "qiskit")(circuit)


def from_stim(text: Any, *, file: str = "<stim>") -> ImportedCircuit:
    """Return the circuit in `text`, or in a `stim.Circuit`. Its bits are `measurements`, `detectors` and `observables`.

    Raises a `BridgeError` as `from_qasm` does.
    """
    is_circuit = type(text).__module__.startswith("stim")
    return _reader("stim", "stim")(_source(str(text) if is_circuit else text, file), file)


def _summary(bits: torch.Tensor) -> dict[str, torch.Tensor]:
    if (count := bits.shape[1]) > _MAX_COUNTED_BITS:
        return {"means": bits.sum(0).double() / len(bits)}
    numbers = (bits.long() << torch.arange(count)).sum(1)
    return {"counts": numbers.new_zeros(2**count).scatter_add(0, numbers, torch.ones_like(numbers))}


def as_program(read: Callable[..., ImportedCircuit], text: str, file: str, shots: int | None) -> tuple[Any, list[Any]]:
    """A file as a function of its inputs for the command line, and an example of each of those."""
    circuit = read(text, file=file)

    def run(*inputs: torch.Tensor) -> Any:
        q, bits = circuit(functions.alloc(circuit.qubits), **dict(zip(circuit.inputs, inputs, strict=True)))
        if circuit.measures:
            return {name: values for name, values in bits.items() if values.shape[-1]}
        is_small = circuit.qubits <= _MAX_LISTED_QUBITS
        return {"probs": functions.probs(q)} if is_small else {"expval_z": functions.expval_z(q)}

    def program(*inputs: torch.Tensor) -> Any:
        if shots is None or not circuit.measures:
            return run(*inputs)
        return {name: _summary(bits) for name, bits in functions.shots(run, shots)(*inputs).items()}

    names = [
        name if name.isidentifier() and not keyword.iskeyword(name) else f"input_{k}"
        for k, name in enumerate(circuit.inputs)
    ]
    parameters = [inspect.Parameter(name, inspect.Parameter.POSITIONAL_ONLY) for name in names]
    program.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    return program, [torch.zeros(shape, dtype=dtype) for shape, dtype in circuit.inputs.values()]
