"""Registers: in PyTorch the amplitudes as pairs of real numbers, and in the IR an opaque type."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch

from bridge import BridgeError, ext, hlo
from bridge.ext import ir

MAX_SIMULATED = 40
"""A larger register can only be exported. Its fake tensor has a stand-in shape, since the true size would overflow."""

_COMPLEX = {torch.float32: torch.complex64, torch.float64: torch.complex128}  # Dynamo cannot trace `to_complex`.
_PLACEHOLDERS = {False: 3, True: 5}
"""The last size of that shape, for a pure and for a mixed register."""
_NUMBERS = (torch.complex64, torch.complex128, torch.float32, torch.float64)


@dataclasses.dataclass(frozen=True)
class Layout:
    """What is known of a register at compile time. `batch` is empty or has one size."""

    qubits: int
    dtype: torch.dtype
    batch: tuple[Any, ...] = ()
    is_mixed: bool = False
    """Whether it is a density matrix. Its tensor then has the matrix's rows, and its type a real number."""

    @staticmethod
    def of_shape(shape: Sequence[Any], dtype: torch.dtype) -> Layout:
        if len(shape) in (2, 3) and dtype in _COMPLEX:
            # Dynamo makes every size symbolic, but these two are fixed.
            rows, columns = int(shape[-2]), int(shape[-1])
            qubits = rows if columns % 2 else rows.bit_length() - 1
            layout = Layout(qubits, _COMPLEX[dtype], tuple(shape[:-2]), columns > _PLACEHOLDERS[False])
            if qubits > 0 and layout.shape[-2:] == (rows, columns):
                return layout
        raise BridgeError(f"{ext.describe(shape, dtype)} is not a register", fix="make one with alloc(n)")

    @staticmethod
    def of(q: torch.Tensor) -> Layout:
        return Layout.of_shape(q.shape, q.dtype)

    @staticmethod
    def of_type(kind: ir.Type) -> Layout:
        return Layout.of_parameters(*ext.type_parameters(kind))

    @staticmethod
    def of_parameters(qubits: int, amplitude: ir.Type) -> Layout:
        is_batched = isinstance(amplitude, ir.RankedTensorType)
        batch = tuple(size if size >= 0 else None for size in amplitude.shape) if is_batched else ()
        dtype = ext.torch_dtype(amplitude.element_type if is_batched else amplitude)
        if not isinstance(qubits, int) or qubits < 1 or len(batch) != is_batched or dtype not in _NUMBERS:
            cause = "a register's type has its number of qubits, then complex<f64> or tensor<Bxcomplex<f64>>"
            raise BridgeError(f"{cause}; a mixed one has f64 there")
        return Layout(qubits, dtype.to_complex(), batch, not dtype.is_complex)

    def parameters(self) -> tuple[int, ir.Type]:
        """The number of qubits, and the type of one amplitude across the batch."""
        number = self.real if self.is_mixed else self.dtype
        return self.qubits, hlo.tensor_type(self.batch, number) if self.batch else ext.element_type(number)

    @property
    def index_bits(self) -> int:
        """The dense form has two to the power of this many complex numbers."""
        return self.qubits << self.is_mixed

    @property
    def real(self) -> torch.dtype:
        return self.dtype.to_real()

    @property
    def shape(self) -> tuple[Any, ...]:
        if self.index_bits > MAX_SIMULATED:
            return (*self.batch, self.qubits, _PLACEHOLDERS[self.is_mixed])
        return (*self.batch, 2**self.qubits, 2 << self.qubits * self.is_mixed)

    @property
    def copies(self) -> int:
        return self.batch[0] if self.batch else 1

    def __str__(self) -> str:
        batch = f" in a batch of {self.copies}" if self.batch else ""
        return f"a {'mixed ' * self.is_mixed}register of {self.qubits} qubit{'s' * (self.qubits > 1)}{batch}"

    def require_memory(self, states: int = 1, advice: str = "") -> None:
        fix = "use fewer qubits" + (" or dtype=torch.complex64" if self.dtype is torch.complex128 else "")
        count = states * self.dtype.itemsize * (self.copies or 1) << self.index_bits
        ext.require_memory(count, str(self), f"{advice}{fix}; bridge.export needs no such memory")


def _register_tensor(*parameters: Any) -> tuple[Sequence[int | None], torch.dtype]:
    layout = Layout.of_parameters(*parameters)
    return layout.shape, layout.real


def _pair_tensor(*parameters: Any) -> tuple[Sequence[int | None], torch.dtype]:
    shape, dtype = _register_tensor(*parameters)
    return (2, *shape), dtype


LIBRARY = torch.library.Library("quantum", "DEF")
LIBRARY.define("clone(Tensor q) -> Tensor")
LIBRARY.define("clone_pair(Tensor pair) -> Tensor")

REUSE_FIX = "assign the result, as in `q = qu.h(q, 0)`; to keep a register for later, pass q.clone()"
REGISTER = ext.OpaqueType(
    "quantum.register",
    ("qubits", "amplitude"),
    from_tensor=lambda shape, dtype: Layout.of_shape(shape, dtype).parameters(),
    to_tensor=_register_tensor,
    copy=torch.ops.quantum.clone.default,
    reuse_fix=REUSE_FIX,
)
PAIR = ext.OpaqueType(
    "quantum.pair",
    ("qubits", "amplitude"),
    from_tensor=lambda shape, dtype: Layout.of_shape(shape[1:], dtype).parameters(),
    to_tensor=_pair_tensor,
    copy=torch.ops.quantum.clone_pair.default,
    reuse_fix="use the pair that the op returned",
)
"""A register's state together with its cotangent, as a backward program carries them toward the start."""
