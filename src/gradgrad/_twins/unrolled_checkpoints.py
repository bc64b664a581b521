"""Inside `unrolled()` or a trace, a checkpoint is a plain call.

Taylor mode reads every saved tensor, and outside a backward pass each read would compute the whole
checkpointed block again. A trace cannot wind a generator back, and would draw afresh.
"""

from typing import Any

from gradgrad._autodiff.patches import patch
from gradgrad._scan.loop import is_unrolled
from gradgrad._torch.functorch import tracing
from gradgrad._torch.nodes import CheckpointHooks


def _unless_unrolled(original: Any) -> Any:
    return lambda *args: None if is_unrolled() or tracing() else original(*args)


patch(CheckpointHooks, "__enter__", _unless_unrolled)
patch(CheckpointHooks, "__exit__", _unless_unrolled)
