"""A field together with the frozen encoder that follows it, so that each distinct input is encoded once."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from sennit.batch import Batch
from sennit.data.cache.store import HeldStore, Store
from sennit.data.fields import queries
from sennit.data.fields.base import Field, Item
from sennit.data.sample import Sample
from sennit.errors import BadSample
from sennit.hashing import code_digest, digest

Encode = Callable[[Batch], Sequence[np.ndarray]]
"""A batch of one field -> an array for each row: [width], or [tokens, width]."""

_WHERE_FROM = {"column", "path", "cache", "tokenizer", "prefix", "allow_empty"}


class EncodedField(Field):
    """Gives `<key>` in place of the inner field's arrays, and `<key>_mask` with it if those are tokens."""

    threadsafe = True

    def __init__(self, inner: Field, key: str, encode: Encode, fingerprint: str | None) -> None:
        """Without a fingerprint, nothing is written to disk."""
        super().__init__()
        self.inner, self.name, self.is_fitted = inner, inner.name, True
        self._key, self._encode = key, encode
        about = inner.settings.model_dump(mode="json", exclude=_WHERE_FROM)
        self.store = (
            Store("features", digest(fingerprint, code_digest(type(inner)), about)) if fingerprint else HeldStore()
        )

    def load_many(self, samples: Sequence[Sample]) -> list[Item | BadSample]:
        versions = list(map(self._version, samples))
        found: dict[Any, Any] = dict(self.store.get([version for version in versions if isinstance(version, str)]))
        missing = {
            v: s for v, s in zip(versions, samples, strict=True) if not isinstance(v, BadSample) and v not in found
        }
        found |= self.remember(list(missing), self.inner.load_many(list(missing.values()))) if missing else {}
        return [version if isinstance(version, BadSample) else self._item(found[version]) for version in versions]

    def _version(self, sample: Sample) -> Any:
        try:
            return queries.version(self.inner, sample) or (sample.id, sample.repeat)
        except BadSample as bad:
            return bad

    def _item(self, array: np.ndarray | BadSample) -> Item | BadSample:
        if isinstance(array, BadSample):
            return array
        return {self._key: array} | ({f"{self._key}_mask": np.ones(len(array), np.int64)} if array.ndim > 1 else {})

    def absent(self, samples: Iterable[Sample]) -> dict[str, Sample]:
        """Returns a sample for each input that is not in the store yet."""
        wanted = {version: sample for sample in samples if isinstance(version := self._version(sample), str)}
        present = self.store.present(list(wanted))
        return {version: sample for version, sample in wanted.items() if version not in present}

    def remember(self, versions: Sequence[Any], items: Sequence[Item | BadSample]) -> dict[Any, Any]:
        """Encodes the inner field's items, and stores them."""
        results: dict[Any, Any] = dict(zip(versions, items, strict=True))
        if good := {version: item for version, item in results.items() if not isinstance(item, BadSample)}:
            batch = Batch({self.inner.key(k): v for k, v in self.inner.collate(list(good.values())).items()})
            arrays = dict(zip(good, self._encode(batch), strict=True))
            self.store.put({version: array for version, array in arrays.items() if isinstance(version, str)})
            results |= arrays
        return results

    def identity(self, sample: Sample) -> str | None:
        return queries.identity(self.inner, sample)
