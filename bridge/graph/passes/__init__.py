"""The passes on FX graphs, one to a file."""
