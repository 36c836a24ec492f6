"""Search over the rows of a source, by a text or by a picture.

Each row's embedding is cached under the model's weights and the row's own content, so a row that is new or changed is
embedded, and one that only moved in the file is not. The search is exact: one product with a matrix in memory.
"""

import os
import threading
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from sennit.api import reranking
from sennit.api.answering import Result, answers
from sennit.api.fingerprints import field_fingerprint, model_fingerprint
from sennit.api.keeping import ALL, Keeper
from sennit.api.reading import FieldChooser, as_listed, columns_of
from sennit.data.cache.store import Store
from sennit.data.fields import queries
from sennit.data.fields.base import Field
from sennit.data.fields.media import MediaField
from sennit.data.fields.text.field import TextField
from sennit.data.io.media import Media
from sennit.data.sample import Sample
from sennit.data.sources.base import Source
from sennit.data.sources.objects import HeldRows, ObjectSource
from sennit.data.sources.opening import read
from sennit.data.sources.streams import Stream
from sennit.errors import BadSample, ConfigError, Finding, Place, SennitError, announce, note, plural, quote, warn
from sennit.hashing import digest
from sennit.progress import Progress

if TYPE_CHECKING:
    from sennit.api.prediction import Predictor

_ROWS_AT_ONCE = 256
"""Their embeddings are stored together, so an interruption loses no more than these."""
_WHERE_FROM = ("column", "path", "cache")


