"""The slow, right path: a recording made again in eager mode, and derivatives taken from that."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from typing import Any, TypeAlias

import torch
from torch import Tensor

from gradgrad._autodiff.graph_errors import ErrorTranslation
from gradgrad._autodiff.mode import higher_order
from gradgrad._autodiff.reverse import pull_back
from gradgrad._autodiff.scope import eagerly, one_call
from gradgrad._autodiff.substitution import requiring_grad
from gradgrad._effects.watchers import DispatchWatcher
from gradgrad._record.recording import Recording, Slot
from gradgrad._record.snapshots import Snapshot
from gradgrad._torch.placeholders import clean_slate, plain
from gradgrad._torch.pytree import map_tensors, tensors_in
from gradgrad._torch.tracing import has_hooks
from gradgrad.errors import StaleGraphError

# From the inputs and numbers of a run to its outputs.
Replay: TypeAlias = Callable[[Sequence[Tensor], Sequence[Any]], list[Tensor]]
# A real tensor as it was read, or a value that no user's code holds.
Input: TypeAlias = Snapshot | Tensor


@contextmanager
def replaying() -> Iterator[None]:
    with clean_slate(), eagerly(), one_call(alone=True), higher_order():
        yield


class _Rewound(torch.autograd.Function):
    """The contents `data`, with a history that leads to `source`."""

    generate_vmap_rule = True

    @staticmethod
    def forward(source: Tensor, data: Tensor) -> Tensor:
        return data.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Tensor) -> None:
        pass

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None


def contents(given: Input) -> Tensor:
    if not isinstance(given, Snapshot):
        return given
    if given.is_lost():
        raise StaleGraphError(
            "A tensor that a compiled function read has since been modified by an inplace "
            "operation, such as optimizer.step(). Call backward() first, or call it again."
        )
    return given.contents()


def _stand_in(given: Input, source: Tensor | None) -> Tensor:
    """A tensor with the contents that were read. Its gradient goes to `source`, if there is one."""
    if source is not None:
        return _Rewound.apply(plain(source), contents(given)).requires_grad_()
    is_overwritten = isinstance(given, Snapshot) and given.is_overwritten()
    return contents(given).clone() if is_overwritten else contents(given)


def catch_up(given: Input, stand_in: Tensor) -> None:
    """After a replay, do to a stand-in what the user's code has since done to the real tensor.

    Autograd then refuses it, or uses its new contents, if it has saved it. So does eager mode.
    """
    if isinstance(given, Snapshot):
        if given.is_overwritten():
            given.overwrite(stand_in)
        elif stand_in.requires_grad and given.is_stale():
            torch.autograd.graph.increment_version(stand_in)


def is_replayed_as_it_is(snapshot: Snapshot) -> bool:
    """Whether a replay can use the real tensor itself.

    A hook must have come later than any noted derivative by the tensor, and must not see that one.
    """
    tensor = snapshot.tensor
    is_watched = has_hooks(tensor) or tensor.retains_grad
    return snapshot.holds(True) and not (is_watched or tensor.is_inference())


def replayed(
    recording: Recording, outputs: Sequence[Slot], given: Callable[[Slot], Tensor]
) -> list[Tensor]:
    """`outputs`, with real histories. `given` has the value of each input that is a result.

    No output is the very object of an input.
    """
    inputs, stand_ins, done = [], [], [-1]

    def count(index: int, result: Any) -> Any:
        done[0] = index
        return result

    is_suspect = any(slot.is_suspect for slot in recording.calls)
    with replaying(), DispatchWatcher(_try_on_the_cpu) if is_suspect else nullcontext():
        moving = [s for s in recording.inputs if s.op is None and s.layout.requires_grad]
        with requiring_grad(slot.snapshot.source() for slot in moving):
            for slot in recording.inputs:
                snapshot, moves = slot.snapshot, slot.layout.requires_grad
                if slot.op is not None:
                    inputs.append(given(slot))
                elif is_replayed_as_it_is(snapshot):
                    inputs.append(plain(snapshot.tensor if moves else snapshot.tensor.detach()))
                else:
                    inputs.append(_stand_in(snapshot, snapshot.source() if moves else None))
                    stand_ins.append((snapshot, inputs[-1]))
            positions = [recording.positions[slot] for slot in outputs]
            lines = [slot.where for slot in recording.calls]
            try:
                values = recording.structure.replay(
                    inputs, recording.numbers, positions, count, lines
                )
            except Exception as error:
                raise _located(error, recording.calls[done[0] + 1]) from None
            taken = set(map(id, inputs))
            for index, value in enumerate(values):
                values[index] = value.clone() if id(value) in taken else value
                taken.add(id(value))
        for pair in stand_ins:
            catch_up(*pair)
    return values


def _try_on_the_cpu(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """Raise the CPU's error for a bad index, before a GPU's kernel can assert on it."""
    dtypes = {x.dtype for x in tensors_in((args, kwargs)) if x.is_cuda}
    if dtypes & {torch.int32, torch.int64} and torch.Tag.nondeterministic_seeded not in op.tags:
        args, kwargs = map_tensors(lambda x: x.to("cpu", copy=True), (args, kwargs))
        with suppress(NotImplementedError):
            op(*args, **kwargs)


def _located(error: Exception, call: Slot) -> Exception:
    """The user's code has moved on from the call that failed, so its traceback misleads."""
    assert call.op is not None
    if len(error.args) == 1 and isinstance(error.args[0], str):
        where, name = f"{call.where or call.op.where}: ", call.op.name
        inside = "" if name.startswith("_") else f"in {name}: "
        error.args = (where + inside + error.args[0].removeprefix(where),)
    return error


def pullback_of(replay: Replay, seeded: Sequence[int], wanted: Sequence[int]) -> Replay:
    """From the inputs of `replay`, and then seeds, to the gradients of the inputs `wanted`."""

    def pullback(inputs: Sequence[Tensor], numbers: Sequence[Any]) -> list[Any]:
        inputs, seeds = inputs[: -len(seeded)], inputs[-len(seeded) :]
        outputs = replay(inputs, numbers)
        targets = [inputs[i] for i in wanted]
        return pull_back([outputs[i] for i in seeded], targets, seeds, attach=True)

    return pullback


def replayed_on_stand_ins(
    replay: Callable[[list[Tensor]], Sequence[Tensor]],
    inputs: Sequence[Input],
    sources: Mapping[int, Tensor],
) -> tuple[Sequence[Tensor], list[Any]]:
    """The outputs of `replay`, and for each of `sources` the edge by which they lead to it."""
    with replaying():
        tensors = [_stand_in(given, sources.get(index)) for index, given in enumerate(inputs)]
        edges = [torch.autograd.graph.get_gradient_edge(tensors[index]) for index in sources]
        outputs = replay(tensors)
        for pair in zip(inputs, tensors, strict=True):
            catch_up(*pair)
    return outputs, edges


def pull_back_by_replay(
    replay: Callable[[list[Tensor]], Sequence[Tensor]],
    inputs: Sequence[Input],
    sources: Mapping[int, Tensor],
    seeds: Mapping[int, Tensor],
) -> list[Tensor | None]:
    """The gradient of each of `sources`, from seeds for some outputs. Each is keyed by position."""
    attach = torch.is_grad_enabled()
    outputs, edges = replayed_on_stand_ins(replay, inputs, sources)
    with ErrorTranslation():
        return pull_back([outputs[i] for i in seeds], edges, [*seeds.values()], attach=attach)
