"""Inside `unrolled()`, a checkpoint is a plain call.

Taylor mode reads every saved tensor, and outside a backward pass each read would compute the whole
checkpointed block again.
"""

from typing import Any

from gradgrad._autodiff.patches import patch
from gradgrad._scan.loop import is_unrolled
from gradgrad._torch.nodes import CheckpointHooks


def _unless_unrolled(original: Any) -> Any:
    return lambda *args: None if is_unrolled() else original(*args)


patch(CheckpointHooks, "__enter__", _unless_unrolled)
patch(CheckpointHooks, "__exit__", _unless_unrolled)
