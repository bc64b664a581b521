"""The backward pass of a step whose work is waiting."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from torch import Tensor

from gradgrad._compile.budget import BACKWARD, ENGINE, RUN
from gradgrad._compile.evaluation import Computation, Evaluator, behind
from gradgrad._compile.freed import second_backward
from gradgrad._compile.programs import usage_of
from gradgrad._compile.realising import realise, realise_leaves
from gradgrad._record.derivatives import BackwardPass, hidden_write, spent_by
from gradgrad._record.placeholders import HANDLES, make_real
from gradgrad._record.recording import Slot, Structure, is_spent, next_serial
from gradgrad._record.snapshots import may_change
from gradgrad._torch.interception import without_function_modes
from gradgrad._torch.leaves import accumulate_directly


def backward(
    evaluator: Evaluator, roots: Sequence[Tensor], request: BackwardPass, rehearses: bool
) -> set[Computation]:
    """Gives the computations that the pass went through. With `rehearses`, it only makes them."""
    recorder = evaluator.recorder
    realise_leaves(recorder)
    # PyTorch has the error for a root with no history.
    make_real(
        [x for x in roots if id(x) in HANDLES and not HANDLES[id(x)].slot.layout.requires_grad]
    )
    recorder.slots([x for x in roots if id(x) in HANDLES])
    handles = [HANDLES[id(x)] for x in roots if id(x) in HANDLES]
    slots = [handle.slot for handle in handles]
    loss = slots[0] if len(roots) == len(slots) == 1 and slots[0].layout.numel == 1 else None
    if loss is not None and loss.structure is not None and evaluator.is_given(loss):
        # It was read first. Next time, that read can compute the gradients too.
        _expect_backward([loss])
    earlier = evaluator.last
    evaluator.compute(slots, loss, trains=True)
    spent = _spent(evaluator, slots, loss, request)
    passed = behind(slot.history[0] for slot in slots if slot.history)
    for term in _terms(spent) if len(passed) > 1 else ():
        _expect_backward(term)
    fresh = evaluator.last[1] if evaluator.last and evaluator.last is not earlier else None
    evaluator.last = None
    try:
        if _is_overwritten(evaluator, passed, fresh):
            recorder.obstruct(hidden_write())
            realise(evaluator, handles, whole=True)
            slots, spent = [], []
        if not rehearses and slots and loss and _passes_directly(loss, request):
            evaluator.step.gain += ENGINE
        elif not rehearses:
            tensors = dict(
                zip((h.key for h in handles), map(evaluator.history, slots), strict=False)
            )
            request.run([tensors.get(id(root), root) for root in roots])
    finally:
        may_change()
        if not request.keeps:
            evaluator.era = next_serial()
    for slot in () if request.keeps else spent:
        slot.spent, slot.history = True, None
    for each in passed:
        if each.run is not None:
            evaluator.step.gain += BACKWARD * each.work.saved
            if each.run.stage.fused is None:  # Its backward pass repeats the forward one.
                evaluator.step.gain -= each.work.eager - each.work.saved + 2 * RUN
    return passed


def _spent(
    evaluator: Evaluator, slots: Sequence[Slot], loss: Slot | None, request: BackwardPass
) -> Iterable[Slot]:
    """The values whose history the pass frees. Raises if an earlier pass has freed one."""
    recording, last = evaluator.last or (None, None)
    if recording and last and loss and loss.history and request.inputs is None:
        if loss.history[0] is last and not last.earlier:
            known = usage_of(recording.structure).spent
            if loss.position not in known:
                known[loss.position] = [recording.positions[slot] for slot in spent_by(slots)]
            spent: Iterable[Slot] = [recording.calls[position] for position in known[loss.position]]
        else:
            spent = spent_by(slots)
    else:
        spent = spent_by(slots, request.inputs)
    if any(map(is_spent, spent)):
        raise second_backward()
    return spent


def _is_overwritten(
    evaluator: Evaluator, passed: Iterable[Computation], fresh: Computation | None
) -> bool:
    """Whether a write that autograd cannot see has changed something that it may have saved."""
    with without_function_modes():
        for each in passed:
            was_just_tested = each is fresh and each.run is not None
            if evaluator.has_met_overwrite if was_just_tested else each.is_overwritten():
                return True
    return bool(evaluator.recorder.lent) and evaluator.recorder.has_lent_out_a_write()


def _passes_directly(loss: Slot, request: BackwardPass) -> bool:
    """If the loss's program has computed the gradients of real tensors, hand them over."""
    if not request.is_plain or loss.history is None:
        return False
    computation, output = loss.history
    if (run := computation.run) is None or computation.earlier or computation.tensors is not None:
        return False
    stage, gradients = run.stage, run.gradients
    if not gradients or stage.attached[stage.loss] != output:
        return False
    with without_function_modes():
        snapshots = [computation.inputs[stage.sources[index]] for index in stage.fused]
        if any([snapshot.is_stale() for snapshot in snapshots]):  # noqa: C419
            return False
        sources = [snapshot.source() for snapshot in snapshots]
        if not accumulate_directly(sources, gradients):
            return False
    run.gradients = None
    return True


def _expect_backward(losses: Sequence[Slot]) -> None:
    """`losses` are one value of several runs of a structure."""
    loss = losses[0]
    usage = usage_of(loss.structure)  # type: ignore[arg-type]
    if usage.loss is None:
        usage.wanted.clear()
    usage.went_back(loss.position, len(losses))


def _terms(history: Iterable[Slot]) -> list[list[Slot]]:
    """The numbers that were read apart, each the only way back into its program."""
    entries: dict[Structure | None, set[Slot]] = defaultdict(set)
    for slot in history:
        for arg in slot.args:
            if arg.history is not None and slot.serial > arg.history[0].serial:
                entries[arg.structure].add(arg)
    return [
        [*slots]
        for slots in entries.values()
        if len({slot.position for slot in slots}) == 1 and all(s.layout.numel == 1 for s in slots)
    ]
