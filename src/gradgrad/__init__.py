"""Train on losses that hold derivatives: right at every order, and compiled."""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING

# Importing `_twins` fills the registry, which every public name relies on.
from gradgrad import _twins, errors  # noqa: F401

if TYPE_CHECKING:
    from gradgrad import losses
    from gradgrad._compile.compile import compile
    from gradgrad._core.mode import higher_order
    from gradgrad._core.registry import register
    from gradgrad._core.stop_gradient import stop_gradient
    from gradgrad._diagnose.check import check
    from gradgrad._diagnose.derivatives import check_derivatives
    from gradgrad._operators.gradients import grad, value_and_grad
    from gradgrad._operators.partials import partials
    from gradgrad._operators.pointwise import curl, divergence, hessian, jacobian, laplacian, taylor
    from gradgrad._operators.products import hvp, jvp, vjp
    from gradgrad._scan.scan import scan

__all__ = [
    "check",
    "check_derivatives",
    "compile",
    "curl",
    "divergence",
    "errors",
    "grad",
    "hessian",
    "higher_order",
    "hvp",
    "jacobian",
    "jvp",
    "laplacian",
    "losses",
    "partials",
    "register",
    "scan",
    "stop_gradient",
    "taylor",
    "value_and_grad",
    "vjp",
]

# A name's module is imported on first use, so a script pays only for what it calls.
_HOMES = {
    "check": "_diagnose.check",
    "check_derivatives": "_diagnose.derivatives",
    "compile": "_compile.compile",
    "curl": "_operators.pointwise",
    "divergence": "_operators.pointwise",
    "grad": "_operators.gradients",
    "hessian": "_operators.pointwise",
    "higher_order": "_core.mode",
    "hvp": "_operators.products",
    "jacobian": "_operators.pointwise",
    "jvp": "_operators.products",
    "laplacian": "_operators.pointwise",
    "partials": "_operators.partials",
    "register": "_core.registry",
    "scan": "_scan.scan",
    "stop_gradient": "_core.stop_gradient",
    "taylor": "_operators.pointwise",
    "value_and_grad": "_operators.gradients",
    "vjp": "_operators.products",
}

if not TYPE_CHECKING:  # Hidden from type checkers, so that they still report a misspelt name.

    def __getattr__(name: str) -> object:
        if name == "losses":
            return _import_module("gradgrad.losses")
        if name not in _HOMES:
            raise AttributeError(f"module 'gradgrad' has no attribute {name!r}")
        globals()[name] = getattr(_import_module(f"gradgrad.{_HOMES[name]}"), name)
        return globals()[name]


def __dir__() -> list[str]:
    return sorted({*__all__, *(name for name in globals() if name.startswith("_"))})
