"""Running lowered modules on XLA."""
