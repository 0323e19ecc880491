"""Python's own `if`, `while` and `for` on run-time values.

A capture that stops where Python needs a tensor's value runs again with that function rewritten. `functions` swaps its
code, `jumps`, `liveness` and `syntax` make the new code, and that calls `operators`, which records the regions.
"""
