"""Levenberg and Marquardt's method, with moves that follow the curve of the residuals.

The damped move is the minimum of |r(w + v)|² + λ |v|² if the residuals r are straight. They are
not, and a narrow valley then allows only short moves. So the move is corrected with the residuals
at its end, again and again, by the matrix that is already factored. The first correction is the
geodesic acceleration of Transtrum and Sethna; Anderson's method speeds up the rest.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from gradgrad._ir.location import user_location
from gradgrad._optim import ranks
from gradgrad._optim.linearisation import Linearisation
from gradgrad._optim.stalls import cause_of_stall
from gradgrad._optim.systems import Solver, System
from gradgrad._optim.weights import Weights

# As fractions of the sum of all curvatures.
_FIRST_DAMPING = 1e-3
_LEAST_DAMPING = 1e-24
_DOWN, _UP = 3, 2  # The damping after a move that lowered the loss, and after one that did not.
# After a move that needed more corrections than this, the damping falls by less.
_FEW_CORRECTIONS, _MOST_CORRECTIONS = 6, 24
_MOST_TRIALS = 40
# A correction fails unless it lowers the loss by `_GAIN`. Corrections end after `_PATIENCE`
# failures. A failure counts for more once the move is good enough, and a success makes up for some.
_GAIN, _PATIENCE, _LATE_FAILURE, _SUCCESS = 0.98, 3, 1.5, 0.5


class Walk:
    """The iterations of one step. They write to `shared`, the optimizer's state."""

    def __init__(self, weights: Weights, shared: dict[str, Any]) -> None:
        self.weights, self.accepted, self.scale = weights, weights.read(), 0.0
        self._shared = shared
        self._start = self.accepted, shared["n_iter"], dict(shared["curvature"])

    def start_again(self) -> None:
        self.accepted, iteration, state = self._start
        self._shared.update(n_iter=iteration, curvature=dict(state), stall=None)

    def iterate(
        self,
        iterations: int,
        linear: Linearisation,
        linearise: Callable[[Tensor], Linearisation],
        evaluate: Callable[[Tensor], Tensor],
    ) -> None:
        """`linear` is at the accepted point. The two functions take any point."""
        shared, state = self._shared, self._shared["curvature"]
        for iteration in range(iterations):
            linear = linearise(self.accepted) if iteration else linear
            system = System(linear, self.weights, state.get("rank", 0.0), shared["n_iter"])
            shared["n_iter"] += 1
            if math.isfinite(system.scale) and system.gradient.isfinite().all():
                self.scale = system.scale
                shared["stall"] = self._advance(system, evaluate, state)
            elif iteration:
                shared["stall"] = "non-finite"
            else:
                raise ValueError(
                    f"{user_location()}: the Jacobian is not finite before GaussNewton has moved "
                    "the weights. gg.check(loss) names the operator behind it."
                )
            if shared["stall"]:
                return
            del system  # Two matrices need not be held at once.

    def _loss(self, residual: Tensor) -> float:
        return ranks.total(residual.dot(residual).item(), self.weights.device)

    def _advance(
        self, system: System, evaluate: Callable[[Tensor], Tensor], state: dict[str, Any]
    ) -> str | None:
        """Lower the loss, or else give the kind of stall."""
        weights, loss = self.weights, self._loss(system.residual)
        outcomes: list[tuple[float, float]] = []
        damping = state.get("damping", _FIRST_DAMPING * system.scale)
        # Damping from other points may be too strong to move at all, or lost in rounding.
        damping = min(max(damping, system.scale * _LEAST_DAMPING), system.scale)
        for trial in range(_MOST_TRIALS if system.gradient.any() else 0):
            if (solver := system.solver(damping)) is not None:
                promise = -2 * ranks.of_first_rank(system.gradient.dot(solver.move)).item()
                if 0 <= promise <= weights.epsilon * loss:
                    break
                losses, point = self._corrected(solver, evaluate, len(system.residual), loss)
                if (lowest := min(losses)) < loss:
                    self.accepted = point
                    needed = next(count for count, each in enumerate(losses) if each < loss)
                    down = _DOWN ** min(_FEW_CORRECTIONS / max(needed, 1), 1)
                    state.update(damping=damping / down, rank=solver.rank)
                    return None
                outcomes.append((promise, lowest - loss if lowest < math.inf else math.nan))
            damping *= _UP if trial < 4 else 8
        return cause_of_stall(loss, 2 * system.gradient, self.accepted, outcomes, weights.epsilon)

    def _corrected(
        self, solver: Solver, evaluate: Callable[[Tensor], Tensor], entries: int, before: float
    ) -> tuple[list[float], Tensor]:
        """The loss at the end of the move and of each correction, and the weights at the lowest."""
        start, move = self.accepted, solver.move
        losses, lowest, best, failures = [], math.inf, start, 0.0
        moves: list[Tensor] = []
        corrections: list[Tensor] = []
        while True:
            point = ranks.of_first_rank((start + move).to(start.dtype))
            residual = evaluate(point)
            loss = self._loss(residual)
            losses.append(loss if loss < math.inf else math.inf)
            if loss < _GAIN * lowest:
                failures = max(failures - _SUCCESS, 0)
            else:
                failures += _LATE_FAILURE if lowest < before else 1
            if loss < lowest:
                lowest, best = loss, point
            # A mask that depends on the weights may pick another number of entries.
            other = ranks.total(len(residual) != entries, start.device)
            ended = failures >= _PATIENCE or len(moves) == _MOST_CORRECTIONS
            if ended or other or not loss < math.inf:
                return losses, best
            moves.append(solver.corrected(residual, move))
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
