"""Train on losses that hold derivatives: right at every order, and compiled."""

from gradgrad import errors
from gradgrad._core.mode import higher_order
from gradgrad._core.registry import register

from gradgrad import _twins  # noqa: F401  # isort: skip  (importing it fills the registry)

__all__ = ["errors", "higher_order", "register"]
