"""Loads a split's rows as training will. By default a fixed number, so that the cost is the same at any size."""

import dataclasses
import math
import uuid
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from dataclasses import dataclass, replace
from itertools import islice

import numpy as np

from sennit.data.cache.store import Store
from sennit.data.fields import queries
from sennit.data.fields.base import Field, Item
from sennit.data.fields.protocols import NamesFiles
from sennit.data.loading.causes import grouped_by_cause
from sennit.data.loading.ledger import Ledger, Skipped
from sennit.data.loading.samples import Loaded, Samples
from sennit.data.sample import Sample
from sennit.data.sampling.order import permuted
from sennit.data.sources.base import Source
from sennit.data.sources.streams import Stream
from sennit.doctor import content
from sennit.doctor.failures import explained
from sennit.errors import BadSample, Finding, SennitError, plural
from sennit.hashing import code_digest, digest
from sennit.progress import Progress

LOADED, LOADED_CLIPS, LOOKED_AT = 128, 24, 2000
_AT_ONCE = 16
_KEPT = 4


@dataclass
class Reading:
    """What loading some of a split came to."""

    total: int
    loaded: int = 0
    looked_at: int = 0
    remembered: int = 0
    """Rows that passed an earlier full check, and have not changed."""
    bad: dict[int, Finding] = dataclasses.field(default_factory=dict)
    raised: dict[int, Finding] = dataclasses.field(default_factory=dict)
    """Rows on which a field or source raised an exception. Training would stop at these, and not leave them out."""
    failed_loading: int = 0
    files_missing: int = 0
    tallies: content.Tallies = dataclasses.field(default_factory=content.Tallies)
    examples: list[tuple[Sample, dict[str, Item]]] = dataclasses.field(default_factory=list)
    """A few that differ in size, the largest first."""

    def unusable(self) -> list[Finding]:
        return _in_order(self.bad | self.raised)


def _in_order(findings: dict[int, Finding]) -> list[Finding]:
    return [findings[sample] for sample in sorted(findings)]


def spread(total: int, count: int | None) -> np.ndarray:
    """Returns all ids, or `count` from all over."""
    return np.arange(total) if count is None or total <= count else np.sort(permuted(np.arange(count), total, 0))


def read(samples: Samples, full: bool, workers: int) -> Reading:
    reading = Reading(len(samples))
    reading.bad |= dict(samples.load(samples.known_bad()).skipped)
    has_clips = any(field.modality in ("video", "audio") for field in samples.fields.values())
    has_media = any(isinstance(field, NamesFiles) for field in samples.fields.values())
    usual = set(spread(len(samples), LOADED_CLIPS if has_clips else LOADED).tolist())
    passed = Store("survey", digest("passed", [_about(field) for field in samples.fields.values()]))
    ids = spread(len(samples), None if full else LOOKED_AT)
    ids = ids if full else np.union1d(ids, list(usual))

    def one_chunk(some: np.ndarray) -> tuple[list[Skipped], Loaded, list[Skipped], int]:
        picked, absent, versions = samples.pick(some), [], {}
        for sample in picked:
            try:
                versions[sample.id] = _version(samples, sample, full and has_media)
            except BadSample as bad:
                absent.append(Skipped(sample.id, bad.at(sample.place)))
        known = passed.present([version for version in versions.values() if version]) if full and has_media else set()
        wanted = [s for s in picked if s.id in versions and (s.id in usual or (full and versions[s.id] not in known))]
        loaded, raised = _load(samples, wanted)
        if full and has_media:
            passed.put({key: np.zeros(1, bool) for s in loaded.samples if (key := versions[s.id])})
        return absent, loaded, raised, (len(versions) - len(wanted)) * full

    chunks = (ids[start : start + _AT_ONCE] for start in range(0, len(ids), _AT_ONCE))
    parts: list[Source | Field] = [*samples.sources, *samples.fields.values()]
    threads = max(1, workers) if full and all(part.threadsafe for part in parts) else 1
    with ThreadPoolExecutor(threads) as pool, Progress(f"Checking {samples.sources[0].name}", len(ids)) as progress:
        while some := list(islice(chunks, 4 * threads)):
            jobs = [pool.submit(copy_context().run, one_chunk, chunk) for chunk in some]  # With the listener.
            for chunk, job in zip(some, jobs, strict=True):
                absent, loaded, raised, remembered = job.result()
                reading.bad |= dict(absent) | dict(loaded.skipped)
                reading.raised |= dict(raised)
                reading.looked_at, reading.remembered = reading.looked_at + len(chunk), reading.remembered + remembered
                reading.loaded += len(loaded.samples) + len(loaded.skipped) + len(raised)
                reading.failed_loading += len(loaded.skipped)
                reading.files_missing += sum(row.finding.code == "media-missing" for row in absent)
                _keep(reading, loaded)
                progress.advance(len(chunk))
    return reading


