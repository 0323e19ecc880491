"""The simulator in StableHLO alone."""
