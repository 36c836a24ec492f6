"""A pretend CUDA device on the CPU, with real numbers and CUDA's rules. docs/gpus.md lists its limits.

    with pretend_cuda(T4, memory=4_000_000) as gpu:
        sennit.train(config)  # With trainer.device at `auto`.

Tensors stay on the CPU. A mark on their storage says that they are on the device, and a TorchFunctionMode in every
thread makes `.device` say so. It raises where CUDA does: on mixed devices, `.numpy()`, pinning a device tensor, inputs
that flash attention refuses, and memory above the limit. gloo stands in for NCCL. It patches private names of torch.
"""

import os
import threading
import time
from contextlib import ExitStack, contextmanager
from functools import partial
from types import SimpleNamespace
from unittest import mock

import torch
import torch.distributed as dist
import torch.utils.checkpoint

from sennit.models.unpadded import flash
from tests.devices.pretend_gpu import Gpu, is_in_backward, is_on_device
from tests.devices.pretend_rules import CudaRules

T4, A100, H100 = (7, 5), (8, 0), (9, 0)
"""Compute capabilities. A T4 has neither bf16 nor flash attention, and on an H100 torch prefers cuDNN's attention."""


@contextmanager
def pretend_cuda(capability=A100, memory=None, index=None):
    """`memory` is in bytes. `index` is the one GPU that this process may use, and is its local rank unless given."""
    import torch._dynamo  # It looks at the real torch.cuda when it is imported.

    gpu = Gpu(int(os.environ.get("LOCAL_RANK", 0)) if index is None else index, capability, memory)
    start_thread, join_group = threading.Thread._bootstrap_inner, dist.init_process_group

    def start_thread_with_rules(thread):
        with CudaRules(gpu):
            start_thread(thread)

    patches = [
        mock.patch.multiple(torch.cuda, **_cuda_functions(gpu)),
        mock.patch.object(torch.Tensor, "record_stream", _record_stream),
        # Checkpointing compares devices from inside a torch call, where the rules do not reach.
        mock.patch.dict(torch.utils.checkpoint._allowed_determinism_checks_to_fns, default=_shape_and_dtype),
        mock.patch.object(threading.Thread, "_bootstrap_inner", start_thread_with_rules),
        mock.patch.object(dist, "init_process_group", lambda backend=None, **options: join_group("gloo", **options)),
        mock.patch.object(torch._C, "_get_accelerator", lambda *_: torch.device("cpu")),
        mock.patch.object(torch.accelerator, "is_available", lambda: False),
        mock.patch.object(torch.accelerator, "current_stream", partial(_Stream, gpu)),
        mock.patch.dict(flash._verdicts, clear=True),  # They are of another GPU.
    ]
    with ExitStack() as stack:
        for patch in patches:
            stack.enter_context(patch)
        stack.enter_context(CudaRules(gpu))
        yield gpu


class _Stream:
    """Stands for a stream. All work is done at once, so there is nothing to wait for."""

    def __init__(self, gpu, device=None, **_):
        self.device = torch.device("cuda", gpu.index_of(device))

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return lambda *args, **kwargs: self


class _Event(_Stream):
    def record(self, stream=None):
        self.time = time.monotonic()

    def elapsed_time(self, later):
        return 1000 * (later.time - self.time)


def _cuda_functions(gpu):
    class Stream(_Stream):  # torch asks `isinstance` of these two, so they are classes.
        def __init__(self, device=None, **_):
            super().__init__(gpu, device)

    class Device:
        def __init__(self, device):
            self._guard = gpu.guard(device)

        def __enter__(self):
            return self._guard.__enter__()

        def __exit__(self, *error):
            return self._guard.__exit__(*error)

    major, minor = gpu.capability
    properties = SimpleNamespace(
        name="pretend",
        major=major,
        minor=minor,
        total_memory=gpu.memory or 1 << 36,
        memory_clock_rate=1_500_000,
        memory_bus_width=5120,
        multi_processor_count=108,
    )
    idle = dict.fromkeys(["_lazy_init", "init", "empty_cache", "manual_seed", "manual_seed_all"], lambda *_: None)
    return idle | {
        "is_available": lambda: True,
        "is_initialized": lambda: True,
        "is_current_stream_capturing": lambda: False,
        "is_bf16_supported": lambda including_emulation=True: including_emulation or gpu.capability >= A100,
        "get_device_capability": lambda device=None: gpu.capability,
        "get_device_properties": lambda device=None: properties,
        "mem_get_info": lambda device=None: (properties.total_memory - gpu.used, properties.total_memory),
        "device_count": lambda: max(gpu.device.index + 1, int(os.environ.get("LOCAL_WORLD_SIZE", 1))),
        "current_device": gpu.current_device,
        "set_device": gpu.set_device,
        "device": Device,
        "synchronize": lambda device=None: gpu.wait("synchronize"),
        "Stream": Stream,
        "Event": partial(_Event, gpu),
        "current_stream": Stream,
        "default_stream": Stream,
        "set_stream": lambda stream: gpu.set_device(stream.device),  # As torch/csrc/cuda/Module.cpp does.
        "get_rng_state": lambda device="cuda": torch.get_rng_state(),
        "set_rng_state": lambda state, device="cuda": torch.set_rng_state(state),
    }


def _record_stream(tensor, stream):
    if not (is_on_device(tensor) or is_in_backward()):
        raise NotImplementedError("Could not run 'aten::record_stream' with arguments from the 'CPU' backend.")


def _shape_and_dtype(tensor):
    return {"shape": tensor.shape, "dtype": tensor.dtype}
