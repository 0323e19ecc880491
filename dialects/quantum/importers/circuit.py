"""What an importer returns."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch

from bridge import BridgeError, ext
from dialects.quantum.arguments import Register, tensor_of, unconsumed
from dialects.quantum.ir.register import Layout

Bits = dict[str, torch.Tensor]


class ImportedCircuit:
    """A circuit from elsewhere. `q, bits = circuit(q, **inputs)` applies it, in eager or in a compiled program.

    Its first qubit is wire 0, and `q` may have more wires. `bits` has each classical register by name, as a bool tensor
    with element 0 first. A register that is too small, or an input that is missing or unknown, raises a `BridgeError`.
    """

    def __init__(
        self,
        qubits: int,
        inputs: Mapping[str, tuple[tuple[int, ...], torch.dtype]],
        measures: bool,
        apply: Callable[[Register, dict[str, torch.Tensor]], tuple[Register, Bits]],
    ) -> None:
        if not qubits:
            raise BridgeError("the circuit has no qubits", fix="check that this is the whole of it")
        self.qubits = qubits
        """How many wires it needs."""
        self.inputs = dict(inputs)
        """The shape and the dtype of each free parameter, by name."""
        self.measures = measures
        """Whether it measures into any bit."""
        self._apply = apply

    def __call__(self, q: Register, /, **inputs: Any) -> tuple[Register, Bits]:
        if (layout := Layout.of(unconsumed(q))).qubits < self.qubits:
            raise BridgeError(
                f"the circuit has {self.qubits} qubits, but got {layout}", fix="use alloc(circuit.qubits)"
            )
        if inputs.keys() != self.inputs.keys():
            cause = f"the circuit takes {', '.join(self.inputs) or 'no inputs'}, but got {', '.join(inputs) or 'none'}"
            raise BridgeError(cause, fix="pass each of its inputs by name")
        given = {name: tensor_of(value, f"the input {name}", torch.float64) for name, value in inputs.items()}
        for name, (shape, dtype) in self.inputs.items():
            if given[name].shape not in (shape, (*layout.batch, *shape)) or given[name].is_complex():
                cause = f"the input {name} is {ext.describe(given[name].shape, given[name].dtype)}"
                raise BridgeError(cause, fix=f"pass {ext.describe(shape, dtype)}, perhaps with the batch size in front")
        return self._apply(q, {name: given[name].to(dtype) for name, (_, dtype) in self.inputs.items()})

    def __repr__(self) -> str:
        return f"<circuit on {self.qubits} qubits, with the inputs [{', '.join(self.inputs)}]>"
