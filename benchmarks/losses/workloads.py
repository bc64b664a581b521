"""Thirteen training losses that hold a derivative, in plain PyTorch as people write them today.

They define the work behind every speed target: one step is `loss(*args).backward()`.
"""

import math
from collections.abc import Callable
from itertools import pairwise
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import nn


class Workload(NamedTuple):
    model: nn.Module
    loss: Callable[..., torch.Tensor]
    args: tuple[torch.Tensor, ...]


def d(y, x):
    return torch.autograd.grad(y.sum(), x, create_graph=True)[0]


def mlp(*widths, activation=nn.Tanh):
    layers = []
    for fan_in, fan_out in pairwise(widths):
        layers += [nn.Linear(fan_in, fan_out), activation()]
        nn.init.xavier_normal_(layers[-2].weight)
    return nn.Sequential(*layers[:-1])


def points(count, dims):
    return (torch.rand(count, dims) * 2 - 1,)


def penalised(score):
    def loss(x):
        x = x.detach().requires_grad_()
        y = score(x)
        return y.square().mean() + d(y, x).square().flatten(1).sum(1).mean()

    return loss


def lyapunov():
    """One point through a 2-3-1 network: nothing but overhead."""
    model = nn.Sequential(
        nn.Linear(2, 3, bias=False), nn.Tanh(), nn.Linear(3, 1, bias=False), nn.Tanh()
    )
    c = {"a": -1, "b": 2, "c1": 4, "c2": 2}

    def loss(x):
        drift = -(c["c1"] * c["a"] * x * (x @ x) + c["c2"] * c["b"] * x)
        x = x.detach().requires_grad_()
        return d(model(x), x) @ drift

    return Workload(model, loss, (torch.tensor([0.9, 0.9]),))


def burgers():
    """Second order, on the network and point count of Raissi et al. (2019)."""
    model = mlp(2, *[20] * 8, 1)

    def loss(xt):
        xt = xt.detach().requires_grad_()
        u = model(xt)[:, 0]
        u_x, u_t = d(u, xt).unbind(1)
        u_xx = d(u_x, xt)[:, 0]
        return (u_t + u * u_x - 0.01 / math.pi * u_xx).square().mean()

    return Workload(model, loss, points(10_000, 2))


def navier_stokes():
    """Third order, mixed partials: stream function and pressure over (x, y, t)."""
    model = mlp(3, *[20] * 8, 2)

    def loss(xyt):
        xyt = xyt.detach().requires_grad_()
        psi, p = model(xyt).unbind(1)
        psi_x, psi_y, _ = d(psi, xyt).unbind(1)
        u, v, total = psi_y, -psi_x, 0
        for w, p_w in zip((u, v), d(p, xyt).unbind(1), strict=False):
            w_x, w_y, w_t = d(w, xyt).unbind(1)
            viscous = d(w_x, xyt)[:, 0] + d(w_y, xyt)[:, 1]
            total = total + (w_t + u * w_x + v * w_y + p_w - 0.01 * viscous).square().mean()
        return total

    return Workload(model, loss, points(5_000, 3))


def kuramoto():
    """Fourth order: the Kuramoto-Sivashinsky residual."""
    model = mlp(2, *[64] * 4, 1)

    def loss(xt):
        xt = xt.detach().requires_grad_()
        u = model(xt)[:, 0]
        u_x, u_t = d(u, xt).unbind(1)
        u_xx = d(u_x, xt)[:, 0]
        u_xxxx = d(d(u_xx, xt)[:, 0], xt)[:, 0]
        return (u_t + u * u_x + u_xx + u_xxxx).square().mean()

    return Workload(model, loss, points(4_096, 2))


def poisson():
    """A Laplacian in 16 dimensions."""
    model = mlp(16, 128, 128, 128, 1)

    def loss(x):
        x = x.detach().requires_grad_()
        slope = d(model(x), x)
        laplacian = sum(d(slope[:, i], x)[:, i] for i in range(16))
        return (laplacian - 1).square().mean()

    return Workload(model, loss, points(1_024, 16))


def eikonal():
    """A signed-distance field held to unit slope."""
    model = mlp(3, *[64] * 4, 1, activation=lambda: nn.Softplus(beta=10))

    def loss(x):
        x = x.detach().requires_grad_()
        distance = model(x)
        return distance.abs().mean() + (d(distance, x).norm(dim=1) - 1).square().mean()

    return Workload(model, loss, points(16_384, 3))


