"""`check`: examine a loss as it is written."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from gradgrad._diagnose.findings.broadcasts import broadcasts
from gradgrad._diagnose.findings.copies import throwaway_weights
from gradgrad._diagnose.findings.failures import failed_backward, failure
from gradgrad._diagnose.findings.lost_graphs import first_order_steps, lost_graphs
from gradgrad._diagnose.findings.no_graph import no_graph_at_all, restarted_terms
from gradgrad._diagnose.findings.non_finite import all_finite, non_finite, of_weights
from gradgrad._diagnose.findings.rows import coupled_rows
from gradgrad._diagnose.findings.tangents import forward_passes, wrong_tangents
from gradgrad._diagnose.findings.trips import trips
from gradgrad._diagnose.findings.vanishing import vanishing_derivatives
from gradgrad._diagnose.findings.wrong import (
    inner_passes,
    wrong_derivatives,
    wrong_inner_derivatives,
)
from gradgrad._diagnose.report import OUT_OF_MEMORY, Report, distinct
from gradgrad._diagnose.slopes import has_foreign_derivatives
from gradgrad._diagnose.watch.evaluation import WatchedRun
from gradgrad._diagnose.watch.memory import is_out_of_memory
from gradgrad._diagnose.watch.shadow import Diverged
from gradgrad._diagnose.watch.subject import Subject
from gradgrad._ir.location import Location
from gradgrad._record.mode import realise_all

_NOT_COMPARED = "The gradient was not compared with finite differences"


def check(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Report:
    """Examine the loss `fn(*args, **kwargs)` exactly as it is written, and report its faults.

    `fn` returns the loss or a pytree that holds it, or calls `backward()` itself. It runs several
    times. Parameters, gradients, buffers and the random state are left as they were. An error that
    has nothing to do with derivatives is raised as it is.

    Print the report, or read `.ok` and `.findings`, each with `.kind`, `.message` and `.where`.
    """
    if not callable(fn):
        raise TypeError(
            f"check needs the function that computes the loss, and got {type(fn).__name__}. "
            "Write `gg.check(loss, x)`, not `gg.check(loss(x))`."
        )
    realise_all()  # A tensor that is yet to be computed has no memory to save and put back.
    return _examine(Subject(fn, args, kwargs))


def _examine_passes(subject: Subject, places: dict[Location, int]) -> Report:
    """A closure calls `backward()` at these places. Each has the number of its last pass."""
    findings, notes = [], []
    for place, index in places.items():
        subject.ends_at = index
        try:
            report = _examine(subject)
        except Diverged:
            report = Report(
                [], [f"{_NOT_COMPARED}, since the closure takes another path each time."]
            )
        findings += report.findings
        notes += [f"{place}: {note}" if len(places) > 1 else note for note in report._notes]
    return Report(distinct(findings), notes)


def _examine(subject: Subject) -> Report:
    with WatchedRun(subject) as run:
        try:
            run.forward()
        except Exception as error:
            return Report([failure(run, error)], [f"{_NOT_COMPARED}, since the loss raises."])
        if hasattr(run, "loss"):
            finish = _examine_run(run)
        else:
            places = {p.call.location: i for i, p in enumerate(run.passes) if p.deposits}
            finish = partial(_examine_passes, subject, places)
    del run
    return finish()


def _examine_run(run: WatchedRun) -> Callable[[], Report]:
    """Settle all that reads `run`. The function that this gives is for after `run` is undone."""
    subject, lost = run.subject, [*lost_graphs(run), *trips(run)]
    restarted = [
        found for x, found in restarted_terms(run).items() if x not in run.calls.gradients_read
    ]
    copies = [*throwaway_weights(run), *([] if lost else restarted)]
    findings, notes = [*lost, *copies, *broadcasts(run), *coupled_rows(run)], first_order_steps(run)

    def without_comparison(why: str) -> Report:
        return Report(distinct(findings), [*notes, f"{_NOT_COMPARED}, since {why}."])

    try:
        finite = all_finite([run.loss, *of_weights(run, run.backward())])
    except RuntimeError as error:
        if "use_reentrant" in str(error):
            return partial(without_comparison, "that needs `use_reentrant=False`")
        findings[:0] = failed_backward(run, error, lost)
        return partial(without_comparison, "`backward()` raises")
    zeros = vanishing_derivatives(run)
    last_resort = [] if lost or copies else no_graph_at_all(run)
    weights, foreign, passes = run.weights, has_foreign_derivatives(run), forward_passes(run)

    inner = inner_passes(run)

    def finish() -> Report:
        findings.extend(zeros())
        if not finite:
            findings.insert(0, non_finite(subject))
            return without_comparison("it is not finite")
        if not weights or copies or any(found.kind == "not_differentiable" for found in lost):
            findings.extend([] if findings else last_resort)
            return without_comparison(
                "part of it is missing" if weights else "the loss reads no weight"
            )
        if device := next((w.device for w in weights if not _has_float64(w.device)), None):
            findings.extend([] if findings else last_resort)
            return without_comparison(f"{device} has no float64")
        try:
            wrong, note = wrong_derivatives(subject, weights, by_points_too=foreign)
            wrong = wrong or wrong_tangents(subject, passes)
            wrong = wrong or wrong_inner_derivatives(subject, weights, inner)
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            findings.extend([] if findings else last_resort)
            report = without_comparison("memory ran out. Pass a smaller batch")
            return replace(report, _caveat=OUT_OF_MEMORY)
        return Report(distinct([*wrong, *findings] or last_resort), [*notes, note])

    return finish


def _has_float64(device: torch.device) -> bool:
    try:
        torch.empty(1, dtype=torch.float64, device=device)
    except TypeError:  # As on Apple's GPUs.
        return False
    return True
