"""What a program says about derivatives, which torch.export would drop or fail on, as nodes of its graph."""
