"""Circuits in the languages of other tools: the `qasm` and `catalyst` stages."""
