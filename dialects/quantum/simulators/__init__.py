"""Lowering registers to simulators: the protocol, the choice of method, and a folder for each method."""
