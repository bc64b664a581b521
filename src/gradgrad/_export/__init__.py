"""A function that takes derivatives, as a `torch.export` program that needs only PyTorch."""
