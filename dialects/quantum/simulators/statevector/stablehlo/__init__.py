"""The simulator in StableHLO alone."""

from dialects.quantum.simulators.statevector.stablehlo.algebra import conjugate_transpose
from dialects.quantum.simulators.statevector.stablehlo.simulator import StablehloSimulator
