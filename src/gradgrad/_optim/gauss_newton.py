"""Levenberg and Marquardt's method, with moves that follow the curve of the residuals.

The damped move is the minimum of |r(w + v)|² + λ |v|² if the residuals r are straight. They are
not, and a narrow valley then allows only short moves. So the move is corrected with the residuals
at its end, again and again, by the matrix that is already factored. The first correction is the
geodesic acceleration of Transtrum and Sethna; Anderson's method speeds up the rest.
"""

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from gradgrad._ir.location import user_location
from gradgrad._optim.base import SecondOrder
from gradgrad._optim.linearisation import check_callable
from gradgrad._optim.ranks import rank_count
from gradgrad._optim.stalls import cause_of_stall
from gradgrad._optim.systems import Solver, System, scaled, system_for
from gradgrad._optim.weights import Weights

if TYPE_CHECKING:
    from gradgrad._optim.residuals import Residuals

# As fractions of the largest curvature.
_FIRST_DAMPING = 1e-2
_LEAST_DAMPING = 1e-20
_DOWN, _UP = 3, 2  # The damping after a move that lowered the loss, and after one that did not.
_MOST_TRIALS = 40
_MOST_CORRECTIONS = 16
# Corrections end when this many have each failed to lower the loss by this factor.
_PATIENCE, _GAIN = 3, 0.98


class GaussNewton(SecondOrder):
    """Minimises the sum of the mean squares of residuals, from their Jacobian by the weights.

    Args:
        params: Parameters, or groups of them.
        max_iter: The most iterations in one step.
    """

    _method = "GaussNewton"

    def __init__(self, params: ParamsT, *, max_iter: int = 10) -> None:
        super().__init__(params, max_iter=max_iter)

    def step(self, residuals: Callable[[], Any] | None = None) -> Tensor:  # type: ignore[override]
        """Make up to `max_iter` iterations, and give the loss at the weights that they end on.

        `residuals` takes no arguments, and returns a tensor or a pytree of tensors that should be
        zero. It does not call `backward()`.
        """
        check_callable(residuals)
        assert residuals is not None
        if rank_count() > 1:
            raise RuntimeError(
                f"{user_location()}: GaussNewton runs in one process, and torch.distributed has "
                f"{rank_count()}. Use gg.optim.Broyden or gg.optim.LBFGS, which keep ranks in step."
            )
        # The compiler takes a while to import, and most programs never come here.
        from gradgrad._optim.residuals import Residuals

        iterations, weights = self._option("max_iter"), self._begin()
        walk = _Walk(Residuals(residuals, weights), weights)
        try:
            with torch.inference_mode(False):
                self._iterate(walk, iterations)
                # The next step recognises a repeatable function by these bits.
                loss = _loss(walk.residuals.called(), weights)
        finally:
            weights.write(walk.accepted)
        self._end(loss, weights)
        return walk.accepted.new_tensor(loss)

    def _iterate(self, walk: "_Walk", iterations: int) -> None:
        shared, weights, residuals = self._shared, walk.weights, walk.residuals
        state = shared["curvature"]
        linear = residuals.linearised()
        first = [linear.values]
        self._first_loss(
            lambda: _loss(first.pop() if first else residuals.called(), weights), weights
        )
        for iteration in range(iterations):
            # A loss is compared only with others that were rounded in the same way.
            if iteration or residuals.replays:
                linear = residuals.linearised()
            system = system_for(linear, weights, state.get("damping", 0.0))
            shared["n_iter"] += 1
            if math.isfinite(system.scale) and system.gradient.isfinite().all():
                found = walk.advance(system, state.get("damping", _FIRST_DAMPING * system.scale))
            elif iteration:
                found = "non-finite"
            else:
                raise ValueError(
                    f"{user_location()}: the Jacobian is not finite before GaussNewton has moved "
                    "the weights. gg.check(loss) names the operator behind it."
                )
            if isinstance(found, str):
                self._last_loss = None
                self._first_loss(lambda: _loss(residuals.called(), weights), weights)
                shared["stall"] = found
                return
            state["damping"] = found
            del system  # Two matrices need not be held at once.


def _loss(values: list[Tensor], weights: Weights) -> float:
    residual = scaled(values, weights.wide)
    return residual.dot(residual).item()


class _Walk:
    def __init__(self, residuals: "Residuals", weights: Weights) -> None:
        self.residuals, self.weights = residuals, weights
        self.accepted = weights.read()

    def advance(self, system: System, damping: float) -> float | str:
        """Lower the loss. Gives the next damping, or else the kind of stall."""
        weights, start = self.weights, self.accepted
        loss = system.residual.dot(system.residual).item()
        outcomes: list[tuple[float, float]] = []
        # Damping from other points may be too strong to move at all, or lost in rounding.
        damping = min(max(damping, system.scale * _LEAST_DAMPING), system.scale)
        for trial in range(_MOST_TRIALS if system.gradient.any() else 0):
            if (solve := system.solver(damping)) is not None:
                move = solve(system.residual, torch.zeros_like(system.gradient))
                promise = -2 * system.gradient.dot(move).item()
                if 0 <= promise <= weights.epsilon * loss:
                    break
                lowest, point = self._lowest(solve, move, len(system.residual))
                if lowest < loss:
                    self.accepted = point
                    weights.write(point)
                    return damping / _DOWN
                outcomes.append((promise, lowest - loss if lowest < math.inf else math.nan))
            damping *= _UP if trial < 4 else 8
        return cause_of_stall(loss, 2 * system.gradient, start, outcomes, weights.epsilon)

    def _lowest(self, solve: Solver, move: Tensor, entries: int) -> tuple[float, Tensor]:
        """The lowest loss at the end of `move` or of its corrections, and the weights there."""
        weights, start = self.weights, self.accepted
        lowest, best, failures = math.inf, start, 0
        moves: list[Tensor] = []
        corrections: list[Tensor] = []
        while True:
            point = (start + move).to(start.dtype)
            weights.write(point)
            residual = scaled(self.residuals.values(), weights.wide)
            weights.write(start)
            loss = residual.dot(residual).item()
            failures += not loss < _GAIN * lowest
            if loss < lowest:
                lowest, best = loss, point
            # A mask that depends on the weights may pick another number of entries.
            comparable = math.isfinite(loss) and len(residual) == entries
            if failures == _PATIENCE or len(moves) == _MOST_CORRECTIONS or not comparable:
                return lowest, best
            moves.append(solve(residual, move))
            corrections.append(moves[-1] - move)
            move = _mixed(torch.stack(moves), torch.stack(corrections))


def _mixed(moves: Tensor, corrections: Tensor) -> Tensor:
    """Anderson's mix of the moves: the one whose mix of corrections is smallest."""
    differences = corrections[:-1] - corrections[-1]
    lengths = differences.norm(dim=1).clamp(min=torch.finfo(moves.dtype).tiny)
    units = differences / lengths[:, None]
    gram = units @ units.T
    gram.diagonal().add_(1e3 * torch.finfo(moves.dtype).eps)
    shares = torch.linalg.solve_ex(gram, units @ corrections[-1])[0] / lengths
    mixed = moves[-1] - shares @ (moves[:-1] - moves[-1])
    return mixed if mixed.isfinite().all() else moves[-1]
