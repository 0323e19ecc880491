"""The forms that the `cpu` target gives to ops on which XLA is slow: native kernels and LAPACK."""
