"""What `higher_order()` does about the distributed wrappers."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

from torch.nn.parallel import DistributedDataParallel

from gradgrad._core.parallel import replicas, shards
from gradgrad._core.parallel.scope import scope
from gradgrad._core.patches import patch
from gradgrad._torch import parallel

patch(DistributedDataParallel, "forward", replicas.wrap_forward)


@cache
def _patch_shards(state_class: type | None) -> None:
    """`fully_shard` is slow to import, so it is patched only once the user has imported it."""
    patch(state_class, parallel.BEFORE_SHARDED_CALL, shards.wrap_start_of_call)


@contextmanager
def wrappers_handled() -> Iterator[None]:
    """Enter this before `patched()`."""
    blocks = scope.blocks
    _patch_shards(parallel.shard_state_class())
    if not blocks:
        replicas.join_running_wrapper()
    try:
        scope.blocks = blocks + 1
        yield
    finally:
        scope.blocks = blocks
