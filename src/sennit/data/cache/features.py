"""The store of one frozen encoder's features, which outlives the libraries that filled it.

Its key names weights and settings, and no library's version. In their place it keeps a witness: one input with its
output. Other libraries may use the store once they have made the same of that input. If not, they get one of their own.
"""

import json
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from sennit.data.cache.store import Store
from sennit.hashing import digest

Arrays = Mapping[str, np.ndarray]

_INPUT_KEYS, _OUTPUT = "witness keys", "witness output"


class Fingerprint(NamedTuple):
    weights: str
    """Names the encoder's weights and settings."""
    libraries: str
    """Names the code that runs them."""
    tolerance: float
    """How far rounding may move an output, as a share of its length."""


def open_features(about: object, fingerprint: Fingerprint, encode: Callable[[Arrays], np.ndarray]) -> Store:
    """Returns the store for inputs that `about` describes."""
    store = Store("features", digest(fingerprint.weights, about))
    agreed = _agreed(fingerprint)
    if store.present([agreed]) or not store.present([_OUTPUT]):
        return store
    separate = Store("features", digest(fingerprint.weights, about, fingerprint.libraries))
    if separate.path.exists() or not _gives_the_witness(store, encode, fingerprint.tolerance):
        return separate
    store.put({agreed: np.ones(1, bool)})
    return store


def keep_witness(store: Store, fingerprint: Fingerprint, item: Arrays, output: np.ndarray) -> None:
    """Makes an input and its output the witness, if the store has none yet."""
    if not store.present([_OUTPUT]):
        inputs = {f"witness {key}": array for key, array in item.items()}
        keys = np.frombuffer(json.dumps(list(item)).encode(), np.uint8)
        store.put(inputs | {_INPUT_KEYS: keys, _OUTPUT: output, _agreed(fingerprint): np.ones(1, bool)})


def _agreed(fingerprint: Fingerprint) -> str:
    return f"agreed by {fingerprint.libraries}"


def _gives_the_witness(store: Store, encode: Callable[[Arrays], np.ndarray], tolerance: float) -> bool:
    try:
        keys = json.loads(store.get([_INPUT_KEYS])[_INPUT_KEYS].tobytes())
        stored = store.get([_OUTPUT, *(f"witness {key}" for key in keys)])
        item, expected = {key: stored[f"witness {key}"] for key in keys}, stored[_OUTPUT]
    except KeyError:  # It is damaged.
        return False
    output = encode(item)
    return output.shape == expected.shape and bool(
        np.linalg.norm(output - expected) <= tolerance * np.linalg.norm(expected)
    )
