"""DeepXDE's trainer, which sends all points through the network and then slices the rows."""

import os

import numpy as np
import torch

os.environ["DDE_BACKEND"] = "pytorch"

import deepxde as dde


def _strip():
    """x from -1 to 1, and t from 0 to 1."""
    return dde.geometry.GeometryXTime(dde.geometry.Interval(-1, 1), dde.geometry.TimeDomain(0, 1))


def _everywhere(point, is_there):
    return is_there


def burgers():
    """At the sizes of the library's gallery."""
    dde.config.set_random_seed(0)

    def equation(points, u):
        advection = u * dde.grad.jacobian(u, points, j=0)
        rate = dde.grad.jacobian(u, points, j=1)
        return rate + advection - 0.01 / np.pi * dde.grad.hessian(u, points)

    strip = _strip()
    walls = dde.icbc.DirichletBC(strip, lambda points: 0, _everywhere)
    start = dde.icbc.IC(strip, lambda points: -np.sin(np.pi * points[:, :1]), _everywhere)
    counts = {"num_domain": 2540, "num_boundary": 80, "num_initial": 160}
    network = dde.nn.FNN([2, *[20] * 3, 1], "tanh", "Glorot normal")
    model = dde.Model(dde.data.TimePDE(strip, equation, [walls, start], **counts), network)
    model.compile("adam", lr=1e-3, verbose=0)

    def train(n):
        model.train(iterations=n, verbose=0)

    return train, [*network.parameters()]


def inverse():
    """A diffusivity from ten readings. The points are drawn again every ten steps."""
    dde.config.set_random_seed(0)
    unknown = dde.Variable(2.0)

    def solution(points):
        return np.sin(np.pi * points[:, :1]) * np.exp(-points[:, 1:])

    def equation(points, u):
        rate, curvature = dde.grad.jacobian(u, points, j=1), dde.grad.hessian(u, points)
        heating = (np.pi**2 - 1) * torch.exp(-points[:, 1:]) * torch.sin(np.pi * points[:, :1])
        return rate - unknown * curvature - heating

    strip, probes = _strip(), np.column_stack([np.linspace(-1, 1, 10), np.ones(10)])
    known = [kind(strip, solution, _everywhere) for kind in (dde.icbc.DirichletBC, dde.icbc.IC)]
    known.append(dde.icbc.PointSetBC(probes, solution(probes), component=0))
    counts = {"num_domain": 400, "num_boundary": 20, "num_initial": 10}
    options = {"train_distribution": "pseudo", "anchors": probes, "solution": solution}
    network = dde.nn.FNN([2, *[32] * 3, 1], "tanh", "Glorot uniform")
    model = dde.Model(dde.data.TimePDE(strip, equation, known, **counts, **options), network)
    model.compile("adam", lr=1e-3, external_trainable_variables=unknown, verbose=0)
    callbacks = [dde.callbacks.PDEPointResampler(period=10)]

    def train(n):
        model.train(iterations=n, callbacks=callbacks, verbose=0)

    return train, [*network.parameters(), unknown]
