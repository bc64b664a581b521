"""Residuals in the forms that people write, and an oracle for their Jacobian."""

import numpy as np
import torch
from torch import nn
from torch.nn.utils import parameters_to_vector

import gradgrad as gg
from gradgrad._optim.residuals import Residuals, entries
from gradgrad._optim.weights import Weights

ROWS = 11


def d(y, x):
    return torch.autograd.grad(y.sum(), x, create_graph=True)[0]


def network(*widths):
    layers = []
    for index, width in enumerate(widths[1:]):
        layers += [nn.Linear(widths[index], width), nn.Tanh()]
    return nn.Sequential(*layers[:-1]).double()


def vector(parameters):
    return parameters_to_vector(parameters).detach().clone()


def differences(residuals, parameters, step=1e-6):
    """The Jacobian by central differences."""

    def values():
        leaves = torch.utils._pytree.tree_leaves(residuals())
        return torch.cat([leaf.detach().flatten() for leaf in leaves])

    columns = []
    for weight in (p.detach().view(-1)[i : i + 1] for p in parameters for i in range(p.numel())):
        kept, ends = weight.clone(), []
        for sign in (1, -1):
            weight.copy_(kept + sign * step)
            ends.append(values())
        weight.copy_(kept)
        columns.append((ends[0] - ends[1]) / (2 * step))
    return torch.stack(columns, 1)


def linearised(residuals, parameters):
    return Residuals(residuals, Weights(list(parameters)), entries).linearised()[1]


class NumpySine(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return torch.from_numpy(np.sin(x.detach().numpy()))

    @staticmethod
    def backward(ctx, seed):
        return torch.from_numpy(
            seed.detach().numpy() * np.cos(ctx.saved_tensors[0].detach().numpy())
        )


class Labelled(torch.Tensor):
    """A subclass that every operator passes on, as PINA's does."""


class Setting:
    """Each method is a function of residuals."""

    def __init__(self):
        self.model = network(2, 4, 3, 2)
        self.speed = nn.Parameter(torch.tensor(0.3, dtype=torch.float64))
        self.each = nn.Parameter(torch.rand(ROWS, dtype=torch.float64))
        self.normed = nn.utils.parametrizations.weight_norm(nn.Linear(2, 3).double())
        self.fast = gg.compile(self.model)
        self.points = torch.rand(ROWS, 2, dtype=torch.float64)
        self.parameters = [*self.model.parameters(), self.speed, self.each]
        self.parameters += self.normed.parameters()

    def equation(self):
        x = self.points.clone().requires_grad_()
        u = self.model(x)[:, 0]
        u_x, u_t = d(u, x).unbind(1)
        return u_t + self.speed.exp() * u * u_x - 0.1 * d(u_x, x)[:, 0]

    def operators(self):
        terms = gg.partials(self.model, "x t -> u v", "u_t - 0.1 u_xx, v_x")
        linear, v_x = terms(self.points)
        return {"both": linear + self.speed * v_x, "rest": [gg.laplacian(self.model)(self.points)]}

    def joined(self):
        one_point = self.model(self.points[:1])[0]
        return torch.cat([self.equation(), self.model(self.points[:6]).flatten(), one_point])

    def stacked(self):
        residual = self.equation()
        return 2 * torch.stack([residual, residual.square()])

    def transposed(self):
        return self.model(self.points).T

    def periodic(self):
        u = self.model(self.points)
        return u[:5] - u[5:10]

    def picked(self):
        u = self.model(self.points)
        return u[self.points[:, 0] > self.points[:, 0].median()], u[[9, 0, 4, 2, 7], 1]

    def quadrature(self):
        grid = self.points[:, None] * torch.linspace(0, 1, 3).double()[:, None]
        return self.model(grid).mean(1)

    def filled(self):
        out = torch.ones(ROWS, 3, dtype=torch.float64)
        out[:, 0] = self.equation()
        out[:, 1:] += self.model(self.points)
        return out

    def reparametrised(self):
        return self.normed(self.model(self.points)).softmax(1)

    def labelled(self):
        return self.model(self.points.as_subclass(Labelled)).sin()

    def wrapped(self):
        return Labelled(self.model(self.points)).sin()

    def scanned(self):
        def step(state, _):
            return state + 0.1 * self.model(state), None

        return gg.scan(step, self.points, length=3)[0]

    def compiled(self):
        return self.fast(self.points)

    def logged(self):
        residual = self.equation()
        self.log = residual.square().mean().item()
        return residual

    def centred(self):
        residual = self.equation()
        return residual - residual.mean()

    def neighbours(self):
        return self.model(self.points).diff(dim=0)

    def repeated(self):
        return self.model(self.points)[[0, 1, 1, 2, 3, 3]]

    def batch_norm(self):
        return nn.functional.batch_norm(self.model(self.points), None, None, training=True)

    def weight_for_each_point(self):
        return self.each * self.equation()

    def odd_leaves(self):
        empty = self.model(self.points[:0])
        return self.speed, self.points, empty, self.equation().mean(), self.model[0].weight

    def through_numpy(self):
        return NumpySine.apply(self.model(self.points))

    def masked_by_its_values(self):
        residual = self.equation()
        return residual[residual > residual.mean()]


# With the number of backward passes that each should take.
APART = {
    "equation": 1,
    "operators": 3,
    "joined": 5,
    "stacked": 2,
    "transposed": 2,
    "periodic": 2,
    "picked": 3,
    "quadrature": 2,
    "filled": 3,
    "reparametrised": 3,
    "labelled": 2,
    "scanned": 2,
    "compiled": 2,
    "logged": 1,
}
OTHERS = [
    "wrapped",
    "centred",
    "neighbours",
    "repeated",
    "batch_norm",
    "weight_for_each_point",
    "odd_leaves",
    "through_numpy",
    "masked_by_its_values",
]
