"""Running code where the caller's modes, transforms and checkpoints cannot reach it."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from torch._C import _autograd
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack
from torch.utils._python_dispatch import _disable_current_modes

from gradgrad._torch.interception import without_function_modes


@contextmanager
def without_saved_tensor_hooks() -> Iterator[None]:
    """A checkpoint around the call must not take the trace's tensors for its own."""
    with ExitStack() as stack:
        while hooks := _autograd._top_saved_tensors_default_hooks(True):
            _autograd._pop_saved_tensors_default_hooks()
            stack.callback(_autograd._push_saved_tensors_default_hooks, *hooks)
        yield


@contextmanager
def isolated() -> Iterator[None]:
    with temporarily_clear_interpreter_stack(), without_saved_tensor_hooks():
        yield


@contextmanager
def untraced() -> Iterator[None]:
    """For PyTorch's real kernels, in the middle of a trace."""
    with without_function_modes(), _disable_current_modes():
        yield


@contextmanager
def unobserved() -> Iterator[None]:
    """For bookkeeping that is no part of the function being differentiated."""
    with untraced(), isolated():
        yield
