"""Several evaluations of a function that look like one: the same draws, one update of buffers."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from gradgrad._effects.draws import DrawTape
from gradgrad._effects.generators import default_generators
from gradgrad._effects.undo import Undo, saved
from gradgrad._effects.watchers import Arguments, Watcher, around_module_calls
from gradgrad._torch.buffers import buffer_table
from gradgrad._torch.functorch import tracing


class Replayed:
    """`f`, for the length of one operator call.

    The first evaluation is an ordinary one. Each later one makes the same random draws, sees the
    buffers of modules as the first saw them, and leaves generators and buffers as it found them.
    Buffers in `keep` are never swapped for copies. With `evaluated`, the first is already over.
    """

    def __init__(
        self, f: Callable[..., Any], keep: Iterable[Tensor] = (), *, evaluated: bool = False
    ) -> None:
        self._f = f
        self._evaluated = evaluated
        self._rewinds: dict[torch.Generator, Callable[[], Any]] = {}
        self._tape: list[tuple[Any, Tensor]] = []
        self._buffers = _Buffers(keep)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        replay, self._evaluated = self._evaluated, True
        with ExitStack() as stack:
            stack.enter_context(self._buffers.shielded() if replay else self._buffers.recorded())
            meet = None
            if tracing():
                stack.enter_context(DrawTape(self._tape, replay=replay))
            else:
                meet = stack.enter_context(self._generators(replay))
            stack.enter_context(Watcher(partial(_state_in_arguments, meet, replay)))
            return self._f(*args, **kwargs)

    @contextmanager
    def _generators(self, replay: bool) -> Iterator[Callable[[torch.Generator], None]]:
        met: set[torch.Generator] = set()

        def meet(generator: torch.Generator) -> None:
            if generator not in self._rewinds:
                self._rewinds[generator] = saved(generator)
            if replay and generator not in met:
                met.add(generator)
                undo.generator(generator)
                self._rewinds[generator]()

        with Undo() as undo:
            for generator in default_generators():
                meet(generator)
            yield meet


def _state_in_arguments(
    meet: Callable[[torch.Generator], None] | None,
    replay: bool,
    func: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> Arguments:
    """Finds the state that belongs to no module: a user's generator, or running statistics."""
    if meet is not None and kwargs.get("generator") is not None:
        meet(kwargs["generator"])
    if replay and func is F.batch_norm and kwargs.get("training"):
        args = (args[0], None, None, *args[3:])
    elif replay and func is F.instance_norm and kwargs.get("use_input_stats"):
        kwargs = kwargs | {"running_mean": None, "running_var": None}
    return args, kwargs


class _Buffers:
    """The buffers of the modules that a function calls, as they were before its first evaluation.

    A replay runs on copies. Putting the values back afterwards would not do: autograd has saved
    the buffers for the backward pass, and would find them modified.
    """

    def __init__(self, keep: Iterable[Tensor]) -> None:
        # Tables are keyed by `id`, and hold the tensor so that its `id` stays its own.
        self._keep = {id(tensor): tensor for tensor in keep}
        self._before: dict[int, tuple[Tensor, Tensor]] = {}

    def recorded(self) -> Any:
        @contextmanager
        def record(module: nn.Module) -> Iterator[None]:
            slots = self._slots(module)
            for _, _, buffer in slots:
                if id(buffer) not in self._before:
                    self._before[id(buffer)] = buffer, buffer.clone()
            yield
            # `self.mean = 0.9 * self.mean + ...` puts another tensor in the slot.
            for table, name, old in slots:
                new = table[name]
                if new is not None and new is not old and new.shape == old.shape:
                    self._before.setdefault(id(new), (new, self._before[id(old)][1]))

        return around_module_calls(record)

    def shielded(self) -> Any:
        copies: dict[int, tuple[Tensor, Any]] = {}

        @contextmanager
        def shield(module: nn.Module) -> Iterator[None]:
            slots = self._slots(module)
            for table, name, buffer in slots:
                if id(buffer) not in copies:
                    _, before = self._before.get(id(buffer), (buffer, buffer))
                    copies[id(buffer)] = buffer, before.clone()
                table[name] = copies[id(buffer)][1]
            yield
            for table, name, buffer in slots:
                copies[id(buffer)], table[name] = (buffer, table[name]), buffer

        return around_module_calls(shield)

    def _slots(self, module: nn.Module) -> list[tuple[Any, str, Tensor]]:
        # A scripted module calls its children where no hook can see it.
        owners = module.modules() if isinstance(module, torch.jit.ScriptModule) else [module]
        return [
            (table, name, buffer)
            for table in map(buffer_table, owners)
            for name, buffer in table.items()
            if buffer is not None
            and not nn.parameter.is_lazy(buffer)
            and not buffer.requires_grad
            and id(buffer) not in self._keep
        ]
