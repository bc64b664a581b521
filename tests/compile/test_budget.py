"""What is noted and compiled follows from counted work, for each part of a loop by itself."""

import io
import re

import torch

import gradgrad as gg
from gradgrad._compile import budget
from gradgrad._compile.budget import Account, Tally
from gradgrad._record.work import PROBED
from tests.compile.helpers import compiled_steps, network, penalty, points


def odd_step(model, number):
    y = model(points())
    for bit in f"{number + 64:b}":
        y = y.sin() if bit == "1" else y.cos()
    y.sum().backward()


def test_a_burst_of_odd_steps_does_not_switch_off_the_common_one(built):
    model = network()
    with gg.compiling() as run:
        for step in range(9):
            for number in range(20 if step % 3 == 0 else 0):
                odd_step(model, 20 * step + number)
            penalty(model, points()).backward()
    assert compiled_steps(run.explain()) == 8 and len(built) == 1


def test_a_loop_that_settles_down_is_compiled_after_its_rest(built, monkeypatch):
    monkeypatch.setattr(budget, "_LONGEST_REST", 60)
    model = network()

    def step(number):
        loss = penalty(model, points())
        for bit in f"{number:b}":
            loss = loss.sin() if bit == "1" else loss.cos()
        loss.backward()

    with gg.compiling() as run:
        for number in [*range(64, 74), *[1] * 20]:
            step(number)
    assert (
        "noting their calls had cost more" in run.explain() and compiled_steps(run.explain()) >= 8
    )


def test_each_rest_is_longer_than_the_last():
    account, rests = Account(), []
    for _ in range(24):
        account.add(Tally(gain=-100.0), 10)
        if account.rest:
            rests.append(account.rest)
            account.rest = 0
    assert len(rests) == 5 and rests[1] < rests[2] < rests[3] < rests[4]


def test_a_long_build_waits_until_it_is_missed_and_says_so_on_a_terminal(built, monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    for name, value in [("_HORIZON", 0), ("_ANNOUNCED", 0), ("_BUILD", 0), ("_BUILT_OPERATOR", 60)]:
        monkeypatch.setattr(budget, name, value)
    monkeypatch.setattr("sys.stderr", terminal := Terminal())
    model = network()
    with gg.compiling() as run:
        for _ in range(8):
            penalty(model, points()).backward()
    assert 0 < compiled_steps(run.explain()) < 7
    assert re.fullmatch(
        r"gradgrad is compiling the step at .*test_budget.py:\d+ ...\n", terminal.getvalue()
    )


def test_structures_that_come_only_twice_soon_stop_being_compiled(built):
    model = network()
    with gg.compiling():
        for number in range(8):
            for _ in range(2):
                loss = penalty(model, points())
                for _ in range(number + 1):
                    loss = loss.sin()
                loss.backward()
    assert len(built) == budget._MOST_IDLE


def test_a_solvers_many_small_reads_do_not_end_the_compiling_of_its_steps(built):
    model = network(outputs=2)
    with gg.compiling() as run:
        for _ in range(3):
            y = points()
            for _ in range(12):
                y = y + 0.1 * model(model(model(model(y)))).sin()
                error = y.square().mean().item()
                with torch.no_grad():
                    assert (y[0, 0] * error).isfinite()
            y.sum().backward()
    assert "noting their calls had cost more" not in run.explain()


def test_the_probes_of_the_first_few_sizes_start_no_rest():
    account = Account()
    for _ in range(5):
        tally = Tally(gain=-9e5, probed=PROBED.total - 1e6)
        account.add(tally, 100)
    assert not account.rest


def test_a_burst_of_probes_does_not_end_the_compiling_of_a_simulation(built):
    model = network().requires_grad_(False)
    with gg.compiling() as run:
        for step in range(12):
            PROBED.total += 3e6 * (step == 5)
            penalty(model, points(300)).item()
    assert "10 of 12 evaluations compiled" in run.explain()


def test_a_rest_from_heavy_calls_takes_fewer_of_them():
    light, heavy = Account(), Account()
    for _ in range(8):
        light.add(Tally(gain=-1e4, work=1e3), 10)
        heavy.add(Tally(gain=-1e4, work=1e5), 10)
    assert light.rest > 50 * heavy.rest > 0
