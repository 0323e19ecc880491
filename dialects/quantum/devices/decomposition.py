"""The path by which pickles name `decompose_into`."""

from dialects.quantum.transforms.decompose import decompose_into

__all__ = ["decompose_into"]
