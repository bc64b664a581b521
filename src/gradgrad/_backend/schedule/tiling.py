"""Finds the row axes: from each costly op, follow a choice of rows as far as it goes."""

from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from gradgrad._backend.schedule.cycles import Unit
from gradgrad._backend.target import Target
from gradgrad._ir.graph import Node, Size
from gradgrad._ir.primitives import (
    Call,
    Carry,
    Gather,
    Given,
    Join,
    Number,
    Op,
    Read,
    Reduce,
    Scatter,
)
from gradgrad._ir.sizes import Estimate, product

# Costs, in units of one elementwise operation on one element.
_MULTIPLY_ADD = 0.25
_COPIED, _TRANSPOSED = 2, 4  # an element enters or leaves a tile
_SAVED = 4  # an element is made in the tile that needs it
_REGION = 1000
_TINY = 64
_CACHED_FEATURES = 4096  # of one value; a tile of larger ones leaves the cache
# Points become groups only if they are many. A few groups are rather a short axis of an image, and
# taking them would leave most of its rows among the features.
_FEWEST_POINTS = 32
_STORED_FEATURES = 65_536  # a tile of larger ones goes to memory, and saves nothing
_SCALAR_STEP = 40_000  # a step this short is faster without rows than as a Python loop


class NeedsPythonLoop(Exception):
    """The rows of this loop's carries do not stay apart."""

    def __init__(self, loop: Node) -> None:
        self.loop = loop


class Tiling(NamedTuple):
    """Axes of an op's space. A tile is one group and a run of rows, each row a vector lane.

    Groups let what is the same for all rows of a tile differ between tiles, as keys do between
    attention heads. Without rows, the op runs once, on single numbers.
    """

    groups: tuple[int, ...]
    rows: tuple[int, ...]

    @property
    def axes(self) -> tuple[int, ...]:
        return self.groups + self.rows


NO_ROWS = Tiling((), ())


def is_native(op: Op) -> bool:
    return not isinstance(op, Given | Call | Number)


def work_of(op: Op, estimate: Estimate) -> float:
    is_product = isinstance(op, Reduce) and op.is_product
    return estimate(*op.space) * (_MULTIPLY_ADD if is_product else 1)


def counts(op: Op, tiling: Tiling) -> tuple[Size, Size]:
    """The number of groups and of rows. Ops can share a tile only if these agree."""
    space = op.space
    return product(space[a] for a in tiling.groups), product(space[a] for a in tiling.rows)


def accumulates(op: Op, tiling: Tiling) -> bool:
    """Whether every tile adds its share to the result, which is whole only after the last."""
    return isinstance(op, Scatter) or any(axis >= len(op.shape) for axis in tiling.rows)


def follows_rows(read: Read, tiling: Tiling) -> bool:
    return any(map(read.moves, tiling.rows))


def operand_tiling(op: Op, tiling: Tiling, read: Read) -> Tiling | None:
    """The tiling under which each tile of the operand holds just what that tile of `op` reads."""
    space = op.space
    groups, rows = read.covered(tiling.groups, space), read.covered(tiling.rows, space)
    if groups is None or rows is None:
        return None
    others = (step.along for axis, step in enumerate(read.steps) if axis not in tiling.axes)
    return Tiling(groups, rows) if {*groups, *rows}.isdisjoint(others) else None


def stays_in_tile(op: Op, read: Read, tilings: Mapping[Op, Tiling]) -> bool:
    theirs = tilings.get(read.base)
    is_table = isinstance(op, Gather) and read is op.reads[0]
    if theirs is None or is_table or accumulates(read.base, theirs):
        return False
    return operand_tiling(op, tilings[op], read) == theirs


def _is_batch_of_products(op: Op) -> bool:
    """Whether some axis picks a different matrix from each factor, as attention heads do."""
    if not (isinstance(op, Reduce) and op.is_product):
        return False
    left, right = op.reads
    kinds = {(left.moves(axis), right.moves(axis)) for axis in range(len(op.shape))}
    return kinds >= {(True, True), (True, False), (False, True)}


