"""Guards: what a compiled call assumes of the Python state that the program read, and what it writes there.

During capture, `monitor` notes the names in the bytecode of each function that starts. A `snapshot` follows just those
names from the callable, and records each mutable `holder` on the way. Comparing it afterwards gives the program's
`writes`, and `checks` tells quickly, before each call, whether it still holds.
"""
