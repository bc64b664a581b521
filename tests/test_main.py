import pytest
import torch

from gradgrad.__main__ import main
from gradgrad._autodiff.registry import TWINS
from gradgrad._diagnose import audit


@pytest.fixture
def two_layers(monkeypatch):
    monkeypatch.setattr(audit, "LAYERS", {k: audit.LAYERS[k] for k in ("LayerNorm", "Hardsigmoid")})


def rows(capsys):
    return {
        words[0]: words[1:]
        for words in map(str.split, capsys.readouterr().out.split("\n"))
        if words
    }


def test_the_audit_shows_pytorch_alone_beside_gradgrad(two_layers, capsys, device):
    assert main(["audit", "--device", str(device)]) == 0
    table = rows(capsys)
    assert table["LayerNorm"] == ["right", "WRONG*", "WRONG", *["right"] * 3]
    assert table["Hardsigmoid"][2:] == ["missing", *["right"] * 3]


def test_the_audit_fails_if_gradgrad_is_wrong(two_layers, capsys, monkeypatch):
    monkeypatch.setitem(TWINS, torch.layer_norm, lambda x, *_: x * x.detach())
    assert main(["audit"]) == 1
    assert rows(capsys)["LayerNorm"][3] == "WRONG"


def test_a_missing_device_is_named(capsys):
    with pytest.raises(SystemExit):
        main(["audit", "--device", "abacus"])
    assert "cannot compute in float64 on 'abacus'" in capsys.readouterr().err


@pytest.mark.sweep
def test_the_whole_audit_passes(device):
    assert main(["audit", "--device", str(device)]) == 0


def test_run_names_a_missing_script(capsys):
    with pytest.raises(SystemExit):
        main(["run", "nowhere.py"])
    assert "there is no file 'nowhere.py'" in capsys.readouterr().err


def test_run_asks_for_a_script(capsys):
    with pytest.raises(SystemExit):
        main(["run", "--explain"])
    assert "name a script" in capsys.readouterr().err