def _fits(op: Op, tiling: Tiling) -> bool:
    kept = len(op.space) - len(op.summed)
    summed_rows = [axis >= kept for axis in tiling.rows]
    match op:
        case Join():
            return op.axis not in tiling.axes
        case Carry():
            return 0 not in tiling.axes
        case Gather():
            return not tiling.groups and all(map(op.reads[1].moves, tiling.rows))
        case Scatter():
            return not tiling.groups and all(summed_rows)
        case Reduce():
            if op.is_product and any(len(set(map(r.moves, tiling.rows))) > 1 for r in op.reads):
                return False
            if any(summed_rows):
                return all(summed_rows) and op.function == "add"
            return all(axis < kept for axis in tiling.groups)
    return True


class _Chooser:
    def __init__(self, users: Mapping[Op, list[Op]], estimate: Estimate, target: Target) -> None:
        self.users = users
        self.estimate = estimate
        self.target = target
        self.tilings: dict[Op, Tiling] = {}

    def work(self, op: Op) -> float:
        return work_of(op, self.estimate)

    def choose(self, seed: Op) -> None:
        trials = [{seed: NO_ROWS}, *(self._trials(seed) if self.work(seed) > _TINY else ())]
        has_groups = any(trial[seed].groups for trial in trials)
        self.tilings |= min(trials, key=lambda trial: self._cost(seed, trial, has_groups))

    def choose_for_loop(self, loop: Node, cycle: Unit) -> None:
        """All of a step must agree on its rows."""
        members = set(cycle)
        inner = [(op, read) for op in cycle for read in op.reads if read.base in members]

        def is_closed(tilings: Mapping[Op, Tiling]) -> bool:
            if not all(op in tilings for op in cycle):
                return False
            is_shared = len({counts(op, tilings[op]) for op in cycle}) == 1
            return is_shared and all(stays_in_tile(*use, tilings) for use in inner)

        if is_closed(self.tilings):
            return
        for op in cycle:
            self.tilings.pop(op, None)
        if trials := [trial for trial in self._trials(cycle[0]) if is_closed(trial)]:
            self.tilings |= min(trials, key=lambda trial: self._cost(cycle[0], trial))
        elif sum(self.estimate(*op.space[1:]) for op in cycle) <= _SCALAR_STEP:
            self.tilings |= dict.fromkeys(cycle, NO_ROWS)
        else:
            raise NeedsPythonLoop(loop)

    def _trials(self, seed: Op) -> list[dict[Op, Tiling]]:
        tilings = dict.fromkeys(_candidates(seed))
        trials = [self._spread(seed, t) for t in tilings if t.rows and _fits(seed, t)]
        others = dict.fromkeys(t for trial in trials for t in _regrouped(seed, trial))
        many = (t for t in others if self.estimate(counts(seed, t)[0]) >= _FEWEST_POINTS)
        return trials + [self._spread(seed, t) for t in many if t not in tilings]

    def _spread(self, seed: Op, tiling: Tiling) -> dict[Op, Tiling]:
        found, queue = {seed: tiling}, deque([seed])

        def is_open(op: Op) -> bool:
            return op not in found and op not in self.tilings and is_native(op)

        def offer(op: Op, tiling: Tiling | None) -> None:
            if tiling and is_open(op) and _fits(op, tiling):
                found[op] = tiling
                queue.append(op)

        while queue:
            op = queue.popleft()
            tiling = found[op]
            for read in op.reads:
                if is_open(read.base) and not isinstance(read.base, Scatter):
                    offer(read.base, operand_tiling(op, tiling, read))
            if not accumulates(op, tiling):
                for user in filter(is_open, self.users[op]):
                    for read in user.reads:
                        if read.base is op:
                            offer(user, self._user_tiling(user, read, tiling))
        return found

    def _user_tiling(self, user: Op, read: Read, theirs: Tiling) -> Tiling | None:
        def along(axes: Sequence[int]) -> tuple[int, ...]:
            found = [a for a in range(len(user.space)) if read.steps[a].along in axes]
            steps = read.steps
            found.sort(key=lambda a: (axes.index(steps[a].along), -self.estimate(steps[a].by)))
            return tuple(found)

        tiling = Tiling(along(theirs.groups), along(theirs.rows))
        return tiling if operand_tiling(user, tiling, read) == theirs else None

    def _cost(self, seed: Op, trial: dict[Op, Tiling], has_groups: bool = False) -> float:
        """Time lost to idle lanes, idle threads and copies, less what staying in a tile saves.

        `has_groups` tells whether this trial, or one that it competes with, has groups.
        """
        size = self.estimate
        if trial[seed] == NO_ROWS:
            return self.target.cost_without_rows(seed, size)
        groups, rows = map(size, counts(seed, trial[seed]))
        crossings = set()
        saved = 0
        # A large tile is a fault only where groups offer a small one without cutting the region.
        could_be_grouped = any(map(_is_batch_of_products, trial))
        for op, tiling in trial.items():
            if not accumulates(op, tiling):
                elements = size(*op.shape)
                is_large = elements > _CACHED_FEATURES * groups * rows
                if not has_groups or elements <= _STORED_FEATURES * groups * rows:
                    saved += elements * (_COPIED if is_large and could_be_grouped else _SAVED)
                if not all(user in trial for user in self.users[op]):
                    crossings.add((op, tiling.rows[-1] == len(op.shape) - 1, 1))
            for read in op.reads:
                if read.base not in trial and follows_rows(read, tiling):
                    last = read.steps[tiling.rows[-1]]
                    copies = size(*(op.space[a] for a in tiling.rows if not read.moves(a)))
                    crossings.add((read.base, last == (len(read.base.shape) - 1, 1), copies))
        work = sum(map(self.work, trial))
        cost = work + sum(
            size(*op.shape, copies) * (_COPIED if contiguous else _TRANSPOSED)
            for op, contiguous, copies in crossings
        )
        cost = self.target.cost_in_tiles(cost, groups, rows, seed.dtype.itemsize)
        return cost + _REGION - work - saved


