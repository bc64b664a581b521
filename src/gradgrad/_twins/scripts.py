"""TorchScript runs out of the mode's sight. Where it hides an operator that needs its twin to be
right, a plain backward pass still works and every other derivative is refused."""

from typing import Any, NoReturn

import torch
from torch import Tensor

from gradgrad._autodiff.mode import is_active
from gradgrad._autodiff.patches import patch
from gradgrad._autodiff.tape import as_one_step, varying
from gradgrad._ir.location import user_location
from gradgrad._torch.interception import in_forward_mode
from gradgrad._torch.pytree import map_tensors
from gradgrad._torch.scripts import SCRIPT_TYPES, script_name, script_operators
from gradgrad.errors import NotDifferentiableError

# Without their twins these give wrong numbers in silence. Other operators raise, or give NaN.
_WRONG_IN_REVERSE = {
    *("layer_norm", "batch_norm", "instance_norm", "native_layer_norm", "native_batch_norm"),
    *("_weight_norm", "det", "linalg_det", "as_strided_scatter", "special_i1", "special_i1e"),
    *("max_unpool2d", "max_unpool3d"),
}
WRONG_FORWARD = _WRONG_IN_REVERSE | {
    *("logdet", "slogdet", "linalg_slogdet", "linalg_solve", "linalg_solve_ex", "prod", "cumprod"),
    *("linalg_tensorsolve", "cholesky_inverse", "triangular_solve", "scatter_reduce"),
    *("linalg_householder_product", "orgqr", "linalg_eig", "linalg_eigvals"),
}


class _FirstOrderOnly(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(output: Tensor, message: str) -> Tensor:
        return output.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, str], output: Tensor) -> None:
        ctx.message = inputs[1]

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> Any:
        if torch.is_grad_enabled() or in_forward_mode():
            raise NotDifferentiableError(ctx.message)
        return cotangent, None

    @staticmethod
    def jvp(ctx: Any, *_: Any) -> NoReturn:
        raise NotDifferentiableError(ctx.message)


def _wrap_call(original: Any) -> Any:
    def call(script: Any, /, *args: Any, **kwargs: Any) -> Any:
        def apply() -> Any:
            return original.__get__(script)(*args, **kwargs)

        if not is_active():
            return apply()
        output = as_one_step(apply, apply, args)
        if not varying(output):
            return output
        wrong = WRONG_FORWARD if in_forward_mode() else _WRONG_IN_REVERSE
        if hidden := script_operators(script) & wrong:
            message = (
                f"{user_location()}: the TorchScript code {script_name(script)} holds "
                f"{', '.join(sorted(hidden))}, whose higher derivatives PyTorch gets wrong, and "
                "gradgrad cannot mend what is inside TorchScript. Call the Python module or "
                "function that it was made from; `gg.compile` makes that fast."
            )
            return map_tensors(
                lambda y: _FirstOrderOnly.apply(y, message) if varying(y) else y, output
            )
        return output

    return call


for _script_type in SCRIPT_TYPES:
    patch(_script_type, "__call__", _wrap_call)
