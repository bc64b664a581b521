"""Turns a region into steps. Elementwise work waits until it is needed, then shares one loop."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from itertools import islice, takewhile

from gradgrad._backend.schedule.boundaries import is_matrix_product
from gradgrad._backend.schedule.cycles import Unit
from gradgrad._backend.schedule.regions import Region
from gradgrad._backend.schedule.steps import (
    Frame,
    Output,
    Pass,
    Put,
    Single,
    State,
    Step,
    Store,
    TimeLoop,
    frame_of,
)
from gradgrad._backend.schedule.tiling import Tiling, accumulates, follows_rows
from gradgrad._ir.primitives import (
    STILL,
    Carry,
    Gather,
    Join,
    Load,
    Map,
    Number,
    Op,
    Read,
    Reduce,
    Scatter,
    whole,
)
from gradgrad._ir.primitives import AxisStep as Move
from gradgrad._ir.sizes import canonical, product, row_major

CHEAP = frozenset(["add", "sub", "mul", "neg", "lt", "le", "eq", "where", "cast", "abs"])
_RECOMPUTED = 4  # cheap operations on one stored value are done again rather than stored
_SIBLINGS = 6  # products with one weight, whose operands come from one loop
_DEEPEST = 100  # a longer chain of elementwise ops is cut, to bound a kernel and the recursion
_LONGEST = 1000  # a loop with more terms takes in no further work that it could leave to the next
# The same for its inputs and results. LLVM's time grows much faster than their number.
_MOST_OPERANDS = 96
_NARROW = 32  # below this width, sums of products over rows wait for one another


def fuse(
    region: Region,
    tilings: dict[Op, Tiling],
    into: Mapping[Op, Read],
    kept: Collection[Op],
    stored: Collection[Op],
) -> list[Step]:
    """`kept` ops are read after the region; `stored` ones, among them, as whole arrays."""
    return _Fuser(tilings, into, kept, stored).run(region.units)


class _Fuser:
    def __init__(
        self,
        tilings: dict[Op, Tiling],
        into: Mapping[Op, Read],
        kept: Collection[Op],
        stored: Collection[Op],
    ) -> None:
        self.tilings = tilings
        self.into = into
        self.kept = set(kept)
        self.stored = stored
        self.steps: list[Step] = []
        self.pending: set[Op] = set()
        self.users: dict[Op, list[Op]] = defaultdict(list)
        self.parts: dict[Op, list[Op]] = {}
        self.waiting: set[Op] = set()  # in a time loop that is still to come
        self.timed = False

    def run(self, units: Sequence[Unit]) -> list[Step]:
        singles = [unit[0] for unit in units if not isinstance(unit[0], Carry)]
        self._declare(singles)
        for unit in units:
            if isinstance(unit[0], Carry):
                self.waiting.update(unit)
                self.kept.update(
                    needed for op in unit for needed in op.needs() if needed not in unit
                )
        self._emit_all(units)
        self._need([op for op in singles if op in self.kept])
        return self.steps

    def _declare(self, ops: Iterable[Op]) -> None:
        for op in ops:
            self.pending.add(op)
            if isinstance(op, Join):
                self.parts[op] = list(self._puts(op))
                self._declare(self.parts[op])
            else:
                for needed in op.needs():
                    self.users[needed].append(op)

    def _puts(self, join: Join) -> Iterator[Op]:
        others = [axis for axis in range(len(join.shape)) if axis != join.axis]
        tiling, start = self.tilings[join], 0
        for read, part in zip(join.reads, join.parts, strict=True):
            steps = (*map(Move, others), *(Move(join.axis, by) for by in row_major(part)))
            starts = tuple(start if axis == join.axis else 0 for axis in range(len(join.shape)))
            put = Put(
                shape=(*(join.shape[axis] for axis in others), *part),
                dtype=join.dtype,
                reads=(read.over([*others, *range(len(join.shape), len(read.steps))]),),
                target=Read(join, steps, starts),
            )
            self.tilings[put] = Tiling(*(tuple(map(others.index, axes)) for axes in tiling))
            start = canonical(start + product(part))
            yield put

    def _emit_all(self, units: Sequence[Unit]) -> None:
        products = [unit[0] for unit in units if self._is_product(unit[0])]
        by_weight, by_sum = defaultdict(list), defaultdict(list)
        for op in products:
            if accumulates(op, self.tilings[op]):
                by_sum[self._sum_key(op)].append(op)
            else:
                by_weight[self._weight(op)].append(op)
        depth: dict[Op, int] = {}
        for unit in units:
            op = unit[0]
            if isinstance(op, Carry):
                self._time_loop(unit)
            elif op not in self.pending:
                continue
            elif not self._is_product(op):
                depth[op] = 1 + max(
                    (depth.get(n, 0) for n in op.needs() if n in self.pending), default=0
                )
                if accumulates(op, self.tilings[op]) or depth[op] > _DEEPEST:
                    self._need([op])
            elif not accumulates(op, self.tilings[op]):
                for sibling in self._ready_with(op, by_weight[self._weight(op)]):
                    self._single([sibling])
            elif not self._is_narrow(op):
                self._single(self._ready_with(op, by_sum[self._sum_key(op)]))
            elif op is (terms := by_sum[self._sum_key(op)])[-1]:
                self._need([needed for term in terms for needed in term.needs()])
                self._single(terms)

    def _ready_with(self, op: Op, siblings: Iterable[Op]) -> list[Op]:
        """`op`, and some siblings that need not wait. Their operands are put in storage."""
        others = (s for s in siblings if s in self.pending and s is not op and self._is_ready(s))
        batch = [op, *islice(others, _SIBLINGS - 1)]
        self._need([needed for sibling in batch for needed in sibling.needs()])
        return batch

    def _is_product(self, op: Op) -> bool:
        return is_matrix_product(op, self.tilings[op])

    def _weight(self, op: Op) -> object:
        (read,) = (read for read in op.reads if not follows_rows(read, self.tilings[op]))
        return read.base, read.steps[-1]

    def _sum_key(self, op: Op) -> object:
        tiling = self.tilings[op]
        if len(op.space) == len(tiling.axes) + 2 and not tiling.groups:
            return self.into[op].base if op in self.into else op
        return (op,)

    def _is_narrow(self, op: Op) -> bool:
        return any(not isinstance(n, int) or n % _NARROW for n in op.shape)

    def _is_ready(self, op: Op) -> bool:
        """Whether no matrix product or loop stands between `op` and what is done."""
        seen, stack = set(), op.needs()
        while stack:
            needed = stack.pop()
            if needed in self.waiting or (needed in self.pending and self._is_product(needed)):
                return False
            if needed in self.pending and needed not in seen:
                seen.add(needed)
                stack += needed.needs()
        return True

    def _time_loop(self, unit: Unit) -> None:
        carries = [op for op in unit if isinstance(op, Carry)]
        others = [op for op in unit if not isinstance(op, Carry)]
        self._need([needed for op in unit for needed in op.needs() if needed not in unit])
        firsts, enters, nexts = zip(*map(self._state_copies, carries), strict=True)
        self._declare(firsts)
        self._need(firsts)
        outer_steps, outer_pending = self.steps, self.pending
        self.kept.update(op for op in unit if self.users[op])
        self.steps, self.pending, self.timed = [], set(), True
        self.waiting -= set(unit)
        self._declare(enters)
        self._need(enters)
        self._declare([*others, *nexts])
        self._emit_all([(op,) for op in others])
        self._need([*nexts, *(op for op in others if op in self.kept)])
        outer_steps.append(TimeLoop(carries[0].shape[0], carries[0].loop.op.reverse, self.steps))
        self.steps, self.pending, self.timed = outer_steps, outer_pending, False
        self._finish(unit)

    def _state_copies(self, carry: Carry) -> tuple[Op, Op, Op]:
        """Into the state before the loop; from it as each step starts; into it as each ends."""
        tiling, axes = self.tilings[carry], range(len(carry.shape))
        state = State(shape=carry.shape, dtype=carry.dtype)
        first, following = carry.reads
        start = Put(
            shape=carry.shape[1:],
            dtype=carry.dtype,
            reads=(first.over(axes[1:]),),
            target=whole(state, axes[1:]),
        )
        enter = Put(
            shape=carry.shape,
            dtype=carry.dtype,
            reads=(whole(state, axes),),
            target=whole(carry, axes),
        )
        leave = Put(
            shape=carry.shape, dtype=carry.dtype, reads=(following,), target=whole(state, axes)
        )
        self.tilings.update(dict.fromkeys((state, enter, leave), tiling))
        self.tilings[start] = Tiling(*(tuple(axis - 1 for axis in run) for run in tiling))
        return start, enter, leave

    def _single(self, ops: list[Op]) -> None:
        self.steps.append(Single(ops, self.timed))
        self._finish(ops)

    def _finish(self, ops: Iterable[Op]) -> None:
        for op in ops:
            self.pending.discard(op)
            if op in self.stored and not self.timed:
                self.steps.append(Store(op))

    def _need(self, ops: Iterable[Op]) -> None:
        """Emit what it takes to have `ops` in storage."""
        wanted = [op for op in dict.fromkeys(ops) if op in self.pending]
        roots: list[Op] = []
        for op in wanted:
            if isinstance(op, Load | Gather | Scatter):
                self._need(op.needs())
                if op in self.pending:
                    self._single([op])
            else:
                roots += self.parts.get(op, [op])
        passes = defaultdict(list)
        blockers: dict[Op, None] = {}
        for root in filter(self.pending.__contains__, roots):
            frame, axes = frame_of(root, self.tilings[root], self.timed)
            access = whole(root, axes)
            reduced = 0 if accumulates(root, self.tilings[root]) else len(root.summed)
            passes[frame, reduced].append(access)
            blockers |= {op: None for op, fits in self._feeding(access, frame) if not fits}
        if blockers:
            self._need(blockers)
        for (frame, reduced), accesses in passes.items():
            while accesses := [access for access in accesses if access.base in self.pending]:
                self._pass(Pass(frame, reduced), accesses)
        self._finish([op for op in wanted if op in self.parts and op in self.pending])

    def _feeding(
        self, access: Read, frame: Frame, done: Collection[Read] = ()
    ) -> Iterator[tuple[Op, bool]]:
        """The unfinished ops behind `access.base`, and whether a loop over `frame` can do each.

        One that it cannot do must be in storage first.
        """
        seen, stack = {access}, [access]
        while stack:
            reader = stack.pop()
            for read in reader.base.reads:
                if read.base in self.waiting:
                    yield read.base, False
                elif read.base in self.pending and (read := read.through(reader)) not in seen:
                    seen.add(read)
                    fits = isinstance(read.base, Map) and read.is_whole(frame.extents)
                    if fits and read in done:
                        continue
                    yield read.base, fits
                    if fits:
                        stack.append(read)

    def _can_join(self, follower: Read, frame: Frame, done: Collection[Read]) -> bool:
        """Whether a loop that has the terms `done` can do `follower` too, with few more."""
        feeding = enumerate(self._feeding(follower, frame, done))
        return len(done) < _LONGEST and all(fits and i < _DEEPEST for i, (_, fits) in feeding)

    def _pass(self, loop: Pass, roots: list[Read]) -> None:
        """One loop for the first of `roots`, and for as many more as it has room for."""
        terms: dict[Read, int] = {}
        computed: dict[Op, Read] = {}
        order: list[Op] = []

        def term(read: Read) -> int:
            if read not in terms:
                op = read.base
                if isinstance(op, Number):
                    made: tuple[object, ...] = ("number", op.dtype, repr(op.value))
                elif op in self.pending:
                    function = op.function if isinstance(op, Map) else "mul"
                    made = (function, op.dtype, *(term(r.through(read)) for r in op.reads))
                    if computed.setdefault(op, read) is read:
                        order.append(op)
                else:
                    made = ("input", op.dtype, len(loop.inputs))
                    loop.inputs.append(read)
                terms[read] = len(loop.terms)
                loop.terms.append(made)
            return terms[read]

        def is_full() -> bool:
            return len(loop.inputs) + len(ends) >= _MOST_OPERANDS

        ends: list[Read] = []
        for root in takewhile(lambda _: not is_full(), roots):
            term(root)
            ends.append(root)
        wanted = {root.base for root in roots}
        for op in order:  # It grows on the way.
            for follower in self._followers(op, computed[op], computed, wanted):
                is_new = follower.base not in computed
                if is_new and not is_full() and self._can_join(follower, loop.frame, terms):
                    term(follower)
                    ends += [] if isinstance(follower.base, Map) else [follower]

        repeatable = self._repeatable(computed)
        written: list[Op] = []
        for op in reversed(computed):
            readers = [user for user in self.users[op] if user in self.pending]
            is_forced = op in wanted or op in self.kept or not isinstance(op, Map)
            if (
                not is_forced
                and readers
                and op in repeatable
                and all(isinstance(u, Map) for u in readers)
            ):
                continue
            if is_forced or readers:
                loop.outputs.insert(0, self._output(computed[op], terms[computed[op]]))
                written.insert(0, op)
            self.pending.remove(op)
        self.steps.append(loop)
        self._finish(written)

    def _followers(
        self, op: Op, access: Read, computed: Collection[Op], wanted: Collection[Op]
    ) -> Iterator[Read]:
        """Users that cost nothing to run in the loop that computes `op`, and how they lie in it."""
        if not isinstance(op, Map):
            return
        users = dict.fromkeys(u for u in self.users[op] if u in self.pending and u not in computed)
        replaces = len(users) == 1 and op not in wanted and op not in self.kept
        for user in users:
            is_row_sum = isinstance(user, Reduce) and accumulates(user, self.tilings[user])
            if (
                isinstance(user, Put)
                or (is_row_sum and not self._is_product(user))
                or (replaces and isinstance(user, Map))
            ):
                read = next(read for read in user.reads if read.base is op)
                if read.is_permutation(user.space):
                    alongs = [step.along for step in read.steps]
                    yield whole(user, list(map(alongs.index, range(len(alongs))))).through(access)

    def _repeatable(self, computed: Iterable[Op]) -> dict[Op, tuple[int, set[Op]]]:
        """The ops that are a few cheap operations on one tile: their number, and that tile."""
        found: dict[Op, tuple[int, set[Op]]] = {}
        for op in computed:
            if isinstance(op, Map) and op.function in CHEAP:
                tiles = {read.base for read in op.reads if follows_rows(read, self.tilings[op])}
                made = [found.get(tile, (0, {tile})) for tile in tiles]
                cost, sources = 1 + sum(n for n, _ in made), set().union(*(s for _, s in made))
                if cost <= _RECOMPUTED and len(sources) <= 1 and self.tilings[op].rows:
                    found[op] = cost, sources
        return found

    def _output(self, access: Read, term: int) -> Output:
        op = access.base
        if isinstance(op, Put):
            return Output(op.target.through(access), term, "store")
        if not isinstance(op, Reduce):
            return Output(access, term, "store")
        place = result_of(op, self.into).through(access)
        return Output(place, term, "rows" if accumulates(op, self.tilings[op]) else op.function)


def result_of(op: Op, into: Mapping[Op, Read]) -> Read:
    """Where a sum adds, over its own space."""
    place = into.get(op) or whole(op, range(len(op.shape)))
    return place._replace(steps=place.steps + (STILL,) * len(op.summed))
