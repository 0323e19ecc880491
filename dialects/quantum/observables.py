"""Observables: lists of Pauli terms, Hermitian matrices, and those of other libraries."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch

from bridge import BridgeError
from dialects.quantum.arguments import Wires, fixed_wires, require, tensor_of
from dialects.quantum.ir import validation
from dialects.quantum.ir.grouping import commuting_groups
from dialects.quantum.ir.matrices import pauli_basis

MAX_EXPANDED_WIRES = 4
"""A matrix on more wires is not written as Pauli words, of which it would have four times as many for each."""
_NEGLIGIBLE = 1e-10
_FACTOR = re.compile(r"([IXYZ])[ _]?(\d+)[\s*@]*")


class Hermitian(NamedTuple):
    """A matrix as an observable. `hermitian` makes one."""

    matrix: torch.Tensor
    wires: tuple[int, ...]


class PauliSum(NamedTuple):
    """Terms whose coefficients are one tensor."""

    coefficients: torch.Tensor
    words: Sequence[str]


Terms: TypeAlias = list[tuple[str, Any]]
Observable: TypeAlias = str | Sequence[tuple[str, Any]] | Hermitian | PauliSum


def hermitian(matrix: Any, wires: Wires) -> Hermitian:
    """Return a Hermitian `matrix` on `wires` as an observable. The first wire is the most significant bit.

    Any other matrix raises a `BridgeError` that is also a `ValueError`.
    """
    given, listed = tensor_of(matrix, "a matrix", torch.complex128), fixed_wires(wires, "hermitian")
    if given.shape[-2:] != (2 ** len(listed),) * 2:
        cause = f"the matrix has shape {tuple(given.shape)}, but {len(listed)} wires take {(2 ** len(listed),) * 2}"
        raise BridgeError(cause, fix="name one wire for each bit of its indices")
    exact = given.to(torch.complex128)
    slack = validation.tolerance(given.dtype) * (1 + exact.abs().amax())
    require((exact - exact.mH).abs() <= slack, "the matrix is not Hermitian", "pass (m + m.mH) / 2")
    return Hermitian(exact, tuple(listed))


def _word(letters: Mapping[int, str], qubits: int) -> str:
    return "".join(letters.get(wire, "I") for wire in range(qubits))


def _require_terms(obs: Any) -> Terms:
    terms = list(obs) if isinstance(obs, Iterable) else [obs]
    if not all(isinstance(term, (tuple, list)) and len(term) == 2 and isinstance(term[0], str) for term in terms):
        fix = 'give a Pauli word such as "IZZ" or a list of (word, coefficient), as qu.observable makes of other kinds'
        raise BridgeError("that is not an observable", fix=fix)
    return terms


def pauli_terms(obs: Observable, qubits: int) -> tuple[torch.Tensor | None, list[str]]:
    """The coefficients and the words, as the ops take them."""
    if isinstance(obs, str):
        return None, [obs]
    if isinstance(obs, PauliSum):
        return obs.coefficients, list(obs.words)
    if not isinstance(obs, Hermitian):
        terms = _require_terms(obs)
        return tensor_of([term[1] for term in terms], "the coefficients", torch.float64), [term[0] for term in terms]
    if len(obs.wires) > MAX_EXPANDED_WIRES:
        cause = f"a matrix on more than {MAX_EXPANDED_WIRES} wires has no estimate from shots, and no readout error"
        raise BridgeError(cause, fix="write it as Pauli terms")
    basis = pauli_basis(len(obs.wires))
    matrices = torch.tensor(np.stack(list(basis.values())).tolist(), dtype=torch.complex128)
    weights = (obs.matrix[..., None, :, :] * matrices.conj()).real.sum((-2, -1)) / 2 ** len(obs.wires)
    return weights, [_word(dict(zip(obs.wires, word, strict=True)), qubits) for word in basis]


def group_terms(obs: Observable) -> list[Terms]:
    """Split an observable into sets of terms that one basis measures: on each wire, they have one letter, or I.

    Each set is an observable, and exports as one OpenQASM program. `expval` with `shots` uses the same sets.
    """
    terms = [(obs, 1.0)] if isinstance(obs, str) else _require_terms(obs)
    for word, _ in terms:
        validation.word(word, len(terms[0][0]))
    return [[terms[k] for k in group.members] for group in commuting_groups(tuple(word for word, _ in terms))]


def _letters(text: Any) -> list[tuple[int, str]]:
    if not isinstance(text, str) or _FACTOR.sub("", text := text.strip().upper()) not in ("", "I"):
        raise BridgeError(f"{text!r} is not a product of Pauli letters", fix='write each with its wire, as in "X0 Z3"')
    return [(int(wire), letter) for letter, wire in _FACTOR.findall(text)]


def _foreign_terms(x: Any) -> tuple[list[tuple[Any, Any]], int]:
    """Each term's pairs of a wire and a letter, with its coefficient; and the width that `x` states."""
    library = {kind.__module__.partition(".")[0] for kind in type(x).__mro__}
    if "qiskit" in library:
        from qiskit.quantum_info import SparsePauliOp

        operator = SparsePauliOp(x)
        terms = [(list(zip(wires, word, strict=True)), c) for word, wires, c in operator.to_sparse_list()]
        return terms, operator.num_qubits
    if "pennylane" in library:
        import pennylane

        if (sentence := x.pauli_rep) is None:
            sentence = pennylane.pauli_decompose(pennylane.matrix(x), wire_order=x.wires, pauli=True)
        width = 1 + max((wire for wire in x.wires if isinstance(wire, int)), default=0)
        return [(list(word.items()), c) for word, c in sentence.items()], width
    if "openfermion" in library and type(x).__name__ == "QubitOperator":
        return list(x.terms.items()), 0
    if isinstance(x, Mapping):
        return [(_letters(text), c) for text, c in x.items()], 0
    fix = 'pass a SparsePauliOp, a PennyLane operator, an OpenFermion QubitOperator, or {"X0 Z3": 0.5}'
    raise BridgeError(f"a {type(x).__name__} cannot be read as an observable", fix=fix)


