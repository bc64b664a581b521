"""Taylor mode: push derivatives forward along the autograd graph of one ordinary evaluation."""

from gradgrad._taylor import bilinear, composite, elementwise, linear  # noqa: F401  (the rules)
from gradgrad._taylor.channels import (
    LAPLACIAN,
    MAX_ORDER,
    SLOPES,
    ChannelPlan,
    Channels,
    Polynomial,
    plan_channels,
)
from gradgrad._taylor.engine import Propagation, propagate
from gradgrad._taylor.jets import Jet, weighted_sum

__all__ = [
    "LAPLACIAN",
    "MAX_ORDER",
    "SLOPES",
    "ChannelPlan",
    "Channels",
    "Jet",
    "Polynomial",
    "Propagation",
    "plan_channels",
    "propagate",
    "weighted_sum",
]
