"""The second-order optimizers, against those of PyTorch and SciPy."""