def recurrent_penalty(layer):
    model = layer(32, 64, batch_first=True)
    loss = penalised(lambda x: model(x)[0][:, -1].sum(-1))
    return Workload(model, loss, (torch.randn(32, 100, 32),))


def gru_penalty():
    return recurrent_penalty(nn.GRU)


def lstm_penalty():
    return recurrent_penalty(nn.LSTM)


def adversarial_text():
    """The loss at the embeddings, plus the loss after a step along their gradient."""
    model = nn.ModuleDict(
        {
            "embed": nn.Embedding(5_000, 32),
            "gru": nn.GRU(32, 64, batch_first=True),
            "head": nn.Linear(64, 2),
        }
    )

    def loss(tokens, labels):
        def at(vectors):
            return F.cross_entropy(model.head(model.gru(vectors)[0][:, -1]), labels)

        vectors = model.embed(tokens)
        clean = at(vectors)
        (slope,) = torch.autograd.grad(clean, vectors, retain_graph=True)
        return clean + at(vectors + 0.5 * F.normalize(slope, dim=(1, 2)))

    return Workload(model, loss, (torch.randint(5_000, (32, 64)), torch.randint(2, (32,))))


def r1_conv():
    """A gradient penalty on a convolutional critic."""
    layers = []
    for fan_in, fan_out in ((3, 32), (32, 64), (64, 128)):
        layers += [nn.Conv2d(fan_in, fan_out, 4, 2, 1), nn.LeakyReLU(0.2)]
    model = nn.Sequential(*layers, nn.Flatten(), nn.Linear(2_048, 1))
    return Workload(model, penalised(model), (torch.randn(64, 3, 32, 32),))


def attention_penalty():
    """PyTorch alone runs this only under `sdpa_kernel(SDPBackend.MATH)`."""
    model = nn.TransformerEncoderLayer(128, 4, 256, 0.0, "gelu", batch_first=True)
    return Workload(model, penalised(lambda x: model(x)[:, 0, 0]), (torch.randn(4, 512, 128),))


def forces():
    """A message-passing energy model, fitted to forces: 32 molecules of 12 atoms."""
    atoms, width = 32 * 12, 64
    model = nn.ModuleDict(
        {
            "species": nn.Embedding(10, width),
            "filters": nn.ModuleList(mlp(16, width, width, activation=nn.SiLU) for _ in range(3)),
            "updates": nn.ModuleList(
                mlp(width, width, width, activation=nn.SiLU) for _ in range(3)
            ),
            "energy": mlp(width, 32, 1, activation=nn.SiLU),
        }
    )
    molecule = torch.arange(atoms) // 12
    edges = ((molecule[:, None] == molecule) & ~torch.eye(atoms, dtype=torch.bool)).nonzero().T
    centres = torch.linspace(0, 5, 16)

    def loss(species, position, edges, target):
        position = position.detach().requires_grad_()
        source, sink = edges
        length = (position[source] - position[sink]).norm(dim=1, keepdim=True)
        basis = torch.exp(-4 * (length - centres).square())
        h = model.species(species)
        for edge_filter, update in zip(model.filters, model.updates, strict=True):
            message = h[source] * edge_filter(basis)
            h = h + update(torch.zeros_like(h).index_add(0, sink, message) / 11)
        return F.mse_loss(-d(model.energy(h), position), target)

    args = torch.randint(10, (atoms,)), torch.randn(atoms, 3), edges, torch.randn(atoms, 3)
    return Workload(model, loss, args)


def maml():
    """Sinusoid regression of Finn et al. (2017): 25 tasks, one inner step, batched with vmap."""
    model = mlp(1, 40, 40, 1, activation=nn.ReLU)

    def error(weights, x, y):
        return F.mse_loss(torch.func.functional_call(model, weights, x), y)

    def adapted_error(x, y):
        weights = dict(model.named_parameters())
        slopes = torch.func.grad(error)(weights, x[:10], y[:10])
        return error({k: w - 0.01 * slopes[k] for k, w in weights.items()}, x[10:], y[10:])

    x = torch.rand(25, 20, 1) * 10 - 5
    y = (0.1 + 4.9 * torch.rand(25, 1, 1)) * torch.sin(x + math.pi * torch.rand(25, 1, 1))
    return Workload(model, lambda x, y: torch.vmap(adapted_error)(x, y).mean(), (x, y))


WORKLOADS = {
    make.__name__: make
    for make in (
        lyapunov, burgers, navier_stokes, kuramoto, poisson, eikonal, gru_penalty,
        lstm_penalty, adversarial_text, r1_conv, attention_penalty, forces, maml,
    )
}  # fmt: skip
