"""The only modules that touch private names of torch, jax and torch-mlir: one for each library."""
