"""One module for each tool, run in that tool's environment. `prepare(workload)` gives a call, or None if it cannot."""