class Catalogue:
    """Holds a source as it was when this was made. Several threads may search it at once."""

    embedded: int
    """How many embeddings had to be computed. The others came from the cache."""

    def __init__(self, predictor: "Predictor", source: Any, batch_size: int = 32) -> None:
        """`source` is anything that `predict` takes. Its pictures are searched, or its texts if it has none."""
        self._predictor = predictor = predictor.for_task(None)
        self._embedder, self._source = predictor._embedder, _indexed(source)
        self._reading = threading.Lock()
        self._field = self._searched_field()
        question = self._embedder.question(self._field.name, batch_size)
        self._question = replace(question, chooser=FieldChooser({self._field.name: self._field}), title="")
        self._keeper = Keeper(ALL, ("similarity", "match"))
        self.embedded, self._left_out, self._first_error = 0, 0, ""
        self._rows, self._vectors = self._embed_rows()
        self._report_left_out()

    def __len__(self) -> int:
        """Counts the rows that can be found, which are those that could be embedded."""
        return len(self._rows)

    def search(
        self,
        text: str | None = None,
        image: object = None,
        top: int = 10,
        rerank: "Predictor | None" = None,
        candidates: int = 20,
    ) -> list[Result]:
        """Returns the rows that fit a text or a picture best, each with its `similarity` and its columns.

        `image` is a path, bytes or a `data:` URI. `rerank` is a model that was trained on matching. It gives the first
        `candidates` a `match`, and a new order.
        """
        for name, count in (("top", top), ("candidates", candidates)):
            if isinstance(count, bool) or not isinstance(count, int | np.integer) or count < 1:
                raise ConfigError("config-value", f"{name} is {quote(count)}.", "give a whole number from 1.")
        if rerank and isinstance(self._field, TextField) == (image is None):
            message = "reranking compares a picture with a text, and here the query is of the same kind as the rows."
            raise ConfigError("model-unfit", message, "leave out --rerank.")
        query = self._query(text, image)
        if not len(self):
            return []
        similarities = self._vectors @ query["embedding"].numpy()
        best = _largest(similarities, max(top, candidates) if rerank else top)
        with self._reading:
            samples = [self._sample(row).detached() for row in self._rows[best].tolist()]
        results = [self._result(sample, float(similarities[at])) for sample, at in zip(samples, best, strict=True)]
        if rerank:
            contents = map(self._content, samples)
            pairs = [(content, text) if image is None else (image, content) for content in contents]
            for result, match in zip(results, reranking.matches(rerank, pairs), strict=True):
                result["match"] = match
            results.sort(key=lambda result: -reranking.combined(query["scale"] * result["similarity"], result["match"]))
        return results[:top]

    def _query(self, text: str | None, image: object) -> Result:
        picture_field, text_field = self._embedder.sides
        if (text is None) == (image is None):
            message = f"the query has {'neither a text nor' if text is None else 'both a text and'} a picture."
            raise ConfigError("config-value", message, "give one of the two.")
        if image is None and not (isinstance(text, str) and text.strip()):
            state = "empty" if isinstance(text, str) else quote(text)
            raise ConfigError("config-value", f"the text to search for is {state}.", "give some words.")
        if image is not None and self._predictor.fields[picture_field].modality == "text":
            raise ConfigError("model-unfit", "this model compares texts, and takes no picture.", "search by a text.")
        field, value = (text_field, text) if image is None else (picture_field, image)
        (query,) = self._embedder.of_values(field, [os.fspath(value) if isinstance(value, os.PathLike) else value])
        if "error" in query:
            cause = query["error"].removeprefix("rows:1: ").partition(" Fix: ")[0].strip()
            fix = "give some words." if image is None else "give a picture as its path, its bytes or a `data:` URI."
            raise SennitError("query-unread", f"the query cannot be read: {cause}", fix)
        return query

    def _searched_field(self) -> Field:
        source, (first, second) = self._source, self._embedder.sides
        choosers, columns = self._embedder.choosers, tuple(columns_of(source))
        for name in (first, second):
            if name in source.settings.fields:
                return self._predictor.fields[name].variant(**source.settings.fields[name])
            fields, missing = choosers[name].choose(columns)
            if not missing and name == second:
                message = f'has no column for the field "{first}", so its "{second}" is searched.'
                fix = f"to search another, add data.fields.{first}.column=NAME."
                note("catalogue-texts", message, fix, Place(source.name))
            if not missing:
                return fields[name]
        return choosers[first].for_source(source)[first]

    def _sample(self, row: int) -> Sample:
        return Sample(row, self._source, row)

    def _embed_rows(self) -> tuple[np.ndarray, np.ndarray]:
        """Returns the numbers of the rows that have an embedding, and those as [rows, width]."""
        loading, total = field_fingerprint(self._predictor, self._field, _WHERE_FROM), len(self._source)
        store = Store("embeddings", digest(model_fingerprint(self._predictor), loading)) if loading else None
        rows, vectors, count = np.empty(total, np.int64), np.empty((0, 0), np.float32), 0
        with Progress(f"Embedding {self._source.name}", total) as progress:
            for start in range(0, total, _ROWS_AT_ONCE):
                some = range(start, min(start + _ROWS_AT_ONCE, total))
                for row, vector in self._vectors_of(some, store):
                    if not count:
                        vectors = np.empty((total, len(vector)), np.float32)
                    rows[count], vectors[count], count = row, vector, count + 1
                progress.advance(len(some))
        return rows[:count], vectors[:count]

    def _vectors_of(self, rows: range, store: Store | None) -> Iterator[tuple[int, np.ndarray]]:
        """A row whose content has no version, such as a picture in memory, goes by its number and is not stored."""
        keys: dict[int, str | int] = {}
        samples: dict[str | int, Sample] = {}
        for row in rows:
            try:
                sample = self._sample(row).detached()
                version = queries.version(self._field, sample)
            except BadSample as bad:
                self._leave_out(str(bad.at(self._source.place(row))))
                continue
            keys[row] = digest(version) if version else row
            samples.setdefault(keys[row], sample)
        found: dict[Any, np.ndarray] = store.get([key for key in samples if isinstance(key, str)]) if store else {}
        missing = {key: sample for key, sample in samples.items() if key not in found}
        results = dict(zip(missing, self._embed(list(missing.values())), strict=True))
        new = {key: result["embedding"].numpy() for key, result in results.items() if "error" not in result}
        if store:
            store.put({key: vector for key, vector in new.items() if isinstance(key, str)})
        self.embedded += len(new)
        found |= new
        for row, key in keys.items():
            if key in found:
                yield row, found[key]
            else:
                self._leave_out(results[key]["error"])

    def _embed(self, samples: list[Sample]) -> Iterator[Result]:
        held = HeldRows([(sample.record, sample.place, sample.folder) for sample in samples], self._source.notation)
        return answers(self._predictor, held, self._question) if samples else iter(())

    def _leave_out(self, error: str) -> None:
        self._left_out += 1
        self._first_error = self._first_error or error.replace("\n", " ")

    def _report_left_out(self) -> None:
        findings: list[Finding] = [found for found in self._source.findings if found not in self._source.announced]
        for finding in findings:
            if finding.severity == "warning":
                announce(finding)
        place = Place(self._source.name)
        if self._left_out and not len(self):
            message = f"has no row that can be embedded. The first: {self._first_error}"
            raise SennitError("rows-failed", message, "mend that.", place)
        if self._left_out:
            message = f"{plural(self._left_out, 'row')} cannot be embedded, and will not be found."
            warn("rows-failed", f"{message} The first: {self._first_error}", place=place)

    def _content(self, sample: Sample) -> Any:
        """Returns what was embedded of a row."""
        if isinstance(self._field, TextField):
            texts = self._field.texts(sample)
            return texts if isinstance(texts, str) else " ".join(texts)
        value = self._field.values(sample)[0] if isinstance(self._field, MediaField) else sample.record.get("image")
        with suppress(BadSample):
            return Media.of(value, sample.folder)
        return value

    def _result(self, sample: Sample, similarity: float) -> Result:
        """`image` is a path that opens from the working folder, wherever the row's own starts."""
        content = self._content(sample)
        named = {"image": str(content)} if isinstance(content, Media) else {}
        record = {column: value for column, value in sample.record.items() if column not in named}
        return named | {"similarity": similarity} | self._keeper.kept(record, {})


def _indexed(rows: Any) -> Source:
    """Rows that could change or be gone when they are found are copied."""
    listed = as_listed(rows)
    if listed is not None:
        return ObjectSource([dict(row) if isinstance(row, dict) else row for row in listed])
    source = read(rows)
    if not isinstance(source, Stream):
        return source
    held = HeldRows(list(source.placed()), source.notation)
    held.settings = source.settings
    return held if len(held) else ObjectSource([])


def _largest(values: np.ndarray, count: int) -> np.ndarray:
    """Returns the positions of the largest values, largest first. Of equal ones, the earlier comes first."""
    least = np.partition(values, -count)[-count] if count < len(values) else -np.inf
    positions = np.flatnonzero(values >= least)
    return positions[np.argsort(-values[positions], kind="stable")[:count]]
