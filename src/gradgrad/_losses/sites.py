"""The places that `adversarial` can move: a tensor, or the outputs of a module."""

import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from gradgrad._autodiff.rerooting import RefuseRerooting
from gradgrad._autodiff.substitution import Substitution, Surroundings
from gradgrad._ir.location import user_location
from gradgrad._operators.arguments import describe
from gradgrad._scan.loop import traced_steps, unroll_steps_since
from gradgrad._torch.pytree import split_tensors
from gradgrad.errors import DerivativeError

# Given how many tensors came before it in this evaluation and a tensor, the tensor moved.
Move = Callable[[int, Tensor], Tensor]


def evaluate_moved(loss: Callable[[], Any], at: Tensor | nn.Module, move: Move) -> Tensor:
    """`loss()`, with `at` moved. A module's output is moved anew each time that it is called."""
    if isinstance(at, Tensor):
        return _with_tensor_moved(loss, at, move)
    return _with_outputs_moved(loss, at, move)


def _with_tensor_moved(loss: Callable[[], Any], at: Tensor, move: Move) -> Tensor:
    moved = move(0, at)
    with (
        # Autograd numbers the nodes of each thread apart, and those numbers tell a missed read from
        # an earlier one. So an inner derivative must not run on a device's own thread.
        torch.autograd.set_multithreading_enabled(False),
        RefuseRerooting([moved]),
        Substitution([at], [moved], _unmovable) as substitution,
    ):
        value = _scalar(loss())
    substitution.refuse_missed_reads(value, history=False)
    if not substitution.was_read:
        raise DerivativeError(
            f"{user_location()}: `loss` never reads `at`, so moving it changes nothing. Compute "
            "the loss inside `loss`, from the very tensor that you pass: a slice, a copy or an "
            "embedding made beforehand is another tensor."
        )
    return value


def _with_outputs_moved(loss: Callable[[], Any], at: nn.Module, move: Move) -> Tensor:
    thread, surroundings, calls = threading.get_ident(), Surroundings(), 0
    rerooting, depth = RefuseRerooting([]), traced_steps()

    def move_output(module: nn.Module, args: Any, output: Any) -> Any:
        nonlocal calls
        if threading.get_ident() != thread:
            return output
        # A scan that traces its step once would move all the steps alike.
        unroll_steps_since(depth)
        if place := surroundings.hidden_place():
            raise DerivativeError(_unmovable(f"in {place}, at {user_location()}"))
        tensors, rebuild = split_tensors(output)
        first = next((i for i, y in enumerate(tensors) if y.is_floating_point()), None)
        if first is None:
            raise TypeError(
                f"{user_location()}: adversarial needs `at` to return a floating-point tensor, and "
                f"it returned {describe(output)}."
            )
        tensors[first] = move(calls, tensors[first])
        rerooting.watch(tensors[first])
        calls += 1
        return rebuild(tensors)

    with at.register_forward_hook(move_output), rerooting:
        value = _scalar(loss())
    if not calls:
        raise DerivativeError(
            f"{user_location()}: `loss` never calls the module `at`, so moving its output changes "
            "nothing. Call the module itself, not its `forward`, inside `loss`. If the model only "
            "reads the module's weight, pass `at=module.weight`."
        )
    return value


def _scalar(value: object) -> Tensor:
    if not isinstance(value, Tensor) or not value.is_floating_point():
        raise TypeError(
            f"{user_location()}: adversarial needs `loss` to return a floating-point scalar "
            f"tensor, and it returned {describe(value)}."
        )
    if any(size != 1 for size in value.shape):
        raise ValueError(
            f"{user_location()}: adversarial needs `loss` to return a scalar, and it returned "
            f"{describe(value)}. Reduce it with `.mean()` or `.sum()`."
        )
    return value


def _unmovable(place: str) -> str:
    return (
        f"{user_location()}: `at` is read {place}, where it cannot be moved. Hand that code "
        "`at.clone()`, made inside `loss`, or move a tensor or module that comes before it."
    )
