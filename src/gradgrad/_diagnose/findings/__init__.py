"""A file for each kind of fault that `check` looks for."""
