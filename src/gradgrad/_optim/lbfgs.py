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
        max_iter: The most iterations in one step.
        history_size: How many moves to remember. Each takes two copies of the weights.
    """

    _method = "LBFGS"

    def __init__(self, params: ParamsT, *, max_iter: int = 20, history_size: int = 50) -> None:
        super().__init__(params, max_iter=max_iter, history_size=history_size)

    def _inverse_hessian(self, state: dict[str, Any], weights: Weights) -> "_History":
        size = self._option("history_size")
        if state and len(state["moves"]) != size:
            state.clear()
        for name in ("moves", "changes", "inverse") if state else ():
            state[name] = state[name].to(weights.device, weights.dtype)
        return _History(state, size)


class _History:
    """A ring of moves s and changes of gradient y, each pair scaled so that s·y = 1.

    `inverse` inverts the matrix of products sᵢ·yⱼ with i no newer than j. That matrix is
    triangular in order of age, so forgetting the oldest pair only clears its row.
    """

    def __init__(self, state: dict[str, Any], size: int) -> None:
        self._state, self._size = state, size

    def direction(self, gradient: Tensor) -> Tensor:
        state = self._state
        moves, changes, inverse = state["moves"], state["changes"], state["inverse"]
        first = torch.mv(inverse, torch.mv(moves, gradient))
        guess = torch.addmv(gradient, changes.T, first, beta=-state["scale"], alpha=state["scale"])
        second = torch.mv(inverse.T, torch.addmv(first, changes, guess))
        return guess.addmv_(moves.T, second, alpha=-1)

    def update(
        self, direction: Tensor, length: float, before: Tensor, after: Tensor
    ) -> Tensor | None:
        state, change = self._state, after - before
        product = length * torch.dot(direction, change).item()
        if not product > 0:
            return self.direction(after) if state else None
        if not state:
            moves, changes = (after.new_zeros(self._size, len(after)) for _ in range(2))
            inverse = after.new_zeros(self._size, self._size)
            state.update(moves=moves, changes=changes, inverse=inverse, scale=1.0, slot=0)
        slot, inverse, factor = state["slot"], state["inverse"], product**-0.5
        # Until its column is written, a slot whose row is clear takes no part. So Ctrl-C is safe.
        inverse[slot].zero_()
        move = torch.mul(direction, length * factor, out=state["moves"][slot])
        change = torch.mul(change, factor, out=state["changes"][slot])
        column = torch.mv(inverse, torch.mv(state["moves"], change)).neg_()
        column[slot] = 1
        inverse[:, slot] = column
        # The usual s·y / y·y follows the stiffest direction, and crawls along all the others.
        scale = math.sqrt(torch.dot(move, move).item() / torch.dot(change, change).item())
        state.update(scale=scale, slot=(slot + 1) % self._size)
        return self.direction(after)
