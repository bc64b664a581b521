"""The one place that every call of a public operator passes through."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from torch import Tensor

from gradgrad._autodiff.graph_errors import built
from gradgrad._autodiff.mode import higher_order
from gradgrad._autodiff.scope import eagerly, one_call
from gradgrad._effects.watchers import Arguments, Watcher
from gradgrad._effects.writes import is_in_place
from gradgrad._torch.pytree import map_tensors

Result = TypeVar("Result")


def run_operator(name: str, compute: Callable[[], Result]) -> Result:
    """`compute()`, on behalf of the public operator `name`, such as `"grad"`.

    `compute` runs inside `higher_order()` and never in inference mode, which it sees as `no_grad`.
    """
    with one_call(), eagerly(), higher_order(), _without_inference_mode():
        return built(name, compute())


@contextmanager
def _without_inference_mode() -> Iterator[None]:
    if not torch.is_inference_mode_enabled():
        yield
        return
    with torch.inference_mode(False), torch.no_grad(), Watcher(_copy_inference_tensors):
        yield


def _copy_inference_tensors(
    func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Arguments | None:
    """Autograd refuses to save a tensor made in inference mode, so operators get a copy of it."""
    name = getattr(func, "__name__", "")
    if name in ("__get__", "is_inference") or not torch.is_grad_enabled():
        return None
    # Writing to a copy would lose the write.
    written = int(is_in_place(name))
    read, kwargs = map_tensors(_ordinary, (args[written:], kwargs))
    return (*args[:written], *read), kwargs


def _ordinary(tensor: Tensor) -> Tensor:
    return tensor.clone() if tensor.is_inference() else tensor
