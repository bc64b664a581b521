"""Python function in, graph out."""
