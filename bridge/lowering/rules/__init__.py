"""Rules from ATen to StableHLO, one file to a family of ops. Importing a file enters its rules in the table."""

from bridge.lowering.rules import arithmetic, contractions, creation, indexing, numbers, pointwise, reductions, views
