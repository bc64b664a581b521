"""Parts of PyTorch that need neither twins nor noting, and so run with the mode off.

Each makes a few small calls for every weight or sample, which the mode would make twice as slow.
"""

from collections.abc import Callable
from functools import wraps
from typing import Any

from torch import Tensor
from torch.optim import Optimizer
from torch.utils.data import Subset, TensorDataset, default_collate

from gradgrad._record.mode import RecordingMode, recording_mode
from gradgrad._torch.optimizers import is_profiling
from gradgrad._torch.placeholders import pop_function_mode, push_function_mode


def _without(mode: RecordingMode, run: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    mode.recorder.escapes += 1
    try:
        pop_function_mode()
        return run(*args, **kwargs)
    finally:
        push_function_mode(mode)


def _drop_gradients(optimizer: Optimizer) -> None:
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            parameter.grad = None


def wrap_zero_grad(original: Any) -> Any:
    def zero_grad(owner: Any, set_to_none: bool = True) -> None:
        if set_to_none is not True or (mode := recording_mode(even_resting=True)) is None:
            return original(owner, set_to_none)
        if isinstance(owner, Optimizer) and not is_profiling():
            return _without(mode, _drop_gradients, owner)
        return _without(mode, original, owner, set_to_none)

    return zero_grad


def wrap_clipping(original: Any) -> Any:
    @wraps(original)
    def clip(*args: Any, **kwargs: Any) -> Any:
        mode = recording_mode(even_resting=True)
        if mode is None or mode.recorder.savers:
            return original(*args, **kwargs)
        try:
            return _without(mode, original, *args, **kwargs)
        finally:
            mode.recorder.let_through()

    return clip


def wrap_fetch(original: Any) -> Any:
    def fetch(fetcher: Any, indices: Any) -> Any:
        mode = recording_mode(even_resting=True)
        if mode is None or mode.recorder.nestings or fetcher.collate_fn is not default_collate:
            return original(fetcher, indices)
        if not _without(mode, _is_plain_data, fetcher.dataset):
            return original(fetcher, indices)
        return _without(mode, original, fetcher, indices)

    return fetch


def _is_plain_data(dataset: Any) -> bool:
    """Any other dataset runs the user's own code, which may take derivatives."""
    while type(dataset) is Subset:
        dataset = dataset.dataset
    return type(dataset) is TensorDataset and all(
        type(x) is Tensor and not x.requires_grad for x in dataset.tensors
    )
