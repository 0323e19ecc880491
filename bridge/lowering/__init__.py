"""From the FX graph to the hybrid IR, and from there to StableHLO."""
