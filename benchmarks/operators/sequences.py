"""Recurrent layers, long attention and `recompute`: speed against PyTorch, and peak memory.

`python -m benchmarks.operators.sequences [speed] [length] [attention] [recompute]`
"""

import argparse
import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import gradgrad as gg
from benchmarks.harness.memory import keep_freed_memory, peak
from benchmarks.harness.timing import median_milliseconds, once
from benchmarks.losses.workloads import WORKLOADS, mlp, penalised


def seconds(loss, *args):
    return once(lambda: loss(*args).backward())


def milliseconds(losses, args, repeats=9):
    steps = [lambda loss=loss: loss(*args).backward() for loss in losses]
    return median_milliseconds(steps, warm_up=2, least=repeats)


def recurrent(layer, hidden):
    model = layer(32, hidden, batch_first=True)
    return penalised(lambda x: model(x)[0][:, -1].sum(-1))


def speed():
    """Milliseconds a step. The target is for the compiled step, against PyTorch's."""
    targets = {"gru_penalty": 6, "lstm_penalty": 7, "adversarial_text": 5}
    cases = [(name, *WORKLOADS[name]()[1:], target) for name, target in targets.items()]
    for layer in (nn.GRU, nn.LSTM):
        name = f"{layer.__name__} 256, batch 64"
        cases.append((name, recurrent(layer, 256), (torch.randn(64, 100, 32),), 1.8))
    print(f"{'':20} PyTorch   eager compiled speed-up target first call")
    for name, loss, args, target in cases:
        compiled = gg.compile(loss, strict=True)
        first = seconds(compiled, *args)
        plain, eager, fast = milliseconds((loss, gg.higher_order()(loss), compiled), args)
        print(
            f"{name:20}{plain:8.1f}{eager:8.1f}{fast:9.1f}{plain / fast:8.1f}×{target:6}×"
            f"{first:9.1f} s"
        )


def length():
    """A compiled GRU penalty at each length, from one trace."""
    compiled = gg.compile(recurrent(nn.GRU, 64), strict=True, max_traces=1)
    for steps in (100, 200, 500, 1_000):
        (step,) = milliseconds([compiled], [torch.randn(32, steps, 32)])
        print(f"length {steps:5}{step:9.1f} ms{1e3 * step / steps:8.0f} µs a time step")


def _cost(make, options, small, large):
    torch.manual_seed(0)
    loss, make_input = make(*options)
    seconds(loss, make_input(small))
    added = {}
    took = once(lambda: added.update(peak(lambda: loss(make_input(large)).backward())))
    return f"{added['step']:7.0f} MB{took:7.1f} s"


def cost(make, options, small, large):
    """What a large step adds to the peak memory of a new process that has taken a small one."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(_cost, make, options, small, large).result()


WAYS = {
    "PyTorch": sdpa_kernel(SDPBackend.MATH),
    "eager": lambda loss: gg.higher_order()(loss),
    "compiled": lambda loss: gg.compile(loss, strict=True),
}


def transformer_penalty(way):
    model = nn.TransformerEncoderLayer(64, 4, 128, 0.0, batch_first=True)
    loss = WAYS[way](penalised(lambda x: model(x)[:, 0, 0]))
    return loss, lambda tokens: torch.randn(1, tokens, 64)


def attention():
    """A gradient penalty through a Transformer layer. The target at 8,192 is 1,024 MB."""
    for tokens in (2_048, 4_096, 8_192):
        # PyTorch's memory is quadratic: the longest would not fit on many machines.
        for way in WAYS if tokens < 8_192 else ("eager", "compiled"):
            print(f"length {tokens:5} {way:9}{cost(transformer_penalty, [way], 16, tokens)}")


def inner_descent(way, recompute):
    model = mlp(16, 128, 128, 1)

    def loss(x):
        def error(weights):
            return (torch.func.functional_call(model, weights, x) - x[:, :1]).square().mean()

        def descend(weights, _):
            slopes = gg.grad(error)(weights)
            return {name: weights[name] - 0.01 * slopes[name] for name in weights}, None

        start = dict(model.named_parameters())
        return error(gg.scan(descend, start, length=100, recompute=recompute)[0])

    return WAYS[way](loss), lambda rows: torch.randn(rows, 16)


def recompute():
    """A gradient through 100 steps of gradient descent on 2,048 rows."""
    for way in ("eager", "compiled"):
        for flag in (False, True):
            print(f"{way:9}recompute={flag!s:6}{cost(inner_descent, [way, flag], 4, 2_048)}")


PARTS = {part.__name__: part for part in (speed, length, attention, recompute)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(PARTS)}; all by default")
    names = parser.parse_args().parts or PARTS
    if unknown := set(names) - set(PARTS):
        parser.error(f"unknown parts: {', '.join(sorted(unknown))}")
    keep_freed_memory()
    for name in names:
        torch.manual_seed(0)
        print(f"\n{PARTS[name].__doc__}")
        PARTS[name]()
