"""The session behind a `compiling()` block, or one call of a compiled function."""

from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress

from torch import Tensor

from gradgrad._autodiff.scope import eagerly
from gradgrad._compile.evaluation import Evaluation, second_backward
from gradgrad._compile.programs import Usage, usage_of
from gradgrad._compile.report import CompileReport
from gradgrad._compile.settling import expose_leaves, settle
from gradgrad._record.derivatives import spent_by
from gradgrad._record.entry import recording
from gradgrad._record.placeholders import HANDLES, Handle, expose, make_real
from gradgrad._record.recording import Slot, Structure, is_spent, next_serial
from gradgrad._torch.functorch import transforms_active
from gradgrad._torch.isolation import isolated
from gradgrad._trace.refusal import Untraceable

MayBuild = Callable[[Structure, Usage, bool], bool | Untraceable]

# After this many steps in a row that gained nothing, noting stops for ever longer rests.
_PATIENCE = 8
_LONGEST_REST = 1024
_CALLS_IN_A_LONG_STEP = 2048  # A rest also ends where no backward pass counts its steps.


class Compiler(Evaluation):
    def __init__(
        self,
        backend: str,
        cuda_graphs: bool,
        report: CompileReport,
        may_build: MayBuild,
        *,
        notes_all: bool,
    ) -> None:
        super().__init__(backend, cuda_graphs, report, notes_all=notes_all)
        self.may_build = may_build  # type: ignore[method-assign, assignment]
        self.has_raised = False  # Whether the user's code has been told of a call that failed.
        self.uncompiled = False  # Whether tensor work has run as it is in this step.
        self.rehearses = False  # Whether backward passes are to leave gradients alone.
        self._marks = [0, 0]  # The serials of the last two sweeps or backward passes.
        self._obstacles = self._fruitless = self._rest_steps = 0

    @contextmanager
    def entered(self) -> Iterator[None]:
        """No placeholder outlives the block: outside it, a custom Function could not see one."""
        try:
            with recording(self, brief=self.notes_all):
                yield
        except BaseException:
            with suppress(Exception):
                self._finish(compiles=False)
            raise
        self._finish(compiles=True)

    def _finish(self, compiles: bool) -> None:
        if not (live := self.live()):
            return
        try:
            with self.lock, eagerly():
                settle(self, live, compiles=compiles, last=True)
        except Exception:
            self._settle_the_sound(self.live())
            if not self.has_raised:
                raise
        finally:
            self.last_run = None

    def _settle_the_sound(self, handles: Sequence[Handle]) -> None:
        """What depends on a failed call stays a placeholder, and raises again if it is read."""
        for handle in handles:
            try:
                with self.lock, eagerly():
                    settle(self, [handle], compiles=False, last=False)
            except Exception:
                if handle.memory is not None and handle.memory.home is not None and not handle.path:
                    expose(handle, handle.memory.home)

    @contextmanager
    def _computing(self) -> Iterator[None]:
        # Under a transform of `torch.func`, each new tensor would be a wrapper that dies with it.
        with self.lock, eagerly(), isolated() if transforms_active() else nullcontext():
            try:
                yield
            except Exception:
                self.has_raised = True
                raise

    def value(self, handle: Handle) -> Tensor:
        slot = handle.slot
        self.real_calls += 1
        for nesting in self.nestings:
            if not nesting.exact and nesting.holds(slot):
                nesting.broken = Untraceable("reads data inside the function of an operator")
        if handle.memory is not None and (handle.memory.source is not None or handle.memory.origin):
            # A view of a real tensor shows what that holds now.
            tensor = handle()
            assert tensor is not None
            slot = self.slots([tensor])[0]
        if slot.data is None:
            with self._computing():
                if not self.nestings:
                    expose_leaves(self)
                self.compute([slot])
        assert slot.data is not None
        return slot.data

    def settle(self, handles: Sequence[Handle]) -> None:
        self.real_calls += 1
        with self._computing():
            settle(self, handles, compiles=True, last=False)

    def backward(
        self,
        roots: Sequence[Tensor],
        run: Callable[..., None],
        keep: bool,
        inputs: Sequence[Tensor] | None,
    ) -> None:
        self.real_calls += 1
        if self.nestings:
            self.obstruct(Untraceable("calls backward() inside the function of an operator"))
        with self._computing():
            expose_leaves(self)
            waiting = [x for x in roots if id(x) in HANDLES]
            make_real(
                x
                for x, s in zip(waiting, self.slots(waiting), strict=True)
                if not s.layout.requires_grad
            )
            waiting = [x for x in roots if id(x) in HANDLES]
            slots = self.slots(waiting)
            spent = spent_by(slots, inputs)
            if any(map(is_spent, spent)):
                raise second_backward()
            loss = (
                slots[0] if len(roots) == len(slots) == 1 and slots[0].layout.numel == 1 else None
            )
            if loss is not None and self.is_given(loss):
                # It was read first. Next time, that read can compute the gradients too.
                _expect_backward([loss])
            self.compute(slots, loss, trains=True)
            for term in _terms(spent) if len(self.programs_run) > 1 else ():
                _expect_backward(term)
            tensors = dict(zip(map(id, waiting), (slot.tensor for slot in slots), strict=True))
            self.last_run = None
            try:
                if not self.rehearses:
                    run([tensors.get(id(root), root) for root in roots])
            finally:
                self.inputs.may_change()
                self.era = self.era if keep else next_serial()
            for slot in () if keep else spent:
                slot.spent, slot.tensor = True, None
            self._end_step()

    def _end_step(self) -> None:
        self.copy_limit = max(self.copy_limit, 4 * self.inputs.bytes)
        self.put_off_sweep()
        done = [h for h in self.live() if _is_done(h)]
        if done:
            settle(self, done, compiles=False, last=False)
        self._settle_survivors()
        report, obstacles = self.report, self.report.obstacles.total()
        compiled = bool(self.programs_run) and not self.eager_weight
        report.steps += 1
        if compiled and obstacles == self._obstacles:
            report.compiled += 1
        elif obstacles == self._obstacles:
            report.warming += bool(self.eager_weight)
            report.small += not self.eager_weight
        self._fruitless = 0 if self.programs_run and not self.uncompiled else self._fruitless + 1
        if self._fruitless >= _PATIENCE and not self.notes_all:
            self._rest_steps = min(
                4 * self._fruitless * self._fruitless // _PATIENCE, _LONGEST_REST
            )
            self.resting = self._rest_steps * _CALLS_IN_A_LONG_STEP
            if obstacles == self._obstacles and self.eager_weight:
                report.add(_never_repeats(), False)
        self._obstacles, self.eager_weight, self.uncompiled = report.obstacles.total(), 0, False
        if self.programs_run and not self.notes_all:
            report.programs = [(each.step.program, sizes) for each, sizes in self.programs_run]
            self.programs_run = []

    def obstruct(self, reason: Untraceable, *, uncompiled: bool = True, cuts: bool = True) -> None:
        super().obstruct(reason, uncompiled=uncompiled)
        self.uncompiled |= (uncompiled and cuts) or reason.what.startswith("differentiates")

    def rest(self, ends_step: bool) -> None:
        self.resting -= 1
        if ends_step:
            self.report.steps += 1
            self._rest_steps -= 1
            self.resting = self.resting if self._rest_steps > 0 else 0
        if not self.resting:
            self.inputs.may_change()

    def _settle_survivors(self) -> None:
        """What the user's code has kept for two steps would otherwise keep its inputs for ever."""
        old = [handle for handle in self.live() if handle.slot.serial < self._marks[0]]
        self._marks = [self._marks[1], next_serial()]
        self._settle_the_sound(old)
        self.inputs.prune()

    def sweep(self) -> None:
        self._settle_the_sound(
            [h for h in self.live() if not h.slot.layout.requires_grad and _is_plain(h)]
        )
        self._settle_survivors()
        if not self.notes_all:
            self.programs_run = self.programs_run[-1:]

    def has_gained(self) -> bool:
        return bool(self.programs_run) and self.report.refusal is None