def _candidates(op: Op) -> Iterator[Tiling]:
    axes = tuple(range(isinstance(op, Carry), len(op.space)))
    kept = len(op.space) - len(op.summed)
    runs = [axes, axes[kept:]]
    if isinstance(op, Reduce) and op.is_product:
        left, right = op.reads
        batch = tuple(a for a in axes[:kept] if left.moves(a) and right.moves(a))
        runs = [tuple(a for a in axes[:kept] if not other.moves(a)) for other in (right, left)]
        runs.append(axes[kept:])
        yield from (Tiling(batch, run) for run in runs)
        runs = [batch, *runs]
    for run in runs:
        yield from (Tiling((), run[:end]) for end in range(len(run), 0, -1))
    yield from (Tiling((), (axis,)) for axis in axes)


def _regrouped(seed: Op, trial: Mapping[Op, Tiling]) -> Iterator[Tiling]:
    """Tilings of `seed` whose rows are those along which an operand of `trial` is the same.

    A value is the same for all directions of its derivatives. With those as the rows, it is one
    number for a whole tile, and need not be copied into each lane.
    """
    rows = trial[seed].rows
    if trial[seed].groups or len(rows) != 2 or accumulates(seed, trial[seed]):
        return
    extents = [seed.space[axis] for axis in rows]
    for op, tiling in trial.items():
        if [op.space[axis] for axis in tiling.rows] == extents:
            for read in op.reads:
                first, second = map(read.moves, tiling.rows)
                if first != second and _fits(seed, new := Tiling((rows[second],), (rows[first],))):
                    yield new


def choose_tilings(
    users: Mapping[Op, list[Op]],
    cycles: Mapping[Node, Unit],
    estimate: Estimate,
    target: Target,
) -> dict[Op, Tiling]:
    chooser = _Chooser(users, estimate, target)
    for loop, cycle in cycles.items():
        chooser.choose_for_loop(loop, cycle)
    for seed in sorted(filter(is_native, users), key=chooser.work, reverse=True):
        if seed not in chooser.tilings:
            chooser.choose(seed)
    return chooser.tilings
