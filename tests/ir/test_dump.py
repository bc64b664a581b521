"""The stages as text. tests/test_architecture.py holds one loss's whole dump to its page."""

import re

import pytest
import torch

import gradgrad as gg
from gradgrad._ir.dump import STAGES, stages_in


def source_above(lines, text):
    """For each of `lines` that has `text`, the line of the user's that it is listed under."""
    found, source = [], None
    for line in map(str.strip, lines):
        if line.startswith("#"):
            source = line.partition("  ")[2]
        elif text in line:
            found.append(source)
    return found


def test_the_switch_takes_names_or_all():
    assert stages_in("") == set()
    assert stages_in("graph, Regions") == {"graph", "regions"}
    assert stages_in("all") == set(STAGES)
    with pytest.warns(UserWarning, match="has grpah. It takes all, or some of recording,graph"):
        assert stages_in("grpah,regions") == {"regions"}


def test_nothing_is_printed_or_located_without_the_switch(built, capsys):
    gg.compile(lambda x: x.sin().sum(), strict=True)(torch.ones(9, requires_grad=True)).backward()
    assert capsys.readouterr().err == ""
    assert {node.where for graph in built for node in graph.nodes} == {None}


def test_equal_calls_and_their_derivatives_keep_their_own_lines(dumped):
    def loss(x):
        first = x.sin()
        second = first.sin()
        return second.sum()

    x = torch.rand(9, requires_grad=True)
    gg.compile(loss, strict=True)(x).backward()
    torch.testing.assert_close(x.grad, x.sin().cos() * x.cos())
    stages, lines = dumped(), ["first = x.sin()", "second = first.sin()"]
    for stage in ("recording", "graph", "primitives"):
        assert source_above(stages[stage], "= sin(") == lines
    for stage in ("graph", "primitives"):
        assert source_above(stages[stage], "= cos(") == lines[::-1]


def test_loops_indices_and_calls_to_pytorch(dumped):
    def step(carry, _):
        return carry.tanh(), carry

    def loss(x, rows):
        last, ys = gg.scan(step, x, length=5)
        picked = torch.cat([last, ys[1, :, 1::2]], 1)[rows]
        return torch.linalg.inv(picked.T @ picked).sum()

    gg.compile(loss, strict=True)(
        torch.rand(64, 4, requires_grad=True), torch.arange(40)
    ).backward()
    stages = dumped()
    for stage in ("recording", "graph"):
        assert source_above(stages[stage], "= tanh(")[0] == "return carry.tanh(), carry"
    assert any("= loop.reverse(" in line for line in stages["graph"])
    primitives, regions = "\n".join(stages["primitives"]), "\n".join(stages["regions"])
    assert re.search(r"f32\[64, 6\] = join\(p\d+\[4, i, k\], p\d+\[1, i, 2\*k \+ 1\]", primitives)
    assert re.search(r"f32\[6, 6\] = sum\((p\d+)\[k, i\] \* \1\[k, j\] for k < 40\)", primitives)
    (call,) = re.findall(r"(p\d+) = PyTorch's linalg_inv_ex", primitives)
    assert f"PyTorch's linalg_inv_ex gives {call}  # test_dump.py:" in regions
    assert "for each of 5 steps, backwards:" in regions


def test_a_size_that_has_changed_is_a_symbol(dumped):
    compiled = gg.compile(lambda x: x.exp().sum(), strict=True)
    for rows in (9, 11):
        compiled(torch.ones(rows, 2, requires_grad=True)).backward()
    stages = dumped()
    (symbol,) = re.findall(r"size (\w+), now 11", "\n".join(stages["graph"]))
    assert f"p0: f32[{symbol}, 2] = input" in stages["primitives"]
