"""Long chains of elementwise work."""

import torch

from gradgrad._backend.schedule import fusion
from tests.backend.harness import Compiled


def test_the_work_of_fusing_a_chain_grows_with_its_length(monkeypatch):
    visits, feeding = [], fusion._Fuser._feeding

    def counted(*args):
        for item in feeding(*args):
            visits[-1] += 1
            yield item

    monkeypatch.setattr(fusion._Fuser, "_feeding", counted)
    for steps in 100, 300:

        def chain(x, w, steps=steps):
            for _ in range(steps):
                x = x + 0.01 * (x * w).sin()
            return x.square().mean()

        visits.append(0)
        x, w = torch.randn(100, 2).double(), torch.ones(2).double().requires_grad_()
        compiled = Compiled(chain, x, w).check()
        assert compiled.regions and not compiled.left_to_pytorch
    assert visits[1] < 5 * visits[0]


def test_many_pieces_of_one_array_are_shared_among_loops(monkeypatch):
    monkeypatch.setattr(fusion, "_MOST_OPERANDS", 8)
    monkeypatch.setattr("gradgrad._backend.cpu.native.remembered", lambda *given: given[2]())

    def loss(x):
        return torch.stack([(x[:, i] * (i + 1)).sin() * x[:, i - 1] for i in range(12)], 1).sum()

    compiled = Compiled(loss, torch.randn(20, 12, dtype=torch.float64, requires_grad=True)).check()
    kernels = compiled.program.plan(compiled.sizes, torch.get_num_threads()).kernels
    assert max(len(getattr(each.kernel, "outputs", ())) for each in kernels) < 12