def _real(coefficient: Any) -> Any:
    if isinstance(coefficient, torch.Tensor) and not coefficient.is_complex():
        return coefficient
    try:
        number = complex(coefficient)
    except (TypeError, ValueError):
        raise BridgeError(f"the coefficient {coefficient} is not a number", fix="give it a value") from None
    if abs(number.imag) > _NEGLIGIBLE * max(abs(number.real), 1):
        raise BridgeError(f"the coefficient {number} is not real", fix="pass a Hermitian operator")
    return number.real


def observable(x: Any, qubits: int | None = None) -> Terms:
    """Return `x` as a list of `(word, coefficient)` over `qubits` wires, or over as many as it names.

    `x` is a Qiskit `SparsePauliOp`, a PennyLane operator, an OpenFermion `QubitOperator` or `{"X0 Z3": 0.5}`. Qiskit's
    qubit 0, its rightmost letter, is wire 0. A complex coefficient, or a wire out of range, raises a `BridgeError`.
    """
    terms, width = _foreign_terms(x)
    wires = [wire for letters, _ in terms for wire, _ in letters]
    if labels := [wire for wire in wires if not isinstance(wire, int | np.integer) or wire < 0]:
        raise BridgeError(f"the wire {labels[0]!r} is not a number from 0 up", fix="map the wires to such numbers")
    needed = 1 + max(wires, default=0)
    if qubits is not None and qubits < needed:
        raise BridgeError(validation.out_of_range(qubits).format(needed - 1), fix=f"pass qubits={needed} or more")
    if any(len(dict(letters)) < len(letters) for letters, _ in terms):
        raise BridgeError("a term has two letters on one wire", fix="multiply them out")
    return [(_word(dict(letters), qubits or max(width, needed)), _real(c)) for letters, c in terms or [((), 0.0)]]
