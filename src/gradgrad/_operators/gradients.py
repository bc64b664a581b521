"""`grad` and `value_and_grad`."""

from collections.abc import Callable, Sequence
from types import MethodType
from typing import Any

import torch
from torch import Tensor

from gradgrad._autodiff.boundary import run_operator
from gradgrad._autodiff.reverse import Pullback
from gradgrad._ir.location import user_location
from gradgrad._operators.arguments import describe, require_callable
from gradgrad._operators.closures import closure_pullback, kept, with_parameters
from gradgrad._operators.primals import evaluate, split_primals
from gradgrad._operators.rows import RowCheck
from gradgrad.errors import DerivativeError

_MIXING_ADVICE = (
    "No row has a gradient or a `gg.jacobian` of its own. Put batch norm in eval mode, or return "
    "`.sum()` if the gradient of the batch's total is meant"
)


def grad(
    f: Callable[..., Any],
    argnums: int | Sequence[int] = 0,
    *,
    wrt: Any = None,
    has_aux: bool = False,
    detach: bool = False,
) -> Callable[..., Any]:
    """A function with `f`'s arguments that gives the gradient of `f`.

    `f` returns one number. Or, for an argument `(N, ...)` of two or more axes, it returns `(N,)`
    or `(N, 1)`, and each row gets its own gradient. A loss built on the gradient trains.

    Args:
        f: The function, evaluated afresh on each call.
        argnums: The position of the argument to differentiate by, a tensor or a pytree. Several
            positions give a tuple.
        wrt: In place of `argnums`, what `f` closes over: a tensor, a pytree, an iterable (gives a
            tuple) or a module (gives `{name: gradient}`).
        has_aux: `f` returns `(value, aux)`, and the result is `(gradient, aux)`.
        detach: Give a constant, and build no graph for it.
    """
    return _Gradient("grad", f, argnums, wrt, has_aux, detach)


def value_and_grad(
    f: Callable[..., Any],
    argnums: int | Sequence[int] = 0,
    *,
    wrt: Any = None,
    has_aux: bool = False,
    detach: bool = False,
) -> Callable[..., Any]:
    """As `grad`, giving `(value, gradient)`, or `((value, aux), gradient)` with `has_aux`.

    The value keeps its shape, and stays attached even with `detach`.
    """
    return _Gradient("value_and_grad", f, argnums, wrt, has_aux, detach)


