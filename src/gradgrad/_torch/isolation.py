"""Recording a step where the caller's transforms and checkpoints cannot reach it."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from torch._C import _autograd
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack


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
