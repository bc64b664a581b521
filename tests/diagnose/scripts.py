"""Checking a script that is given as text. A line that ends in `# kind` expects that finding."""

import re
import runpy
import textwrap

import pytest

from gradgrad._diagnose.script import ScriptExamination

PRELUDE = """\
import copy, math, sys
import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.optim import LBFGS, SGD, Adam
from torch.utils.checkpoint import checkpoint
import gradgrad as gg
def d(y, x):
    return torch.autograd.grad(y.sum(), x, create_graph=True)[0]
def mlp(inputs=2, outputs=1):
    return nn.Sequential(nn.Linear(inputs, 4), nn.Tanh(), nn.Linear(4, outputs))
def points(columns=2):
    return torch.rand(6, columns, requires_grad=True)
def slope_loss(f):
    x = points()
    return (d(f(x), x) - f(x)).square().mean()
net = mlp()
"""


def examined(folder, body, steps=None):
    """The report on the script, its text on one line, and the script's lines."""
    path, source = folder / "train.py", PRELUDE + textwrap.dedent(body)
    path.write_text(source)
    with ScriptExamination(steps) as examination:
        runpy.run_path(str(path))
    report = examination.report()
    return report, " ".join(str(report).replace(f"{folder}/", "").split()), source.splitlines()


def assert_as_marked(folder, body, steps=None):
    """Gives the text of the report."""
    report, text, lines = examined(folder, body, steps)
    marks = ((re.search(r"  # (\w+)$", line), number) for number, line in enumerate(lines, 1))
    expected = [(mark[1], number) for mark, number in marks if mark]
    found = [(finding.kind, finding._location.line) for finding in report.findings]
    assert sorted(found) == sorted(expected), report
    return text


def some_by_default(names):
    """Every other case is left to the sweep, which keeps the default tests short."""
    return [pytest.param(n, marks=[pytest.mark.sweep] * (i % 2)) for i, n in enumerate(names)]


def cases(text):
    """The scripts in `text`, each under a line `## its name`."""
    sections = textwrap.dedent(text).split("## ")[1:]
    return dict(section.split("\n", 1) for section in sections)
