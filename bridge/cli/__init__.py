"""The `hlo-bridge` command."""
