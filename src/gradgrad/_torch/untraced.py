"""Running PyTorch's real kernels in the middle of a trace."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch.utils._python_dispatch import _disable_current_modes

from gradgrad._torch.interception import without_function_modes


@contextmanager
def untraced() -> Iterator[None]:
    with without_function_modes(), _disable_current_modes():
        yield
