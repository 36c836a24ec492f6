"""Frozen weights in half precision, cast once.

Autocast casts a weight that needs no gradient anew for every batch, which on a CPU is slow beside a small batch.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode


class Precast(TorchFunctionMode):
    """Within this, linear layers use copies of their parameters, which must not change. The results are autocast's.

    The model itself is left as it is, so another thread may save it meanwhile.
    """

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self._dtype = dtype
        self._copies: dict[torch.nn.Parameter, torch.Tensor] = {}

    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func is F.linear and torch.is_autocast_enabled("cpu"):
            args = [self._copy(value) if type(value) is torch.nn.Parameter else value for value in args]
        return func(*args, **(kwargs or {}))

    def _copy(self, parameter: torch.nn.Parameter) -> torch.Tensor:
        if parameter not in self._copies:
            self._copies[parameter] = parameter.detach().to(self._dtype)
        return self._copies[parameter]
