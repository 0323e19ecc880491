"""The checks on an op's arguments that a lowering leaves for run time."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import TypeAlias

import numpy as np
import torch

from bridge import ext, hlo
from dialects.quantum.ir import validation
from dialects.quantum.ir.register import Layout

Wire: TypeAlias = "int | hlo.Tensor"
"""A wire in the IR: a constant, or a scalar that is known only at run time."""


def check_wires(layout: Layout, wires: Sequence[Wire]) -> list[hlo.Tensor]:
    """Returns whether each check held. The verifier has checked the wires that are constants."""
    beyond = validation.out_of_range(layout.qubits)
    tests = [((wire >= 0) & (wire < layout.qubits), beyond, wire) for wire in wires if not isinstance(wire, int)]
    for a, b in itertools.combinations(wires, 2):
        if not (isinstance(a, int) and isinstance(b, int)):
            tests.append((hlo.compare("NE", a, b), validation.REPEATED, hlo.as_tensor(a, torch.int64)))
    for holds, message, value in tests:
        ext.check(holds, message, value=value)
    return [holds for holds, _, _ in tests]


def check_probability(p: hlo.Tensor) -> None:
    known = hlo.constant_value(p)
    if known is None or not ((known >= 0) & (known <= 1)).all():
        ext.check((p >= 0) & (p <= 1), validation.NOT_A_PROBABILITY, error=ValueError)


def check_isometry(layout: Layout, matrix: hlo.Tensor, message: str) -> None:
    """The columns must be orthonormal, in each matrix of a batch."""
    tolerance, known = validation.tolerance(layout.dtype, matrix.dtype), hlo.constant_value(matrix)
    if known is not None:
        columns = known.astype(np.complex128)
        if (abs(columns.conj().swapaxes(-1, -2) @ columns - np.eye(columns.shape[-1])) <= tolerance).all():
            return
    exact, rows = hlo.convert(matrix, torch.complex128), matrix.ndim - 2
    product = hlo.dot(hlo.conjugate(exact), exact, ([rows], [rows]), (range(rows), range(rows)))
    is_diagonal = hlo.compare("EQ", hlo.iota(product.shape, rows), hlo.iota(product.shape, rows + 1))
    error = hlo.unary("abs", product - hlo.convert(is_diagonal, product.dtype))
    ext.check(error <= tolerance, message, error=ValueError)
