"""From a Python callable to a functional FX graph of ops that have rules."""
