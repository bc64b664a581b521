"""The two routes by which PyTorch alone compiles a whole step."""

import os
from contextlib import suppress
from types import SimpleNamespace

import torch
import torch.nn.functional as F
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.attention import SDPBackend, sdpa_kernel

from benchmarks.losses.peers import pure
from benchmarks.losses.steps import Step, as_arrays


def fold(step, state, xs, unroll):
    for x in xs.unbind():
        state = step(state, x)
    return state


LIB = SimpleNamespace(
    **{name: getattr(torch.func, name) for name in ("grad", "vjp", "vmap")},
    **{name: getattr(torch, name) for name in ("abs", "exp", "rsqrt", "sigmoid", "sqrt", "tanh")},
    **{name: getattr(torch, name) for name in ("eye", "linspace", "zeros", "zeros_like")},
    **{name: getattr(F, name) for name in ("gelu", "leaky_relu", "relu", "silu", "softmax")},
    linear=F.linear,
    cross_entropy=F.cross_entropy,
    stop_gradient=lambda x: x.detach(),
    softplus_10=lambda x: F.softplus(x, beta=10),
    add_at=lambda total, index, terms: total.index_add(0, index, terms),
    fold=fold,
)

OPTIONS = {
    "reverse": {"by": pure.reverse},
    "Hessian trace in reverse": {"by": pure.hessian_trace_in_reverse},
    "convolutions": {"convolve": lambda x, weight, bias: F.conv2d(x, weight, bias, 2, 1)},
    "": {},
}


def use_cache(cache):
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(cache / "inductor")
    # The work of a pool of compilers would escape the count of CPU seconds.
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"


class Loss(nn.Module):
    def __init__(self, workload):
        super().__init__()
        self.model, self.forward = workload.model, workload.loss


def traced(name, workload, form, cache):
    """`make_fx` over the unchanged loss and its backward pass, then Inductor, without Dynamo."""
    use_cache(cache)
    from torch._inductor import CompiledArtifact, standalone_compile

    module = Loss(workload)
    names, weights = zip(*((key, w.detach()) for key, w in module.named_parameters()), strict=True)
    inputs = [*weights, *workload.args]

    def whole(*inputs):
        leaves = [w.detach().requires_grad_() for w in inputs[: len(names)]]
        given = dict(zip(names, leaves, strict=True))
        value = torch.func.functional_call(module, given, inputs[len(names) :])
        gradients = torch.autograd.grad(value, leaves, materialize_grads=True)
        return [result.detach() for result in (value, *gradients)]

    saved = cache / "inductor" / f"{name}.artifact"
    compiled = None
    # A graph with a constant tensor loads, but then cannot be called. It is traced again.
    with suppress(ValueError):
        if saved.exists():
            loaded = CompiledArtifact.load(path=str(saved))
            loaded(*inputs)
            compiled = loaded
    if compiled is None:
        with sdpa_kernel(SDPBackend.MATH):
            graph = make_fx(whole)(*inputs)
        with torch.no_grad():
            compiled = standalone_compile(graph, inputs, dynamic_shapes="from_example_inputs")
        compiled.save(path=str(saved))
    torch.set_grad_enabled(False)
    return Step(lambda: compiled(*inputs), lambda results: as_arrays(results[1:]))


def functional(name, workload, form, cache):
    """`torch.compile` over `torch.func`, as one graph."""
    use_cache(cache)
    loss = pure.form_of(name, OPTIONS[form])
    weights = {key: w.detach() for key, w in workload.model.named_parameters()}

    @torch.compile(fullgraph=True, dynamic=False)
    def compiled(weights, args):
        return torch.func.grad_and_value(lambda w: loss(LIB, w, *args))(weights)

    return Step(lambda: compiled(weights, workload.args), lambda out: as_arrays(out[0].values()))
