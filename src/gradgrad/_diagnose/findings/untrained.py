"""`untrained_weight`: a weight of a program that gets a gradient, and that nothing updates.

Sound programs have such weights too: a teacher, or a pretrained part that is left out of the
optimizer. Where anything suggests that, the report has a note in place of a finding.
"""

import re
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from torch import Tensor, nn

from gradgrad._diagnose.findings import wording
from gradgrad._diagnose.findings.copies import first_readers, made_anew
from gradgrad._diagnose.report import Finding
from gradgrad._diagnose.watch.gradients import LeafHistory, Stepper
from gradgrad._diagnose.watch.live import LiveRun
from gradgrad._diagnose.watch.names import WeightNames
from gradgrad._diagnose.watch.record import (
    KernelRun,
    Stack,
    UserCall,
    downstream,
    passes_change,
    upstream,
)

_COMPARISONS = ("sub", "rsub", "dist", "kl_div", "cosine_similarity", "cross_entropy")
_CONSTANT_NAMES = re.compile(r"(?<![a-z])(teacher|target|ema|frozen|pretrained|fixed)(?![a-z])")
# A plain tensor with more entries that requires grad is more likely data than a coefficient.
_LARGEST_COEFFICIENT = 4


class _Role(NamedTuple):
    """How a loss uses a weight."""

    name: str
    reader: UserCall
    # Whether it may be the points that a derivative is by.
    is_point: bool
    # Why it may be meant to stay as it is, if there is a reason.
    excuse: str


class WeightRoles:
    """Notes the role of each weight as losses are examined, and judges the weights at the end."""

    def __init__(self, names: WeightNames) -> None:
        self._names = names
        self._roles: dict[LeafHistory, _Role] = {}

    def named(self, weights: list[LeafHistory]) -> str:
        names = [self._roles[weight].name for weight in weights if weight in self._roles]
        return self._names.summary(names) or "weights"

    def note(self, run: LiveRun) -> None:
        readers = first_readers(run)
        weights = [x for x in readers if run.loop.is_weight(x) or _is_coefficient(run, x)]
        running = {call.modules[0] for call in readers.values() if call.modules}
        self._names.learn(weights, running)
        run.subject.modules = self._names.modules
        histories = {x: run.loop.follow(x) for x in weights}
        trained = [x for x in weights if histories[x].is_trained]
        others: dict[nn.Module | None, list[Tensor]] = defaultdict(list)
        for x in weights:
            if not histories[x].is_trained and x in self._names.in_modules:
                others[next(iter(readers[x].modules), None)].append(x)
        teachers = {x for each in others.values() if _is_target(run, each, trained) for x in each}
        some_train = any(_is_in_training(readers[x]) for x in trained)
        for x, history in histories.items():
            call, excuse = readers[x], ""
            if x in run.births.loaded or (history.birth and history.birth.is_copy):
                excuse = "loaded or copied"
            elif some_train and call.modules and not _is_in_training(call):
                excuse = "in eval mode"
            elif _CONSTANT_NAMES.search(self._names.of(x)):
                excuse = "named as a constant"
            elif x in teachers:
                excuse = "used only as a target"
            is_point = x in run.derivatives.points and x not in self._names.in_modules
            # The call's modules are left out, since they may be made anew at each step.
            reader = UserCall(call.name, call.location, stack=call.stack)
            self._roles[history] = _Role(self._names.of(x), reader, is_point, excuse)
            history.was_read |= x in run.derivatives.points

    def judge(self, run: LiveRun) -> tuple[list[Finding], list[str]]:
        """The findings, and notes on the weights that may be meant to stay as they are."""
        findings = list(self._made_anew(run))
        orphans = [
            weight
            for weight, role in self._roles.items()
            if len(weight.rounds) > 1 and not (weight.is_trained or role.is_point)
        ]
        idle = [s for s in run.loop.steppers.values() if s.is_idle and not s.lost]
        if orphans and idle:
            return [*findings, self._holds_others(run, idle[0], orphans)], []
        # A program may train its input and nothing else, as an attack does.
        trained = [weight for weight in run.loop.weights if weight.is_trained and weight.rounds]
        are_inputs = run.births.of and all(w.holders and not w.birth for w in trained)
        otherwise = "only an input is trained" if trained and are_inputs else ""
        by_excuse: dict[str, list[LeafHistory]] = defaultdict(list)
        for weight in orphans:
            by_excuse[self._roles[weight].excuse or otherwise].append(weight)
        if forgotten := by_excuse.pop("", []):
            findings.append(self._left_out(run, forgotten))
        return findings, [
            f"Nothing updates {self.named(weights)}, in spite of a gradient. That is taken to be "
            f"meant ({excuse})."
            for excuse, weights in by_excuse.items()
        ]

    def _made_anew(self, run: LiveRun) -> Iterator[Finding]:
        by_line: dict[Stack, list[LeafHistory]] = defaultdict(list)
        for weight in run.loop.weights:
            if weight.birth and weight.rounds:
                by_line[weight.birth.stack].append(weight)
        for weights in by_line.values():
            births = [weight.birth for weight in weights if weight.birth]
            roles = [self._roles[weight] for weight in weights if weight in self._roles]
            if len(generations := {birth.passes for birth in births}) < 2 or not roles:
                continue
            is_unused = not any(weight.updates or weight.was_read for weight in weights)
            # What a single step teaches a weight is lost if nothing reads the weight afterwards.
            older = [w for w in weights if w.birth and w.birth.passes < max(generations)]
            is_forgotten = len(generations) > 2 and all(
                weight.updates and len(weight.rounds) == 1 and not weight.is_used_since_update
                for weight in older
            )
            if is_unused or is_forgotten:
                yield made_anew(run, births[0], roles[0].reader)

    def _holds_others(self, run: LiveRun, stepper: Stepper, weights: list[LeafHistory]) -> Finding:
        return wording.finding(
            run,
            "untrained_weight",
            stepper.made,
            "None of this optimizer's weights gets a gradient. The gradient goes to "
            f"{self.named(weights)}{self._origin(weights)}, which no optimizer holds.",
            "Make the optimizer from the model that the loss calls, once that is built, copied or "
            "loaded:",
            "    optimizer = torch.optim.Adam(model.parameters())",
        )

    def _left_out(self, run: LiveRun, weights: list[LeafHistory]) -> Finding:
        what = f"{self.named(weights)}{self._origin(weights)}"
        constant = "If a constant is meant, say so with `.requires_grad_(False)`."
        steppers = [stepper for stepper in run.loop.steppers.values() if stepper.rounds]
        if not steppers:
            cause = f"The loop updates other weights, but not {what}, in spite of a gradient."
            return wording.finding(
                run, "untrained_weight", self._roles[weights[0]].reader, cause, constant
            )
        # The optimizer that is meant is the one whose weights share a pass with these.
        lines = {weight.last_pass.stack for weight in weights if weight.last_pass}
        sharing = [w for w in run.loop.weights if w.last_pass and w.last_pass.stack in lines]
        stepper = next((s for w in sharing for s in w.holders[::-1] if s.rounds), steppers[-1])
        return wording.finding(
            run,
            "untrained_weight",
            stepper.made,
            f"The loss has a gradient for {what}, which neither this optimizer nor any other "
            "holds.",
            "Give the optimizer every weight. Inside a module, keep layers in an `nn.ModuleList`, "
            "and call `.to()` before `nn.Parameter`, not after:",
            "    torch.optim.Adam([*model.parameters(), coefficient])",
            constant,
        )

    def _origin(self, weights: list[LeafHistory]) -> str:
        birth, reader = weights[0].birth, self._roles[weights[0]].reader
        if birth is None or not birth.stack:
            return f" (read at {wording.line_of(reader)})"
        return f" (made at {wording.line_of(birth.call(reader))})"


