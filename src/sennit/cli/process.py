"""Settings for the whole process. They belong to the command: a library must not change them on import."""

import ctypes
import os
import sys
from contextlib import suppress

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3


def tune() -> None:
    os.environ.setdefault("PYTORCH_ALLOC_CONF", "expandable_segments:True" if sys.platform == "linux" else "")
    # Each new shape of a matrix product is compiled and kept, and packed batches bring new shapes for ever.
    os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "256")
    if sys.platform == "linux":
        with suppress(OSError, AttributeError):
            # glibc hands large freed blocks back at once, and the next step pays a page fault for every 4 KB of them.
            libc = ctypes.CDLL(None)
            libc.mallopt(_MMAP_THRESHOLD, 1 << 30)
            libc.mallopt(_TRIM_THRESHOLD, 2**31 - 1)
