"""MLIR itself: the context, element types, locations, traversal, passes and text."""
