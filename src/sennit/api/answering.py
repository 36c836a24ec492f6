"""One pass of a model over some rows, which gives a result for each in their order."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch

from sennit.api import captions
from sennit.api.identifying import Identities
from sennit.api.keeping import Keeper
from sennit.api.reading import FieldChooser, ListedSamples, as_listed, columns_of
from sennit.batch import Batch
from sennit.data.columns import Record
from sennit.data.loading.prefetcher import Batching, Position, Prefetcher, worker_count
from sennit.data.loading.prefill import fill_features
from sennit.data.loading.samples import Samples
from sennit.data.sample import Sample
from sennit.data.sources.base import Source
from sennit.data.sources.frames import is_frame
from sennit.data.sources.opening import read
from sennit.data.sources.streams import Stream
from sennit.errors import BadSample, ConfigError, Finding, SennitError, first_line
from sennit.progress import Progress

if TYPE_CHECKING:
    from sennit.api.prediction import Predictor

Result = dict[str, Any]
"""What is said of one row, as JSON."""

_ROWS_WITHOUT_WORKERS = 64
"""Up to here, starting threads or processes costs more than they save."""


@dataclass(frozen=True)
class Question:
    """Says what is asked of each row."""

    predict: Callable[[Batch], list[Result]]
    chooser: FieldChooser
    keys: Collection[str] = ()
    """Those of a prediction, which a kept column must not take."""
    keep: str | Sequence[str] | None = None
    batch_size: int = 32
    title: str = "Predicting"


def answers(predictor: "Predictor", rows: Any, question: Question, first_step: int = 0) -> Iterator[Result]:
    """Yields a result for each row. For a source, `first_step` leaves out that many batches over all ranks."""
    if question.batch_size < 1:
        raise ConfigError("config-value", f"batch_size is {question.batch_size}.", "give 1 or more.")
    listed = as_listed(rows)
    if listed is not None:
        with Progress(question.title, len(listed)) as progress:
            for stretch in question.chooser.stretches(listed):
                yield from _Pass(predictor, question, stretch.sources[0], stretch).results(progress)
        return
    if is_frame(rows) and not len(rows):
        return
    source = captions.with_uncaptioned_images(read(rows), predictor.fields)
    fields = question.chooser.for_source(source)
    if captioner := captions.captioner(fields):
        source = captions.each_image_once(source, captioner)
    samples = Samples([source], fields, training=False)
    done = first_step * question.batch_size * predictor.ranks.size
    with Progress(question.title, samples.count, done) as progress:
        yield from _Pass(predictor, question, source, samples).results(progress, first_step)


class _Pass:
    def __init__(self, predictor: "Predictor", question: Question, source: Source | Stream, samples: Samples) -> None:
        self._predictor, self._question, self._samples = predictor, question, samples
        self._is_listed = isinstance(samples, ListedSamples)
        self._identities = Identities(source, samples.variants[0], predictor._targets)
        if captioner := captions.captioner(samples.fields):
            self._identities = captions.ImageIdentities(source, captioner)
        self._of_set = {"task": predictor._set_name} if predictor._set_name else {}
        names = captions.named_for_benchmarks(dict.fromkeys(question.keys), samples.fields)
        self._keeper = Keeper(question.keep, {*names, *self._of_set})
        if question.keep:
            self._keeper.require_in(columns_of(source), source.name)
        is_short = not samples.stream and len(samples) <= max(question.batch_size, _ROWS_WITHOUT_WORKERS)
        workers, ranks = 0 if is_short else worker_count("auto"), predictor.ranks
        if getattr(source, "fingerprint", None):  # A file's features are worth keeping. A single request's are not.
            samples = samples.wrapped(predictor._through_frozen)
            fill_features(samples, workers, ranks.rank, ranks.size, predictor._compute.device.type != "cpu")
        batching, device = Batching(question.batch_size * ranks.size), predictor._compute.device
        self._prefetcher = Prefetcher(samples, batching, workers, None, device, ranks.rank, ranks.size)

    def results(self, progress: Progress, first_step: int = 0) -> Iterator[Result]:
        for step in self._prefetcher.steps(Position(0, first_step)):
            results = {number: self._result(self._sample(number), _error(finding)) for number, finding in step.skipped}
            for batch in step.batches:
                for sample, prediction in zip(batch.samples, self._predictions(batch), strict=True):
                    results[sample.id] = self._result(sample, prediction)
            for rank_results in self._predictor.ranks.gather(results, patient=True):
                results |= rank_results
            yield from (results[number] for number in sorted(results))
            progress.advance(step.size)

    def _predictions(self, batch: Batch) -> list[Result]:
        """In a list, a row that the model cannot run, such as a prompt past its positions, fails alone."""
        try:
            with self._predictor._inference():
                return self._question.predict(batch)
        except (RuntimeError, IndexError, SennitError) as error:
            cause = error.__cause__ if isinstance(error, SennitError) else error
            is_of_the_rows = not isinstance(cause, torch.OutOfMemoryError | NotImplementedError)
            if not (self._is_listed and isinstance(cause, RuntimeError | IndexError) and is_of_the_rows):
                raise
            message = f"the model raised {type(cause).__name__}: {first_line(cause)}."
        if len(batch.samples) == 1:
            fix = "check the row's length and shapes."
            return [_error(Finding("model-failed", "error", message, fix, *batch.samples[0].place))]
        alone = (self._prefetcher.batch([sample]) for sample in batch.samples)
        return [self._predictions(single)[0] for single in alone if single is not None]

    def _sample(self, number: int) -> Sample | None:
        return self._identities.streamed(number) if self._samples.stream else self._samples.pick([number])[0]

    def _result(self, sample: Sample | None, prediction: Result) -> Result:
        identity = self._identities.of(sample) if sample else {}
        prediction = captions.named_for_benchmarks(prediction, self._samples.fields)
        if self._keeper.columns:
            record: Record = {}
            with suppress(BadSample):
                record = sample.record if sample else {}
            identity |= self._keeper.kept(record, identity | prediction)
        return identity | prediction | self._of_set


def _error(finding: Finding) -> Result:
    return {"error": str(finding).replace("\n", " ")}
