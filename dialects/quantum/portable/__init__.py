"""The simulator in StableHLO alone."""

from dialects.quantum.portable.algebra import conjugate_transpose
from dialects.quantum.portable.simulator import PortableSimulator
