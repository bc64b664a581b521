"""One training step on CUDA, as each contender takes it. A step ends when the GPU has finished."""

import os
from contextlib import contextmanager, nullcontext
from functools import partial
from types import SimpleNamespace

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from benchmarks.losses import reference
from benchmarks.losses.peers import pure, with_inductor
from benchmarks.losses.rewritten import REWRITTEN
from benchmarks.losses.steps import Step

_WARM_UP = 5  # Every contender that records a CUDA graph has done so by then.
LOOP_STEPS = 5  # A block is entered once for this many.
_MOST_EAGER_STEPS = 3000


def _workload(name):
    torch.set_num_threads(1)
    torch.backends.cudnn.allow_tf32 = False  # All contenders compute in float32.
    with torch.device("cuda"):
        return reference.make(name)


@contextmanager
def _twice_differentiable(model):
    """PyTorch alone has no second derivative of fused attention, or of cuDNN's recurrent layers."""
    recurrent = any(isinstance(layer, torch.nn.RNNBase) for layer in model.modules())
    cudnn = torch.backends.cudnn.flags(enabled=False) if recurrent else nullcontext()
    with sdpa_kernel(SDPBackend.MATH), cudnn:
        yield


def _for_eager(name, model):
    # With no second derivative to take, this one can keep cuDNN.
    return nullcontext() if name == "adversarial_text" else _twice_differentiable(model)


def _arrays(tensors):
    return [tensor.detach().cpu().numpy() for tensor in tensors]


def _weight_gradients(model):
    return _arrays(torch.zeros_like(w) if w.grad is None else w.grad for w in model.parameters())


def _step(run, gradients, reset=lambda: None):
    def finished():
        result = run()
        torch.cuda.synchronize()
        return result

    for _ in range(_WARM_UP):
        reset()
        finished()
    return Step(finished, gradients, reset)


def float64_gradients(name):
    model, loss, args = _workload(name)
    with _twice_differentiable(model.double()):
        loss(*(x.double() if x.is_floating_point() else x for x in args)).backward()
    return _weight_gradients(model)


def eager(name, _, form, cache):
    model, loss, args = _workload(name)

    def run():
        with _for_eager(name, model):
            loss(*args).backward()

    if form != "graph":
        return _step(run, lambda _: _weight_gradients(model), model.zero_grad)
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        _step(run, None, model.zero_grad)
    model.zero_grad()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=stream):
        run()
    return _step(graph.replay, lambda _: _weight_gradients(model))


def functional(name, _, form, cache):
    """`torch.compile` over `torch.func`, with CUDA graphs."""
    with_inductor.use_cache(cache)
    model, _, args = _workload(name)
    loss = pure.form_of(name, with_inductor.OPTIONS[form])
    weights = {key: w.detach() for key, w in model.named_parameters()}
    makers = {
        key: partial(getattr(torch, key), device="cuda") for key in ("eye", "linspace", "zeros")
    }
    library = SimpleNamespace(**vars(with_inductor.LIB) | makers)

    @torch.compile(fullgraph=True, dynamic=False, mode="reduce-overhead")
    def compiled(weights, args):
        return torch.func.grad_and_value(lambda w: loss(library, w, *args))(weights)

    return _step(lambda: compiled(weights, args), lambda result: _arrays(result[0].values()))


def with_jax(name, _, form, cache):
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # The other contenders need memory too.
    from benchmarks.losses.peers import with_jax

    step = with_jax.step(name, _workload(name), form, cache, platform="cuda")
    for _ in range(_WARM_UP):
        step.run()
    return step


def options_of(form):
    """From a form such as "native, graphs" to the keywords of `gg.compile` and `gg.compiling`."""
    backend, *others = form.split(", ")
    return {"backend": backend.lower(), "cuda_graphs": "graphs" in others}


def _use_cache(cache):
    with_inductor.use_cache(cache)
    os.environ["GRADGRAD_CACHE_DIR"] = str(cache)
    os.environ["CUDA_CACHE_PATH"] = str(cache / "driver")


def _refuse_a_stand_in(form, explanation):
    """A time under the title "native" must not be Inductor's."""
    for line in explanation.splitlines():
        if form.startswith("native") and "no native kernels" in line:
            raise RuntimeError(line.strip(" :"))


def gradgrad(name, _, form, cache):
    import gradgrad as gg

    _use_cache(cache)
    workload = model, loss, args = _workload(name)
    loss = REWRITTEN[name](workload) if "operators" in form else loss
    compiled = gg.compile(loss, strict=True, **options_of(form))
    step = _step(
        lambda: compiled(*args).backward(), lambda _: _weight_gradients(model), model.zero_grad
    )
    _refuse_a_stand_in(form, compiled.explain(*args))
    return step


def loop(name, _, form, cache):
    """Whole steps with Adam. Its learning rate is zero, so that the gradients can be checked."""
    import gradgrad as gg

    _use_cache(cache)
    model, loss, args = _workload(name)
    optimizer = torch.optim.Adam(model.parameters(), lr=0)
    block = None if form == "eager" else gg.compiling(**options_of(form))

    def run():
        with block or _for_eager(name, model):
            for _ in range(LOOP_STEPS):
                optimizer.zero_grad()
                loss(*args).backward()
                optimizer.step()

    # A block puts off a long compile until it has run the step eagerly for about as long.
    while block and not block._report.counts[True, "compiled"]:
        if block._report.total(True) > _MOST_EAGER_STEPS:
            raise RuntimeError(" ".join(block.explain().split()))
        run()
    if block:
        _refuse_a_stand_in(form, block.explain())
    return _step(run, lambda _: _weight_gradients(model))


def program(name, form, cache, seconds):
    """One of the whole programs, with CUDA as PyTorch's default device."""
    import gradgrad as gg
    from benchmarks.loops import timing

    def on_cuda():
        train, parameters = timing.builder(name)()
        if not all(parameter.is_cuda for parameter in parameters):
            raise RuntimeError("it keeps its parameters on the CPU")
        return lambda n: (train(n), torch.cuda.synchronize())[0], parameters

    def compiling():
        blocks.append(gg.compiling(**options_of(form)))
        return blocks[-1]

    _use_cache(cache)
    torch.set_default_device("cuda")
    torch.backends.cudnn.allow_tf32 = False
    blocks = []
    result = timing.measure(
        name, str(cache), seconds, quick=True, builder=lambda _: on_cuda, compiling=compiling
    )
    return result | {"explain": blocks[0].explain()}
