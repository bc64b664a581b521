"""`compile` against eager PyTorch away from the workloads' shapes, and at ten times the rows.

python -m benchmarks.losses.shapes [width] [rows] [network] [float64] [growth]

The loss is a residual with second derivatives, in plain PyTorch. Gradients are compared before
anything is timed. The exit status is 1 if `compile` is ever slower, or grows more than elevenfold.
"""

import argparse
import os
import tempfile
from functools import partial
from typing import NamedTuple

import torch
from torch import nn

import gradgrad as gg
from benchmarks.harness.memory import keep_freed_memory
from benchmarks.losses.reference import make
from benchmarks.losses.workloads import d, mlp
from benchmarks.operators.scaling import milliseconds, table


class Sine(nn.Module):
    def forward(self, x):
        return torch.sin(3 * x)


class Residual(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.inner = mlp(width, width, width)

    def forward(self, x):
        return x + self.inner(x)


class Gated(nn.Module):
    """Each layer mixes two encodings of the input."""

    def __init__(self, width):
        super().__init__()
        self.encoders = nn.ModuleList(nn.Linear(2, width) for _ in range(3))
        self.gates = nn.ModuleList(nn.Linear(width, width) for _ in range(2))
        self.head = nn.Linear(width, 1)

    def forward(self, x):
        h, u, v = (encoder(x).tanh() for encoder in self.encoders)
        for gate in self.gates:
            z = gate(h).sigmoid()
            h = (1 - z) * u + z * v
        return self.head(h)


class FourierFeatures(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.register_buffer("frequencies", 2 * torch.randn(2, width))

    def forward(self, x):
        phase = x @ self.frequencies
        return torch.cat([phase.sin(), phase.cos()], 1)


NETWORKS = {
    "tanh": lambda n: mlp(2, n, n, n, 1),
    "sine": lambda n: mlp(2, n, n, n, 1, activation=Sine),
    "GELU": lambda n: mlp(2, n, n, n, 1, activation=nn.GELU),
    "residual": lambda n: nn.Sequential(nn.Linear(2, n), Residual(n), Residual(n), nn.Linear(n, 1)),
    "gated": Gated,
    "Fourier": lambda n: nn.Sequential(FourierFeatures(n), mlp(2 * n, n, n, 1)),
}


class Shape(NamedTuple):
    network: str = "tanh"
    width: int = 64
    rows: int = 2_048
    dtype: torch.dtype = torch.float32


SHAPES = {
    "width": [Shape(width=n, rows=1_024) for n in (7, 20, 33, 100, 256, 512, 1_024)],
    "rows": [
        *(Shape(width=16, rows=n) for n in (1, 7, 100, 10_000, 1_000_000)),
        *(Shape(width=256, rows=n) for n in (1, 32)),
        Shape(width=1_024, rows=8),
    ],
    "network": [Shape(network) for network in NETWORKS],
    "float64": [
        Shape(network, width, 1_024, torch.float64)
        for network, width in (("tanh", 20), ("tanh", 256), ("sine", 64), ("GELU", 64))
    ],
}


def residual(model, x):
    x = x.detach().requires_grad_()
    u = model(x)[:, 0]
    u_x, u_t = d(u, x).unbind(1)
    return (u_t + u * u_x - 0.1 * d(u_x, x)[:, 0]).square().mean()


def against_eager(shapes, threads, seconds, misses):
    for shape in shapes:
        torch.manual_seed(0)
        model = NETWORKS[shape.network](shape.width).to(shape.dtype)
        x = torch.rand(shape.rows, 2, dtype=shape.dtype) * 2 - 1
        loss = partial(residual, model)
        losses, cells = [loss, gg.compile(loss, strict=True)], []
        for count in threads:
            torch.set_num_threads(count)
            eager, compiled = milliseconds(model, losses, x, seconds)
            cells += [eager, compiled, f"{eager / compiled:.2f}×"]
            if compiled > eager:
                misses.append(f"slower than eager on {count} threads: {shape}")
        yield shape.network, f"{shape.width:,}", f"{shape.rows:,}", *cells


def growth(seconds, misses):
    for name in ("burgers", "navier_stokes", "kuramoto", "poisson", "eikonal", "gru_penalty"):
        model, loss, (x,) = make(name)
        compiled, many = gg.compile(loss, strict=True), torch.cat([x] * 10)
        # Ten copies of the rows give the same mean, so the gradients can still be compared.
        losses = [compiled, lambda _, compiled=compiled, many=many: compiled(many)]
        few, more = milliseconds(model, losses, x, 2 * seconds)
        if more > 11 * few:
            misses.append(f"{name} takes {more / few:.1f} times as long on ten times the rows")
        yield f"`{name}`", f"{len(x):,}", few, more, f"{more / few:.1f}×"


def main(tables, seconds):
    threads, misses = sorted({1, torch.get_num_threads()}), []
    columns = [title for n in threads for title in (f"eager, {n} threads", "compiled", "ratio")]
    for name in tables:
        if name == "growth":
            header = ("workload", "rows", "as given", "ten times the rows", "growth")
            rows = growth(seconds, misses)
        else:
            header = ("network", "width", "rows", *columns)
            rows = against_eager(SHAPES[name], threads, seconds, misses)
        table(f"Milliseconds a step: {name}", header, rows)
    print("", *misses, sep="\n")
    return int(bool(misses))


if __name__ == "__main__":
    names = [*SHAPES, "growth"]
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("tables", nargs="*", help=f"any of: {', '.join(names)}")
    parser.add_argument("--seconds", type=float, default=0.5, help="time spent on each comparison")
    options = parser.parse_args()
    if unknown := set(options.tables) - set(names):
        parser.error(f"no table named {', '.join(unknown)}")
    keep_freed_memory()
    with tempfile.TemporaryDirectory() as os.environ["GRADGRAD_CACHE_DIR"]:
        raise SystemExit(main(options.tables or names, options.seconds))
