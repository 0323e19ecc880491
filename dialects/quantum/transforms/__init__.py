"""Rewrites from circuits to circuits."""
