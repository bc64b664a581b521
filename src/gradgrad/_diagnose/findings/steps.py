"""`lost_gradient` and `stale_gradient`: a gradient that misses its step, or serves for several."""

from collections import defaultdict
from collections.abc import Callable, Iterator

from gradgrad._diagnose.findings import wording
from gradgrad._diagnose.report import Finding
from gradgrad._diagnose.watch.gradients import Deposit, LeafHistory, Stepper
from gradgrad._diagnose.watch.live import LiveRun
from gradgrad._diagnose.watch.record import Stack, UserCall, parted

_ORDER = (
    "Keep to this order:",
    "    optimizer.zero_grad()",
    "    loss.backward()  # every term",
    "    optimizer.step()",
)


def lost_gradients(run: LiveRun, *, is_over: bool) -> Iterator[Finding]:
    """`is_over` says that the program has had all the time that it needs to take a step."""
    loop = run.loop
    by_line: dict[Stack, list[Deposit]] = defaultdict(list)
    for deposit in loop.fates.deposits:
        by_line[deposit.call.stack].append(deposit)
    for deposits in by_line.values():
        wasted = [deposit for deposit in deposits if deposit.is_wasted]
        # One pass may be a warm-up, and a loop may skip a bad batch now and then.
        rounds, all_rounds = ({deposit.round for deposit in some} for some in (wasted, deposits))
        is_habit = len(rounds) >= len(all_rounds) // 2 or rounds >= {*sorted(all_rounds)[-4:-1]}
        if len(rounds) > 1 and is_habit and (stepper := wasted[-1].dropped_for):
            yield _dropped(run, wasted[-1], stepper)
    for stepper in loop.steppers.values():
        if stepper.is_idle and stepper.lost:
            yield _dropped(run, stepper.lost, stepper)
        elif stepper.is_idle and stepper.last_step and stepper.steps > 1 and not by_line:
            cause = "No backward pass comes before this step, so it has no gradient to apply."
            yield wording.finding(run, "lost_gradient", stepper.last_step, cause, *_ORDER)
    if is_over:
        yield from _never_stepped(run)


def _dropped(run: LiveRun, deposit: Deposit, stepper: Stepper) -> Finding:
    backward, step, clearing = deposit.call, stepper.last_step, deposit.dropped_by
    cleared = f"cleared at {wording.line_of(clearing)}" if clearing else "cleared"
    if step is None:
        cause = (
            f"The gradient of this backward pass is {cleared}, and the optimizer that is made at "
            f"{wording.line_of(stepper.made)} takes no step before that."
        )
        return wording.finding(run, "lost_gradient", backward, cause, *_ORDER)
    if clearing is None or _stands_below(backward, step):
        when = "comes after" if _stands_below(backward, step) else "is not used by"
        cause = (
            f"This backward pass {when} the step at {wording.line_of(step)}, and its gradient is "
            f"{cleared} before the next one. So its loss trains nothing."
        )
        return wording.finding(run, "lost_gradient", backward, cause, *_ORDER)
    cause = (
        f"This clears the gradient of the backward pass at {wording.line_of(backward)}, before the "
        f"step at {wording.line_of(step)} can apply it."
    )
    return wording.finding(run, "lost_gradient", clearing, cause, *_ORDER)


def _stands_below(call: UserCall, other: UserCall) -> bool:
    """Whether `call` comes later than `other` in the function that leads to both."""
    if not (call.stack and other.stack):
        return False
    mine, theirs = parted(call.stack, other.stack)[-1], parted(other.stack, call.stack)[-1]
    is_inside = call.stack[: len(other.stack)] == other.stack
    return not is_inside and mine.code is theirs.code and mine.line > theirs.line


def _never_stepped(run: LiveRun) -> Iterator[Finding]:
    for history in run.loop.weights:
        is_new = history.birth is not None and history.birth.passes > 0
        is_unused = not (history.has_changed or history.was_read or is_new)
        if history.holders and history.last_pass and is_unused:
            line = history.last_pass
            passes = sum(deposit.call.stack == line.stack for deposit in run.loop.fates.deposits)
            if passes > 1 and not any(stepper.rounds for stepper in history.holders):
                cause = (
                    "No step applies the gradient of this backward pass to the weights of the "
                    f"optimizer that is made at {wording.line_of(history.holders[-1].made)}."
                )
                yield wording.finding(run, "lost_gradient", line, cause, *_ORDER)
                return


def stale_gradients(run: LiveRun, named: Callable[[list[LeafHistory]], str]) -> Iterator[Finding]:
    rounds: dict[Stack, set[int]] = defaultdict(set)
    for call, (number, weights) in run.loop.fates.carried.items():
        rounds[call.stack].add(number)
        if len(rounds[call.stack]) != 2:
            continue
        cause = (
            f"This backward pass adds to gradients of {named(weights)} that were used already and "
            "never cleared. So each step follows the sum of all the gradients so far."
        )
        if call.stack in run.loop.in_closure:
            cure = (
                "The optimizer may call its closure many times in one step. Clear them inside it:\n"
                "    def closure():\n"
                "        optimizer.zero_grad()"
            )
        elif any(weight.holders for weight in weights):
            cure = "Clear them once for each step:\n    optimizer.zero_grad()"
        else:
            cure = "Clear them after each update:\n    weight.grad = None"
        yield wording.finding(run, "stale_gradient", call, cause, cure)
