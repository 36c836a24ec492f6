"""Reads the pickles that older projects keep their data in, without running anything that they ask for."""

import io
import pickle
from typing import IO, Any

import numpy as np

from sennit.errors import BadSample, first_line

_ALLOWED = {
    "builtins": {"set", "frozenset", "list", "dict", "tuple", "bytearray", "complex"},
    "collections": {"OrderedDict"},
    "_codecs": {"encode"},
    "numpy": {"ndarray", "dtype"},
    "numpy._core.multiarray": {"_reconstruct", "scalar"},
    "numpy._core.numeric": {"_frombuffer"},
}


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        home = module.replace("numpy.core", "numpy._core").replace("__builtin__", "builtins")
        if name not in _ALLOWED.get(home, ()):
            message = f"the pickle asks to run {module}.{name}, and only plain values and NumPy arrays are read."
            raise BadSample("pickle-refused", message, "save the data again as lists, dicts and NumPy arrays.")
        return super().find_class(home, name)


def load_pickle(file: IO[bytes] | bytes) -> Any:
    try:
        return _Unpickler(io.BytesIO(file) if isinstance(file, bytes) else file, encoding="latin1").load()
    except (BadSample, OSError):
        raise
    except Exception as error:  # A damaged pickle can fail in any way.
        raise _damaged(error) from error


def load_npy(file: IO[bytes] | bytes) -> Any:
    """Loads an array, or the object that `np.save` wrapped in one."""
    file = io.BytesIO(file) if isinstance(file, bytes) else file
    try:
        old = np.lib.format.read_magic(file) == (1, 0)
        _, _, dtype = (np.lib.format.read_array_header_1_0 if old else np.lib.format.read_array_header_2_0)(file)
        if dtype.hasobject:
            value = load_pickle(file)
            return value.item() if isinstance(value, np.ndarray) and value.ndim == 0 else value
        file.seek(0)
        return np.lib.format.read_array(file, allow_pickle=False)
    except (ValueError, EOFError, MemoryError) as error:
        raise _damaged(error) from error


def _damaged(error: Exception) -> BadSample:
    return BadSample("media-damaged", f"the file cannot be read: {first_line(error)}.", "save or copy it again.")
