"""`compile`."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import nn

from gradgrad._compile.function import CompiledFunction, Options
from gradgrad._compile.module import compiled_module, covered

_BACKENDS = ("auto", "native", "inductor", "eager")


def check_backend(backend: str) -> None:
    if backend not in _BACKENDS:
        raise ValueError(
            f"backend must be one of {', '.join(map(repr, _BACKENDS))}, not {backend!r}"
        )


def compile(
    fn: Callable[..., Any] | None = None,
    *,
    backend: str = "auto",
    strict: bool = False,
    max_traces: int = 8,
    cuda_graphs: bool = False,
) -> Any:
    """`fn`, a function or a module, as it runs under `higher_order()`, only faster.

    `fn` may take derivatives in any way, close over its models, read data and have effects. Its
    Python runs at most once a call, and is skipped only where that is proven to change nothing.
    `.explain(*args)` on the result describes the plan.

    Args:
        fn: What to compile. Without it, the result is a decorator.
        backend: `"native"` generates code for the CPU or a CUDA device, and `"inductor"` uses
            PyTorch's compiler. `"auto"` picks the first on the CPU and the second elsewhere.
            `"eager"` only runs `fn`.
        strict: Raise `DerivativeError` after a call whose tensor work ran uncompiled.
        max_traces: How many sequences of torch calls to compile. Any others run eagerly.
        cuda_graphs: Replay the work as CUDA graphs. It has no effect on other devices.
    """
    check_backend(backend)
    if type(max_traces) is not int:
        raise TypeError(f"max_traces must be an int, not {type(max_traces).__name__}")
    if max_traces < 1:
        raise ValueError(f"max_traces must be at least 1, not {max_traces}")
    options = Options(backend, bool(strict), max_traces, bool(cuda_graphs))
    if fn is None:
        return partial(compile, **options._asdict())
    if isinstance(fn, nn.Module):
        return compiled_module(fn, options)
    if not callable(fn):
        raise TypeError(
            f"compile takes a function or a module, not {type(fn).__name__}. "
            'Options go by keyword, as in gg.compile(backend="native").'
        )
    return CompiledFunction(covered(fn), options)
