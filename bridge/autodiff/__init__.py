"""Reverse-mode differentiation of a captured graph. PyTorch supplies each op's formula; regions are reversed here."""