def for_a_block(report: CompileReport, backend: str, cuda_graphs: bool) -> Compiler:
    built: deque[Usage] = deque(maxlen=64)

    def has_repeated(structure: Structure, usage: Usage, trains: bool) -> bool:
        """Where programs have been built and then hardly used, it takes more repeats."""
        wasted = sum(each.runs < 8 for each in built)
        if usage.runs < (2 if trains else 3) << wasted // 8:
            return False
        built.append(usage)
        return True

    return Compiler(backend, cuda_graphs, report, has_repeated, notes_all=False)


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
            if arg.structure is not slot.structure and arg.op and arg.tensor is not None:
                entries[arg.structure].add(arg)
    return [
        [*slots]
        for slots in entries.values()
        if len({slot.position for slot in slots}) == 1 and all(s.layout.numel == 1 for s in slots)
    ]


def _is_plain(handle: Handle) -> bool:
    """Whether no tensor that shares its memory has a history."""
    others = handle.memory.handles.values() if handle.memory else [handle]
    return all(not h.slot.layout.requires_grad or h.slot.spent for h in others)


def _is_done(handle: Handle) -> bool:
    """Whether it can turn real with no more computing, and with no history."""
    return (
        handle.slot.data is not None
        and handle.slot.op is not None
        and _is_plain(handle)
        and (
            handle.memory is None
            or (
                handle.memory.source is None
                and (len(handle.memory.handles) == 1 or handle.memory.root.data is not None)
            )
        )
    )


def _never_repeats() -> Untraceable:
    cure = "Steps that make the same calls share a program, whatever their sizes and floats."
    return Untraceable("makes other calls at each step", cure)
