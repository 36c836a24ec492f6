"""A field together with the frozen encoder that follows it, so that each distinct input is encoded once."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from sennit.batch import Batch
from sennit.data.cache.features import Fingerprint, keep_witness, open_features
from sennit.data.cache.store import HeldStore, Store
from sennit.data.fields import queries
from sennit.data.fields.base import Field, Item
from sennit.data.sample import Sample
from sennit.errors import BadSample
from sennit.hashing import code_digest

Encode = Callable[[Batch], Sequence[np.ndarray]]
"""A batch of one field -> an array for each row: [width], or [tokens, width]."""

_WHERE_FROM = {"column", "path", "cache", "tokenizer", "prefix", "allow_empty"}
_AUGMENTATION = {"augment", "crop_area", "color_strength"}
"""An input that these have changed has no version, and so is never stored."""


class Absent(NamedTuple):
    """Holds an input that has no features yet, and the keys under which they will be stored."""

    sample: Sample
    keys: list[str]


class EncodedField(Field):
    """Gives `<key>` in place of the inner field's arrays, and `<key>_mask` with it if those are tokens.

    Features are stored by the content of their input. A file's path and stamp are a second name for them, which spares
    reading the file again until it is moved or changed.
    """

    threadsafe = True

    def __init__(self, inner: Field, key: str, encode: Encode, fingerprint: Fingerprint | None) -> None:
        """Without a fingerprint, nothing is written to disk."""
        super().__init__()
        self.inner, self.name, self.is_fitted = inner, inner.name, True
        self._key, self._encode, self.fingerprint = key, encode, fingerprint

    @cached_property
    def store(self) -> Store | HeldStore:
        if not self.fingerprint:
            return HeldStore()
        unread = _WHERE_FROM | (_AUGMENTATION if queries.is_built_in(self.inner) else set())
        # A setting that a later release adds then leaves the key as it is.
        settings = self.inner.settings.model_dump(mode="json", exclude=unread, exclude_defaults=True)
        about = code_digest(type(self.inner)), settings
        return open_features(about, self.fingerprint, lambda item: self.encode([dict(item)])[0])

    def load_many(self, samples: Sequence[Sample]) -> list[Item | BadSample]:
        versions = list(map(self._version, samples))
        found: dict[Hashable, np.ndarray | BadSample] = {}
        found.update(self.store.get([version for version in versions if isinstance(version, str)]))
        missing = {
            version: sample
            for version, sample in zip(versions, samples, strict=True)
            if not isinstance(version, BadSample) and version not in found
        }
        if missing:
            found |= self._find_or_encode(missing)
        return [version if isinstance(version, BadSample) else self._item(found[version]) for version in versions]

    def _find_or_encode(self, missing: Mapping[Hashable, Sample]) -> dict[Hashable, np.ndarray | BadSample]:
        keys = {version: self._keys(version, sample) for version, sample in missing.items()}
        stored = self.store.get([names[0] for names in keys.values() if len(names) > 1])
        found = {version: stored[names[0]] for version, names in keys.items() if names and names[0] in stored}
        self.store.alias({keys[version][1]: keys[version][0] for version in found})
        absent = {version: Absent(sample, keys[version]) for version, sample in missing.items() if version not in found}
        items = self.inner.load_many([sample for sample, _ in absent.values()]) if absent else []
        return {**found, **dict(zip(absent, self.remember(list(absent.values()), items), strict=True))}

    def _version(self, sample: Sample) -> Hashable | BadSample:
        try:
            return queries.version(self.inner, sample) or (sample.id, sample.repeat)
        except BadSample as bad:
            return bad

    def _keys(self, version: Hashable, sample: Sample) -> list[str]:
        """Returns the key of an input's content if it has one, and then its version if that can be stored."""
        if not isinstance(version, str):
            return []
        content = queries.content(self.inner, sample) if self.fingerprint else None
        return [content, version] if content and content != version else [version]

    def _item(self, array: np.ndarray | BadSample) -> Item | BadSample:
        if isinstance(array, BadSample):
            return array
        return {self._key: array} | ({f"{self._key}_mask": np.ones(len(array), np.int64)} if array.ndim > 1 else {})

    def absent(self, samples: Iterable[Sample]) -> list[Absent]:
        """Lists each distinct input that is not in the store yet."""
        wanted = {version: sample for sample in samples if isinstance(version := self._version(sample), str)}
        known = self.store.present(list(wanted))
        by_content: dict[str, Absent] = {}
        for version, sample in wanted.items():
            if version not in known:
                first, *others = self._keys(version, sample)
                by_content.setdefault(first, Absent(sample, [first])).keys.extend(others)
        moved = self.store.present(list(by_content))
        self.store.alias({version: content for content in moved for version in by_content[content].keys[1:]})
        return [absent for content, absent in by_content.items() if content not in moved]

    def encode(self, items: Sequence[Item]) -> Sequence[np.ndarray]:
        """Runs the encoder on some of the inner field's items."""
        return self._encode(Batch({self.inner.key(key): rows for key, rows in self.inner.collate(items).items()}))

    def remember(self, inputs: Sequence[Absent], items: Sequence[Item | BadSample]) -> list[np.ndarray | BadSample]:
        """Encodes the inner field's items, and stores them."""
        good = {at: item for at, item in enumerate(items) if not isinstance(item, BadSample)}
        arrays = dict(zip(good, self.encode(list(good.values())), strict=True)) if good else {}
        if stored := [at for at in good if inputs[at].keys]:
            if self.fingerprint and isinstance(self.store, Store):
                keep_witness(self.store, self.fingerprint, good[stored[0]], arrays[stored[0]])
            self.store.put({inputs[at].keys[0]: arrays[at] for at in stored})
            self.store.alias({key: inputs[at].keys[0] for at in stored for key in inputs[at].keys[1:]})
        return [item if isinstance(item, BadSample) else arrays[at] for at, item in enumerate(items)]

    def identity(self, sample: Sample) -> str | None:
        return queries.identity(self.inner, sample)
