"""Operators that PyTorch gets right in reverse mode, and not in forward mode.

Some have no forward rule, some have one that is wrong when nested, and some have one that writes
over what its own derivative needs. In forward mode they all get their tangents from reverse mode.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from gradgrad._autodiff.registry import twin_of
from gradgrad._autodiff.reverse import tracked
from gradgrad._autodiff.rules import through_reverse
from gradgrad._torch import kernels
from gradgrad._torch.functorch import transforms_active
from gradgrad._torch.interception import carries_tangents
from gradgrad._torch.pytree import tensors_in

_BY_HOME = {
    (torch, Tensor): """
        cholesky cholesky_inverse triangular_solve ormqr orgqr logdet slogdet prod cumprod
        index_reduce masked_select copysign renorm
    """,
    (torch,): "combinations cosine_embedding_loss",
    (torch.linalg,): """
        slogdet solve solve_ex tensorsolve householder_product vander
    """,
    (kernels.nn,): "glu soft_margin_loss",
}

for _homes, _names in _BY_HOME.items():
    for _op in (getattr(home, name, None) for home in _homes for name in _names.split()):
        if _op is not None:
            twin_of(_op, forward_only=True)(partial(through_reverse, _op))


@twin_of(torch.scatter_reduce, Tensor.scatter_reduce, forward_only=True)
def scatter_reduce(*args: Any, **kwargs: Any) -> Any:
    reduce = args[4] if len(args) > 4 else kwargs.get("reduce")
    return (
        through_reverse(torch.scatter_reduce, *args, **kwargs)
        if reduce == "prod"
        else NotImplemented
    )


@twin_of(torch.nn.functional.dropout, forward_only=True)
def dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Any:
    """Off the CPU, dropout is one fused kernel, whose backward pass has no forward rule."""
    if input.is_cpu or inplace or not training:
        return NotImplemented
    return input * torch.nn.functional.dropout(torch.ones_like(input), p)


def sparing_the_graph(op: Any, *args: Any, **kwargs: Any) -> Any:
    """`op`, whose forward rule works in place outside `torch.func`, and so breaks its own graph."""
    breaks = carries_tangents() and not transforms_active() and torch.is_grad_enabled()
    if breaks and any(map(tracked, tensors_in((args, kwargs)))):
        return through_reverse(op, *args, **kwargs)
    return op(*args, **kwargs)


twin_of(kernels.nn.cross_entropy_loss, forward_only=True)(
    partial(sparing_the_graph, kernels.nn.cross_entropy_loss)
)
