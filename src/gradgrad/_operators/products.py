"""`jvp`, `vjp` and `hvp`: derivatives applied to a vector."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from gradgrad._autodiff.boundary import run_operator
from gradgrad._autodiff.reverse import Pullback, pushforward
from gradgrad._ir.location import user_location
from gradgrad._operators.arguments import describe, require_callable
from gradgrad._operators.gradients import SeveralOutputsError, is_one_number
from gradgrad._operators.primals import evaluate, matching, split_primals
from gradgrad._torch.pytree import tree_leaves


def jvp(
    f: Callable[..., Any],
    primals: Sequence[Any],
    tangents: Sequence[Any],
    *,
    has_aux: bool = False,
    detach: bool = False,
) -> tuple[Any, ...]:
    """`(f(*primals), its derivative along tangents)`, and then `aux` with `has_aux`.

    `primals` and `tangents` are tuples of tensors or pytrees, alike in structure and shapes.
    With `detach` the derivative is a constant; the output stays attached.
    """

    def compute() -> tuple[Any, ...]:
        flat, tensors = _flattened("jvp", f, primals, has_aux)
        vectors = matching("jvp", "`tangents`", tangents, "`primals`", primals)
        result = pushforward(flat, tensors, vectors, detach=detach)
        return result if has_aux else result[:2]

    return run_operator("jvp", compute)


def vjp(f: Callable[..., Any], *primals: Any, has_aux: bool = False) -> tuple[Any, ...]:
    """`(f(*primals), pull)`, and then `aux` with `has_aux`.

    `pull(cotangents)` takes a pytree like the output, and gives a tuple with a gradient for each
    primal. It may be called any number of times.
    """

    def compute() -> tuple[Any, ...]:
        flat, tensors = _flattened("vjp", f, primals, has_aux)
        _, rebuild = split_primals("vjp", primals)
        pullback = Pullback(flat, tensors)

        def pull(
            cotangents: Any, retain_graph: bool = True, create_graph: bool | None = None
        ) -> Any:
            """The keywords are `torch.func.vjp`'s. The graph lives as long as this function."""

            def gradients() -> Any:
                seeds = matching("vjp", "cotangents", cotangents, "the output", pullback.output)
                seeds = [seed.clone() if seed.is_inference() else seed for seed in seeds]
                with torch.set_grad_enabled(bool(create_graph) or torch.is_grad_enabled()):
                    return rebuild(pullback(seeds, detach=create_graph is False))

            return run_operator("vjp", gradients)

        return (pullback.output, pull, pullback.aux) if has_aux else (pullback.output, pull)

    return run_operator("vjp", compute)


def hvp(f: Callable[..., Any], primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[Any, ...]:
    """The Hessian of `f` at `primals` times `tangents`, as a tuple like `primals`.

    `f` returns one number. The Hessian itself is never formed.
    """

    def compute() -> tuple[Any, ...]:
        flat, tensors = _flattened("hvp", f, primals, has_aux=False)
        vectors = matching("hvp", "`tangents`", tangents, "`primals`", primals)

        def gradient(*roots: Tensor) -> tuple[list[Tensor], None]:
            pull = Pullback(flat, roots)
            if not isinstance(pull.output, Tensor) or not is_one_number(pull.output):
                raise SeveralOutputsError(
                    f"{user_location()}: hvp needs `f` to return one number, and it returned "
                    f"{describe(pull.output)}. Use `.sum()` to add the outputs, or `gg.hessian` "
                    "for the Hessian of each."
                )
            return pull([torch.ones_like(pull.output)]), None

        # The Hessian is symmetric, so pulling the tangents back costs a pass less than pushing.
        _, rebuild = split_primals("hvp", tuple(primals))
        return rebuild(Pullback(gradient, tensors)(vectors))

    return run_operator("hvp", compute)


def _flattened(
    operator: str, f: Callable[..., Any], primals: Sequence[Any], has_aux: bool
) -> tuple[Callable[..., tuple[Any, Any]], list[Tensor]]:
    """`f` as a function from tensors to `(output, aux)`, and the tensors of `primals`."""
    require_callable(operator, f)
    if not isinstance(primals, tuple | list):
        raise TypeError(
            f"{user_location()}: {operator} takes a tuple with an entry for each argument of `f`, "
            f"and got {describe(primals)}. Write `gg.{operator}(f, (x,), (v,))`."
        )
    tensors, rebuild = split_primals(operator, primals)

    def flat(*roots: Tensor) -> tuple[Any, Any]:
        output, aux = evaluate(operator, lambda: f(*rebuild(roots)), roots, has_aux)
        strays = [y for y in tree_leaves(output) if not isinstance(y, Tensor) and y is not None]
        if strays or output is None:
            raise TypeError(
                f"{user_location()}: {operator} needs `f` to return tensors, and it returned "
                f"{describe(strays[0] if strays else None)}. Return other values as `aux`."
            )
        return output, aux

    return flat, tensors
