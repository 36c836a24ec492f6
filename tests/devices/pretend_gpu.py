"""What a pretend GPU keeps count of, and its flash attention kernel. See pretend_cuda.py."""

import sys
import threading
import weakref
from collections import Counter
from contextlib import contextmanager
from pathlib import Path

import torch

HALF = (torch.float16, torch.bfloat16)
_LIBRARY_FILES = (str(Path(torch.__file__).parent), str(Path(__file__).with_name("pretend_")))


def tensors_in(value):
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, list | tuple | dict):
        for inner in value.values() if isinstance(value, dict) else value:
            yield from tensors_in(inner)


def storage_of(tensor):
    with torch._C.DisableTorchFunction():
        tensor = getattr(tensor, "_local_tensor", getattr(tensor, "elem", tensor))  # DTensor, AsyncCollectiveTensor
        is_plain = tensor.is_cpu and tensor.layout == torch.strided and type(tensor).__name__ != "FakeTensor"
        return tensor.untyped_storage() if is_plain else None


def is_on_device(tensor):
    return getattr(storage_of(tensor), "pretend", False)


def is_in_backward():
    return torch._C._current_graph_task_id() != -1


class Gpu:
    def __init__(self, index, capability, memory):
        self.device, self.capability, self.memory = torch.device("cuda", index), capability, memory
        self.used = self.peak = 0
        """Bytes."""
        self.waits = []
        """Each place where the main thread would have waited for the device, as "operation at file:line"."""
        self.kernels = Counter()
        """Calls of attention, by the kernel that would have run: flash, cudnn or sdpa."""
        self.contexts = set()
        """The GPUs on which this process would hold a CUDA context."""
        self.calls = Counter()
        """Operations on device tensors, by name."""
        self._thread = threading.local()

    def current_device(self):
        return getattr(self._thread, "index", 0)  # As in CUDA, each new thread starts on GPU 0.

    def index_of(self, device):
        index = device if device is None or isinstance(device, int) else torch.device(device).index
        return self.current_device() if index is None else index

    def set_device(self, device):
        index = self.index_of(device)
        if index != self.current_device():
            self.contexts.add(index)  # Since CUDA 12, cudaSetDevice makes the context at once.
        self._thread.index = index

    @contextmanager
    def guard(self, device):
        before = self.current_device()
        self.set_device(device)
        try:
            yield
        finally:
            self._thread.index = before  # torch's guards go back lazily, and make no context.

    def wait(self, operation):
        if threading.current_thread() is not threading.main_thread():
            return
        frame = sys._getframe(1)
        # A torch function mode only passes on what its caller asked for.
        while frame.f_back and (
            frame.f_code.co_filename.startswith(_LIBRARY_FILES) or frame.f_code.co_name == "__torch_function__"
        ):
            frame = frame.f_back
        self.waits.append(f"{operation} at {'/'.join(Path(frame.f_code.co_filename).parts[-2:])}:{frame.f_lineno}")

    def mark(self, value):
        """Puts the tensors in `value` on the device, and returns it."""
        for storage in map(storage_of, tensors_in(value)):
            if storage is not None and not getattr(storage, "pretend", False):
                size = storage.nbytes()
                if self.memory and self.used + size > self.memory:
                    raise torch.OutOfMemoryError(f"CUDA out of memory. Tried to allocate {size} bytes.")
                storage.pretend, self.used = True, self.used + size
                self.peak = max(self.peak, self.used)
                self.contexts.add(self.device.index)
                weakref.finalize(storage, self._free, size).atexit = False
        return value

    def _free(self, size):
        self.used -= size

    def record_sdpa(self, query):
        prefers_cudnn = self.capability >= (9, 0) and query.dtype in HALF and torch.backends.cuda.cudnn_sdp_enabled()
        self.kernels["cudnn" if prefers_cudnn else "sdpa"] += 1

    def flash_attention(
        self, query, key, value, edges, key_edges, longest, longest_keys, rate, causal, debug, *, scale
    ):
        """Makes the checks of `mha_varlen_fwd` in torch's flash_api.cpp, then runs plain attention on each sample."""
        width = query.shape[-1]
        for holds, message in (
            (self.capability >= (8, 0), "FlashAttention only supports Ampere GPUs or newer."),
            (query.dtype in HALF, "FlashAttention only support fp16 and bf16 data type"),
            (query.dtype == key.dtype == value.dtype, "query, key and value must have the same dtype"),
            (edges.dtype == key_edges.dtype == torch.int32, "cu_seqlens must have dtype int32"),
            (all(map(is_on_device, (query, key, value, edges, key_edges))), "inputs must be on CUDA"),
            (query.stride(-1) == key.stride(-1) == value.stride(-1) == 1, "the last dimension must be contiguous"),
            (width <= 256 and width % 8 == 0, "head_size must be a multiple of 8, at most 256"),
            (query.shape[1] % key.shape[1] == 0, "Number of heads in key/value must divide number of heads in query"),
            (
                value.shape == key.shape and key.shape[-1] == width,
                "v must have shape (total_k, num_heads_k, head_size)",
            ),
        ):
            if not holds:
                raise RuntimeError(message)
        self.kernels["flash"] += 1
        with torch._C.DisableTorchFunction():
            lengths, key_lengths = edges.diff().tolist(), key_edges.diff().tolist()
            assert max(lengths) <= longest
            assert max(key_lengths) <= longest_keys
            sides = ((query, lengths), (key, key_lengths), (value, key_lengths))
            samples = zip(*(heads.transpose(0, 1).split(sizes, 1) for heads, sizes in sides), strict=True)
            options = {"dropout_p": rate, "is_causal": causal, "scale": scale, "enable_gqa": True}
            outputs = [torch.nn.functional.scaled_dot_product_attention(*sample, **options) for sample in samples]
            return self.mark(torch.cat(outputs, 1).transpose(0, 1).contiguous()), None, None, None, None
