"""`fully_shard`, for losses that run backward passes of their own.

It takes any backward pass for the last one, and frees the gathered parameters that the derivative
of that pass still needs. Here they stay gathered until a pass has put gradients in them.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.autograd.graph import get_gradient_edge

from gradgrad._autodiff.scope import scope
from gradgrad._torch import parallel
from gradgrad._torch.isolation import unobserved


class _Hold:
    """Shadows the methods that free and reduce, in each group under `root`, until released."""

    def __init__(self, root: Any) -> None:
        self._root, self._groups = root, parallel.shard_groups(root)
        self._versions = {id(group): parallel.shard_versions(group) for group in self._groups}
        # A parameter's node lives only while something refers to it.
        self._hooks: dict[Any, Any] = {}
        self._in_forward = False
        for group in self._groups:
            self._watch(group)
            group.unshard = partial(self._unshard, group)
            group.post_forward = partial(self._post_forward, group)
            group.reshard = self._reshard
            group.post_backward = lambda *unused: None
        root.gradgrad_hold = self

    def _unshard(self, group: Any, *args: Any, **kwargs: Any) -> None:
        versions = parallel.shard_versions(group)
        if versions != self._versions[id(group)]:
            # An optimizer has stepped, with no backward pass since the parameters were gathered.
            self._versions[id(group)] = versions
            parallel.drop_gathered(group)
        type(group).unshard(group, *args, **kwargs)

    def _post_forward(self, group: Any, *args: Any, **kwargs: Any) -> Any:
        self._watch(group)
        try:
            self._in_forward = True
            return type(group).post_forward(group, *args, **kwargs)
        finally:
            self._in_forward = False

    def _reshard(self) -> None:
        # Any other call is the user's own.
        if not self._in_forward:
            self.release()

    def _watch(self, group: Any) -> None:
        with unobserved():
            for parameter in parallel.gathered_parameters(group):
                node = get_gradient_edge(parameter).node if parameter.requires_grad else None
                if node is not None and node not in self._hooks:
                    self._hooks[node] = node.register_prehook(self._reached)

    def _reached(self, gradients: Any) -> None:
        parallel.after_backward(self.release)

    def release(self) -> None:
        if vars(self._root).get("gradgrad_hold") is not self:
            return
        del self._root.gradgrad_hold
        while self._hooks:
            self._hooks.popitem()[1].remove()
        for group in self._groups:
            del group.unshard, group.post_forward, group.reshard, group.post_backward
        with unobserved(), torch.no_grad():
            parallel.reduce_and_reshard(self._root)


def wrap_start_of_call(original: Callable[..., Any]) -> Callable[..., Any]:
    def start(state: Any, *args: Any, **kwargs: Any) -> Any:
        result = original(state, *args, **kwargs)
        if scope.blocks and torch.is_grad_enabled():
            root = parallel.shard_root(state)
            if not hasattr(root, "gradgrad_hold"):
                hold = _Hold(root)
                if scope.call is not None and not scope.call.trains:
                    scope.call.at_end.callback(hold.release)
        return result

    return start
