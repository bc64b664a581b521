"""Prints the error that DeepXDE's trainer reaches with each optimizer, inside each named block."""

import json
import sys
from contextlib import nullcontext

import deepxde as dde
import numpy as np
import torch

import gradgrad as gg


def pde(x, y):
    return dde.grad.hessian(y, x) + np.pi**2 * torch.sin(np.pi * x)


def error(make, block):
    dde.config.set_random_seed(0)
    interval = dde.geometry.Interval(-1, 1)
    walls = dde.icbc.DirichletBC(interval, lambda x: 0, lambda x, on_boundary: on_boundary)
    net = dde.nn.FNN([1, 12, 1], "tanh", "Glorot normal")
    model = dde.Model(dde.data.PDE(interval, pde, walls, num_domain=32, num_boundary=2), net)
    model.compile(make(net.parameters()), verbose=0)
    with gg.compiling() if block == "compiling" else nullcontext():
        model.train(iterations=30, verbose=0)
    x = interval.uniform_points(50)
    return float(np.abs(model.predict(x) - np.sin(np.pi * x)).max())


dde.config.set_default_float("float64")
methods = gg.optim.LBFGS, gg.optim.Broyden
print(json.dumps({f"{m.__name__} {b}": error(m, b) for m in methods for b in sys.argv[1:]}))
