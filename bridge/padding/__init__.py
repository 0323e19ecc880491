"""Sizes that are not fixed, in tensors that are. Each is padded to a bound, and a count says how much is real."""
