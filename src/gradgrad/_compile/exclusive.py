"""One thread at a time traces or builds: neither PyTorch's modes nor sympy's caches are private."""

import gc
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_lock = threading.RLock()


def _renew_lock() -> None:
    """A forked child has none of the threads that might have released it."""
    global _lock
    _lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_lock)


@contextmanager
def exclusively() -> Iterator[None]:
    with _lock:
        # Tracing makes many objects and drops few, so collecting would double its time.
        collecting = gc.isenabled()
        try:
            gc.disable()
            yield
        finally:
            if collecting:
                gc.enable()
