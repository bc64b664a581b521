"""`weight_jacobian`."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from gradgrad._ir.location import user_location
from gradgrad._optim.weights import Weights, trained


def weight_jacobian(residuals: Callable[[], Any], params: Iterable[Tensor]) -> Tensor:
    """The derivative of each entry of `residuals()` by each weight, as a detached matrix.

    Args:
        residuals: A function of no arguments that returns a tensor or a pytree of tensors. It is
            called once. The rows follow its leaves in order, each flattened.
        params: The parameters. The columns follow `parameters_to_vector(params)`, and are zero for
            a parameter that is frozen or unused.
    """
    if not callable(residuals):
        raise TypeError(
            f"{user_location()}: residuals must be a function of no arguments, not "
            f"{type(residuals).__name__}. Pass one such as `lambda: model(x) - y`."
        )
    if isinstance(params, nn.Module):
        raise TypeError(f"{user_location()}: params is a module. Pass model.parameters().")
    parameters = [params] if isinstance(params, Tensor) else list(params)
    if not parameters:
        raise ValueError(
            f"{user_location()}: params is empty. A generator such as model.parameters() runs "
            "only once, so call it again."
        )
    # The compiler takes a while to import, and most programs never come here.
    from gradgrad._optim.capture import outside_blocks
    from gradgrad._optim.residuals import Residuals, entries

    with outside_blocks(), torch.inference_mode(False), torch.enable_grad():
        everything = Weights(parameters)
        weights = Weights(trained(parameters))
        matrix = Residuals(residuals, weights, entries).linearised()[1].matrix().to(weights.dtype)
        if len(weights.parameters) == len(parameters):
            return matrix
        columns = dict(
            zip(map(id, weights.parameters), matrix.split(weights.sizes, 1), strict=True)
        )
        zero = matrix.new_zeros((), dtype=everything.dtype)
        pairs = zip(parameters, everything.sizes, strict=True)
        return torch.cat([columns.get(id(p), zero.expand(len(matrix), n)) for p, n in pairs], 1)
