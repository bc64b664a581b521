"""`adversarial`: a loss, and the same loss after a small step uphill."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from gradgrad._autodiff.boundary import run_operator
from gradgrad._autodiff.reverse import Pullback, pull_back, settled, zeros_for_none
from gradgrad._autodiff.substitution import requiring_grad
from gradgrad._effects.replayed import Replayed
from gradgrad._ir.location import user_location
from gradgrad._losses.ball import Ball, check_length
from gradgrad._losses.sites import evaluate_moved
from gradgrad._operators.arguments import describe, require_callable
from gradgrad._torch.functorch import transforms_active
from gradgrad.errors import DerivativeError

_LARGEST_SEED = 2.0**24  # The reciprocal of the smallest float16.


class AdversarialLosses(NamedTuple):
    clean: Tensor
    perturbed: Tensor


def adversarial(
    loss: Callable[[], Tensor],
    at: Tensor | nn.Module,
    epsilon: float | Tensor,
    *,
    norm: float | str = 2,
    dim: int | Sequence[int] | None = None,
    steps: int = 1,
    step_size: float | Tensor | None = None,
    mask: Tensor | None = None,
    detach: bool = True,
) -> AdversarialLosses:
    """`(clean, perturbed)`: `loss()`, and `loss()` with `at` moved uphill by at most `epsilon`.

    All evaluations share their dropout masks and update running statistics once. No parameter or
    `.grad` is changed, and where the gradient is zero nothing moves.

    Args:
        loss: Takes no arguments and returns a scalar.
        at: A tensor or parameter that `loss` reads; every read moves. Or a module that it calls;
            its output moves, or the first floating-point tensor of several.
        epsilon: The radius of the ball. Under `gg.compile`, one that changes is a 0-d tensor.
        norm: 2 or `math.inf`.
        dim: The axes that the norm is taken over; by default, all but the first.
        steps: Steps of gradient ascent, each followed by a projection onto the ball.
        step_size: The length of a step; by default `2.5 * epsilon / steps`, at most `epsilon`.
        mask: Zero or false where nothing may move. It lines up with the first axes, so a padding
            mask `(N, T)` fits embeddings `(N, T, D)`.
        detach: Make the move a constant. Otherwise gradients also flow through its direction.
    """
    _check_arguments(loss, at, steps)
    check_length("epsilon", epsilon)
    if step_size is not None:
        check_length("step_size", step_size)
    length = epsilon * min(1.0, 2.5 / steps) if step_size is None else step_size
    ball = Ball(epsilon, length, norm, dim, mask)
    ball.check()

    def compute() -> AdversarialLosses:
        landscape = _Landscape(loss, at, detach)
        clean, gradients = landscape.at_centre()
        with torch.set_grad_enabled(torch.is_grad_enabled() and not detach):
            moves = [ball.step(None, gradient) for gradient in gradients]
            for _ in range(steps - 1):
                moves = list(map(ball.step, moves, landscape.gradients(moves)))
        return AdversarialLosses(clean, landscape.value(moves))

    return run_operator("adversarial", compute)


class _Landscape:
    """The loss as a function of the moves: one for a tensor, or one for each call of a module."""

    def __init__(self, loss: Callable[[], Tensor], at: Tensor | nn.Module, detach: bool) -> None:
        self._at, self._detach = at, detach
        self._tensors = [at] if isinstance(at, Tensor) else []
        self._loss = Replayed(loss, keep=self._tensors)

    def at_centre(self) -> tuple[Tensor, list[Tensor]]:
        """The clean loss and its gradients. Only this evaluation shows what shapes there are."""
        attach, zeros = torch.is_grad_enabled(), []
        in_one_pass = not transforms_active()

        def by_zero(index: int, x: Tensor) -> Tensor:
            zeros.append(torch.zeros_like(x, requires_grad=in_one_pass))
            return x + zeros[-1]

        if not in_one_pass:
            return evaluate_moved(self._loss, self._at, by_zero), self.gradients(zeros)
        # A read that cannot be moved shows in the graph only if `at` requires grad.
        with requiring_grad(self._tensors), torch.enable_grad():
            clean = evaluate_moved(self._loss, self._at, by_zero)

            def pull(seed: Tensor) -> list[Tensor]:
                found = pull_back([clean], zeros, [seed], attach=attach and not self._detach)
                return zeros_for_none(found, zeros)

            gradients = _uphill(pull, clean)
        for zero in zeros:
            zero.requires_grad_(False)
        return settled((clean, gradients), attach=attach)

    def gradients(self, moves: Sequence[Tensor]) -> list[Tensor]:
        pull = Pullback(lambda *roots: (self.value(roots), None), moves)
        return _uphill(lambda seed: pull([seed], detach=self._detach), pull.output)

    def value(self, moves: Sequence[Tensor]) -> Tensor:
        def by_move(index: int, x: Tensor) -> Tensor:
            if index >= len(moves) or moves[index].shape != x.shape:
                raise DerivativeError(
                    f"{user_location()}: `loss` calls the module `at` differently once its output "
                    "has moved. Have it use the same batch, and the same calls, each time."
                )
            return (x + moves[index]).to(x.dtype)

        return evaluate_moved(self._loss, self._at, by_move)


def _uphill(pull: Callable[[Tensor], list[Tensor]], loss: Tensor) -> list[Tensor]:
    """Positive multiples of the loss's gradients.

    No `GradScaler` sees this pass, so in float16 it is made again with a seed that lifts the
    gradients clear of underflow.
    """
    gradients, device = pull(torch.ones_like(loss)), loss.device.type
    autocast = torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device)
    dense = [g.detach() for g in gradients if g.numel() and not g.is_sparse]
    if not dense or torch.float16 not in (autocast, *(g.dtype for g in dense)):
        return gradients
    largest = torch.stack([g.abs().max().float() for g in dense]).max()
    seed = largest.reciprocal().clamp(1, min(_LARGEST_SEED, torch.finfo(loss.dtype).max))
    lifted = pull(seed.to(loss.dtype).expand(loss.shape))
    return [
        plain if plain.is_sparse else torch.where(g.isfinite().all(), g, plain)
        for g, plain in zip(lifted, gradients, strict=True)
    ]


def _check_arguments(loss: object, at: object, steps: object) -> None:
    require_callable("adversarial", loss, "loss")
    if isinstance(at, torch.jit.ScriptModule):
        raise DerivativeError(
            f"{user_location()}: the output of a TorchScript module cannot be moved. Call it from "
            "an ordinary module, and pass that as `at`."
        )
    if not isinstance(at, nn.Module) and not (isinstance(at, Tensor) and at.is_floating_point()):
        raise TypeError(
            f"{user_location()}: adversarial moves a floating-point tensor or a module's output, "
            f"and got {describe(at)}. For integer tokens, pass the embedding module as `at`."
        )
    if type(steps) is not int or steps < 1:
        error = ValueError if type(steps) is int else TypeError
        raise error(
            f"{user_location()}: `steps` is a whole number of at least 1, and got {steps!r}."
        )
