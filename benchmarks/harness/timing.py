"""The timing loop. Contenders take turns, so that a busy spell of the machine slows them alike."""

import statistics
import time


def turns(steps, *, least=1, seconds=0.0, reset=None):
    """For each of `steps`, how many seconds each of its calls took.

    There are at least `least` rounds, and more until `seconds` have passed. `reset` runs before
    each call, and is not timed.
    """
    times, end = [[] for _ in steps], time.perf_counter() + seconds
    while len(times[0]) < least or time.perf_counter() < end:
        for step, record in zip(steps, times, strict=True):
            if reset is not None:
                reset()
            start = time.perf_counter()
            step()
            record.append(time.perf_counter() - start)
    return times


def once(step):
    """The seconds that one call takes."""
    return turns([step])[0][0]


def median_milliseconds(steps, *, warm_up=0, **options):
    """The typical call of each of `steps`, after `warm_up` rounds that do not count."""
    turns(steps, least=warm_up, reset=options.get("reset"))
    return [1e3 * statistics.median(record) for record in turns(steps, **options)]
