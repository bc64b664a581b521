"""How the operators scale, beside nested reverse mode.

python -m benchmarks.operators.scaling [order] [dimension] [uncompiled] [memory]

A step is a mean-square loss on the derivative, and its backward pass. Before anything is timed,
its weight gradients are compared with those of the nested code.
"""

import argparse
import multiprocessing

import torch

import gradgrad as gg
from benchmarks.harness.memory import keep_freed_memory, peak
from benchmarks.harness.timing import median_milliseconds
from benchmarks.losses.rewritten import REWRITTEN
from benchmarks.losses.workloads import WORKLOADS, d, mlp


def nested_jacobian(y, x):
    return torch.stack([d(column, x) for column in y.flatten(1).unbind(1)], 1)


def nested_divergence(y, x):
    return sum(d(y[:, i], x)[:, i] for i in range(x.shape[1]))


def nested_laplacian(y, x):
    return nested_divergence(d(y, x), x)


def nested_curl(y, x):
    j = nested_jacobian(y, x)
    return torch.stack([j[:, a, b] - j[:, b, a] for a, b in ((2, 1), (0, 2), (1, 0))], 1)


def nested_order(order):
    def derivative(y, x):
        for _ in range(order):
            y = d(y, x)[:, :1]
        return y

    return derivative


def of_order(order):
    def operator(model):
        terms = gg.partials(model, "x t -> u", "u_" + "x" * order)
        return lambda x: terms(x)[0]

    return operator


def along_first_axis(order):
    def operator(model):
        return lambda x: gg.taylor(model, x, torch.eye(2)[0].expand_as(x), order)[order]

    return operator


def milliseconds(model, losses, x, seconds):
    """The median step time of each loss. They take turns, so a busy spell slows them alike."""
    gradients = []
    for loss in losses:
        found = torch.autograd.grad(loss(x), list(model.parameters()), materialize_grads=True)
        gradients.append(torch.cat([gradient.flatten() for gradient in found]))
    for gradient in gradients[1:]:
        if not (gradient - gradients[0]).norm() <= 1e-3 * gradients[0].norm():
            raise RuntimeError("the gradients differ from those of nested reverse mode")
    steps = [lambda loss=loss: loss(x).backward() for loss in losses]
    return median_milliseconds(steps, least=3, seconds=seconds, reset=model.zero_grad)


def compare(widths, rows, nested, operator, seconds, *, compiled=True):
    torch.manual_seed(0)
    model, x = mlp(*widths), torch.rand(rows, widths[0]) * 2 - 1
    derivative = operator(model)

    def theirs(x):
        x = x.detach().requires_grad_()
        return nested(model(x), x).square().mean()

    def ours(x):
        return derivative(x).square().mean()

    losses = [theirs, ours, gg.compile(ours, strict=True)] if compiled else [theirs, ours]
    return milliseconds(model, losses, x, seconds)


def table(title, header, rows):
    print(f"\n{title}\n\n| {' | '.join(header)} |\n|{' --- |' * len(header)}")
    for row in rows:
        cells = (f"{cell:,.2f}" if isinstance(cell, float) else str(cell) for cell in row)
        print(f"| {' | '.join(cells)} |", flush=True)


def order(seconds):
    table(
        "Milliseconds a step against order: `partials`, 3×32 tanh, 1,024 points",
        ("order", "nested", "gradgrad", "compiled"),
        (
            (k, *compare((2, 32, 32, 32, 1), 1_024, nested_order(k), of_order(k), seconds))
            for k in range(1, 9)
        ),
    )


def dimension(seconds):
    def rows():
        for n in (2, 5, 10, 20, 50, 100):
            widths = (n, 64, 64, 64, 1)
            times = compare(widths, 512, nested_laplacian, gg.laplacian, seconds)
            estimate = gg.laplacian(model := mlp(*widths), samples=4)
            loss = gg.compile(lambda x, estimate=estimate: estimate(x).square().mean(), strict=True)
            yield n, *times, *milliseconds(model, [loss], torch.rand(512, n), seconds / 4)

    table(
        "Milliseconds a step against dimension: `laplacian`, 3×64 tanh, 512 points",
        ("dimension", "nested", "gradgrad", "compiled", "compiled, `samples=4`"),
        rows(),
    )


UNCOMPILED = (
    ("jacobian", 3, 3, nested_jacobian, gg.jacobian),
    ("jacobian", 8, 1, nested_jacobian, gg.jacobian),
    ("jacobian", 1, 1, nested_jacobian, gg.jacobian),
    ("hessian", 2, 1, lambda y, x: nested_jacobian(d(y, x), x), gg.hessian),
    ("hessian", 8, 1, lambda y, x: nested_jacobian(d(y, x), x), gg.hessian),
    ("laplacian", 2, 1, nested_laplacian, gg.laplacian),
    ("laplacian", 16, 1, nested_laplacian, gg.laplacian),
    ("divergence", 2, 2, nested_divergence, gg.divergence),
    ("divergence", 16, 16, nested_divergence, gg.divergence),
    ("curl", 3, 3, nested_curl, gg.curl),
    ("partials, order 1", 2, 1, nested_order(1), of_order(1)),
    ("partials, order 2", 2, 1, nested_order(2), of_order(2)),
    ("taylor, order 3", 2, 1, nested_order(3), along_first_axis(3)),
)


def uncompiled(seconds):
    sizes = (128, 1_024, 8_192)

    def rows():
        for name, n, m, nested, operator in UNCOMPILED:
            widths = (n, 64, 64, 64, m)
            times = [
                compare(widths, k, nested, operator, seconds / 4, compiled=False) for k in sizes
            ]
            yield f"{name}, {n} → {m}", *(ours / theirs for theirs, ours in times)

    table(
        "Time without `compile`, as a multiple of the nested code's: 3×64 tanh",
        ("operator", *(f"{size:,} points" for size in sizes)),
        rows(),
    )


def growth(points):
    """How far one compiled step on this many points raises the peak memory of a warm process."""
    workload = WORKLOADS["burgers"]()
    loss = gg.compile(REWRITTEN["burgers"](workload), strict=True)
    loss(*workload.args).backward()
    return peak(lambda: loss(torch.rand(points, 2)).backward())["step"]


def memory(seconds):
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as processes:
        table(
            "Memory of a compiled `burgers` step beyond the process's own, the points included",
            ("points", "MB"),
            ((f"{n:,}", processes.apply(growth, (n,))) for n in (100_000, 1_000_000)),
        )


TABLES = {make.__name__: make for make in (order, dimension, uncompiled, memory)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("tables", nargs="*", help=f"any of: {', '.join(TABLES)}")
    parser.add_argument("--seconds", type=float, default=2.0, help="time spent on each row")
    options = parser.parse_args()
    if unknown := set(options.tables) - set(TABLES):
        parser.error(f"no table named {', '.join(unknown)}")
    keep_freed_memory()
    for name in options.tables or TABLES:
        TABLES[name](options.seconds)
