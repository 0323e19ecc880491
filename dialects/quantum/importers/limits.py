"""How large an imported circuit may be."""

from __future__ import annotations

from bridge import BridgeError

MAX_CHARACTERS = 8_000_000
MAX_OPERATIONS = 2_000_000
"""Once gates, subroutines and loops with a known count are written out."""
MAX_NESTING = 40
"""Of brackets, and of the definitions and blocks that are being expanded."""
MAX_BITS = 100_000
"""Of one declaration, and of all qubits together."""


def require_operations(count: int) -> None:
    if count > MAX_OPERATIONS:
        raise BridgeError(f"the circuit expands to more than {MAX_OPERATIONS:,} operations", fix="import a part of it")


def too_deep() -> BridgeError:
    return BridgeError(f"the circuit nests more than {MAX_NESTING} deep", fix="flatten it")


def require_bits(count: int) -> None:
    if not 0 <= count <= MAX_BITS:
        raise BridgeError(f"a circuit cannot have {count:,} bits or qubits", fix=f"use up to {MAX_BITS:,}")
