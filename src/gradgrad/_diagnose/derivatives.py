"""`check_derivatives`: hold an operator's derivatives against finite differences."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from gradgrad._autodiff.mode import higher_order
from gradgrad._diagnose.differences import Curve, Verdict, every_mix, is_inexact, judge
from gradgrad._ir.location import user_location
from gradgrad._torch.pytree import tree_flatten, tree_unflatten
from gradgrad.errors import DerivativeError

_MODE_NAMES = {"R": "reverse", "F": "forward"}


def check_derivatives(f: Callable[..., Any], args: Any, order: int = 3) -> None:
    """Raise unless every mix of reverse and forward mode up to `order` is right for `f(*args)`.

    The oracle is float64 finite differences along a random curve through every floating-point
    tensor in `args`, and through the parameters if `f` is a module. `f` runs under
    `higher_order()`, with its random draws held fixed.
    """
    if not callable(f):
        raise TypeError(f"check_derivatives needs a function or a module, not {type(f).__name__}")
    if isinstance(order, bool) or not isinstance(order, int):
        raise TypeError(f"order must be an integer, not {order!r}")
    if order < 1:
        raise ValueError(f"order must be at least 1, not {order}")
    with torch.inference_mode(False), higher_order():
        owner = getattr(f, "__self__", None)
        if isinstance(owner, type) and issubclass(owner, torch.autograd.Function):
            f = getattr(owner, f.__name__)  # Only inside the block does `apply` suit `torch.func`.
        curve = curve_through(f, tuple(args) if isinstance(args, tuple | list) else (args,))
        for verdict in judge(curve, every_mix(order)):
            if verdict.status != "right":
                raise DerivativeError(_complaint(f, verdict)) from verdict.error


def curve_through(f: Callable[..., Any], args: tuple[Any, ...], seed: int = 0) -> Curve:
    """`f` along a curve through float64 copies of its arguments and, for a module, parameters."""
    parameters = dict(f.named_parameters()) if isinstance(f, nn.Module) else {}
    leaves, layout = tree_flatten((parameters, args))
    moving = [i for i, leaf in enumerate(leaves) if is_inexact(leaf)]
    if not moving:
        raise ValueError("args holds no floating-point tensor to differentiate by")

    def outputs(*tensors: Tensor) -> list[Any]:
        moved = dict(zip(moving, tensors, strict=True))
        state, args = tree_unflatten([moved.get(i, leaf) for i, leaf in enumerate(leaves)], layout)
        if not isinstance(f, nn.Module):
            return tree_flatten(f(*args))[0]
        state |= {name: _in_double(buffer).clone() for name, buffer in f.named_buffers()}
        return tree_flatten(torch.func.functional_call(f, state, args))[0]

    curve = Curve(outputs, [_in_double(leaves[i]) for i in moving], seed)
    if not curve.dtypes:
        raise ValueError("f returns no floating-point tensor to differentiate")
    if narrow := set(curve.dtypes) - {torch.float64}:
        raise ValueError(
            f"finite differences need float64, but given float64 arguments f returns "
            f"{narrow.pop()}. Let the dtype of its result follow its arguments."
        )
    return curve


def _in_double(x: Tensor) -> Tensor:
    if not is_inexact(x):
        return x
    try:
        return x.to(torch.promote_types(x.dtype, torch.float64))
    except TypeError as error:  # As on Apple's GPUs.
        raise ValueError(
            f"finite differences need float64, which {x.device} lacks. Check on the CPU."
        ) from error


def _complaint(f: Callable[..., Any], verdict: Verdict) -> str:
    name = getattr(getattr(f, "__self__", None), "__name__", None)
    name = name or getattr(f, "__name__", type(f).__name__)
    modes = " over ".join(_MODE_NAMES[mode] for mode in verdict.modes)
    subject = (
        f"{user_location()}: the derivative of {name} at order {len(verdict.modes)}, "
        f"in {modes} mode ({verdict.modes}),"
    )
    if verdict.status == "raises":
        return f"{subject} cannot be taken: {verdict.error}"
    if verdict.status == "no oracle":
        return (
            f"{subject} cannot be checked here: finite differences from the two sides disagree, "
            "as at a kink, a jump or the edge of the domain. Choose arguments where it is smooth."
        )
    return (
        f"{subject} is {verdict.status}: along a random curve it gives {verdict.value:.9g}, and "
        f"finite differences give {verdict.expected:.9g}. Mend its rule, or write it in "
        "differentiable operations and pass that to gg.register."
    )
