"""A module's own table of buffers, which can be edited without running any hook."""

from torch import Tensor, nn


def buffer_table(module: nn.Module) -> dict[str, Tensor | None]:
    return module._buffers
