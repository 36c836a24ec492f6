"""Settings for the whole process. They belong to the command: a library must not change them on import."""

import ctypes
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3
_USABLE_MEMORY = 0.9


def tune() -> None:
    """Sets up the allocators. It must run before torch is imported."""
    os.environ.setdefault("PYTORCH_ALLOC_CONF", "expandable_segments:True" if sys.platform == "linux" else "")
    # Each new shape of a matrix product is compiled and kept, and packed batches bring new shapes for ever.
    os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "256")
    if sys.platform == "linux":
        with suppress(OSError, AttributeError):
            # glibc hands large freed blocks back at once, and the next step pays a page fault for every 4 KB of them.
            libc = ctypes.CDLL(None)
            libc.mallopt(_MMAP_THRESHOLD, 1 << 30)
            libc.mallopt(_TRIM_THRESHOLD, 2**31 - 1)


@contextmanager
def memory_limit() -> Iterator[None]:
    """Limits this process to its share of the machine's memory, on Linux without a GPU.

    There a run that outgrows memory is killed without a word. Under a limit it gets an error, which the trainer
    answers with smaller micro-batches. CUDA maps far more than it uses, so no limit would be right for it.
    """
    import torch

    if sys.platform != "linux" or torch.cuda.is_available():
        yield
        return
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_DATA)
    allowed = _allowed_bytes()
    # A rank inherits the limit of the command that launched it, and lowers it to its share.
    if soft == resource.RLIM_INFINITY or allowed < soft:
        resource.setrlimit(resource.RLIMIT_DATA, (allowed, hard))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, (soft, hard))


def _allowed_bytes() -> int:
    """Returns this process's share of memory, plus what libraries have mapped and not touched, which counts too."""
    import psutil

    total = psutil.virtual_memory().total
    for file in ("memory.max", "memory/memory.limit_in_bytes"):
        with suppress(OSError, ValueError):
            total = min(total, int((Path("/sys/fs/cgroup") / file).read_text()))
    share = _USABLE_MEMORY * total / int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    used = psutil.Process().memory_info()
    return int(used.data + max(share - used.rss, share / 4))
