"""What a noted call does, apart from the tensors and numbers that it is given.

Equal ops are one object, so a recording's structure is a tuple of them.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache, lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradgrad._effects.calls import name_of
from gradgrad._ir.location import user_location
from gradgrad._record.layouts import Form, Layout
from gradgrad._record.scalars import WITH_TENSORS, Scalar, scalar_for
from gradgrad._record.templates import FLOAT, INT, TENSOR, Parts, filled
from gradgrad._torch.placeholders import plain
from gradgrad._torch.tracing import AUTOCAST_DEVICES, autocast_is_on, autocast_state

KEPT_OPS = 8192


def settings() -> tuple[Any, ...]:
    """The state of PyTorch that decides what a call computes."""
    autocast, gpu = autocast_is_on() and autocast_state(), _current_gpu()
    return torch.is_grad_enabled(), torch.get_default_dtype(), autocast, gpu


def _current_gpu() -> int:
    """What `"cuda"` with no index means."""
    return torch.cuda.current_device() if torch.cuda.is_initialized() else 0


@contextmanager
def _restored(dtype: torch.dtype, autocast: Any, gpu: int) -> Iterator[None]:
    with ExitStack() as stack:
        if gpu != _current_gpu():
            stack.enter_context(torch.cuda.device(gpu))
        for device, lowered in zip(AUTOCAST_DEVICES, autocast or (), strict=False):
            if lowered:
                stack.enter_context(torch.autocast(device, lowered, cache_enabled=False))
        if (default := torch.get_default_dtype()) != dtype:
            stack.callback(torch.set_default_dtype, default)
            torch.set_default_dtype(dtype)
        yield


class NotedOp:
    """`run(tensors, numbers)` makes the call. It needs gradients on and autocast off."""

    name = ""
    scalars: Sequence[Scalar] = ()  # For each number, the tensor that may stand for it.
    overwritten: Sequence[int] = ()  # The arguments whose new contents are its first results.
    # The rest is learnt by probing.
    probes: Any = None
    is_view = False
    weight = 0  # How many ATen operators it takes.
    saves = False  # Whether its backward pass needs tensors, which a first such pass frees.
    through: Sequence[int] = ()  # The arguments that a backward pass is sure to go on to.
    checks = False  # Whether it holds a test of its data, such as that rows do not mix.
    may_fail = False  # Whether data can make it raise.
    raises = False  # Whether only running it can tell if it does.
    saves_result = False  # Whether its backward pass reads one of its own results.
    is_carried = (
        False  # Whether a step has been seen to start from such a result of an earlier one.
    )
    node_name = ""  # Of the autograd node that its result has.

    def __init__(self, name: str, scalars: Sequence[Scalar]) -> None:
        self.name, self.scalars, self.where = name, scalars, user_location()

    def run(self, tensors: Sequence[Any], numbers: Sequence[Any]) -> Any:
        raise NotImplementedError


class Function(NotedOp):
    """A call of `func`. The template is that of `(*args, kwargs)`."""

    def __init__(
        self,
        func: Callable[..., Any],
        settings: tuple[Any, ...],
        template: tuple[Any, ...],
        forms: tuple[Form, ...],
        scalars: tuple[Scalar, ...] | None,
    ) -> None:
        name = name_of(func)
        self._with_tensors = WITH_TENSORS.get(name.strip("_")) if scalars is None else None
        if scalars is None:
            count = sum(token is INT or token is FLOAT for token in template)
            scalars = (self._with_tensors and scalar_for(forms),) * count
        super().__init__(name, scalars)
        self.func, self.settings, self.template = func, settings, template

    def on(self, forms: tuple[Form, ...]) -> "Function":
        """The same call, on tensors of other forms."""
        return function(self.func, self.settings, self.template, forms, None)

    def run(self, tensors: Sequence[Any], numbers: Sequence[Any]) -> Any:
        grad, dtype, autocast, gpu = self.settings
        if grad and not autocast and dtype is torch.get_default_dtype() and gpu == _current_gpu():
            return self._call(tensors, numbers)
        with torch.set_grad_enabled(grad), _restored(dtype, autocast, gpu):
            return self._call(tensors, numbers)

    def _call(self, tensors: Sequence[Any], numbers: Sequence[Any]) -> Any:
        given = next((n for n in numbers if isinstance(n, Tensor)), None)
        if given is None or self._with_tensors is None:
            *args, kwargs = filled(self.template, tensors, numbers)
            return self.func(*args, **kwargs)
        # Some functions take all numbers or all tensors, and no mix.
        numbers = [n if isinstance(n, Tensor) else given.new_full((), n) for n in numbers]
        *args, kwargs = filled(self.template, tensors, numbers)
        return self._with_tensors(self.func, *args, **kwargs)


function = lru_cache(KEPT_OPS)(Function)


class Pick(NotedOp):
    """One tensor, from a call that gives several."""

    through = (0,)

    def __init__(self, index: int, is_view: bool) -> None:
        super().__init__("pick", ())
        self.index, self.is_view = index, is_view

    def run(self, tensors: Sequence[Any], numbers: Sequence[Any]) -> Any:
        return tensors[0][self.index]


pick = cache(Pick)


class ViewCall(NamedTuple):
    """One call that leads from a tensor to a view of it, which is its argument number `base`.

    Only the layouts of the other arguments matter. `part` picks one of several results.
    """

    op: NotedOp
    numbers: tuple[Any, ...]
    base: int
    layouts: tuple[Layout, ...]
    part: int | None


def shown(tensor: Tensor, path: Sequence[ViewCall]) -> Tensor:
    """The view of `tensor` that `path` leads to."""
    tensor = plain(tensor)
    for op, numbers, base, layouts, part in path:
        given = [tensor if i == base else each.blank() for i, each in enumerate(layouts)]
        tensor = Parts([op.run(given, numbers)]).tensors[part or 0]
    return tensor


class Write(NotedOp):
    """`op`, which writes to some arguments, as a pure function that gives their new contents too.

    Each such argument is a view, by a path of `(op, part)`, of the tensor that is given in its
    place. The numbers of those paths come first.
    """

    def __init__(
        self,
        op: NotedOp,
        paths: tuple[tuple[int, tuple[tuple[NotedOp, int | None], ...]], ...],
        forms: tuple[Form, ...],
    ) -> None:
        views = [view for _, path in paths for view, _ in path]
        super().__init__(op.name, [scalar for each in (*views, op) for scalar in each.scalars])
        self._op, self._paths, self.overwritten = op, paths, [index for index, _ in paths]

    def plain_call(self) -> Function | None:
        """The call, if it writes to the whole of its first argument and to nothing else."""
        return self._op if self._paths == ((0, ()),) and type(self._op) is Function else None

    def run(self, tensors: Sequence[Any], numbers: Sequence[Any]) -> Any:
        tensors, rest, contents = list(tensors), iter(numbers), []
        for index, path in self._paths:
            contents.append(tensors[index].clone())
            views = [
                ViewCall(op, tuple(next(rest) for _ in op.scalars), 0, (None,), part)  # type: ignore[arg-type]
                for op, part in path
            ]
            tensors[index] = shown(contents[-1], views)
        results = Parts([self._op.run(tensors, list(rest))]).tensors
        written = [id(tensors[index]) for index in self.overwritten]
        return [*contents, *(y for y in results if id(y) not in written)]


write = lru_cache(KEPT_OPS)(Write)


def is_one_tensor(template: Sequence[Any]) -> bool:
    return len(template) == 1 and template[0] is TENSOR
