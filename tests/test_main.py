import subprocess
import sys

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


SCRIPT = """
import sys, torch
import neighbour

if __name__ == "__main__":
    model = torch.nn.Sequential(torch.nn.Linear(2, 8), torch.nn.Tanh(), torch.nn.Linear(8, 1))
    for _ in range(4):
        x = torch.randn(16, 2, requires_grad=True)
        torch.autograd.grad(model(x).sum(), x, create_graph=True)[0].square().mean().backward()
    print(sys.argv[1:])
    sys.exit(3)
"""


@pytest.mark.parametrize("target", [["train.py"], ["-m", "train"]])
def test_run_keeps_the_arguments_and_the_exit_status(target, tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    (tmp_path / "neighbour.py").touch()
    command = [sys.executable, "-m", "gradgrad", "run", *target, "-m", "--explain", "5"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (3, "['-m', '--explain', '5']\n")
    assert done.stderr.endswith("gradgrad ran 3 of 4 steps compiled (75%)\n")


def test_run_names_a_missing_script(capsys):
    with pytest.raises(SystemExit):
        main(["run", "nowhere.py"])
    assert "there is no file 'nowhere.py'" in capsys.readouterr().err
