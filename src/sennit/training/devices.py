"""Which device and precision to use, and what running out of memory looks like on each."""

import gc
import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from sennit.errors import SennitError
from sennit.models.dropout import PlainAttentionDropout

_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_OTHER_KERNELS = {
    SDPBackend.FLASH_ATTENTION: torch.backends.cuda.flash_sdp_enabled,
    SDPBackend.EFFICIENT_ATTENTION: torch.backends.cuda.mem_efficient_sdp_enabled,
    SDPBackend.MATH: torch.backends.cuda.math_sdp_enabled,
}


@dataclass(frozen=True)
class Compute:
    """The device and the precision that a model runs in."""

    device: torch.device
    precision: str

    @classmethod
    def choose(cls, device: str = "auto", precision: str = "auto") -> "Compute":
        if device == "auto":
            has_mps = torch.backends.mps.is_available() and "LOCAL_RANK" not in os.environ
            device = "cuda" if torch.cuda.is_available() else "mps" if has_mps else "cpu"
        chosen = torch.device(f"cuda:{os.environ.get('LOCAL_RANK', 0)}" if device == "cuda" else device)
        count = _device_count(chosen.type)
        if (chosen.index or 0) >= count:
            fix = "lower trainer.nproc or set trainer.device=cpu, or install a build of torch for your GPU."
            raise SennitError("device-missing", f"there is no {chosen}: torch sees {count} of that kind.", fix)
        if chosen.type == "cuda":
            torch.cuda.set_device(chosen)
        return cls(chosen, _best_precision(chosen) if precision == "auto" else precision)

    @property
    def dtype(self) -> torch.dtype:
        return _DTYPES[self.precision]

    def autocast(self) -> AbstractContextManager[object]:
        is_half = self.precision != "fp32"
        return torch.autocast(self.device.type, self.dtype if is_half else None, enabled=is_half)

    @contextmanager
    def attention_kernels(self, training: bool) -> Iterator[None]:
        """Keeps attention away from two of torch's kernels.

        From the H100 on, torch prefers cuDNN's, which plans each new shape, and batches of text bring new shapes for
        ever. MPS has one for passes without gradients, which ignores dropout or refuses it.
        """
        with ExitStack() as stack:
            if self.device.type == "cuda" and torch.backends.cuda.cudnn_sdp_enabled():
                if others := [backend for backend, is_enabled in _OTHER_KERNELS.items() if is_enabled()]:
                    stack.enter_context(sdpa_kernel(others))
            elif self.device.type == "mps" and training:
                stack.enter_context(PlainAttentionDropout())
            yield

    def seed(self, seed: int) -> None:
        """Seeds the host and this device. `torch.manual_seed` would queue a call for each kind that is not in use."""
        torch.default_generator.manual_seed(seed)
        if self.device.type != "cpu":
            getattr(torch, self.device.type).manual_seed(seed)

    def release_memory(self) -> None:
        gc.collect()
        if self.device.type != "cpu":
            getattr(torch, self.device.type).empty_cache()


def _device_count(kind: str) -> int:
    if kind == "cuda":
        return torch.cuda.device_count()
    return int(kind == "cpu" or torch.backends.mps.is_available())


def _best_precision(device: torch.device) -> str:
    if device.type == "cuda":
        return "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"
    features: dict[str, object] = getattr(torch.cpu, "get_capabilities", dict)() if device.type == "cpu" else {}
    return "bf16" if features.get("avx512_bf16") or features.get("amx_bf16") else "fp32"
