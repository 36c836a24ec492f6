"""Memory for batches of pictures, used again once nothing refers to it.

The C library gives every block of this size back to the system, which must clear it again for the next batch. That
costs as much as filling it.
"""

import math
import weakref
from collections import deque
from contextlib import suppress

import numpy as np
import torch

_SIZES = range(1 << 20, 1 << 26)
"""In numbers. A smaller block is cheap, and a larger one too much to keep."""
_spare: deque[np.ndarray] = deque(maxlen=4)


def empty_floats(shape: tuple[int, ...]) -> torch.Tensor:
    size, block = math.prod(shape), None
    if size not in _SIZES:
        return torch.empty(shape, dtype=torch.float32)
    with suppress(IndexError):
        block = _spare.pop()
    if block is None or not size <= len(block) <= 2 * size:
        block = np.empty(size, np.float32)
    lent = block[:size].reshape(shape)
    weakref.finalize(lent, _spare.append, block)  # The tensor's storage holds `lent`, and so does every view of it.
    return torch.from_numpy(lent)
