"""The slow, right path: a recording made again in eager mode, and derivatives taken from that."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, TypeAlias

import torch
from torch import Tensor

from gradgrad._autodiff.graph_errors import ErrorTranslation
from gradgrad._autodiff.mode import higher_order
from gradgrad._autodiff.reverse import pull_back
from gradgrad._autodiff.scope import eagerly, one_call
from gradgrad._autodiff.substitution import requiring_grad
from gradgrad._record.inputs import is_unchanged, rewound, source_of
from gradgrad._record.recording import Recording, Slot
from gradgrad._torch.placeholders import clean_slate, plain
from gradgrad._torch.tracing import version

# From the inputs and numbers of a run to its outputs.
Replay: TypeAlias = Callable[[Sequence[Tensor], Sequence[Any]], list[Tensor]]


@contextmanager
def replaying() -> Iterator[None]:
    with clean_slate(), eagerly(), one_call(alone=True), higher_order():
        yield


def replayed(
    recording: Recording, outputs: Sequence[Slot], given: Callable[[Slot], Tensor]
) -> list[Tensor]:
    """`outputs`, with real histories. `given` has the value of each input that is a result."""
    inputs: list[Any] = []
    stale, done = [], [-1]

    def count(index: int, result: Any) -> Any:
        done[0] = index
        return result

    with replaying():
        real = [slot for slot in recording.inputs if slot.op is None and slot.layout.requires_grad]
        with requiring_grad(map(source_of, real)):
            for slot in recording.inputs:
                if slot.op is not None:
                    inputs.append(given(slot))
                elif not slot.layout.requires_grad:
                    inputs.append(slot.data)
                elif is_unchanged(slot):
                    inputs.append(plain(slot.tensor))
                else:
                    assert slot.data is not None
                    inputs.append(rewound(source_of(slot), slot.data))
                    stale += inputs[-1:] if version(slot.tensor) != slot.version else []
            positions = [recording.positions[slot] for slot in outputs]
            try:
                values = recording.structure.replay(inputs, recording.numbers, positions, count)
            except Exception as error:
                raise _located(error, recording.calls[done[0] + 1]) from None
    # Autograd then refuses those that it saved, as it would have in eager mode.
    torch.autograd.graph.increment_version(stale)
    return values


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


def pull_back_by_replay(
    replay: Callable[[list[Tensor]], Sequence[Tensor]],
    data: Sequence[Tensor],
    sources: Mapping[int, tuple[Tensor, bool]],
    seeded: Sequence[int],
    seeds: Sequence[Tensor],
    more: Sequence[Tensor] = (),
) -> list[Tensor | None]:
    """The gradient of each of `sources`, and then of `more`, which `replay` may fill in.

    A source comes with whether it has been written to since `data` was read.
    """
    attach, inputs = torch.is_grad_enabled(), [x.detach() for x in data]
    with replaying():
        for index, (source, _) in sources.items():
            inputs[index] = rewound(source, inputs[index]).requires_grad_()
        targets = [torch.autograd.graph.get_gradient_edge(inputs[index]) for index in sources]
        outputs = replay(inputs)
    torch.autograd.graph.increment_version(
        [inputs[i] for i, (_, stale) in sources.items() if stale]
    )
    with ErrorTranslation():
        return pull_back([outputs[i] for i in seeded], [*targets, *more], seeds, attach=attach)
