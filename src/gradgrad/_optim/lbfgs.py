"""L-BFGS in the compact form of Byrd, Nocedal and Schnabel, which has no loop over the history."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from gradgrad._optim.quasi_newton import QuasiNewton
from gradgrad._optim.weights import Weights


class LBFGS(QuasiNewton):
    """Limited-memory BFGS with a strong Wolfe line search, for models of any size.

    Args:
        params: Parameters, or groups of them.
        lr: Has no effect. Trainers pass it, and their schedulers change it.
        max_iter: The most iterations in one step.
        history_size: How many moves to remember. Each takes two copies of the weights.
    """

    _method = "LBFGS"

    def __init__(
        self, params: ParamsT, lr: float = 1.0, *, max_iter: int = 20, history_size: int = 50
    ) -> None:
        super().__init__(params, lr, max_iter=max_iter, history_size=history_size)

    def _inverse_hessian(self, state: dict[str, Any], weights: Weights) -> "_CurvaturePairs":
        size = self._option("history_size")
        if state and len(state["moves"]) != size:
            state.clear()
        for name in ("moves", "changes", "inverse") if state else ():
            state[name] = state[name].to(weights.device, weights.dtype)
        return _CurvaturePairs(state, size)


class _CurvaturePairs:
    """A ring of moves s and changes of gradient y, each pair scaled so that s·y = 1.

    `inverse` inverts the matrix of products sᵢ·yⱼ with i no newer than j. That matrix is
    triangular in order of age, so forgetting the oldest pair only clears its row.

    The loss has just emptied the processor's caches, so each further kind of operator costs more
    here than its arithmetic does. Hence the few kinds, and the views that are made once.
    """

    def __init__(self, state: dict[str, Any], size: int) -> None:
        self._state, self._size = state, size
        if state:
            self._view()

    def _view(self) -> None:
        self._matrices = [self._state[name] for name in ("moves", "changes", "inverse")]
        self._transposes = [matrix.T for matrix in self._matrices]
        self._rows = [matrix.unbind() for matrix in (*self._matrices, self._transposes[2])]
        like = self._matrices[2]
        self._units = torch.eye(self._size, dtype=like.dtype, device=like.device).unbind()

    def direction(self, gradient: Tensor) -> Tensor:
        (moves, changes, inverse), scale = self._matrices, self._state["scale"]
        moves_t, changes_t, inverse_t = self._transposes
        first = torch.mv(inverse, torch.mv(moves, gradient))
        guess = torch.addmv(gradient, changes_t, first, beta=-scale, alpha=scale)
        second = torch.mv(inverse_t, torch.addmv(first, changes, guess))
        return torch.addmv(guess, moves_t, second, alpha=-1)

    def update(
        self, direction: Tensor, length: float, before: Tensor, after: Tensor
    ) -> Tensor | None:
        state, change = self._state, torch.add(after, before, alpha=-1)
        product = length * torch.dot(direction, change).item()
        if not product > 0:
            return self.direction(after) if state else None
        if not state:
            moves, changes = (after.new_zeros(self._size, len(after)) for _ in range(2))
            inverse = after.new_zeros(self._size, self._size)
            state.update(moves=moves, changes=changes, inverse=inverse, scale=1.0, slot=0)
            self._view()
        (moves, _, inverse), slot, factor = self._matrices, state["slot"], product**-0.5
        s, y, row, column = (rows[slot] for rows in self._rows)
        # Until its column is written, a slot whose row is clear takes no part. So Ctrl-C is safe.
        row.zero_()
        torch.mul(direction, length * factor, out=s)
        torch.mul(change, factor, out=y)
        column.copy_(torch.addmv(self._units[slot], inverse, torch.mv(moves, y), alpha=-1))
        # The usual s·y / y·y follows the stiffest direction, and crawls along all the others.
        state["scale"] = math.sqrt(torch.dot(s, s).item() / torch.dot(y, y).item())
        state["slot"] = (slot + 1) % self._size
        return self.direction(after)
