"""Puts barriers between a region's instructions, and gives each of a block's values its place."""

from collections import Counter
from collections.abc import Collection, Iterable, Sequence

from gradgrad._backend.codegen.storage import allocate, whole_lines
from gradgrad._backend.gpu.instructions import (
    WIDEST_LOAD,
    Job,
    Local,
    OverTime,
    Phase,
    Work,
    memory_read,
    memory_written,
)
from gradgrad._ir.sizes import canonical

_IN_A_LOOP = 16  # A use inside a time loop counts as this many.


def in_phases(instructions: Iterable[Work]) -> list[Phase]:
    """A new phase starts where an instruction depends on one of the phase so far.

    Any thread may touch any element, so all writes conflict with all other uses of that memory.
    A time loop has barriers inside, and is a phase by itself.
    """
    phases: list[Phase] = []
    read: set[object] = set()
    written: set[object] = set()
    for work in instructions:
        reads, writes = {*memory_read(work)}, {*memory_written(work)}
        is_apart = not phases or any(isinstance(w, OverTime) for w in (work, phases[-1][0]))
        if is_apart or written & (reads | writes) or read & writes:
            phases.append([])
            read, written = set(), set()
        phases[-1].append(work)
        read |= reads
        written |= writes
    return phases


def place_locals(job: Job, sums: Collection[Local], shared_bytes: int) -> None:
    """Values share memory only if a barrier lies between their lifetimes.

    Shared memory goes first to those that are used most for the time that they take it. What waits
    for the backward pass comes last, and spills to the block's record if there is no room.
    """
    for total in sums:
        total.offset = job.sum_bytes
        job.sum_bytes = canonical(job.sum_bytes + whole_lines(total.size))
    uses = _set_lifetimes(job.phases)
    tiles = [local for local in uses if local not in sums]
    placed: list[Local] = []
    for local in sorted(tiles, key=lambda each: (each.last - each.first + 1) / uses[each]):
        if isinstance(local.size, int):
            offset = _first_gap(local, placed)
            if offset + local.size <= shared_bytes:
                local.offset, local.is_shared = offset, True
                placed.append(local)
    job.shared_bytes = max((_end(local) for local in placed), default=0)
    spilled = [local for local in tiles if not local.is_shared]
    job.record_bytes = canonical(allocate(spilled, job.sum_bytes))


def _end(local: Local) -> int:
    return -(-int(local.offset + local.size) // WIDEST_LOAD) * WIDEST_LOAD


def _first_gap(local: Local, placed: Sequence[Local]) -> int:
    alive = (other for other in placed if other.first <= local.last and local.first <= other.last)
    offset = 0
    for other in sorted(alive, key=lambda other: other.offset):
        if offset + local.size <= other.offset:
            break
        offset = max(offset, _end(other))
    return offset


def _locals_of(work: Work) -> list[Local]:
    return [each for each in (*memory_read(work), *memory_written(work)) if isinstance(each, Local)]


def _set_lifetimes(phases: Sequence[Phase]) -> Counter[Local]:
    """Set `first` and `last` of every local, and count its uses."""
    uses: Counter[Local] = Counter()
    phases_with = Counter(
        local for phase in phases for local in {x for work in phase for x in _locals_of(work)}
    )

    def use(local: Local, first: int, last: int, weight: int) -> None:
        local.first = min(local.first, first) if local in uses else first
        local.last = max(local.last, last)
        uses[local] += weight

    time = 0
    for phase in phases:
        loop = phase[0] if isinstance(phase[0], OverTime) else None
        inner = loop.phases if loop else [phase]
        for now, works in enumerate(inner, time):
            for local in (local for work in works for local in _locals_of(work)):
                # What is also used outside a loop must survive all of its steps.
                span = (time, time + len(inner) - 1) if phases_with[local] > 1 else (now, now)
                use(local, *span, _IN_A_LOOP if loop else 1)
        time += len(inner)
    return uses
