"""Which device and precision to use, and what running out of memory looks like on each."""

import gc
import os
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import torch

from sennit.errors import SennitError

_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_OUT_OF_MEMORY = (
    "out of memory",
    "can't allocate memory",
    "not enough memory",
    "bad_alloc",
    "could not create a primitive",
)


@dataclass(frozen=True)
class Compute:
    device: torch.device
    precision: str

    @classmethod
    def choose(cls, device: str = "auto", precision: str = "auto") -> "Compute":
        if device == "auto":
            has_mps = torch.backends.mps.is_available() and "LOCAL_RANK" not in os.environ
            device = "cuda" if torch.cuda.is_available() else "mps" if has_mps else "cpu"
        chosen = torch.device(f"cuda:{os.environ.get('LOCAL_RANK', 0)}" if device == "cuda" else device)
        count = (
            torch.cuda.device_count()
            if chosen.type == "cuda"
            else chosen.type == "cpu" or torch.backends.mps.is_available()
        )
        if (chosen.index or 0) >= count:
            fix = "lower trainer.nproc or set trainer.device=cpu, or install a build of torch for your GPU."
            raise SennitError("device-missing", f"there is no {chosen}: torch sees {int(count)} of that kind.", fix)
        if chosen.type == "cuda":
            torch.cuda.set_device(chosen)
        return cls(chosen, _best_precision(chosen) if precision == "auto" else precision)

    @property
    def dtype(self) -> torch.dtype:
        return _DTYPES[self.precision]

    def autocast(self) -> AbstractContextManager[Any]:
        is_half = self.precision != "fp32"
        return torch.autocast(self.device.type, self.dtype if is_half else None, enabled=is_half)

    def release_memory(self) -> None:
        gc.collect()
        if self.device.type != "cpu":
            getattr(torch, self.device.type).empty_cache()


def _best_precision(device: torch.device) -> str:
    if device.type == "cuda":
        return "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"
    features: Any = getattr(torch.cpu, "get_capabilities", dict)() if device.type == "cpu" else {}
    return "bf16" if features.get("avx512_bf16") or features.get("amx_bf16") else "fp32"


def is_out_of_memory(error: BaseException) -> bool:
    is_torch = isinstance(error, RuntimeError) and any(sign in str(error) for sign in _OUT_OF_MEMORY)
    return is_torch or isinstance(error, MemoryError | torch.OutOfMemoryError)
