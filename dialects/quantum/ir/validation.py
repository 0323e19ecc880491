"""The checks on an op's arguments that need no values. Eager, capture and the IR's verifier all make them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from bridge import BridgeError, ext
from dialects.quantum.ir.gates import WORD_GATES
from dialects.quantum.ir.records import WordGate
from dialects.quantum.ir.register import MAX_SIMULATED, Layout

MAX_UNITARY_WIRES = 12
IMPOSSIBLE = "postselection on an impossible outcome"
NO_GRADIENT_OF_DRAWS = (
    "counts and samples have no gradient, so in a loss they count as constants. "
    "Use probs or expval there, and draw under torch.no_grad() elsewhere"
)
NOT_A_STATE = "there is no outcome to draw, since the state holds NaN; an angle may not be finite"
NOT_A_CHANNEL = "the Kraus matrices K do not give the identity as the sum of K†K"
NOT_A_PROBABILITY = "a probability is not between 0 and 1"
NOT_UNITARY = "the matrix is not unitary"
NOT_NORMALISED = "the amplitudes are not normalised"
NOT_ZERO = "prepare needs its wires in the zero state"
REPEATED = "wire {} is used twice by one op"


def out_of_range(qubits: int) -> str:
    return f"wire {{}} is out of range for a register of {qubits} qubits"


def tolerance(*dtypes: torch.dtype) -> float:
    """How far a matrix or a state may be from norm 1, given the precisions that it went through."""
    return (
        1e-8 if all(dtype.to_real() not in (torch.float32, torch.float16, torch.bfloat16) for dtype in dtypes) else 1e-4
    )


def min_probability(layout: Layout) -> float:
    """Anything less is rounding noise."""
    return 1e-24 if layout.real is torch.float64 else 1e-10


def wires(layout: Layout, used: Sequence[Any], count: int | None = None) -> None:
    if count is not None and len(used) != count:
        raise BridgeError(f"the op acts on {count} wires, not {len(used)}", fix=f"give {count}")
    seen = set()
    for wire in (wire for wire in used if isinstance(wire, int)):
        if not 0 <= wire < layout.qubits:
            raise BridgeError(out_of_range(layout.qubits).format(wire), fix=f"use 0 to {layout.qubits - 1}")
        if wire in seen:
            raise BridgeError(REPEATED.format(wire), fix="give distinct wires and controls")
        seen.add(wire)
    if not 0 < len(used) <= layout.qubits:
        raise BridgeError(f"the op names {len(used)} wires", fix=f"give from 1 to {layout.qubits}")


def batched(layout: Layout, name: str, tensor: torch.Tensor, shape: Sequence[int], *, is_real: bool = False) -> None:
    """`tensor` must have `shape`, alone or behind the register's batch size."""
    allowed = [tuple(shape), *([(*layout.batch, *shape)] if layout.batch else [])]
    if tuple(tensor.shape) not in allowed:
        fix = "make its batch size the register's" if layout.batch else "for a batch, use alloc(n, batch=size)"
        cause = f"{name} has shape {tuple(tensor.shape)}, but this register takes {' or '.join(map(str, allowed))}"
        raise BridgeError(cause, fix=fix if tensor.ndim > len(shape) else "reshape it")
    if is_real and tensor.is_complex():
        raise BridgeError(f"{name} is {ext.describe(tensor.shape, tensor.dtype)}", fix="use real numbers")


def word(letters: str, count: int, record: WordGate = WORD_GATES["pauli_rot"]) -> None:
    if len(letters) != count:
        cause = f"the {record.noun.partition(' ')[2]} {letters!r} has {len(letters)} letters for {count} wires"
        raise BridgeError(cause, fix="write one letter for each wire, with I where nothing acts")
    if not record.is_word(letters):
        raise BridgeError(f"{letters!r} is not {record.noun}", fix=record.spelling)


def pure(layout: Layout, name: str) -> None:
    if layout.is_mixed:
        raise BridgeError(f"a mixed register has no amplitudes, which {name} needs", fix="read its density_matrix")


def observable(layout: Layout, words: Sequence[str], coefficients: torch.Tensor | None) -> None:
    if not words:
        raise BridgeError("the observable has no terms", fix="give a Pauli word, or a list of (word, coefficient)")
    for letters in words:
        word(letters, layout.qubits)
    if coefficients is not None:
        batched(layout, "the list of coefficients", coefficients, [len(words)], is_real=True)


def shots(count: int | None) -> None:
    if count is not None and count < 1:
        raise BridgeError(f"{count} shots are too few", fix="ask for at least one")


def no_shots(count: int | None) -> None:
    """Refuse to differentiate a readout that has a number of shots."""
    if count is not None:
        raise BridgeError(
            "an estimate from finite shots has no gradient of its own",
            fix='compile the program with gradient="parameter-shift"',
        )


def outcomes(count: int) -> int:
    """The size of a readout over so many wires."""
    if count > MAX_SIMULATED:
        fix = "read fewer wires, or use sample. A second derivative, and forward mode, read the whole state too"
        raise BridgeError(f"a readout of {count} wires has 2^{count} entries", fix=fix)
    return 2**count
