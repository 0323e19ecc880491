"""Targets of the user's own: a table of primitives or a compiler of the MLIR module, and the tools to write one."""

from bridge.backends import target  # Importing it makes backends targets.
from bridge.backends.conformance import Conformance, check_conformance
from bridge.backends.differences import Difference, first_difference
from bridge.backends.inspection import graph_of, missing_primitives
from bridge.backends.interface import Backend, register_backend
from bridge.backends.prims import to_prims
from bridge.backends.reduction import Spec, primitive_set

__all__ = [
    "Backend",
    "Conformance",
    "Difference",
    "Spec",
    "check_conformance",
    "first_difference",
    "graph_of",
    "missing_primitives",
    "primitive_set",
    "register_backend",
    "to_prims",
]
