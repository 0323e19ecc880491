"""The objects that `bridge.export` and `bridge.compile` return."""
