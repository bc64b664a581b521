"""A twin for each operator that PyTorch cannot differentiate again, a file for each family."""
