"""`compiling`."""

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import wraps
from typing import Any, ParamSpec, TypeVar

from gradgrad._autodiff.mode import higher_order
from gradgrad._compile.compile import check_backend
from gradgrad._compile.eager import obstacle_to_recording
from gradgrad._compile.report import CompileReport
from gradgrad._record.mode import recording_mode

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_EAGER = 'gradgrad compiled nothing, as backend="eager" asks.'


class Compiling:
    """The object that `compiling()` gives. It may be entered again, and from several threads."""

    def __init__(self, backend: str, cuda_graphs: bool) -> None:
        self._backend, self._cuda_graphs = backend, cuda_graphs
        self._report = CompileReport()
        self._open = threading.local()

    def __enter__(self) -> "Compiling":
        block = self._block()
        block.__enter__()
        vars(self._open).setdefault("blocks", []).append(block)
        return self

    def __exit__(self, *error: Any) -> bool | None:
        block: AbstractContextManager[None] = self._open.blocks.pop()
        return block.__exit__(*error)

    def __call__(self, fn: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
        @wraps(fn)
        def inside(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
            with self._block():
                return fn(*args, **kwargs)

        return inside

    @contextmanager
    def _block(self) -> Iterator[None]:
        if (mode := recording_mode(even_resting=True)) is not None:
            outer: Any = mode.session
            with self._report.sharing(outer.report):
                yield
        elif self._backend == "eager":
            with higher_order():
                yield
        elif (reason := obstacle_to_recording()) is not None:
            self._report.add(reason, True)
            with higher_order():
                yield
        else:
            from gradgrad._compile.session import for_a_block

            with for_a_block(self._report, self._backend, self._cuda_graphs).entered():
                yield

    def explain(self) -> str:
        """Which share of the steps ran compiled, and what interrupted the others, and where."""
        return _EAGER if self._backend == "eager" else str(self._report)

    def _summary(self) -> str:
        return _EAGER if self._backend == "eager" else self._report.summary()


def compiling(*, backend: str = "auto", cuda_graphs: bool = False) -> Compiling:
    """A block or decorator in which training code runs as under `higher_order()`, only faster.

    Its Python runs as it is. Its tensor work waits until a value or a gradient is needed, and then
    runs as compiled code. Blocks nest, and share their programs.

    Args:
        backend: As for `compile`. The outermost block decides.
        cuda_graphs: Replay the work as CUDA graphs. It has no effect on other devices, and the
            outermost block decides.
    """
    check_backend(backend)
    return Compiling(backend, bool(cuda_graphs))
