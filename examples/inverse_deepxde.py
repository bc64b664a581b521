"""An inverse problem in DeepXDE's own trainer: a diffusivity and a rate of decay, from 40 readings.

The field obeys u_t = D u_xx - k u. Nothing but the optimizer differs from a plain DeepXDE script.
Run it with `DDE_BACKEND=pytorch`.
"""

import deepxde as dde
import numpy as np

import gradgrad as gg

DIFFUSIVITY, DECAY = 0.05, 0.7


def exact(xt):
    """Two waves that fade at different rates, which tells the two coefficients apart."""
    x, t = np.hsplit(xt, 2)
    return sum(
        np.exp(-(DIFFUSIVITY * k * k + DECAY) * t) * np.sin(k * x) for k in (np.pi, 2 * np.pi)
    )


def main(seed=0, steps=5):
    """Gives the recovered diffusivity and rate of decay."""
    dde.config.set_default_float("float64")
    dde.config.set_random_seed(seed)
    unknowns = diffusivity, decay = dde.Variable(0.5), dde.Variable(0.0)

    def equation(xt, u):
        u_t, u_xx = dde.grad.jacobian(u, xt, j=1), dde.grad.hessian(u, xt, i=0, j=0)
        return u_t - diffusivity * u_xx + decay * u

    domain = dde.geometry.GeometryXTime(dde.geometry.Interval(0, 1), dde.geometry.TimeDomain(0, 1))
    sensors = domain.random_points(40)
    conditions = [
        dde.icbc.DirichletBC(domain, lambda xt: 0, lambda xt, on_boundary: on_boundary),
        dde.icbc.PointSetBC(sensors, exact(sensors)),
    ]
    data = dde.data.TimePDE(domain, equation, conditions, num_domain=600, num_boundary=80)
    net = dde.nn.FNN([2, 16, 16, 1], "tanh", "Glorot normal")
    model = dde.Model(data, net)
    # DeepXDE adds no variable to an optimizer that is already built.
    optimizer = gg.optim.GaussNewton([*net.parameters(), *unknowns])
    model.compile(optimizer, loss_weights=[1, 10, 10], external_trainable_variables=list(unknowns))
    model.train(iterations=steps, display_every=1)

    print(f"diffusivity {diffusivity.item():.8f}, true {DIFFUSIVITY}")
    print(f"rate of decay {decay.item():.8f}, true {DECAY}")
    return diffusivity.item(), decay.item()


if __name__ == "__main__":
    main()
