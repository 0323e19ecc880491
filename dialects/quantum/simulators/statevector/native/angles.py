"""The kernels that turn a table's angles into matrices, and the matrices' cotangents into the angles'.

Their first operands are the angles, with a column for each copy; `uses`, with the position of each matrix's angle and
its row of the catalogue, or -1 for padding; and the catalogue, whose rows are the fields of a `GateMatrix` in order.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import torch

from bridge import kernels as k
from bridge.kernels import Frame, Pointer, Value
from dialects.quantum.simulators.schedule import ENTRIES

_CONSTANT, _COSINE, _SINE, _RATE = (part * ENTRIES for part in range(4))


@contextlib.contextmanager
def _each_use(frame: Frame, column: Value) -> Iterator[tuple[Value, Value, Pointer, Value, Value]]:
    """A loop over the matrices. It gives each one's number, its angle's place, its fields, and a cosine and a sine."""
    angles, uses = frame.operand(0, torch.float64), frame.operand(1, torch.int64)
    with k.loop(frame.operand_shape(1)[0]) as use, k.when(uses[2 * use] >= 0):
        place = uses[2 * use] * frame.operand_shape(0)[1] + column
        fields = frame.operand(2, torch.float64) + uses[2 * use + 1] * (_RATE + 1)
        scaled = angles[place] * fields[_RATE]
        yield use, place, fields, k.unary("cos", scaled), k.unary("sin", scaled)


def matrices(frame: Frame) -> None:
    """For each column, the result has the matrices of operand 3 and then the computed ones."""
    known, size = frame.operand(3, torch.float64), frame.operand_shape(3)[0] * ENTRIES
    with k.loop(frame.operand_shape(0)[1]) as column:
        result = frame.result(0, torch.float64) + column * (size + frame.operand_shape(1)[0] * ENTRIES)
        k.call_c("memmove", torch.int64, result, known, size * torch.float64.itemsize)
        with _each_use(frame, column) as (use, _, fields, cos, sin), k.loop(ENTRIES) as j:
            result[size + use * ENTRIES + j] = (
                fields[_CONSTANT + j] + cos * fields[_COSINE + j] + sin * fields[_SINE + j]
            )


def gradients(frame: Frame) -> None:
    """Operand 3 has each copy's cotangents, of which these matrices' start at operand 4. One column gets their sum."""
    result, columns = frame.result(0, torch.float64), frame.operand_shape(0)[1]
    with k.loop(frame.operand_shape(0)[0] * columns) as place:
        result[place] = 0.0
    (copies, rows), start = (frame.operand_shape(3)[dim] for dim in (0, 1)), frame.operand(4, torch.int64)[0]
    with k.loop(columns) as column, _each_use(frame, column) as (use, place, fields, cos, sin):
        total = k.variable(0.0)
        with k.loop(column, copies, columns) as copy, k.loop(ENTRIES) as j:
            cotangent = frame.operand(3, torch.float64)[(copy * rows + start + use) * ENTRIES + j]
            total.set(total + cotangent * (cos * fields[_SINE + j] - sin * fields[_COSINE + j]))
        result[place] += total * fields[_RATE]
