"""Whether the installed PyTorch has the private names that tracing needs."""

from functools import cache
from importlib import import_module

import torch

from gradgrad._ir.location import Location
from gradgrad._torch.parallel import shard_hooks
from gradgrad._torch.placeholders import check_support
from gradgrad._torch.tracing import traceable
from gradgrad._trace.refusal import Untraceable


@cache
def unsupported() -> Untraceable | None:
    """Why nothing can be traced, if so. The tracer looks up most names as it is imported."""
    try:
        shard_hooks()
        import_module("gradgrad._trace.stages")
        import_module("gradgrad._backend.source")
        check_support()
        with traceable():
            pass
    except (ImportError, AttributeError) as error:
        what = f"cannot be traced under PyTorch {torch.__version__} ({error})"
        return Untraceable(what, "Upgrade gradgrad.", Location("<unknown>", 0))
    return None
