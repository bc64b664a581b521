"""Graphs, primitives, sizes and source lines."""
