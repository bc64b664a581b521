"""In-place methods whose operator has a twin. Each computes out of place, and copies back."""

from typing import Any

from torch import Tensor

from gradgrad._autodiff.registry import twin_of


def _declare(name: str, *aliases: Any, forward_only: bool = False) -> None:
    @twin_of(getattr(Tensor, f"{name}_"), *aliases, forward_only=forward_only)
    def twin(input: Tensor, *args: Any, **kwargs: Any) -> Any:
        if not input.is_floating_point():
            return NotImplemented
        # The graph must not hold what is about to be overwritten.
        args = tuple(x.clone() if x is input else x for x in (input, *args))
        result = getattr(Tensor, name)(*args, **kwargs)
        fits = result.shape == input.shape and result.is_floating_point()
        return input.copy_(result) if fits else NotImplemented


_declare("sinc")
_declare("i0")
_declare("pow", Tensor.__ipow__)
for _name in ("cumprod", "scatter_reduce", "index_reduce", "copysign", "renorm", "logit"):
    _declare(_name, forward_only=True)
