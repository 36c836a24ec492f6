"""The rows that an export is tried on: some of the run's own, or generated ones where those cannot be read."""

import tempfile
from collections import ChainMap
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np

from sennit.batch import Batch, Input
from sennit.config.plugins import plugin_names
from sennit.data.fields.base import Field, Item
from sennit.data.fields.exporting import MakesExamples
from sennit.data.fields.protocols import Truncates
from sennit.data.loading.samples import Samples
from sennit.data.sources.opening import read
from sennit.doctor.report import Report, listening
from sennit.errors import SennitError, note
from sennit.experiment.config import configure
from sennit.experiment.data import open_sources
from sennit.experiment.saved import model_folder, require_trust
from sennit.experiment.schema import from_tree
from sennit.experiment.stored_config import run_tree
from sennit.files import display, is_run_folder
from sennit.models import Network

_ROWS, _ROWS_TRIED = 8, 64
_WITHOUT_CODE = ("plugins=[]", "trainer.callbacks=[]", "trainer.trackers=[]")


class Rows(NamedTuple):
    batches: list[Batch]
    """Of one sample each."""
    origin: str
    """What to call them in a message, after their number."""
    samples: Samples | None = None

    def joined(self, numbers: Iterable[int]) -> Batch:
        """Returns some of the rows as one padded batch."""
        assert self.samples is not None
        loaded = self.samples.load(self.samples.pick([self.batches[at].ids[0] for at in numbers]))
        return self.samples.finish(self.samples.collate(loaded.samples, loaded.items))


@contextmanager
def example_rows(
    run: Path, model: Network, fields: Mapping[str, Field], trust_code: bool, count: int = _ROWS
) -> Iterator[Rows]:
    """Gives no batches if the data is out of reach and some field makes no examples."""
    fields = {name: fields[name].variant(prefix=field_input.prefix) for name, field_input in model.inputs.items()}
    try:
        with listening(Report(), show=False):  # What is wrong with the data was said when it was trained on.
            rows = _real_rows(model_folder(run).parent, fields, trust_code, count)
    except SennitError as error:
        cause = error.findings[0]
        place = f"{cause.file}: " if cause.file else ""
        message = f"the export is tried on generated rows, since the run's own cannot be read: {place}{cause.message}"
        note("export-rows-generated", message)
    else:
        yield rows
        return
    with tempfile.TemporaryDirectory() as scratch:
        yield _generated_rows(fields, model.inputs, Path(scratch))


def _real_rows(run: Path, fields: Mapping[str, Field], trust_code: bool, count: int) -> Rows:
    if not is_run_folder(run):
        raise SennitError("run-missing", f"the model is in no run folder, so nothing in {display(run)} names its data.")
    tree = run_tree(run, _WITHOUT_CODE)
    require_trust(plugin_names(tree.get("plugins")), trust_code, run)
    config, errors = configure(from_tree(tree), tree), []
    for split in sorted(config.splits, key=("val", "train", "test").index):
        try:
            samples = Samples(open_sources(config, split)[split], fields, training=False)
            return Rows(_spread_over(samples, count), f"of data.{split}", samples)
        except SennitError as error:
            errors += error.findings
    raise SennitError.of(errors)


def _spread_over(samples: Samples, count: int = _ROWS) -> list[Batch]:
    batches = []
    for at in np.random.default_rng(0).choice(len(samples), min(len(samples), _ROWS_TRIED), replace=False):
        loaded = samples.load(samples.pick([at]))
        if loaded.samples and not _is_too_long(samples, loaded.items[0]):
            batches.append(samples.finish(samples.collate(loaded.samples, loaded.items)))
        if len(batches) == count:
            break
    if not batches:
        raise SennitError("source-empty", "none of the rows that were tried can be loaded.")
    return batches


def _is_too_long(samples: Samples, items: Mapping[str, Item]) -> bool:
    """A prompt is never cut, and one that training left out may not fit the model."""
    for name, field in samples.fields.items():
        if isinstance(field, Truncates) and len(next(iter(items[name].values()))) > field.max_length:
            return True
    return False


def _generated_rows(fields: Mapping[str, Field], inputs: Mapping[str, Input], folder: Path) -> Rows:
    examples = {name: field.examples(folder) for name, field in fields.items() if isinstance(field, MakesExamples)}
    if len(examples) < len(fields):
        return Rows([], "")
    rows = [dict(ChainMap(*parts)) for parts in zip(*(made.rows for made in examples.values()), strict=False)]
    for name, field_input in inputs.items():
        for row in rows if field_input.modality == "image" and field_input.count > 1 else ():
            row[name] = [row[name]] * field_input.count
    readers = {name: made.field for name, made in examples.items()}
    try:
        samples = Samples([read(rows)], readers, training=False)
        return Rows(_spread_over(samples), "that were generated", samples)
    except SennitError:
        return Rows([], "")
