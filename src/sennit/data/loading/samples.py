"""The numbered samples of some sources, and the fields that turn them into batches."""

import copy
import dataclasses
import time
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from functools import cached_property
from itertools import accumulate, islice

import numpy as np

from sennit.batch import Batch
from sennit.data import cache
from sennit.data.fields import queries
from sennit.data.fields.base import Field, Item
from sennit.data.fields.protocols import CountsSamples, FindsUnlabelled, Links, ReviewsSurvey, Survey, Surveys
from sennit.data.loading import variants
from sennit.data.loading.causes import grouped_by_cause
from sennit.data.loading.held import HeldItems, is_repeatable
from sennit.data.loading.ledger import Skipped
from sennit.data.loading.workers import Work, in_this_process
from sennit.data.sample import Sample
from sennit.data.sampling.mixing import BalancedOrder, WeightedOrder
from sennit.data.sampling.order import Order
from sennit.data.sources.base import Source
from sennit.data.sources.streams import Stream
from sennit.data.sources.views import Without, require_columns
from sennit.errors import BadSample, ConfigError, Finding, Place, SennitError, grouped
from sennit.hashing import code_digest, digest, number
from sennit.progress import Progress

STREAM_HEAD = 2000
"""The rows of a stream that fields learn from."""
_MEASURED_AT_ONCE = 512
_MIXED_BLOCKS = 64
_TRIES_FOR_AN_EXAMPLE = 200


@dataclass
class Loaded:
    """Samples that could be loaded, each with an item from every field, and those that could not."""

    samples: list[Sample] = dataclasses.field(default_factory=list)
    items: list[dict[str, Item]] = dataclasses.field(default_factory=list)
    skipped: list[Skipped] = dataclasses.field(default_factory=list)