def _load(samples: Samples, wanted: Sequence[Sample]) -> tuple[Loaded, list[Skipped]]:
    """Returns what loads, and the rows that raise an exception, each tried alone so that it hides no other."""
    try:
        return samples.load(wanted), []
    except SennitError as error:
        if error.findings[0].code != "load-failed":
            raise
        if len(wanted) == 1:
            return Loaded(), [Skipped(wanted[0].id, explained(error, "loading the row")[0])]
    loaded, raised = Loaded(), []
    for sample in wanted:
        alone, failure = _load(samples, [sample])
        loaded.samples += alone.samples
        loaded.items += alone.items
        loaded.skipped += alone.skipped
        raised += failure
    return loaded, raised


def unparsed(sources: Sequence[Source | Stream]) -> Iterator[Finding]:
    for given in sources:
        source = given.head(LOOKED_AT) if isinstance(given, Stream) else given
        for row in range(len(source)) if isinstance(given, Stream) else source.bad_rows:
            try:
                source[row]
            except BadSample as bad:
                yield bad.at(source.place(row))


def _about(field: Field) -> list[object]:
    code = code_digest(type(field)) or uuid.uuid4().hex
    return [code, field.settings.model_dump(mode="json", exclude={"tokenizer", "processor"})]


def _version(samples: Samples, sample: Sample, with_record: bool) -> str | None:
    """Names a row as it is now. That reads the row and looks for its files, which is far cheaper than loading."""
    if not sample.source.threadsafe:
        return None
    plain = replace(sample, training=False, loaded=sample.record)
    versions = [
        queries.version(field, plain)
        for field in samples.variants[sample.origin].values()
        if isinstance(field, NamesFiles)
    ]
    return digest(versions, dict(sample.record)) if with_record and all(versions) else None


def _keep(reading: Reading, loaded: Loaded) -> None:
    for sample, items in zip(loaded.samples, loaded.items, strict=True):
        reading.tallies.add(sample, items)
    candidates = reading.examples + list(zip(loaded.samples, loaded.items, strict=True))
    candidates.sort(key=lambda candidate: -sum(array.size for item in candidate[1].values() for array in item.values()))
    chosen = np.unique(np.linspace(0, len(candidates) - 1, min(_KEPT, len(candidates))).astype(int))
    reading.examples = [candidates[at] for at in chosen]


def failures(reading: Reading) -> list[Finding]:
    return grouped_by_cause(_in_order(reading.raised))


def judge(reading: Reading, ledger: Ledger) -> Iterator[Finding]:
    """Bad rows are errors once they are more than the run would allow, or surely will be."""
    allowed, unseen = ledger.allowed(), reading.total - reading.looked_at
    estimate = len(reading.bad) + _at_least(reading.failed_loading, reading.loaded) * (
        reading.total - reading.loaded - reading.remembered
    )
    estimate += _at_least(reading.files_missing, reading.looked_at) * unseen
    is_too_many = estimate > allowed or not reading.examples
    for finding in grouped_by_cause(_in_order(reading.bad)):
        left_out = f"{finding.message} The row is left out."
        yield finding if is_too_many else replace(finding, severity="warning", message=left_out)
    if is_too_many and reading.examples:
        count = (
            plural(len(reading.bad), "row")
            if len(reading.bad) > allowed
            else f"by this sample, over {estimate:,.0f} rows"
        )
        message = f"{count} cannot be used, and max_bad_rows allows {allowed:,}."
        yield Finding(
            "too-many-bad-rows", "error", message, "mend the rows, or raise data.max_bad_rows to go on without them."
        )


def _at_least(found: int, among: int) -> float:
    """Returns a share that the true one exceeds with 99% certainty, about."""
    return max(0.0, math.sqrt(found) - 1.5) ** 2 / max(among, 1)
