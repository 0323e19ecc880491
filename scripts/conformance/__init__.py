"""Runs PyTorch's OpInfo samples through `bridge.compile`, and compares the results with eager."""