class Samples:
    """Fields that are not fitted yet learn their labels and sizes here, so the training split comes first."""

    def __init__(
        self,
        sources: Sequence[Source | Stream],
        fields: Mapping[str, Field],
        seed: int = 0,
        training: bool = True,
        unread: Collection[str] = (),
        fit_on: Mapping[str, list[Survey]] | None = None,
    ) -> None:
        """`unread` names fields that sources may have settings for, though they are not loaded.

        `fit_on` has, by field, the surveys to learn from in place of those of these sources.
        """
        self.stream = next((source for source in sources if isinstance(source, Stream)), None)
        if self.stream and len(sources) > 1:
            raise ConfigError("config-value", f"{self.stream.name} is a stream, so it cannot be mixed.", "index it.")
        self.settings = [source.settings for source in sources]
        self.sources = [source.head(STREAM_HEAD) if isinstance(source, Stream) else source for source in sources]
        self.fields, self.seed, self.training = dict(fields), seed, training
        self._held: HeldItems | None = None
        self.seconds: dict[str, float] = defaultdict(float)
        """How long each field has taken to load, over all threads. Reading the rows is under an empty name."""
        self.repeats_differ = True
        """Whether a sample that comes twice in an epoch is augmented afresh, as it is not under format 1."""
        self.balanced_classes: np.ndarray | None = None
        """The class of each sample, if training is to draw from all classes equally often."""
        if training:
            variants.require_known([*fields, *unread], self.settings)
        for source, opened in zip(sources, self.sources, strict=True):
            if not len(opened):
                raise SennitError("source-empty", "holds no rows.", "check the file.", Place(source.name))
        for name, field in fields.items():
            field.name = field.name or name
        for field in fields.values():
            if isinstance(field, Links):
                field.link(fields)
        self.findings: list[Finding] = [found for source in self.sources for found in source.findings]
        self.surveys: dict[str, list[Survey]] = {}
        """By field, what it found in each source."""
        self._fit(fit_on or {})
        self._ends = [self._sample_ends(origin) for origin in range(len(self.sources))]
        counts = [
            len(source) if ends is None else int(ends[-1])
            for source, ends in zip(self.sources, self._ends, strict=True)
        ]
        self._firsts = [0, *accumulate(counts)]
        if not self._firsts[-1]:
            fix = "give documents of several sentences, or set the field's `next_sentence: false`."
            raise SennitError("source-empty", "gives no samples.", fix, Place(sources[0].name))

    def __len__(self) -> int:
        return self._firsts[-1]

    @property
    def count(self) -> int | None:
        """How many samples an epoch has. None for a stream, of which `len` and `pick` know only the first rows."""
        return None if self.stream else len(self)

    def _fit(self, fit_on: Mapping[str, list[Survey]]) -> None:
        unfitted, problems = variants.variants(self.fields, self.settings), []
        variants.require_one_batch(self.fields, unfitted)
        for source, fields in zip(self.sources, unfitted, strict=True):
            for name, field in fields.items():
                try:
                    require_columns(source, field.columns(), f'field "{name}"')
                except SennitError as error:
                    problems += error.findings
        if problems:
            raise SennitError.of(problems)
        surveys = self.surveys
        for name, field in self.fields.items():
            if isinstance(field, Surveys) and field.needs_survey():
                surveys[name] = [self._survey(origin, fields[name]) for origin, fields in enumerate(unfitted)]
            if not field.is_fitted:
                reads_first = self.settings[0].fields.get(name, {})
                learned_from = fit_on.get(name) or surveys.get(name, [])
                queries.fit(field, reads_first, learned_from, next(self._rows(0, readable=True), None))
        self.variants = self._unwrapped = variants.variants(self.fields, self.settings)
        self._review(surveys)

    def _review(self, surveys: Mapping[str, list[Survey]]) -> None:
        """Raises what the surveys show to be wrong, and leaves out the rows that have no label."""
        unlabelled: list[set[int]] = [set() for _ in self.sources]
        for name, by_source in surveys.items():
            for origin, survey in enumerate(by_source):
                field = self.variants[origin][name]
                if isinstance(field, ReviewsSurvey):
                    self.findings += field.review(survey, self.sources[origin], self.training)
                if isinstance(field, FindsUnlabelled):
                    unlabelled[origin].update(field.unlabelled_rows(survey))
        if errors := [found for found in self.findings if found.severity == "error"]:
            raise SennitError.of(grouped(errors))
        if not self.stream:
            for origin, rows in enumerate(unlabelled):
                self._leave_out(origin, sorted(rows))

    def _leave_out(self, origin: int, unlabelled: list[int]) -> None:
        """Rows that the data set itself marks as unlabelled are no samples, and no faults either."""
        source = self.sources[origin]
        if len(unlabelled) == len(source):
            message, fix = "marks every row as having no label.", "use it with `predict`, or as data.test."
            raise SennitError("label-none", message, fix, Place(source.name))
        if unlabelled:
            message = "the data set marks the row as having no label, so it is left out."
            place = source.place(unlabelled[0])
            self.findings.append(Finding("row-unlabelled", "info", message, "", *place, len(unlabelled)))
            self.sources[origin] = Without(source, ["without", digest(unlabelled)], np.array(unlabelled, np.int64))

    def _rows(self, origin: int, readable: bool = False) -> Iterator[Sample]:
        source = self.sources[origin]
        if readable:
            return (Sample(row, source, row, origin=origin, loaded=record) for row, record in source.readable())
        return (Sample(row, source, row, origin=origin) for row in range(len(source)))

    def _key(self, origin: int, field: Field, purpose: str) -> str | None:
        """Names what a field works out from a source, or None if that cannot be cached."""
        code, content = code_digest(type(field)), self.sources[origin].fingerprint
        settings = field.settings.model_dump(mode="json", exclude={"tokenizer", "processor", "transform"})
        tokenizer = getattr(field.settings, "tokenizer", None)
        if tokenizer:  # A built-in field's counts by its content, and a plugin's by its name.
            tokenizer = getattr(getattr(field, "tokenizer", None), "fingerprint", tokenizer)
        notation = asdict(self.sources[origin].notation)
        return code and content and digest(purpose, code, content, field.name, settings, tokenizer, notation)

    def _watched(self, origin: int, title: str) -> Iterator[Sample]:
        with Progress(f"{title} {self.sources[origin].name}", len(self.sources[origin])) as progress:
            rows = self._rows(origin)
            while some := list(islice(rows, _MEASURED_AT_ONCE)):
                yield from some
                progress.advance(len(some))

    def _survey(self, origin: int, field: Field) -> Survey:
        assert isinstance(field, Surveys)
        return cache.value(self._key(origin, field, "survey"), lambda: field.survey(self._watched(origin, "Reading")))

    def _measured(self, origin: int, field: Field, purpose: str, keep: Callable[[list[int]], list[int]]) -> np.ndarray:
        def values() -> Iterator[int]:
            rows = self._watched(origin, "Measuring")
            while some := list(islice(rows, _MEASURED_AT_ONCE)):
                yield from (value for sizes in queries.lengths(field, some) or () for value in keep(sizes))

        def compute() -> np.ndarray:
            array = np.fromiter(values(), np.int32)
            return np.cumsum(array, dtype=np.int64) if purpose == "ends" else array

        return cache.array(self._key(origin, field, purpose), compute)

    def _sample_ends(self, origin: int) -> np.ndarray | None:
        expanding = [field for field in self.variants[origin].values() if field.expands]
        if expanding and isinstance(expanding[0], CountsSamples):
            counts = map(expanding[0].count_samples, self._watched(origin, "Counting"))
            key = self._key(origin, expanding[0], "counted ends")
            ends = cache.array(key, lambda: np.cumsum(np.fromiter(counts, np.int64)))
            return ends if ends[-1] > len(ends) else None
        return self._measured(origin, expanding[0], "ends", lambda sizes: [len(sizes)]) if expanding else None

    @property
    def has_sizes(self) -> bool:
        return bool(self._with_lengths)

    @cached_property
    def _with_lengths(self) -> list[str]:
        """Names the fields that can measure a row."""
        first_row = [next(self._rows(0))]
        return [name for name, field in self._unwrapped[0].items() if queries.lengths(field, first_row) is not None]

    @cached_property
    def sizes(self) -> np.ndarray:
        """The most tokens that each sample can have."""
        if not self.has_sizes:
            raise ConfigError("config-value", "batches by length need a field of tokens.", "use `batch_size` alone.")
        parts = []
        for origin, fields in enumerate(self._unwrapped):
            measuring = [fields[name] for name in self._with_lengths]
            measuring = [field for field in measuring if field.expands][:1] or measuring
            arrays = [self._measured(origin, field, "sizes", list) for field in measuring]
            parts.append(arrays[0] if len(arrays) == 1 else np.sum(arrays, axis=0))
        return parts[0] if len(parts) == 1 else np.concatenate(parts)

    def wrapped(self, wrap: Callable[[Field], Field]) -> "Samples":
        """The same samples through other fields, each made from one of these."""
        other = copy.copy(self)
        other.variants = [{name: wrap(field) for name, field in fields.items()} for fields in self.variants]
        other.__dict__.pop("example", None)
        other._held, other.seconds = None, defaultdict(float)
        return other

    def hold_if_repeatable(self) -> None:
        """From here on, a sample that would load as it did before is taken from memory."""
        fields = [field for variant in self.variants for field in variant.values()]
        if not self.stream and all(source.threadsafe for source in self.sources) and all(map(is_repeatable, fields)):
            self._held = HeldItems(self.variants[0].values())

    def holds(self, samples: Sequence[Sample]) -> bool:
        return self._held is not None and all(sample.id in self._held.items for sample in samples)

    def only(self, name: str) -> "Samples":
        other = self.wrapped(lambda field: field)
        other.variants = [{name: fields[name]} for fields in other.variants]
        return other

    def order(self, shuffle: bool) -> Order:
        if self.training and self.balanced_classes is not None:
            return BalancedOrder(self.balanced_classes, self.seed, shuffle)
        weights = [settings.weight for settings in self.settings]
        if self.training and len(weights) > 1 and any(weights):
            spans = zip(self._firsts, self._firsts[1:], strict=False)
            orders = [Order(end - first, number(self.seed, first), shuffle) for first, end in spans]
            return WeightedOrder(orders, [weight or 1.0 for weight in weights])
        has_blocks = len(self.sources) == 1 and self._ends[0] is None
        return Order(len(self), self.seed, shuffle, self.sources[0].blocks if has_blocks else None, _MIXED_BLOCKS)

    def pick(self, ids: Sequence[int] | np.ndarray, epoch: int = 0) -> list[Sample]:
        """Samples by number, or as an Order draws them. Nothing is read yet."""
        picked = []
        for draw in np.asarray(ids).tolist():
            passes, sample = divmod(draw, len(self))
            origin = bisect_right(self._firsts, sample) - 1
            row, part, ends = sample - self._firsts[origin], 0, self._ends[origin]
            if ends is not None:
                inner, row = row, int(np.searchsorted(ends, row, side="right"))
                part = inner - (int(ends[row - 1]) if row else 0)
            repeat = passes if self.repeats_differ else 0
            source = self.sources[origin]
            picked.append(Sample(sample, source, row, part, self.seed, epoch, self.training, origin, repeat=repeat))
        return picked

    def is_bad(self, sample: int) -> bool:
        """Whether it fails to load now. A stream's sample cannot be tried again, and is taken to."""
        return bool(self.stream or self.load(self.pick([sample])).skipped)

    def known_bad(self) -> list[Sample]:
        """The samples of the rows that could not be parsed."""
        ids = []
        for source, first, ends in zip(self.sources, self._firsts, self._ends, strict=False):
            ids += [first + (row if ends is None else int(ends[row]) - 1) for row in source.bad_rows]
        return self.pick(ids)

    def load(self, samples: Sequence[Sample], work: Work = in_this_process) -> Loaded:
        if self._held is None:
            return self._load(samples, work)
        known = {sample.id: self._held.items[sample.id] for sample in samples if sample.id in self._held.items}
        new = self._load([sample for sample in samples if sample.id not in known], work)
        fresh = {id(sample): items for sample, items in zip(new.samples, new.items, strict=True)}
        loaded = Loaded(skipped=new.skipped)
        for sample in samples:
            if id(sample) in fresh:
                self._held.add(sample, fresh[id(sample)])
            if items := fresh.get(id(sample)) or known.get(sample.id):
                sample.fields = self.variants[sample.origin]
                loaded.samples.append(sample)
                loaded.items.append(items)
        return loaded

    def _load(self, samples: Sequence[Sample], work: Work) -> Loaded:
        bad: dict[int, BadSample] = {}
        items: list[dict[str, Item]] = [{} for _ in samples]
        for origin in {sample.origin for sample in samples}:
            of_source = [at for at, sample in enumerate(samples) if sample.origin == origin]
            for name, field in (("", None), *self.variants[origin].items()):
                wanted = [at for at in of_source if at not in bad]
                if field is None and self.sources[origin].threadsafe:
                    for at in wanted:
                        samples[at].fields = self.variants[origin]
                    # A row with several samples has been read before, and its field may not need it again.
                    wanted = [at for at in wanted if samples[at].part == 0]
                if wanted:
                    began = time.perf_counter()
                    results = work(field, [samples[at] for at in wanted])
                    self.seconds[name] += time.perf_counter() - began
                    for at, result in zip(wanted, results, strict=True):
                        if isinstance(result, BadSample):
                            bad[at] = result
                        elif field is None:
                            samples[at].loaded, samples[at].fields = result, self.variants[origin]
                        else:
                            items[at][name] = result
        return Loaded(
            [sample for at, sample in enumerate(samples) if at not in bad],
            [item for at, item in enumerate(items) if at not in bad],
            [Skipped(samples[at].id, bad[at].at(samples[at].place)) for at in sorted(bad)],
        )

    def collate(self, samples: Sequence[Sample], items: Sequence[dict[str, Item]]) -> Batch:
        """Pictures are still bytes: `finish` follows on the device."""
        batch = Batch({}, samples)
        owners: dict[str, str] = {}
        for name, field in self.variants[0].items():
            field_items = [item[name] for item in items]
            rows = queries.batch_rows(field, field_items)
            for key, tensor in field.collate(field_items).items():
                batch.shapes[field.key(key)] = [getattr(row.get(key), "shape", None) for row in rows]
                key = field.key(key)
                if key in batch:
                    message = f'fields "{owners[key]}" and "{name}" both give the batch key "{key}".'
                    raise ConfigError("field-collision", message, f"set data.fields.{name}.prefix, as in {name}_.")
                batch[key], owners[key] = tensor, name
        return batch

    def finish(self, batch: Batch) -> Batch:
        for name in self.variants[0]:
            variants.finish([fields[name] for fields in self.variants], batch)
        return batch

    @cached_property
    def example(self) -> Loaded:
        """The first sample that loads."""
        skipped = []
        for sample in range(min(len(self), _TRIES_FOR_AN_EXAMPLE)):
            loaded = self.load(self.pick([sample]))
            if loaded.samples:
                return loaded
            skipped += [row.finding for row in loaded.skipped]
        raise SennitError.of(grouped_by_cause(skipped))

    def identities(self, sample: Sample) -> dict[str, str]:
        """What each input field says that a sample's content is."""
        found = {}
        for name, field in self.variants[sample.origin].items():
            with suppress(BadSample):
                if not field.is_target and (identity := queries.identity(field, sample)) is not None:
                    found[name] = identity
        return found
