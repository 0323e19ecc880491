"""`torch.library` ops as registered MLIR ops, with their types, verifiers and dialects."""
