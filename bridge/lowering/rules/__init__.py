"""Rules from ATen to StableHLO, one file to a family of ops. Importing a file enters its rules in the table."""

from bridge.lowering.rules import (
    arithmetic,
    attention,
    contractions,
    convolution,
    creation,
    indexing,
    normalization,
    numbers,
    ordering,
    pointwise,
    pooling,
    primitives,
    random,
    reductions,
    strides,
    views,
)
