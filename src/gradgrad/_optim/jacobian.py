"""`weight_jacobian`."""

from collections.abc import Callable, Iterable
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn

from gradgrad._ir.location import user_location
from gradgrad._optim.linearisation import check_callable
from gradgrad._optim.weights import Weights, trained


def weight_jacobian(residuals: Callable[[], Any], params: Iterable[Tensor]) -> Tensor:
    """The derivative of each entry of `residuals()` by each weight, as a detached matrix.

    Args:
        residuals: A function of no arguments that returns a tensor or a pytree of tensors. It is
            called once. The rows follow its leaves in order, each flattened.
        params: The parameters. The columns follow `parameters_to_vector(params)`, and are zero for
            a parameter that is frozen or unused.
    """
    check_callable(residuals)
    if isinstance(params, nn.Module):
        raise TypeError(f"{user_location()}: params is a module. Pass model.parameters().")
    parameters = [params] if isinstance(params, Tensor) else list(params)
    if not parameters:
        raise ValueError(
            f"{user_location()}: params is empty. A generator such as model.parameters() runs "
            "only once, so call it again."
        )
    # The compiler takes a while to import, and most programs never come here.
    from gradgrad._optim.residuals import Residuals

    with torch.inference_mode(False):
        everything = Weights(parameters)
        weights = Weights(trained(parameters))
        linear = Residuals(residuals, weights).linearised()
        starts = [0, *accumulate(map(len, linear.values))]
        matrix = torch.zeros(starts[-1], weights.count, dtype=weights.dtype, device=weights.device)
        for index, entries, rows in linear.blocks():
            matrix.index_copy_(0, entries + starts[index], rows.to(matrix.dtype))
        if len(weights.parameters) == len(parameters):
            return matrix
        columns = dict(
            zip(map(id, weights.parameters), matrix.split(weights.sizes, 1), strict=True)
        )
        zero = matrix.new_zeros((), dtype=everything.dtype)
        return torch.cat(
            [columns.get(id(p), zero.expand(len(matrix), p.numel())) for p in parameters], 1
        )
