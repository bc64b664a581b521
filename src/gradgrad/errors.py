"""The library's own errors. Bad arguments raise `TypeError` or `ValueError` instead."""

__all__ = ["DerivativeError"]


class DerivativeError(RuntimeError):
    """A derivative cannot be given as asked. The message says where, and what to write instead."""
