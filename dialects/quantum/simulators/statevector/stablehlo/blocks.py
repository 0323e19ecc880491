"""A run of steps as blocks, each one gather and one matrix product over the state.

The blocks' matrices are multiplied out at run time, many blocks at once. All of it is loops over tables, so the IR is
the same for any number of gates, and a wire may be known only at run time.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch

from bridge import hlo
from dialects.quantum.simulators import schedule as columns
from dialects.quantum.simulators.schedule import ENTRIES, Schedule, complex_entries
from dialects.quantum.simulators.simulator import COTANGENT, STATE, Tensor
from dialects.quantum.simulators.statevector.stablehlo.algebra import contract, repeat, take
from dialects.quantum.simulators.statevector.stablehlo.basis import Basis
from dialects.quantum.simulators.statevector.stablehlo.fusion import MAX_DEPTH, blocks_of, wires_of
from dialects.quantum.simulators.statevector.stablehlo.stepping import RuntimeStep, matrices_of
from dialects.quantum.simulators.steps import Step

_MAX_BLOCK_WIRES = 5
_STEPS_PER_PASS = 3
"""What a block costs, in steps that are applied one by one."""
_MAX_ENTRIES = 1 << 16
"""How many entries of blocks' matrices are multiplied out at once."""


def _is_batched(step: Step) -> bool:
    return step.parameter is not None and step.parameter.ndim > (0 if step.matrix else 2)


