"""The function mode that sees what never reaches the dispatcher: data access and autograd calls."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from gradgrad._effects.calls import BACKWARD, READS_DATA
from gradgrad._torch.standins import without_dispatch_modes
from gradgrad._trace.refusal import Untraceable, reading_data
from gradgrad._trace.tracer import Tracer, current_tracer

_REFUSED = {
    **dict.fromkeys(BACKWARD, "calls backward()"),
    Tensor.retain_grad: "calls retain_grad()",
    Tensor.grad.__get__: "reads .grad",  # type: ignore[union-attr]
    Tensor.grad.__set__: "sets .grad",  # type: ignore[union-attr]
    Tensor.data.__set__: "assigns to .data",  # type: ignore[attr-defined]
    Tensor.register_post_accumulate_grad_hook: "registers a hook",
}


class CallMode(TorchFunctionMode):
    def __init__(self, tracer: Tracer) -> None:
        super().__init__()
        self._tracer = tracer

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs, tracer = kwargs or {}, self._tracer
        if func in READS_DATA:
            if not (current_tracer() or tracer).is_constant(args[0]):
                tracer.refuse(reading_data(READS_DATA[func]))
            with without_dispatch_modes():
                return func(*args, **kwargs)
        if func in _REFUSED:
            tracer.refuse(Untraceable(_REFUSED[func]))
        # The step of a scan has a tracer of its own.
        own = func is Tensor.register_hook and current_tracer() is tracer
        if own and tracer.cell(args[0]).memory.source is args[0]:
            tracer.refuse(Untraceable("registers a hook on a tensor from outside"))
        return func(*args, **kwargs)
