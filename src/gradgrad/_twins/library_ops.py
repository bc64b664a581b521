"""Operators from outside PyTorch, such as those of `torch.library`.

Forward mode takes their tangent for zero, and `torch.func` refuses their autograd kernel. A mode
can be given no table of them, since they are defined at any time, so their entry point is wrapped.
"""

from typing import Any

from gradgrad._autodiff.mode import is_active
from gradgrad._autodiff.patches import patch
from gradgrad._autodiff.registry import TWINS
from gradgrad._autodiff.rules import through_plain_autograd
from gradgrad._autodiff.tape import as_one_step, varying
from gradgrad._torch.functorch import differentiating_transform_active
from gradgrad._torch.interception import ATEN_TYPES, carries_tangents
from gradgrad._torch.library_ops import is_library_op, writes_an_argument
from gradgrad._twins.custom_functions import guarding_functions


def _wrap_call(original: Any) -> Any:
    def call(op: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not is_library_op(op) or not is_active() or op in TWINS or not varying((args, kwargs)):
            return original(op, *args, **kwargs)

        def apply() -> Any:
            transformed = carries_tangents() or differentiating_transform_active()
            if transformed and not writes_an_argument(op):
                return through_plain_autograd(op, *args, **kwargs)
            with guarding_functions():
                return original(op, *args, **kwargs)

        return as_one_step(apply, op, args, kwargs)

    return call


for _kind in ATEN_TYPES:
    patch(_kind, "__call__", _wrap_call)
