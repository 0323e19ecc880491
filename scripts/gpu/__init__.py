"""Programs for a GPU: `emit` writes them, and `check` runs them wherever JAX is."""