class Blocks:
    """A plan for these steps, on amplitudes of shape (halves, copies, 2^qubits)."""

    def __init__(self, steps: Sequence[Step], basis: Basis, copies: int) -> None:
        self.basis = basis
        self.variants = copies if any(map(_is_batched, steps)) else 1
        """How many matrices each block has."""
        # Multiplying out a block's matrix should cost no more than one step on the amplitudes that it serves.
        affordable = (copies // self.variants << basis.qubits) // MAX_DEPTH
        self.width = min(_MAX_BLOCK_WIRES, basis.inner // 2, (affordable.bit_length() - 1) // 2)
        blocks = blocks_of(steps, self.width) if self.width > 1 else []
        self.count = len(blocks)
        self.is_worthwhile = 0 < _STEPS_PER_PASS * self.count < len(steps) - 1
        if not self.is_worthwhile:
            return
        batches = -(-self.count // max(1, _MAX_ENTRIES // (self.variants << 2 * self.width)))
        self.at_once, self.depth = -(-self.count // batches), max(map(len, blocks))
        members = np.full((batches * self.at_once, self.depth), -1)
        for row, block in zip(members, blocks, strict=False):
            row[: len(block)] = block
        self.members = members.reshape(batches, self.at_once, self.depth)
        self.has_wide_steps = any(len(wires_of(step)) > self.width for step in steps)

    def apply(self, schedule: Schedule, amplitudes: Tensor) -> Tensor:
        matrices, members = matrices_of(schedule, self.variants), hlo.constant(self.members)

        def run_batch(number: hlo.Size, *carry: Tensor) -> Sequence[Tensor]:
            batch = _Batch(self, schedule.table, matrices, hlo.pick(members, 0, number))
            return repeat(self._size_of(number), batch.apply, *carry)

        amplitudes, places = repeat(len(self.members), run_batch, amplitudes, self.basis.wires())
        return self.basis.rearranged(amplitudes, places, self.basis.wires())

    def unapply(self, schedule: Schedule, pair: Tensor) -> tuple[Tensor, Tensor]:
        """The pair before the steps, and the cotangents of the schedule's matrices."""
        matrices, members = matrices_of(schedule, self.variants), hlo.constant(self.members)
        copies, rows, _ = schedule.cotangents_shape

        def undo_batch(done: hlo.Size, pair: Tensor, places: Tensor, cotangents: Tensor) -> list[Tensor]:
            number = len(self.members) - 1 - done
            batch, size = _Batch(self, schedule.table, matrices, hlo.pick(members, 0, number)), self._size_of(number)
            zeros = hlo.full(batch.products.shape, 0, torch.complex128)
            pair, places, sums = repeat(size, lambda k, *rest: batch.unapply(size - 1 - k, *rest), pair, places, zeros)
            return [pair, places, batch.add_cotangents(sums, cotangents)]

        zeros = hlo.full((rows, self.variants, ENTRIES), 0, torch.float64)
        pair, places, cotangents = repeat(len(self.members), undo_batch, pair, self.basis.wires(), zeros)
        # Copies that share all matrices were summed on the way, so the first stands for them all.
        padded = hlo.pad(hlo.transpose(cotangents, [1, 0, 2]), 0, [0] * 3, [copies - self.variants, 0, 0])
        return self.basis.rearranged(pair, places, self.basis.wires()), padded

    def _size_of(self, batch: hlo.Size) -> hlo.Size:
        left = self.count - batch * self.at_once
        return min(left, self.at_once) if isinstance(left, int) else hlo.binary("minimum", left, self.at_once)


class _Batch:
    """Some blocks at run time. `members` has the positions of each one's steps, filled up with -1.

    A block's matrix is held as a small register for each column: shape (columns, variants, blocks, rows).
    """

    def __init__(self, plan: Blocks, table: Tensor, matrices: Tensor, members: Tensor) -> None:
        self.plan, self.basis, self.matrices, self.size = plan, plan.basis, matrices, 2**plan.width
        self.is_step = members >= 0
        rows = hlo.gather(table, [hlo.binary("maximum", members, 0)])
        targets, controls, self.numbers = (
            hlo.pick(rows, 2, column) for column in (columns.TARGET, columns.CONTROLS, columns.MATRIX)
        )
        targets, controls = (hlo.select(self.is_step, mask, 0) for mask in (1 << targets, controls))
        # The controls of a step that is too wide for a block choose which amplitudes the block changes.
        is_wide = hlo.unary("popcnt", controls) >= plan.width
        self.outside = hlo.reduce("or", hlo.select(is_wide, controls, 0), [1])
        controls = hlo.select(is_wide, 0, controls)
        self.masks = hlo.reduce("or", targets | controls, [1])
        self.targets, self.controls = self._inside(targets), self._inside(controls)
        (self.products,) = repeat(plan.depth, lambda k, x: [self._runtime_step(k).apply(x)], self._identities())

    def _inside(self, masks: Tensor) -> Tensor:
        """Each step's mask of wires, as a mask of the bits of a row of its block's matrix."""
        wires = self.basis.wires()
        ranks = hlo.unary("popcnt", hlo.reshape(self.masks, (self.plan.at_once, 1, 1)) & ((1 << wires) - 1))
        return hlo.reduce("or", ((hlo.unsqueeze(masks, 2) >> wires) & 1) * ((self.size // 2) >> ranks), [2])

    def _identities(self) -> Tensor:
        shape = (self.size, self.plan.variants, self.plan.at_once, self.size)
        return hlo.convert(hlo.compare("EQ", hlo.iota(shape, 0), hlo.iota(shape, 3)), torch.complex128)

    def _runtime_step(self, position: hlo.Size) -> RuntimeStep:
        """Every block's step at this position."""
        count = self.plan.at_once * self.size
        index = hlo.reshape(hlo.iota([count]), (self.plan.at_once, self.size))
        bit, controls, is_step = (hlo.narrow(x, 1, position, 1) for x in (self.targets, self.controls, self.is_step))

        def partners(x: Tensor) -> Tensor:
            return hlo.reshape(take(hlo.reshape(x, (*x.shape[:-2], count)), hlo.reshape(index ^ bit, [count])), x.shape)

        matrix = complex_entries(hlo.take(self.matrices, hlo.pick(self.numbers, 1, position), 1))
        is_active = is_step & hlo.compare("EQ", index & controls, controls)
        return RuntimeStep(matrix, hlo.compare("NE", index & bit, 0), is_active, partners)

    def _grouped(self, x: Tensor) -> Tensor:
        return self.basis.shares(x, self.size, 2**self.basis.inner // self.size)

    def _times(self, block: hlo.Size, x: Tensor, *, is_adjoint: bool = False) -> Tensor:
        matrix = hlo.convert(hlo.transpose(hlo.pick(self.products, 2, block), [1, 2, 0]), x.dtype)
        groups = self._grouped(x)
        factor = hlo.unsqueeze(hlo.conjugate(matrix) if is_adjoint else matrix, 1)
        factor = hlo.broadcast_to(factor, (*groups.shape[:-1], self.size))
        return self.basis.joined(contract(factor, -2 if is_adjoint else -1, groups, -2), 2)

    def _where_active(self, block: hlo.Size, places: Tensor, inside: Tensor, outside: hlo.Operand) -> Tensor:
        if not self.plan.has_wide_steps:
            return inside
        controls = self.basis.index_mask(hlo.pick(self.outside, 0, block), places)
        return hlo.select(self.basis.has_all(controls), inside, outside)

    def apply(self, block: hlo.Size, x: Tensor, places: Tensor) -> list[Tensor]:
        x, places = self.basis.brought_forward(x, places, hlo.pick(self.masks, 0, block))
        return [self._where_active(block, places, self._times(block, x), x), places]

    def unapply(self, block: hlo.Size, pair: Tensor, places: Tensor, sums: Tensor) -> list[Tensor]:
        """Also enters in `sums` the block's Σ cotangent[row] conj(state[column]), over the other wires."""
        pair, places = self.basis.brought_forward(pair, places, hlo.pick(self.masks, 0, block))
        state = hlo.conjugate(self._where_active(block, places, hlo.pick(pair, 0, STATE), 0))
        parts = contract(self._grouped(state), -1, self._grouped(hlo.pick(pair, 0, COTANGENT)), -1)
        total = hlo.reduce("add", hlo.convert(parts, torch.complex128), [1] if self.plan.variants > 1 else [0, 1])
        total = hlo.transpose(hlo.reshape(total, (self.plan.variants, 1, self.size, self.size)), [2, 0, 1, 3])
        before = self._where_active(block, places, self._times(block, pair, is_adjoint=True), pair)
        return [before, places, hlo.update_slice(sums, total, [0, 0, block, 0])]

    def add_cotangents(self, sums: Tensor, cotangents: Tensor) -> Tensor:
        """The identity and the sums are a small pair whose steps have the same cotangents as those of the large one."""

        def undo(done: hlo.Size, pair: Tensor, cotangents: Tensor) -> list[Tensor]:
            position = self.plan.depth - 1 - done
            pair, found = self._runtime_step(position).unapply(pair)
            found = hlo.transpose(hlo.reduce("add", found, [0]), [1, 0, 2])
            return [pair, hlo.scatter(cotangents, [hlo.pick(self.numbers, 1, position)], found, lambda a, b: a + b)]

        return repeat(self.plan.depth, undo, hlo.stack([self._identities(), sums]), cotangents)[1]
