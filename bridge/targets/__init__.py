"""Where a program runs. `resolve_target` turns any value of `target=` into a `Target`."""

from bridge.targets import cpu, mesh  # Importing them fills the tables.
from bridge.targets.protocol import Target, named_targets, resolve_target

__all__ = ["Target", "named_targets", "resolve_target"]
