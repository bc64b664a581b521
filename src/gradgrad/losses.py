"""Ready-made losses: gradient penalties, Jacobian penalties and adversarial training."""

from gradgrad._losses.adversarial import adversarial
from gradgrad._losses.penalties import gradient_penalty, jacobian_penalty

__all__ = ["adversarial", "gradient_penalty", "jacobian_penalty"]