class _Gradient:
    """An object and not a closure, so that it is copied and pickled with a module that holds it."""

    def __init__(
        self,
        operator: str,
        f: Callable[..., Any],
        argnums: int | Sequence[int],
        wrt: Any,
        has_aux: bool,
        detach: bool,
    ) -> None:
        require_callable(operator, f)
        listed = tuple(argnums) if isinstance(argnums, Sequence) else (argnums,)
        if not listed or any(type(position) is not int for position in listed):
            raise TypeError(
                f"{user_location()}: `argnums` is the position of an argument, or a tuple of "
                f"positions, and got {describe(argnums)}. For tensors that `f` closes over, "
                "write `wrt=`."
            )
        if wrt is not None and argnums != 0:
            raise ValueError(f"{user_location()}: give {operator} `argnums` or `wrt`, not both.")
        self._operator, self._f, self._has_aux, self._detach = operator, f, has_aux, detach
        self._argnums, self._several = listed, isinstance(argnums, Sequence)
        self._wrt = kept(wrt)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return run_operator(self._operator, lambda: self._compute(args, kwargs))

    def __get__(self, instance: object, owner: type | None = None) -> Callable[..., Any]:
        return self if instance is None else MethodType(self, instance)

    def __repr__(self) -> str:
        return f"{self._operator}({getattr(self._f, '__qualname__', type(self._f).__name__)})"

    def _compute(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        differentiate = self._by_arguments if self._wrt is None else self._by_closure
        pull, rebuild = differentiate(args, kwargs)
        gradients = rebuild(pull([torch.ones_like(pull.output)], detach=self._detach))
        gradient = gradients if self._several else gradients[0]
        if self._operator == "grad":
            return (gradient, pull.aux) if self._has_aux else gradient
        return ((pull.output, pull.aux) if self._has_aux else pull.output), gradient

    def _by_arguments(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]:
        positions = self._positions(len(args))
        primals, rebuild = split_primals(self._operator, tuple(args[i] for i in positions))

        def of_primals(*roots: Tensor) -> tuple[Tensor, Any]:
            changed = dict(zip(positions, rebuild(roots), strict=True))
            given = [changed.get(i, arg) for i, arg in enumerate(args)]
            return self._evaluate(lambda: self._f(*given, **kwargs), roots)

        def checked(*roots: Tensor) -> tuple[Tensor, Any]:
            rows = RowCheck(of_primals, roots, _MIXING_ADVICE)
            value, aux = rows.evaluate()
            if not is_one_number(value):
                rows.refuse_mixing(value)
            return value, aux

        return Pullback(checked, primals), rebuild

    def _by_closure(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]:
        primals, rebuild = split_primals(self._operator, (with_parameters(self._wrt),))

        def of_closure(*roots: Tensor) -> tuple[Tensor, Any]:
            return self._evaluate(lambda: self._f(*args, **kwargs), roots)

        def check(value: Tensor, roots: Sequence[Tensor]) -> None:
            # Copies of closed-over tensors cannot be passed in, so the culprit is not looked for.
            if not is_one_number(value):
                RowCheck(lambda *copies: value, roots, _MIXING_ADVICE).refuse_mixing(value)

        return closure_pullback(of_closure, primals, check), rebuild

    def _positions(self, count: int) -> list[int]:
        if any(not -count <= position < count for position in self._argnums):
            raise ValueError(
                f"{user_location()}: {self._operator} was asked for `argnums={self._argnums}`, and "
                f"the call has {count} positional arguments. Pass that argument by position; for "
                "tensors that `f` closes over, write `wrt=`."
            )
        positions = [position % count for position in self._argnums]
        if len(set(positions)) < len(positions):
            raise ValueError(f"{user_location()}: `argnums={self._argnums}` repeats an argument.")
        return positions

    def _evaluate(self, call: Callable[[], Any], roots: Sequence[Tensor]) -> tuple[Tensor, Any]:
        value, aux = evaluate(self._operator, call, roots, self._has_aux)
        if isinstance(value, tuple | list | dict):
            raise self._several_outputs(value, " If only the first counts, pass `has_aux=True`.")
        if not isinstance(value, Tensor) or not value.is_floating_point():
            raise TypeError(
                f"{user_location()}: {self._operator} needs `f` to return a real floating-point "
                f"tensor, and it returned {describe(value)}."
            )
        if not is_one_number(value) and not _is_one_per_row(value, roots):
            raise self._several_outputs(value, "")
        return value, aux

    def _several_outputs(self, value: object, hint: str) -> Exception:
        return SeveralOutputsError(
            f"{user_location()}: {self._operator} needs `f` to return one number, or one for each "
            f"row of an argument (N, ...) of two or more axes, and it returned {describe(value)}. "
            f"Use `gg.jacobian` for the derivative of each output, or `.sum()` to add them.{hint}"
        )


class SeveralOutputsError(DerivativeError, ValueError):
    """`f` is a bad argument for `grad`, and the derivative cannot be given as asked."""


def is_one_number(value: Tensor) -> bool:
    return all(size == 1 for size in value.shape)


def _is_one_per_row(value: Tensor, roots: Sequence[Tensor]) -> bool:
    return (
        value.shape[1:] in ((), (1,))
        and all(x.ndim > 0 and x.shape[0] == value.shape[0] for x in roots)
        and any(x.ndim > 1 for x in roots)
    )
