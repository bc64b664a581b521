import inspect
import re

import torch

import gradgrad as gg
from gradgrad._torch.pytree import tensors_in
from tests.oracles import weight_gradients


def penalty(f, x):
    """A squared gradient, of a function of all the tensors that `f(x)` gives."""
    x = x.detach().requires_grad_()
    y = f(x)
    y = sum(part.sin().sum() for part in tensors_in(y))
    return torch.autograd.grad(y.to(x.dtype), x, create_graph=True)[0].square().sum()


def assert_steps_as_eager(compiled, loss, batches, parameters):
    """Trains on `batches`. Results are compared at the end, so none may be overwritten."""
    parameters, found, expected = list(parameters), [], []
    for seed, batch in enumerate(batches):
        torch.manual_seed(seed)
        found.append((value := compiled(*batch), weight_gradients(value, parameters)))
        torch.manual_seed(seed)
        with gg.higher_order():
            expected.append((value := loss(*batch), weight_gradients(value, parameters)))
        with torch.no_grad():
            for weight in parameters:
                weight.mul_(0.95)
    torch.testing.assert_close(found, expected)


def fit_for_a_gpu(moves):
    """Those moves of a random loop that also work on a GPU.

    NumPy cannot share its memory, and a bad index there is an assertion that nobody can catch.
    """
    return [move for move in moves if not re.search("numpy|IndexError", inspect.getsource(move))]
