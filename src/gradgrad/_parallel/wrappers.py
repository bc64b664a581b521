"""What `higher_order()` does about the distributed wrappers."""

from functools import cache

from torch.nn.parallel import DistributedDataParallel

from gradgrad._autodiff.patches import patch
from gradgrad._autodiff.scope import BEFORE_BLOCK, scope
from gradgrad._parallel import replicas, shards
from gradgrad._torch import parallel

patch(DistributedDataParallel, "forward", replicas.wrap_forward)


@cache
def _patch_shards(state_class: type | None) -> None:
    """`fully_shard` is slow to import, so it is patched only once the user has imported it."""
    patch(state_class, parallel.BEFORE_SHARDED_CALL, shards.wrap_start_of_call)


def _before_block() -> None:
    _patch_shards(parallel.shard_state_class())
    if not scope.blocks:
        replicas.join_running_wrapper()


BEFORE_BLOCK.append(_before_block)