def _is_in_training(call: UserCall) -> bool:
    return not call.modules or call.modules[-1].training


def _is_coefficient(run: LiveRun, x: Tensor) -> bool:
    """Whether a plain tensor looks like an unknown of the equation, and not like data."""
    if x.dim() > 1 or x.numel() > _LARGEST_COEFFICIENT or x in run.derivatives.points:
        return False
    writer = run.kernels.writer(x)
    if any(writer in upstream(by, passes_change) for by, _, _ in run.derivatives.evaluations):
        return False
    after = downstream(run.ops, [writer])
    layers = set(run.writers([w for w in run.weights if w.numel() > 1]))
    is_input = any(not op.order and not layers.isdisjoint(op.parents) for op in after)
    # A tensor that was made from the weights is a result, even if it is a leaf.
    return not is_input and writer not in run.moving


def _is_target(run: LiveRun, weights: list[Tensor], trained: list[Tensor]) -> bool:
    """Whether all that the loss does with a network is to compare the trained one with it."""
    moving = downstream(run.ops, run.writers(trained))
    starts = set(run.writers(weights))
    own = downstream(run.ops, starts) - moving
    meetings = [op for op in run.used & moving if not own.isdisjoint(op.parents)]

    def holds_a_derivative(ops: set[KernelRun]) -> bool:
        return any(op.order for op in upstream(ops, passes_change))

    def compares(op: KernelRun) -> bool:
        mine = own.intersection(op.parents)
        name = op.call.name
        is_soft_label = op.name == "mul" and all("softmax" in parent.name for parent in mine)
        if not (name in _COMPARISONS or name.endswith("_loss") or is_soft_label):
            return False
        # An equation sets derivatives against values, while a teacher's like meets its like.
        theirs = moving.intersection(op.parents)
        return mine.isdisjoint(starts) and holds_a_derivative(mine) == holds_a_derivative(theirs)

    return bool(meetings) and all(map(compares, meetings))
