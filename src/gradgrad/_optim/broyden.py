"""The self-scaled Broyden method of Al-Baali, as Urbán, Stefanou and Pons use it for PDEs."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from gradgrad._ir.location import user_location
from gradgrad._optim.memory import capacity
from gradgrad._optim.quasi_newton import QuasiNewton
from gradgrad._optim.weights import Weights

# Left alone, the matrix grows without bound in directions where the loss is flat. The weights drift
# along those, and the network turns sharp enough to meet an equation only at its points. So each
# update is told of this much more curvature in every direction, as a share of that along the move.
_DAMPING = 0.3
# Once moves gain this little next to the largest gain, the fit is settled, and damping slows it.
_SETTLED = 1e-10


class Broyden(QuasiNewton):
    """A dense quasi-Newton method that rescales its matrix, for up to some thousands of weights.

    Args:
        params: Parameters, or groups of them. The matrix takes 8 bytes for each pair of weights.
        lr: Has no effect. Trainers pass it, and their schedulers change it.
        max_iter: The most iterations in one step.
    """

    _method = "Broyden"

    def __init__(self, params: ParamsT, lr: float = 1.0, *, max_iter: int = 20) -> None:
        super().__init__(params, lr, max_iter=max_iter)

    def _check_size(self, weights: Weights) -> None:
        needed, present = weights.count**2 * weights.wide.itemsize, capacity(weights.device)
        # Saving the state makes a copy.
        if 2 * needed > present:
            raise ValueError(
                f"{user_location()}: for {weights.count:,} weights, Broyden's matrix would take "
                f"{needed / 1e9:,.1f} GB, which is over half of the {present / 1e9:,.1f} GB here. "
                "Use gg.optim.LBFGS(params)."
            )

    def _inverse_hessian(self, state: dict[str, Any], weights: Weights) -> "_Dense":
        if state:
            state["matrix"] = state["matrix"].to(weights.device, weights.wide)
        return _Dense(state, weights.wide)


class _Dense:
    def __init__(self, state: dict[str, Any], dtype: torch.dtype) -> None:
        self._state, self._dtype = state, dtype

    def direction(self, gradient: Tensor) -> Tensor:
        return torch.mv(self._state["matrix"], gradient.to(self._dtype)).neg_().to(gradient.dtype)

    def update(
        self, direction: Tensor, length: float, before: Tensor, after: Tensor
    ) -> Tensor | None:
        state, dtype = self._state, after.dtype
        direction, before, after = (x.to(self._dtype) for x in (direction, before, after))
        if not state:
            # The multiple of the identity that gives the first direction.
            scale = (direction.norm() / before.norm()).item()
            state["matrix"] = torch.diag(torch.full_like(after, scale))
        matrix, move, change = state["matrix"], length * direction, after - before
        gain = move.dot(change).item()
        state["largest_gain"] = max(state.get("largest_gain", 0.0), gain)
        if gain > _SETTLED * state["largest_gain"]:
            change.add_(move * (_DAMPING * gain / move.dot(move)))
        pushed, image = torch.mv(matrix, after), torch.mv(matrix, change)
        sy, yhy = torch.dot(move, change).item(), torch.dot(image, change).item()
        sbs = -length * torch.dot(move, before).item()
        if not all(0 < x < math.inf for x in (sy, yhy, sbs)):
            return pushed.neg_().to(dtype)
        tau, phi = _scaling(sbs / sy, yhy / sy, len(move))
        # H ← (H - Hy Hyᵀ / yHy + φ yHy v vᵀ) / τ + s sᵀ / sy
        basis = torch.stack([move, image, move / sy - image / yhy])
        scaled = basis * basis.new_tensor([[1 / sy], [-1 / (tau * yhy)], [phi * yhy / tau]])
        matrix.addmm_(basis.T, scaled, beta=1 / tau)
        return pushed.addmv_(basis.T, torch.mv(scaled, after), beta=-1 / tau, alpha=-1).to(dtype)


def _scaling(b: float, h: float, size: int) -> tuple[float, float]:
    """The divisor τ of the old matrix, and the member φ of Broyden's family. (1, 1) is BFGS.

    `b` is sᵀH⁻¹s / sᵀy and `h` is yᵀHy / sᵀy. The other letters are those of arXiv:2405.04230.
    """
    a = b * h - 1
    if not a > 1e-12 or size == 1:  # Hy is along s, so all members of the family agree.
        return min(1, 1 / b), 1.0
    # h (1 - √(a / (1 + a))), in a form that does not cancel.
    rho = min(1, h / (1 + a + math.sqrt(a * (1 + a))))
    theta = max((rho - 1) / a, min(1 / rho, (1 - b) / b))
    sigma = max(1 + a * theta, rho)
    shrink, root = min(1, 1 / b), sigma ** (1 / (1 - size))
    tau = min(shrink * root, sigma) if theta <= 0 else shrink * min(root, 1 / theta)
    return tau, (1 - theta) / sigma
