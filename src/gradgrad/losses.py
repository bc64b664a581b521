"""Ready-made losses: gradient penalties, Jacobian penalties and adversarial training."""

from gradgrad._losses import penalties as _penalties
from gradgrad._record import operators as _recorded

adversarial = _recorded.recorded_adversarial
gradient_penalty = _recorded.operator(_penalties.gradient_penalty, __name__)
jacobian_penalty = _recorded.operator(_penalties.jacobian_penalty, __name__)

__all__ = ["adversarial", "gradient_penalty", "jacobian_penalty"]
