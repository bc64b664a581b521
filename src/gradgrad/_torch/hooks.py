"""The tables of hooks that apply to every module."""

from torch import nn

from gradgrad._torch.internals import MODULE_HOOKS

GLOBAL_HOOKS = [getattr(nn.modules.module, f"_global{name}") for name in MODULE_HOOKS]
