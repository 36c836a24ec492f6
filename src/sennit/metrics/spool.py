"""Keeps evaluation's large arrays in a temporary file. 50,000 rows of 20,000 classes are 8 GB of probabilities.

The file is read and not mapped, since mapped pages count as the process's memory.
"""

import tempfile
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from sennit.files import writing

_BYTES_BEFORE_A_FILE = 1 << 23
_SMALLEST_ARRAY_SPOOLED = 256
"""In bytes. The address of a smaller one would save nothing."""
_NO_SPACE = "evaluation keeps its scores there. Free some space, or set TMPDIR to a folder on a larger disk."


class Address(NamedTuple):
    offset: int
    dtype: np.dtype
    shape: tuple[int, ...]


class Spool:
    """Arrays, appended to a file that has no name and goes when the spool does."""

    def __init__(self) -> None:
        self.size = 0
        self._file = tempfile.SpooledTemporaryFile(_BYTES_BEFORE_A_FILE)  # noqa: SIM115 - it outlives this call
        self._folder = Path(tempfile.gettempdir())
        weakref.finalize(self, self._file.close)

    def write(self, array: np.ndarray) -> Address:
        address = Address(self.size, array.dtype, array.shape)
        with writing(self._folder, _NO_SPACE):
            self._file.seek(self.size)
            self._file.write(array.tobytes())
            self._file.flush()
        self.size += array.nbytes
        return address

    def read(self, address: Address) -> np.ndarray:
        array = np.empty(address.shape, address.dtype)
        self._file.seek(address.offset)
        self._file.readinto(array.data)
        return array

    def kept(self, value: Any) -> Any:
        """Returns a handle for a large array, which is moved here, and any other value as it is."""
        is_large = isinstance(value, np.ndarray) and value.nbytes >= _SMALLEST_ARRAY_SPOOLED
        return Spooled(self, self.write(value)) if is_large and not value.dtype.hasobject else value


class Spooled:
    """Stands for an array in a spool. It is copied or pickled as the array itself."""

    __slots__ = ("_address", "_spool")

    def __init__(self, spool: Spool, address: Address) -> None:
        self._spool, self._address = spool, address

    def read(self) -> np.ndarray:
        return self._spool.read(self._address)

    def __reduce__(self) -> tuple[Any, ...]:
        return np.asarray, (self.read(),)


class Columns:
    """Holds a matrix that is written in blocks of rows, and read a column at a time."""

    def __init__(self) -> None:
        self._spool = Spool()
        self._blocks: list[Address] = []

    def add_rows(self, block: np.ndarray) -> None:
        self._blocks.append(self._spool.write(block.T))

    def read(self, values_at_once: int) -> Iterator[np.ndarray]:
        columns, rows = self._blocks[0].shape[0], sum(block.shape[1] for block in self._blocks)
        step = max(1, values_at_once // rows)
        for first in range(0, columns, step):
            count, pieces = min(step, columns - first), []
            for offset, dtype, (_, height) in self._blocks:
                pieces.append(
                    self._spool.read(Address(offset + first * height * dtype.itemsize, dtype, (count, height)))
                )
            yield from np.concatenate(pieces, axis=1)
