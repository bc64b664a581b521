"""Nested gradients to Taylor mode."""
