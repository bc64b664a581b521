"""Float64 finite differences, as the judge of loops and of the layers built on them."""

import itertools

import torch

import gradgrad as gg


def _reverse(f):
    def slope(s):
        s = s if s.requires_grad else s.clone().requires_grad_()
        return torch.autograd.grad(f(s), s, create_graph=True)[0]

    return slope


def _forward(f):
    return lambda s: torch.func.jvp(f, (s,), (torch.ones_like(s),))[1]


# "a" is autograd.grad, "r" is torch.func.grad, and "f" is torch.func.jvp.
_MODES = {"a": _reverse, "r": torch.func.grad, "f": _forward}
ALL_MODES = ("aaa", *("".join(mix) for mix in itertools.product("rf", repeat=3)))


def along_a_line(f, *args):
    """`f`, as a scalar function of a move in a random direction."""
    directions = [torch.randn_like(arg) for arg in args]

    def line(s):
        return f(*(arg + s * v for arg, v in zip(args, directions, strict=True))).sin().sum()

    return line


@gg.higher_order()
def assert_right_at_every_order(f, *args, modes=ALL_MODES):
    """Each derivative must be the finite difference of the one before, which has just passed."""
    zero, h = args[0].new_zeros(()), 1e-5
    functions = {"": along_a_line(f, *args)}
    expected = {}
    for mix in modes:
        for order in range(1, len(mix) + 1):
            lower, name = functions[mix[: order - 1]], mix[:order]
            if name not in functions:
                if order not in expected:
                    expected[order] = ((lower(zero + h) - lower(zero - h)) / (2 * h)).item()
                functions[name] = _MODES[name[-1]](lower)
                actual = functions[name](zero).item()
                assert abs(actual - expected[order]) < 1e-6 * (1 + abs(actual)), (name, actual)
