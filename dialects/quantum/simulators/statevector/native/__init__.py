"""The native simulator: vector kernels generated for this CPU, which XLA calls on one buffer, in place."""
