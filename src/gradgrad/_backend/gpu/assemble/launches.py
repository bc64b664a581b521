"""Decides which regions share a launch.

Blocks of one launch cannot wait for each other, so a region that reads what many blocks made needs
a later launch. Regions that do not depend on each other run side by side in one. Small regions that
do may form a chain, which one block runs in order.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from gradgrad._backend.codegen.plans import LARGEST_BOUNDED_SIZE
from gradgrad._backend.schedule.layout import Schedule, Stage
from gradgrad._backend.schedule.steps import touched
from gradgrad._backend.schedule.tiling import accumulates, work_of
from gradgrad._ir.primitives import Call, Op
from gradgrad._ir.sizes import product

# Costs are in elementwise operations on one element. The longest chain takes as long as a few
# launches would.
_LONGEST_CHAIN = 1 << 18
_EACH_TILE = 1 << 11  # It waits for memory at least once.


@dataclass(eq=False)
class Task:
    """A region, or with `finishes` the adding up of one of its sums."""

    stage: Stage
    finishes: Op | None
    cost: float  # if one block does all of it
    time: int = 0  # Tasks with the same time share a launch.
    chain: list["Task"] = field(default_factory=list)


def arrange(schedule: Schedule, most_blocks: int) -> tuple[list[Task], list[int]]:
    """The tasks in an order in which they can run, and the time of each stage of the schedule."""
    estimate, tilings = schedule.estimate, schedule.tilings
    tasks: list[Task] = []
    times: list[int] = []
    makers: dict[Op, Task] = {}
    start = end = 0  # The times that are open since the last call of PyTorch.
    for stage in schedule.stages:
        if isinstance(stage, Call):
            times.append(end + 1)
            start = end = end + 2
            continue
        tiles = estimate(stage.groups) * -(-estimate(stage.rows) // stage.tile)
        work = sum(work_of(op, estimate) for op in stage.ops)
        rows = product([stage.groups, stage.rows])
        may_grow = not isinstance(rows, int) and estimate(rows) > LARGEST_BOUNDED_SIZE
        task = Task(stage, None, math.inf if may_grow else work + tiles * _EACH_TILE)
        used = dict.fromkeys(op for step in stage.steps for op in touched(step))
        _place(task, [makers[op] for op in used if op in makers], start)
        made = [task]
        for op in used:
            if op in stage.arrays and accumulates(op, tilings[op]):
                elements = estimate(*op.shape)
                cost = elements * min(tiles, most_blocks) + (elements // 32 + 1) * _EACH_TILE
                makers[op] = Task(stage, op, cost)
                _place(makers[op], [task], start)
                made.append(makers[op])
            elif op in stage.arrays or op in stage.spilled:
                makers[op] = task
        tasks += made
        times.append(task.time)
        end = max(end, *(each.time for each in made))
    return tasks, times


def _place(task: Task, needed: Sequence[Task], start: int) -> None:
    task.time, task.chain = max([start, *(each.time for each in needed)]), [task]
    joined = dict.fromkeys(x for each in needed if each.time == task.time for x in each.chain)
    if not joined:
        return
    if sum(each.cost for each in (*joined, task)) > _LONGEST_CHAIN:
        task.time += 1
        return
    chain = [*joined, task]
    for each in chain:
        each.chain = chain
