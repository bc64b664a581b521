"""One training step, as eager PyTorch and gradgrad take it."""

import os
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel


class Step(NamedTuple):
    run: Callable  # Only this is timed.
    gradients: Callable  # From what `run` gave to an array for each parameter.
    reset: Callable = lambda: None


def as_arrays(tensors):
    return [tensor.detach().numpy() for tensor in tensors]


def backward_step(workload, loss):
    parameters = list(workload.model.parameters())

    def gradients(_):
        return as_arrays(torch.zeros_like(w) if w.grad is None else w.grad for w in parameters)

    return Step(lambda: loss(*workload.args).backward(), gradients, workload.model.zero_grad)


def eager(name, workload, form, cache):
    if name == "attention_penalty":
        return backward_step(workload, sdpa_kernel(SDPBackend.MATH)(workload.loss))
    return backward_step(workload, workload.loss)


def _compile(fn, cache):
    import gradgrad as gg

    os.environ["GRADGRAD_CACHE_DIR"] = str(cache)
    return gg.compile(fn, strict=True)


def unchanged(name, workload, form, cache):
    return backward_step(workload, _compile(workload.loss, cache))


def operators(name, workload, form, cache):
    import gradgrad as gg
    from benchmarks.losses.rewritten import REWRITTEN

    if form != "value_and_grad under no_grad":
        return backward_step(workload, _compile(REWRITTEN[name](workload), cache))
    compiled = _compile(gg.value_and_grad(workload.loss, wrt=workload.model), cache)
    torch.set_grad_enabled(False)
    return Step(lambda: compiled(*workload.args), lambda result: as_arrays(result[1].values()))
