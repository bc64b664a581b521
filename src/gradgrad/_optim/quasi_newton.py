"""The iteration of a quasi-Newton method: a direction, a line search, and an update."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from gradgrad._ir.location import user_location
from gradgrad._optim import ranks
from gradgrad._optim.base import SecondOrder, as_number
from gradgrad._optim.line_search import SearchResult, Trial, search
from gradgrad._optim.stalls import cause_of_stall
from gradgrad._optim.weights import Weights

# A line search first aims at this multiple of the recent falls of the loss.
_AMBITION = 1.6


class InverseHessian(Protocol):
    """An estimate that keeps all it knows in a dict, which is empty until its first update."""

    def direction(self, gradient: Tensor) -> Tensor:
        """The estimate times `-gradient`."""

    def update(
        self, direction: Tensor, length: float, before: Tensor, after: Tensor
    ) -> Tensor | None:
        """Learn from a move and the gradients at its ends. Gives the next direction, if it can."""


class Point(NamedTuple):
    weights: Tensor
    loss: float
    gradient: Tensor
    grads: list[Tensor | None]  # Each `.grad`, as the closure left it.


class _Objective:
    """The user's closure, as a function of one vector."""

    def __init__(self, closure: Callable[[], Any], weights: Weights) -> None:
        self._closure, self.weights = closure, weights
        self.shared = ranks.rank_count() > 1
        grads = [p.grad for p in weights.parameters]
        self.accepted = self.latest = Point(weights.read(), math.nan, torch.empty(0), grads)

    def at(self, vector: Tensor) -> Point:
        weights = self.weights
        weights.write(vector)
        for p in weights.parameters:
            p.grad = None
        returned = self._closure()
        grads = [p.grad for p in weights.parameters]
        loss, gradient = as_number(returned), weights.joined(grads)
        if self.shared:
            loss, gradient = ranks.averaged(loss, gradient)
        self.latest = Point(vector, loss, gradient, grads)
        return self.latest

    def along(self, direction: Tensor, fall: float) -> SearchResult:
        """Search from the accepted point. The first trial aims to lower the loss by `fall`."""
        start = self.accepted
        if self.shared:
            direction.copy_(ranks.of_first_rank(direction))

        def trial(length: float) -> Trial:
            point = self.at(torch.add(start.weights, direction, alpha=length))
            return Trial(length, point.loss, torch.dot(point.gradient, direction).item(), point)

        def shortest() -> float:
            ratios = start.weights.abs() / direction.abs()
            return self.weights.epsilon * ratios.nan_to_num(math.inf).min().item()

        origin = Trial(0.0, start.loss, torch.dot(start.gradient, direction).item(), start)
        return search(trial, origin, fall, shortest)

    def restore(self) -> None:
        self.weights.write(self.accepted.weights)
        for p, grad in zip(self.weights.parameters, self.accepted.grads, strict=True):
            p.grad = grad


class QuasiNewton(SecondOrder):
    def _inverse_hessian(self, state: dict[str, Any], weights: Weights) -> InverseHessian:
        raise NotImplementedError

    def step(self, closure: Callable[[], Any]) -> Tensor:  # type: ignore[override]
        """Make up to `max_iter` iterations, and give the loss at the weights that they end on.

        `closure` computes the loss, calls `backward()` on it, and returns it.
        """
        self._check_closure(closure)
        iterations, weights = self._option("max_iter"), self._begin()
        objective = _Objective(closure, weights)
        ranks.refuse_unequal(objective.accepted.weights, self._method)
        try:
            with torch.enable_grad():
                self._start(objective)
                self._iterate(objective, iterations)
        finally:
            objective.restore()
        self._end(objective.accepted.loss, weights)
        return objective.accepted.weights.new_tensor(objective.accepted.loss)

    def _start(self, objective: _Objective) -> None:
        self._first_loss(lambda: objective.at(objective.accepted.weights).loss, objective.weights)
        start = objective.latest
        if not objective.shared and all(grad is None for grad in start.grads):
            raise ValueError(
                f"{user_location()}: the closure gave no parameter a gradient. Call "
                "loss.backward() in it, and pass the optimizer the parameters that the loss uses."
            )
        if not start.gradient.isfinite().all():
            raise ValueError(
                f"{user_location()}: the gradient is not finite before {self._method} has moved "
                "the weights. gg.check(loss) names the operator behind it."
            )
        objective.accepted = start

    def _iterate(self, objective: _Objective, iterations: int) -> None:
        shared, weights = self._shared, objective.weights
        state = shared["curvature"]
        inverse = self._inverse_hessian(state, weights)
        direction = inverse.direction(objective.accepted.gradient) if state else None
        for _ in range(iterations):
            start, found = objective.accepted, None
            shared["n_iter"] += 1
            if direction is not None:
                found = objective.along(direction, _AMBITION * state.get("fall", math.inf))
            if direction is None or found is None or not found.best.length:
                direction = _steepest(start)
                found = objective.along(direction, math.inf)
                if not found.best.length:
                    self._stall_at(objective, found)
                    return
                # The estimate misled. Had this search failed too, it would serve for new points.
                state.clear()
            best = found.best
            objective.accepted = best.point
            direction = inverse.update(direction, best.length, start.gradient, best.point.gradient)
            if state:
                # Both estimates err towards long moves, so a whole one would often be refused.
                fall = start.loss - best.loss
                state["fall"] = state.get("fall", fall) ** 0.7 * fall**0.3

    def _stall_at(self, objective: _Objective, found: SearchResult) -> None:
        start, self._last_loss = objective.accepted, None
        # Noise that began in mid-step would otherwise pass for rounding.
        self._first_loss(lambda: objective.at(start.weights).loss, objective.weights)
        outcomes = [
            (-found.best.slope * t.length, t.loss - start.loss if t.is_finite() else math.nan)
            for t in found.rejected
        ]
        self._shared["stall"] = cause_of_stall(
            start.loss, start.gradient, start.weights, outcomes, objective.weights.epsilon
        )


def _steepest(point: Point) -> Tensor:
    """Downhill, by a distance that does not depend on the scale of the loss."""
    largest = point.gradient.abs().max()
    if not largest:
        return point.gradient.clone()
    direction = point.gradient / largest  # The norm of a tiny gradient would underflow.
    distance = 0.01 * max(point.weights.norm().item(), 1.0)
    return direction * (-distance / direction.norm().item())
