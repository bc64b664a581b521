import os
import subprocess
import sys
from contextlib import ExitStack

import pytest
import torch

from tests.optim import one_rank
from tests.stacks.test_distributed import LOOPBACK


@pytest.mark.sweep
@pytest.mark.skipif(not torch.distributed.is_available(), reason="needs gloo")
def test_two_ranks_move_as_one_process_does(tmp_path):
    with ExitStack() as stack:
        ranks = []
        for rank in "01":
            command = [sys.executable, one_rank.__file__, rank, tmp_path]
            ranks.append(stack.enter_context(subprocess.Popen(command, env=os.environ | LOOPBACK)))
            stack.callback(ranks[-1].kill)
        assert [process.wait(300) for process in ranks] == [0, 0]
    first, second = (torch.load(tmp_path / f"{rank}.pt") for rank in "01")
    for make, one, other in zip(one_rank.METHODS, first, second, strict=True):
        assert torch.equal(one, other)
        torch.testing.assert_close(one, one_rank.trained(make, slice(None)))
