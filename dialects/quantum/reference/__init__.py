"""The ops in eager PyTorch: the reference that the compiled simulators are checked against."""
