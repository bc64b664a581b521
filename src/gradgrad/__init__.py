"""Train on losses that hold derivatives: right at every order, and compiled."""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING

from gradgrad._run.launch import is_starting_a_script as _is_starting_a_script

# A command hands this process to the script, so importing torch here would only cost seconds.
if _is_starting_a_script():
    _import_module("gradgrad.__main__").main()

# Importing `_twins` and `wrappers` fills the tables that `higher_order()` works from.
from gradgrad import _twins, errors, losses, optim  # noqa: F401
from gradgrad._autodiff.mode import higher_order
from gradgrad._autodiff.registry import register
from gradgrad._compile.compile import compile
from gradgrad._compile.compiling import compiling
from gradgrad._operators import gradients as _gradients
from gradgrad._operators import pointwise as _pointwise
from gradgrad._operators import products as _products
from gradgrad._operators.partials import partials as _partials
from gradgrad._optim.jacobian import weight_jacobian
from gradgrad._parallel import wrappers as _wrappers  # noqa: F401
from gradgrad._record import operators as _recorded
from gradgrad._record.operators import recorded_stop_gradient as stop_gradient
from gradgrad._record.scans import recorded_scan as scan

# Inside a recording, each operator is one noted call.
grad = _recorded.factory(_gradients.grad)
value_and_grad = _recorded.factory(_gradients.value_and_grad)
jacobian = _recorded.factory(_pointwise.jacobian)
hessian = _recorded.factory(_pointwise.hessian)
laplacian = _recorded.factory(_pointwise.laplacian)
divergence = _recorded.factory(_pointwise.divergence)
curl = _recorded.factory(_pointwise.curl)
partials = _recorded.factory(_partials)
taylor = _recorded.operator(_pointwise.taylor, "gradgrad")
jvp = _recorded.operator(_products.jvp, "gradgrad", spreads=True)
hvp = _recorded.operator(_products.hvp, "gradgrad", spreads=True)
vjp = _recorded.recorded_vjp

__all__ = [
    "check",
    "check_derivatives",
    "compile",
    "compiling",
    "curl",
    "divergence",
    "errors",
    "export",
    "grad",
    "hessian",
    "higher_order",
    "hvp",
    "jacobian",
    "jvp",
    "laplacian",
    "losses",
    "optim",
    "partials",
    "register",
    "scan",
    "stop_gradient",
    "taylor",
    "value_and_grad",
    "vjp",
    "weight_jacobian",
]

if TYPE_CHECKING:
    from gradgrad._diagnose.check import check
    from gradgrad._diagnose.derivatives import check_derivatives
    from gradgrad._export.export import export
else:
    # Training needs none of these, so they are imported on first use.
    _HOMES = {
        "check": "_diagnose.check",
        "check_derivatives": "_diagnose.derivatives",
        "export": "_export.export",
    }

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module 'gradgrad' has no attribute {name!r}")
        return getattr(_import_module(f"gradgrad.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*__all__, *(name for name in globals() if name.startswith("_"))})
