"""What the contenders are held to: float64 gradients, and the arithmetic of the products alone.

Every worker imports this module, and some then load another gradgrad. So it does not load this one.
"""

import numpy as np
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry

from benchmarks.losses.steps import as_arrays
from benchmarks.losses.workloads import WORKLOADS

TOLERANCE = 2e-3


def make(name):
    torch.manual_seed(0)
    return WORKLOADS[name]()


class Flops(TorchDispatchMode):
    """Counts matrix products and convolutions. `FlopCounterMode` trips over `autograd.grad`."""

    total = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if count := flop_registry.get(func.overloadpacket):
            self.total += count(*args, **(kwargs or {}), out_val=result)
        return result


def gradients_and_flops(name):
    """Eager float64 gradients, and the flops of the unchanged or rewritten step, if fewer."""
    from benchmarks.losses.rewritten import REWRITTEN

    workload = make(name)
    parameters = list(workload.model.double().parameters())
    args = [x.double() if x.is_floating_point() else x for x in workload.args]

    def counted(loss):
        with sdpa_kernel(SDPBackend.MATH), Flops() as flops:
            found = torch.autograd.grad(loss(*args), parameters, materialize_grads=True)
        return as_arrays(found), flops.total

    gradients, flops = counted(workload.loss)
    if name in REWRITTEN:
        rewritten = REWRITTEN[name](workload)
        rewritten(*args)  # The first call also checks that rows do not mix.
        flops = min(flops, counted(rewritten)[1])
    return gradients, flops


def error(gradients, reference):
    """The worst relative error of any parameter. One whose gradient vanishes is judged by all."""
    floor = 1e-3 * np.linalg.norm([np.linalg.norm(right) for right in reference])
    errors = [
        np.linalg.norm(found - right) / (np.linalg.norm(right) + floor)
        for found, right in zip(gradients, reference, strict=True)
    ]
    return float(np.max(errors))


def peak():
    from benchmarks.harness.peak import peak_rate

    return peak_rate()
