"""The library's own errors. Bad arguments raise `TypeError` or `ValueError` instead."""

__all__ = ["DerivativeError", "NotDifferentiableError", "RowsCoupledError", "StaleGraphError"]


class DerivativeError(RuntimeError):
    """A derivative cannot be given as asked. The message says where, and what to write instead."""


class NotDifferentiableError(DerivativeError, NotImplementedError):
    """An operator or a custom Function lacks a derivative that is needed."""


class RowsCoupledError(DerivativeError):
    """A derivative at each point was asked of a function that mixes the rows of its batch."""


class StaleGraphError(DerivativeError):
    """A graph was used after a backward pass freed it, or after a tensor that it saved changed."""
