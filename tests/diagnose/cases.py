"""Models, custom Functions and helpers for the tests of `check`."""

import linecache

import numpy as np
import torch
from torch import nn
from torch.autograd.function import once_differentiable


def d(y, x):
    return torch.autograd.grad(y.sum(), x, create_graph=True)[0]


def mlp(*middle, inputs=2, outputs=1, width=6):
    """A network with these layers, by default a tanh, between two linear ones."""
    return nn.Sequential(
        nn.Linear(inputs, width), *(middle or [nn.Tanh()]), nn.Linear(width, outputs)
    )


def points(rows=9, columns=2):
    return torch.randn(rows, columns, requires_grad=True)


def slope_loss(f):
    return lambda x: (d(f(x), x) - 1).square().mean()


def curvature_loss(f):
    return lambda x: (d(d(f(x), x)[:, 0], x) - 1).square().mean()


def only_finding(report, kind, source=""):
    """The report's one finding, which is of `kind` and points at a line that holds `source`."""
    assert not report.ok
    assert [finding.kind for finding in report.findings] == [kind], report
    (finding,) = report.findings
    file, _, line = finding.where.partition(", in ")[0].rpartition(":")
    assert "/tests/" in file, report
    assert source in linecache.getline(file, int(line)), report
    return finding


def assert_sound(report):
    """No finding, and not for want of looking."""
    assert report.ok, report
    assert report.findings == []
    assert "agrees with float64 finite differences" in " ".join(str(report).split()), report


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function.apply(x)


class Sine(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.sin()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.saved_tensors[0].cos()


class SineOnce(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.sin()

    @staticmethod
    @once_differentiable
    def backward(ctx, gradient):
        return gradient * ctx.saved_tensors[0].cos()


class SineInNumpy(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return torch.from_numpy(np.sin(x.detach().numpy()))

    @staticmethod
    def backward(ctx, gradient):
        x = ctx.saved_tensors[0].detach().numpy()
        return torch.from_numpy(gradient.detach().numpy() * np.cos(x))


class SineWithWrongSlope(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.sin()

    @staticmethod
    def backward(ctx, gradient):
        return 1.1 * gradient * ctx.saved_tensors[0].cos()


class SwishSavingSigmoid(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        sigmoid = x.sigmoid()
        ctx.save_for_backward(x, sigmoid)
        return x * sigmoid

    @staticmethod
    def backward(ctx, gradient):
        x, sigmoid = ctx.saved_tensors
        return gradient * (sigmoid + x * sigmoid * (1 - sigmoid))
