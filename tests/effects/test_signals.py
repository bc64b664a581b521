import io
import signal

import pytest
import torch

import gradgrad as gg
from gradgrad._effects.signals import deferrable_handlers, signals_held
from gradgrad._record.cursor import Cursor
from gradgrad._trace.tracer import Tracer
from tests.compile.helpers import network, penalty, points


@pytest.fixture
def number():
    before = signal.getsignal(signal.SIGTERM)
    yield signal.SIGTERM
    signal.signal(signal.SIGTERM, before)


def test_a_handler_runs_when_the_outermost_section_ends(number):
    events = []
    signal.signal(number, handler := lambda *_: events.append("handler"))
    with deferrable_handlers(), signals_held():
        with signals_held():
            signal.raise_signal(number)
        events.append("work")
    assert events == ["work", "handler"]
    assert signal.getsignal(number) is handler


@pytest.mark.parametrize("place", [(Tracer, "run"), (Cursor, "add")], ids=["trace", "note"])
def test_a_handler_may_save_a_checkpoint_whatever_it_interrupts(place, number, built, monkeypatch):
    def train(block):
        torch.manual_seed(0)
        model = network(torch.nn.BatchNorm1d(5), torch.nn.Tanh())

        def save(*_):
            saves.append(torch.save(model.state_dict(), io.BytesIO()))

        with block:
            signal.signal(number, save)
            assert signal.getsignal(number) is save
            for _ in range(4):
                penalty(model, points()).backward()
        return model.state_dict(), model[0].weight.grad

    saves, own = [], getattr(*place)
    expected = train(gg.higher_order())
    monkeypatch.setattr(*place, lambda *args: signal.raise_signal(number) or own(*args))
    torch.testing.assert_close(train(gg.compiling()), expected)
    assert saves
