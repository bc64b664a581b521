"""The user's function, as residuals at any weights."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradgrad._effects.walk import Makers
from gradgrad._effects.watchers import Watcher
from gradgrad._ir.location import Location, user_location
from gradgrad._optim.base import as_number
from gradgrad._optim.calls import OneCall, called
from gradgrad._optim.capture import capture
from gradgrad._optim.compiled import Compiled, compiled_from
from gradgrad._optim.linearisation import Linearisation, by_autograd, flat
from gradgrad._optim.programs import Form
from gradgrad._optim.squares import NotSquares, weighted_squares
from gradgrad._optim.weights import Weights, as_real, real_parts
from gradgrad._torch.interception import without_function_modes
from gradgrad._torch.pytree import tree_leaves

_MOST_TERMS = 32  # A result with more entries than this is not a stack of a loss's terms.


def entries(results: Sequence[Tensor], parameters: Sequence[Tensor]) -> list[Tensor]:
    """The results as they are. The real part of a complex entry comes before its imaginary part."""
    with without_function_modes():
        return [as_real(result) for result in results]


def mean_squares(results: Sequence[Tensor], parameters: Sequence[Tensor]) -> list[Tensor]:
    """The residuals whose squares add up to the mean squares of `results`."""
    with without_function_modes():
        return [part * max(r.numel(), 1) ** -0.5 for r in results for part in real_parts(r)]


class Reading(NamedTuple):
    """What the function itself gave."""

    loss: float  # A closure's may differ from the sum of the squares by a constant.
    residual: Tensor

    @property
    def squares(self) -> float:
        return self.residual.dot(self.residual).item()


class Residuals:
    """The user's function, for as long as nothing but the weights changes.

    `form` says what to make of the tensors that it returns. A closure's residuals are the squares
    behind the losses that it calls `backward()` on.
    """

    def __init__(
        self, function: Callable[[], Any], weights: Weights, form: Form, backend: str = "auto"
    ) -> None:
        self._function, self._weights, self._form = function, weights, form
        self._backend = backend
        self._first: Any = None

    def evaluated(self) -> Reading:
        """The function's own values, at the weights that the parameters hold."""
        call = called(self._call)
        return self._reading(call, self._residuals(call))

    def linearised(self) -> tuple[Reading, Linearisation, Compiled | None]:
        """The same with the Jacobian, and any programs that stand for this call."""
        weights = self._weights
        call, captured = capture(self._call)
        residuals, compiled = self._residuals(call), None
        if not call.losses and self._form is mean_squares:
            _refuse_losses(call.results, weights)
        if captured is not None:
            self._first = self._first or captured[:3]
            form = weighted_squares if call.losses else self._form
            # A recording that changes with the weights would be compiled for a single use.
            backend = self._backend if captured[:3] == self._first else None
            compiled = compiled_from(captured, form, residuals, weights, backend=backend)
        linear = (
            compiled.linearised(weights.read()) if compiled else by_autograd(residuals, weights)
        )
        return self._reading(call, residuals), linear, compiled

    def _call(self) -> Any:
        """Each `.grad` is left as one call of a closure makes it, and otherwise as it was."""
        parameters = self._weights.parameters
        with without_function_modes():
            before = [p.grad for p in parameters]
            for p in parameters:
                p.grad = None
        try:
            return self._function()
        finally:
            with without_function_modes():
                if all(p.grad is None for p in parameters):
                    for p, grad in zip(parameters, before, strict=True):
                        p.grad = grad

    def _residuals(self, call: OneCall) -> list[Tensor]:
        if not call.losses:
            _check_returned(call.returned)
            return self._form(call.results, self._weights.parameters)
        if self._form is entries:
            raise TypeError(
                f"{user_location()}: the residuals call backward(). Return the tensors that "
                "should be zero, before they are squared."
            )
        try:
            found = weighted_squares(call.losses, self._weights.parameters)
        except NotSquares:
            found = self._explained()
        if not found:
            raise ValueError(
                f"{user_location()}: the closure gave no parameter a gradient. Pass the optimizer "
                "the parameters that the loss uses."
            )
        return found

    def _explained(self) -> list[Tensor]:
        """Call the closure again, to learn which line makes each node of its autograd graph."""
        makers: Makers[Location] = Makers()
        with Watcher(after=lambda *_: makers.claim(user_location())):
            call = called(self._call)
        try:
            return weighted_squares(call.losses, self._weights.parameters)
        except NotSquares as error:
            raise ValueError(
                f"{makers.of(error.term) or user_location()}: GaussNewton needs a loss that is a "
                f"weighted sum of squares, but this term {error.reason}. Use gg.optim.Broyden, "
                "which takes any smooth loss."
            ) from None

    def _reading(self, call: OneCall, residuals: Sequence[Tensor]) -> Reading:
        residual = flat(residuals, self._weights)
        loss = as_number(call.returned) if call.losses else residual.dot(residual).item()
        return Reading(loss, residual)


def _check_returned(returned: Any) -> None:
    for leaf in [leaf for leaf in tree_leaves(returned) if leaf is not None] or [None]:
        if not (isinstance(leaf, Tensor) and (leaf.is_floating_point() or leaf.is_complex())):
            given = f"a tensor of {leaf.dtype}" if isinstance(leaf, Tensor) else repr(leaf)
            raise TypeError(
                f"{user_location()}: the function returned {given}, and did not call backward(). "
                "Return the tensors that should be zero, alone or in a list or dict."
            )


def _refuse_losses(results: Sequence[Tensor], weights: Weights) -> None:
    """A loss in place of residuals would be squared again, and teach one direction at a time."""
    moving = [r for r in results if r.requires_grad]
    losses = [_is_loss(r, weights) for r in moving]
    cure = (
        "Call backward() on the loss before you return it, as for torch.optim.LBFGS; or return "
        "the tensors that should be zero, before they are squared."
    )
    if losses and all(losses):
        raise TypeError(f"{user_location()}: the function returned a loss, not residuals. {cure}")
    if any(losses) or (sum(r.numel() for r in moving) == 1 and weights.count > 1):
        warnings.warn_explicit(
            f"GaussNewton squares a residual that looks like a loss. If it is one: {cure}",
            UserWarning,
            *user_location(),
        )


def _is_loss(result: Tensor, weights: Weights) -> bool:
    """Whether `result` adds up more squares than it has entries, and nothing else."""
    if result.numel() > _MOST_TERMS or result.is_complex():
        return False
    try:
        squares = flat(weighted_squares([result], weights.parameters), weights)
    except NotSquares:
        return False
    total = flat([result], weights).sum()
    return len(squares) > result.numel() and bool(
        torch.isclose(squares.dot(squares), total, 1e-4, 0)
    )
