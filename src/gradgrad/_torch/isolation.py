"""Recording a step where the caller's transforms and checkpoints cannot reach it."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from torch._C import _autograd
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack


@contextmanager
def isolated() -> Iterator[None]:
    with ExitStack() as stack:
        stack.enter_context(temporarily_clear_interpreter_stack())
        while hooks := _autograd._top_saved_tensors_default_hooks(True):
            _autograd._pop_saved_tensors_default_hooks()
            stack.callback(_autograd._push_saved_tensors_default_hooks, *hooks)
        yield
