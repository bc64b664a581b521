"""The insides of `DistributedDataParallel` and `fully_shard`, and the end of a backward pass."""

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Variable
from torch.nn.parallel import DistributedDataParallel

BEFORE_SHARDED_CALL = "_root_pre_forward"


def after_backward(action: Callable[[], None]) -> None:
    """Call from a hook. Runs `action` when the outermost backward pass has done all its nodes."""

    def when_outermost() -> None:
        # A reentrant checkpoint runs a pass of its own, from inside a node of the outer one.
        node = getattr(torch._C, "_current_autograd_node", lambda: None)()
        if node is None:
            action()
            return
        for below, _ in node.next_functions:
            if below is not None:
                below.register_prehook(lambda gradients: after_backward(action))

    Variable._execution_engine.queue_callback(when_outermost)


def running_wrapper() -> Any:
    """The `DistributedDataParallel` whose own `forward` is running, if any."""
    return getattr(DistributedDataParallel, "_active_ddp_module", None)


def can_be_split(wrapper: Any) -> bool:
    """Whether the wrapper's work can be done apart from the call of its module."""
    names = ("_pre_forward", "_post_forward", "_module_parameters", "reducer")
    unusual = ("mixed_precision", "_delay_all_reduce_params", "_use_python_reducer")
    return all(hasattr(wrapper, name) for name in names) and not any(
        getattr(wrapper, name, None) for name in unusual
    )


def reduced_parameters(wrapper: Any) -> list[Tensor]:
    found = getattr(wrapper, "_module_parameters", None) or wrapper.parameters()
    return [parameter for parameter in found if parameter.requires_grad]


def pass_through(wrapper: Any, output: Tensor) -> Tensor:
    """All that the wrapper does around a call of its module that gives `output`."""
    wrapper._pre_forward(None)
    return wrapper._post_forward(output)


def expect_gradients(wrapper: Any, output: Tensor) -> None:
    wrapper.reducer.prepare_for_backward([output])


def is_learning_static_graph(wrapper: Any) -> bool:
    learnt = getattr(wrapper, "_static_graph_delay_allreduce_enqueued", False)
    return bool(wrapper.static_graph and not learnt)


def shard_state_class() -> type | None:
    """The class whose `BEFORE_SHARDED_CALL` starts each call of a sharded module, once loaded."""
    module = sys.modules.get("torch.distributed.fsdp._fully_shard._fsdp_state")
    return getattr(module, "FSDPState", None)


def shard_hooks() -> list[tuple[type, str]]:
    """The methods that gather and free parameters around a call of a sharded module."""
    state = shard_state_class()
    group = sys.modules.get("torch.distributed.fsdp._fully_shard._fsdp_param_group")
    if state is None or group is None:
        return []
    names = ("pre_forward", "post_forward")
    return [(state, BEFORE_SHARDED_CALL), *((group.FSDPParamGroup, name) for name in names)]


def shard_root(state: Any) -> Any:
    return state._state_ctx.all_states[0]


def shard_groups(root: Any) -> list[Any]:
    """The groups of parameters that are gathered together, in the whole tree of modules."""
    groups: list[Any] = []
    for state in root._state_ctx.all_states:
        several = getattr(state, "_fsdp_param_groups", None)
        groups += filter(None, [state._fsdp_param_group] if several is None else several)
    return groups


def gathered_parameters(group: Any) -> list[Tensor]:
    return [p.unsharded_param for p in group.fsdp_params] if group.is_unsharded else []


def shard_versions(group: Any) -> list[int]:
    return [p.sharded_param._version for p in group.fsdp_params]


def drop_gathered(group: Any) -> None:
    group._to_sharded()


def reduce_and_reshard(root: Any) -> None:
    root._root_post_backward_final_callback()
