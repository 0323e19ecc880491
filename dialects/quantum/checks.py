"""Run-time checks for lowerings that hand a circuit to someone else's simulator or device."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import torch

from bridge import ext, hlo
from dialects.quantum import validation
from dialects.quantum.register import Layout
from dialects.quantum.steps import Wire


def check_wires(layout: Layout, wires: Sequence[Wire]) -> None:
    """The verifier has checked those that are constants."""
    for wire in wires:
        if not isinstance(wire, int):
            ext.check((wire >= 0) & (wire < layout.qubits), validation.out_of_range(layout.qubits), value=wire)
    for a, b in itertools.combinations(wires, 2):
        if not (isinstance(a, int) and isinstance(b, int)):
            first = hlo.as_tensor(a, torch.int64)
            ext.check(hlo.compare("NE", first, b), validation.REPEATED, value=first)


def check_isometry(layout: Layout, matrix: hlo.Tensor, message: str) -> None:
    exact = hlo.convert(matrix, torch.complex128)
    product = hlo.dot(hlo.conjugate(exact), exact, ([0], [0]), ([], []))
    identity = hlo.convert(hlo.compare("EQ", hlo.iota(product.shape, 0), hlo.iota(product.shape, 1)), product.dtype)
    slack = validation.tolerance(layout.dtype, matrix.dtype)
    ext.check(hlo.unary("abs", product - identity) <= slack, message, error=ValueError)
