"""`compiling`."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from gradgrad._autodiff.blocks import Block
from gradgrad._autodiff.mode import higher_order
from gradgrad._compile.compile import check_backend
from gradgrad._compile.eager import obstacle_to_recording
from gradgrad._compile.report import CompileReport
from gradgrad._record.mode import recording_mode
from gradgrad._torch.collector import without_collection

_EAGER = 'gradgrad compiled nothing, as backend="eager" asks.'


class Compiling(Block):
    """The object that `compiling()` gives."""

    def __init__(self, backend: str, cuda_graphs: bool) -> None:
        self._backend, self._cuda_graphs = backend, cuda_graphs
        self._report = CompileReport()
        self._budget: Any = None

    def __enter__(self) -> "Compiling":
        super().__enter__()
        return self

    @contextmanager
    def _block(self) -> Iterator[None]:
        if (mode := recording_mode(even_resting=True)) is not None:
            outer: Any = mode.recorder.host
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
            # The tracer takes a second to import.
            with without_collection():
                from gradgrad._compile.session import BackendChoice, Budget, Session

            self._budget = self._budget or Budget()
            target = BackendChoice(self._backend, self._cuda_graphs)
            with Session(target, self._report, self._budget).entered():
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
