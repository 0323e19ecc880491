"""Dialects that plug into the bridge through its public extension interface."""
