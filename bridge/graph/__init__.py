"""The FX half of the compiler: its graphs, their region ops, tracing and the passes."""
