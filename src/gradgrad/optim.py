"""Second-order optimizers, which solve equations to many digits and have no learning rate."""

from gradgrad._optim.broyden import Broyden
from gradgrad._optim.gauss_newton import GaussNewton
from gradgrad._optim.lbfgs import LBFGS

__all__ = ["LBFGS", "Broyden", "GaussNewton"]
