"""Sizes that change from call to call: declaring them, their constraints, and specializing to them."""
