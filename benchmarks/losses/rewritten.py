"""The losses of `workloads.py`, written with gradgrad's operators: same model, same arguments."""

import math

import gradgrad as gg


def burgers(workload):
    terms = gg.partials(workload.model, "x t -> u", f"u, u_x, u_t - {0.01 / math.pi} u_xx")

    def loss(xt):
        u, u_x, linear = terms(xt)
        return (linear + u * u_x).square().mean()

    return loss


def navier_stokes(workload):
    # The velocity is (psi_y, -psi_x). The last two terms are the linear part of each equation.
    terms = gg.partials(
        workload.model,
        "x y t -> psi p",
        """psi_y, -psi_x, psi_xx, psi_xy, psi_yy,
        psi_yt + p_x - 0.01 (psi_xxy + psi_yyy),
        -psi_xt + p_y + 0.01 (psi_xxx + psi_xyy)""",
    )

    def loss(xyt):
        u, v, psi_xx, psi_xy, psi_yy, linear_u, linear_v = terms(xyt)
        first = linear_u + u * psi_xy + v * psi_yy
        second = linear_v - u * psi_xx - v * psi_xy
        return first.square().mean() + second.square().mean()

    return loss


def kuramoto(workload):
    terms = gg.partials(workload.model, "x t -> u", "u, u_x, u_t + u_xx + u_xxxx")

    def loss(xt):
        u, u_x, linear = terms(xt)
        return (linear + u * u_x).square().mean()

    return loss


def poisson(workload):
    laplacian = gg.laplacian(workload.model)
    return lambda x: (laplacian(x) - 1).square().mean()


REWRITTEN = {make.__name__: make for make in (burgers, navier_stokes, kuramoto, poisson)}
