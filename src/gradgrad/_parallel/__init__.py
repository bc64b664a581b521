"""Keeping PyTorch's distributed wrappers right when a loss holds a derivative."""
