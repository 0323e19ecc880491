"""Growing the context with dialects, types and ops, through IRDL."""

from __future__ import annotations

import contextlib
import enum
import re
from collections.abc import Iterator

from torch_mlir import ir
from torch_mlir.dialects import irdl

from bridge.adapters.mlir import declare_classless
from bridge.errors import BridgeError

# Dialects that load on demand, so that the context cannot yet tell they are taken.
_RESERVED = frozenset({"check", "interpreter", "mhlo", "sdy", "vhlo"})
_CLASH_PREFIX = "torch_"
FULL_NAME = r"[A-Za-z_][A-Za-z0-9_]*\.[A-Za-z0-9_$][A-Za-z0-9_$.]*"
_ours: set[str] = set()
given_dialects: dict[str, ir.Operation] = {}
"""The `irdl.dialect` op of each dialect that a user has loaded."""


class Origin(enum.Enum):
    """Who defines a dialect's ops and types."""

    OWN = "this compiler, from torch ops"
    GIVEN = "a user's IRDL"
    MLIR = "MLIR"


def origin_of(name: str) -> Origin:
    """The origin of a dialect, or of the op or type with this full name."""
    dialect = name.partition(".")[0]
    if dialect in given_dialects:
        return Origin.GIVEN
    is_taken = dialect in _RESERVED or (dialect not in _ours and ir.Context.current.is_dialect_loaded(dialect))
    return Origin.MLIR if is_taken else Origin.OWN


def given_definition(name: str, kind: str) -> dict[str, ir.Operation] | None:
    """The ops inside the `kind` of definition, such as `irdl.type`, that a user's IRDL has under this full name."""
    dialect, _, mnemonic = name.partition(".")
    for view in (view for block in given_dialects[dialect].regions[0] for view in block):
        if view.operation.name == kind and view.attributes["sym_name"].value == mnemonic:
            return {part.operation.name: part.operation for block in view.regions[0] for part in block}
    return None


def require_name(name: object, noun: str) -> None:
    """Raise `BridgeError` unless `name` is a dialect's name, a dot and more."""
    if not isinstance(name, str) or not re.fullmatch(FULL_NAME, name):
        raise BridgeError(f"{name!r} is not a name for {noun}", fix='write the dialect first, as in "npu.DMAStart"')


def identifier(name: str) -> str:
    """`name` in the lower-case words that IRDL allows."""
    words = re.findall(r"[a-z0-9]+", re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", name).lower())
    joined = "_".join(words)
    return joined if joined[:1].isalpha() else f"x{joined}"


def dialect_name(namespace: str) -> str:
    """The dialect for a `torch.library` namespace: its own name, unless MLIR has taken that."""
    name = identifier(namespace)
    return _CLASH_PREFIX + name if origin_of(name) is Origin.MLIR else name


@contextlib.contextmanager
def extending(dialect: str) -> Iterator[None]:
    """Load the IRDL definitions built inside this into `dialect`. Loading one twice crashes MLIR."""
    with ir.Location.unknown():
        module = ir.Module.create()
        with ir.InsertionPoint(module.body), ir.InsertionPoint(irdl.dialect(dialect).body):
            yield
        irdl.load_dialects(module)  # Only IRDL's verifier minds a name with capitals or dots.
    _ours.add(dialect)
    declare_classless(dialect)


def load_dialect(dialect: str) -> None:
    """Make sure that the context has a dialect of ours, if only an empty one."""
    with contextlib.nullcontext() if dialect in _ours else extending(dialect):
        pass
