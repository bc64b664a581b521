"""`check`: examine a loss as it is written."""

from collections.abc import Callable
from typing import Any

from gradgrad._diagnose.findings.broadcasts import broadcasts
from gradgrad._diagnose.findings.failures import failure
from gradgrad._diagnose.findings.lost_graphs import lost_graphs, no_graph_at_all
from gradgrad._diagnose.findings.non_finite import all_finite, non_finite
from gradgrad._diagnose.findings.rows import coupled_rows
from gradgrad._diagnose.findings.tangents import forward_passes, wrong_tangents
from gradgrad._diagnose.findings.vanishing import vanishing_derivatives
from gradgrad._diagnose.findings.wrong import wrong_derivatives
from gradgrad._diagnose.report import Finding, Report
from gradgrad._diagnose.slopes import has_foreign_derivatives
from gradgrad._diagnose.watch.evaluation import Evaluation
from gradgrad._diagnose.watch.subject import Subject

_NOT_COMPARED = "The gradient was not compared with finite differences"


def check(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Report:
    """Examine the loss `fn(*args, **kwargs)` exactly as it is written, and report its faults.

    `fn` returns the loss, or a pytree that holds it, and does not call `backward()` on it. It runs
    several times. Parameters, gradients, buffers and the random state are left as they were. An
    error that has nothing to do with derivatives is raised as it is.

    Print the report, or read `.ok` and `.findings`, each with `.kind`, `.message` and `.where`.
    """
    if not callable(fn):
        raise TypeError(
            f"check needs the function that computes the loss, and got {type(fn).__name__}. "
            "Write `gg.check(loss, x)`, not `gg.check(loss(x))`."
        )
    subject = Subject(fn, args, kwargs)
    with Evaluation(subject) as run:
        try:
            run.forward()
        except RuntimeError as error:
            return Report([failure(run, error)], [f"{_NOT_COMPARED}, since the loss raises."])
        lost = lost_graphs(run)
        findings = [*lost, *broadcasts(run), *coupled_rows(run)]
        try:
            finite = all_finite([run.loss, *run.backward().values()])
        except RuntimeError as error:
            if "use_reentrant" in str(error):
                return Report(findings, [f"{_NOT_COMPARED}: it needs `use_reentrant=False`."])
            failed = failure(run, error)
            # A derivative that keeps no graph frees that of the forward pass too: one fault.
            if failed.kind != "stale_graph" or "freed" not in failed.message or not lost:
                findings.insert(0, failed)
            return Report(_distinct(findings), [f"{_NOT_COMPARED}, since `backward()` raises."])
        # Everything that reads this run is settled here, before its changes are undone.
        zeros = vanishing_derivatives(run)
        last_resort = [] if lost else no_graph_at_all(run)
        weights, foreign, passes = run.weights, has_foreign_derivatives(run), forward_passes(run)
    del run

    findings += zeros()
    if not finite:
        findings.insert(0, non_finite(subject))
        return Report(_distinct(findings), [f"{_NOT_COMPARED}, since it is not finite."])
    if not weights or any(finding.kind == "not_differentiable" for finding in lost):
        why = "part of it is missing" if weights else "the loss reads no weight"
        return Report(_distinct(findings or last_resort), [f"{_NOT_COMPARED}, since {why}."])
    wrong, note = wrong_derivatives(subject, weights, by_points_too=foreign)
    wrong = wrong or wrong_tangents(subject, passes)
    return Report(_distinct([*wrong, *findings] or last_resort), [note])


def _distinct(findings: list[Finding]) -> list[Finding]:
    """The first of each kind at each place: a line in a loop has one fault, not many."""
    first: dict[tuple[str, str], Finding] = {}
    for finding in findings:
        first.setdefault((finding.kind, finding.where), finding)
    return list(first.values())
