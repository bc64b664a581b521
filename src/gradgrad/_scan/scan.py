"""`scan`: pytrees, argument checks and errors around the flat loop."""

import operator
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeVar

import torch
from torch import Tensor

from gradgrad._autodiff.boundary import run_operator
from gradgrad._ir.location import user_location
from gradgrad._scan.loop import autocast_dtype, loop
from gradgrad._scan.purity import refusing_effects
from gradgrad._scan.steps import StepFunction, Tensors
from gradgrad._torch.pytree import key_paths, tree_flatten, tree_unflatten

Carry = TypeVar("Carry")


def scan(
    step: Callable[[Carry, Any], tuple[Carry, Any]],
    carry: Carry,
    xs: Any = None,
    *,
    length: int | None = None,
    recompute: bool = False,
) -> tuple[Carry, Any]:
    """Run `carry, y = step(carry, x)` for each `x` along axis 0 of `xs`; give `(carry, ys)`.

    `carry`, `xs` and `y` are pytrees of tensors, or `None`; without `xs`, give `length`. `step`
    must be pure and keep the carry's shapes, and may close over parameters. Under `compile` the
    loop is one node at any length. With `recompute`, derivatives of every order keep only the
    carries, and run each step again.
    """
    if not callable(step):
        raise TypeError(
            f"scan at {user_location()} takes the step first, but got a {type(step).__name__}. "
            "Write scan(step, carry, xs)."
        )

    def run_loop(flat: StepFunction, carries: Tensors, inputs: Tensors, steps: int) -> Any:
        return loop(flat, carries, inputs, (), steps, recompute=recompute, source=step)

    return run_operator(
        "scan", lambda: scan_with(run_loop, refusing_effects, step, carry, xs, length)
    )


def scan_with(
    run_loop: Callable[[StepFunction, Tensors, Tensors, int], tuple[Tensors, Tensors]],
    check: Callable[[Any], AbstractContextManager[None]],
    step: Callable[..., Any],
    carry: Any,
    xs: Any,
    length: int | None,
) -> tuple[Any, Any]:
    """`run_loop` takes flat tensors, and `check(step)` is open around the first step."""
    carries, inputs = _Tree("carry", carry), _Tree("xs", xs)
    flat_step = _FlatStep(step, carries, inputs, check)
    last, ys = run_loop(flat_step, carries.tensors, inputs.tensors, _length(inputs, length))
    assert flat_step.y is not None
    return carries.rebuild(last), flat_step.y.rebuild(ys)


class _Tree:
    """A pytree whose leaves are tensors or None."""

    def __init__(self, name: str, tree: Any) -> None:
        self._name = name
        self._leaves, self._spec = tree_flatten(tree)
        self._places = [index for index, leaf in enumerate(self._leaves) if leaf is not None]
        self.tensors: list[Tensor] = [self._leaves[place] for place in self._places]
        for index, leaf in enumerate(self.tensors):
            if not isinstance(leaf, Tensor):
                raise TypeError(
                    f"scan at {user_location()} needs tensors, but {self.name(index)} is a "
                    f"{type(leaf).__name__}. Wrap it in torch.tensor(...), or close over it."
                )

    def name(self, index: int) -> str:
        return self._name + key_paths(tree_unflatten(self._leaves, self._spec))[self._places[index]]

    def rebuild(self, tensors: Tensors) -> Any:
        leaves = list(self._leaves)
        for place, tensor in zip(self._places, tensors, strict=True):
            leaves[place] = tensor
        return tree_unflatten(leaves, self._spec)

    def successors(self, tree: Any) -> list[Tensor]:
        """The tensors of `tree`, which a step gave to follow this one and must be of its form."""
        try:
            leaves = self._spec.flatten_up_to(tree)
        except ValueError:
            leaves = None
        if leaves is None or not all(
            new is None if old is None else isinstance(new, Tensor)
            for old, new in zip(self._leaves, leaves, strict=True)
        ):
            raise TypeError(
                f"scan at {user_location()}: the step changed the structure of {self._name} from "
                f"{_outline(self.rebuild(self.tensors))} to {_outline(tree)}. Return the same "
                "containers, with tensors in the same places."
            )
        return [self._like(index, leaves[place]) for index, place in enumerate(self._places)]

    def _like(self, index: int, new: Tensor) -> Tensor:
        old = self.tensors[index]
        if new.dtype != old.dtype and autocast_dtype(new) and autocast_dtype(old):
            new = new.to(old.dtype)
        for what in ("shape", "dtype", "device"):
            before, after = getattr(old, what), getattr(new, what)
            if before != after:
                before, after = (tuple(v) if what == "shape" else v for v in (before, after))
                raise ValueError(
                    f"scan at {user_location()}: the step changed the {what} of {self.name(index)} "
                    f"from {before} to {after}. It must stay fixed: start with the {what} that "
                    "the step returns, and return anything that grows as y."
                )
        return new


def _outline(tree: Any) -> str:
    leaves, spec = tree_flatten(tree)
    names = ["Tensor" if isinstance(leaf, Tensor) else leaf for leaf in leaves]
    return str(tree_unflatten(names, spec)).replace("'Tensor'", "Tensor")


def _length(xs: _Tree, length: int | None) -> int:
    lengths: dict[int | None, int] = {}
    if length is not None:
        if not isinstance(length, torch.SymInt):
            if not hasattr(length, "__index__"):
                raise TypeError(f"scan at {user_location()} needs a whole length, not {length!r}.")
            length = operator.index(length)
        if length < 0:
            raise ValueError(f"scan at {user_location()} got the negative length {length}.")
        lengths[None] = length
    for index, x in enumerate(xs.tensors):
        if x.dim() == 0:
            raise ValueError(
                f"scan at {user_location()} runs along axis 0, but {xs.name(index)} has no axes. "
                "Close over it instead."
            )
        lengths[index] = x.shape[0]
    if not lengths:
        raise ValueError(f"scan at {user_location()} has no xs to count. Pass length=.")
    first, *others = lengths.values()
    if any(other != first for other in others):
        listed = (
            f"length={size}" if index is None else f"{xs.name(index)} has length {size}"
            for index, size in lengths.items()
        )
        raise ValueError(
            f"scan at {user_location()} needs inputs of one length along axis 0, but "
            f"{', '.join(listed)}. Put time first, and close over what has no time axis."
        )
    return first


class _FlatStep:
    """The user's step, on flat tensors. `y` is what its first call gave."""

    def __init__(self, step: Callable[..., Any], carry: _Tree, xs: _Tree, check: Any) -> None:
        self._step, self._carry, self._xs, self._check = step, carry, xs, check
        self.y: _Tree | None = None

    def __call__(self, carries: Tensors, xs: Tensors, _: Tensors) -> tuple[Tensors, Tensors]:
        # With aliases, a derivative that the step takes by one part of its carry is a partial
        # one, as it is in a traced step, even if that part made another in the step before.
        if torch.is_grad_enabled():
            carries = [part.view_as(part) if part.requires_grad else part for part in carries]
        with self._check(self._step) if self.y is None else nullcontext():
            result = self._step(self._carry.rebuild(carries), self._xs.rebuild(xs))
        if not isinstance(result, tuple | list) or len(result) != 2:
            raise TypeError(
                f"scan at {user_location()} needs a step that returns (carry, y), but got "
                f"{_outline(result)}. With nothing to collect, return (carry, None)."
            )
        if self.y is None:
            self.y = _Tree("y", result[1])
        return self._carry.successors(result[0]), self.y.successors(result[1])
