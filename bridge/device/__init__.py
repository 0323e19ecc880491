"""A named PyTorch device whose ops run on one of the compiler's targets."""
