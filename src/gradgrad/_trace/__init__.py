"""Pure function in, graph out."""
