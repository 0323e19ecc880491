"""Growing the context with dialects, types and ops, through IRDL."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator

from torch_mlir import ir
from torch_mlir.dialects import irdl

from bridge.adapters.mlir import declare_classless

# Dialects that load on demand, so that the context cannot yet tell they are taken.
_RESERVED = frozenset({"check", "interpreter", "mhlo", "sdy", "vhlo"})
_CLASH_PREFIX = "torch_"
_ours: set[str] = set()


def identifier(name: str) -> str:
    """`name` in the lower-case words that IRDL allows."""
    words = re.findall(r"[a-z0-9]+", re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", name).lower())
    joined = "_".join(words)
    return joined if joined[:1].isalpha() else f"x{joined}"


def dialect_name(namespace: str) -> str:
    """The dialect for a `torch.library` namespace: its own name, unless MLIR has taken that."""
    name = identifier(namespace)
    taken = name in _RESERVED or (name not in _ours and ir.Context.current.is_dialect_loaded(name))
    return _CLASH_PREFIX + name if taken else name


@contextlib.contextmanager
def extending(dialect: str) -> Iterator[None]:
    """Load the IRDL definitions built inside this into `dialect`. Loading one twice crashes MLIR."""
    with ir.Location.unknown():
        module = ir.Module.create()
        with ir.InsertionPoint(module.body), ir.InsertionPoint(irdl.dialect(dialect).body):
            yield
        module.operation.verify()
        irdl.load_dialects(module)
    _ours.add(dialect)
    declare_classless(dialect)
