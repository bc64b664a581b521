"""Whatever `gg.check` finds in a function, the command finds in a script that trains it.

Each test that takes `check_both_ways` runs a second time. Then each of its calls of `gg.check` is
repeated on a training loop around the same function, and the two reports are compared.
"""

from contextlib import suppress

import pytest
import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

import gradgrad as gg
from gradgrad._diagnose.script import ScriptExamination
from gradgrad._diagnose.watch.evaluation import WatchedRun, loss_in
from gradgrad._diagnose.watch.subject import Subject
from gradgrad._effects.generators import default_generators
from gradgrad._effects.undo import Undo


def training(fn, args, kwargs, weights, is_closure):
    def program():
        optimizer = torch.optim.SGD(weights, lr=1e-9) if weights else None
        for _ in range(3):
            for weight in weights:
                weight.grad = None
            output = fn(*args, **kwargs)
            if not is_closure:
                loss_in(output).backward()
            if optimizer:
                optimizer.step()

    return program


def places(report, start):
    """A finding about the loss as a whole is at the function, or at the loop's `backward()`."""
    lines = [(finding.kind, finding._location) for finding in report.findings]
    return {(kind, start if line.file == __file__ else line) for kind, line in lines}


@pytest.fixture(params=["function", pytest.param("script", marks=pytest.mark.sweep)])
def check_both_ways(request, monkeypatch):
    if request.param == "function":
        return
    check = gg.check

    def both(fn, /, *args, **kwargs):
        report = check(fn, *args, **kwargs)
        is_closure = False
        with WatchedRun(Subject(fn, args, kwargs)) as run:
            with suppress(RuntimeError):
                run.forward()
                is_closure = not hasattr(run, "loss")
            weights, leaves = run.weights, [x for x in run.kernels.outside if x.is_leaf]
        with Undo(default_generators()) as undo, register_optimizer_step_pre_hook(undo.optimizer):
            for x in leaves:
                undo.tensor(x)
                undo.values(x)
            with ScriptExamination() as examination:
                training(fn, args, kwargs, weights, is_closure)()
        again, start = examination.report(), run.subject.location
        assert places(again, start) == places(report, start), f"{again}\n\n{report}"
        return report

    monkeypatch.setattr(gg, "check", both)
