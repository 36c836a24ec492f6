"""The rows that an export is tried on: some of the run's own, or generated ones where those cannot be read."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from PIL import Image

from sennit.batch import Batch
from sennit.config.plugins import plugin_names
from sennit.data.fields.base import Field
from sennit.data.fields.chat.field import ChatField
from sennit.data.fields.text.tokens import TokenField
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

if TYPE_CHECKING:
    from sennit.api.prediction import Predictor

_ROWS, _ROWS_TRIED = 8, 64
_WITHOUT_CODE = ("plugins=[]", "trainer.callbacks=[]", "trainer.trackers=[]")
_SENTENCE = "The red cat sat on a mat, far from home."
_PICTURE_SIZES = ((320, 240), (180, 300), (256, 256))


class Rows(NamedTuple):
    batches: list[Batch]
    """Of one sample each."""
    origin: str
    """What to call them in a message, after their number."""


@contextmanager
def example_rows(run: Path, predictor: "Predictor", trust_code: bool) -> Iterator[Rows]:
    """No batches if the model has a field of the user's own, which no row can be generated for."""
    fields = {}
    for name, given in predictor.model.inputs.items():
        fields[name] = predictor.fields[name].variant(prefix=given.prefix)
    try:
        with listening(Report(), show=False):  # What is wrong with the data was said when it was trained on.
            rows = _real_rows(model_folder(run).parent, fields, trust_code)
    except SennitError as error:
        cause = error.findings[0]
        place = f"{cause.file}: " if cause.file else ""
        message = f"the export is tried on generated rows, since the run's own cannot be read: {place}{cause.message}"
        note("export-rows-generated", message)
    else:
        yield rows
        return
    with tempfile.TemporaryDirectory() as scratch:
        yield _generated_rows(fields, Path(scratch))


def _real_rows(run: Path, fields: dict[str, Field], trust_code: bool) -> Rows:
    if not is_run_folder(run):
        raise SennitError("run-missing", f"the model is in no run folder, so nothing in {display(run)} names its data.")
    tree = run_tree(run, _WITHOUT_CODE)
    require_trust(plugin_names(tree.get("plugins")), trust_code, run)
    config, errors = configure(from_tree(tree), tree), []
    for split in sorted(config.splits, key=("val", "train", "test").index):
        try:
            samples = Samples(open_sources(config, split)[split], fields, training=False)
            return Rows(_spread_over(samples), f"of data.{split}")
        except SennitError as error:
            errors += error.findings
    raise SennitError.of(errors)


def _spread_over(samples: Samples) -> list[Batch]:
    batches = []
    for at in np.random.default_rng(0).choice(len(samples), min(len(samples), _ROWS_TRIED), replace=False):
        loaded = samples.load(samples.pick([at]))
        if loaded.samples and not _is_too_long(samples, loaded.items[0]):
            batches.append(samples.finish(samples.collate(loaded.samples, loaded.items)))
        if len(batches) == _ROWS:
            break
    if not batches:
        raise SennitError("source-empty", "none of the rows that were tried can be loaded.")
    return batches


def _is_too_long(samples: Samples, items: dict[str, Any]) -> bool:
    """A prompt is never cut, and one that training left out may not fit the model."""
    chats = [field for field in samples.fields.values() if isinstance(field, ChatField)]
    return any(len(items[field.name]["input_ids"]) > field.max_length for field in chats)


def _generated_rows(fields: dict[str, Field], folder: Path) -> Rows:
    rows = []
    for number in range(len(_PICTURE_SIZES)):
        row = {name: _generated_value(field, number, folder) for name, field in fields.items()}
        sees_images = any(isinstance(field, ChatField) and field.settings.processor for field in fields.values())
        rows.append(row | ({"images": [_picture(number)]} if sees_images and number else {}))
    readers = {}
    for name, field in fields.items():
        other_columns = {"prompt", "response", "images", "start", "end"} & type(field.settings).model_fields.keys()
        readers[name] = field.variant(column=name, **dict.fromkeys(other_columns))
    try:
        return Rows(_spread_over(Samples([read(rows)], readers, training=False)), "that were generated")
    except SennitError:
        return Rows([], "")


def _generated_value(field: Field, number: int, folder: Path) -> Any:
    if isinstance(field, ChatField):
        return [{"role": "user", "content": _SENTENCE[: 12 * (number + 1)].strip()}]
    if isinstance(field, TokenField):
        newest = field.tokenizer.whole.id_to_token(field.tokenizer.vocab_size - 1)  # An added one, if there are any.
        return (_SENTENCE, f"{newest} {_SENTENCE}", " ".join([_SENTENCE] * 100))[number]
    if field.modality == "video":
        path, frames = folder / f"{field.name}{number}.gif", [_picture(number, seed) for seed in range(8)]
        frames[0].save(path, save_all=True, append_images=frames[1:], duration=100)
        return str(path)
    return _picture(number)


def _picture(number: int, seed: int = 0) -> Image.Image:
    """Smooth noise."""
    colours = np.random.default_rng([number, seed]).integers(0, 256, (4, 5, 3), np.uint8)
    return Image.fromarray(colours).resize(_PICTURE_SIZES[number], Image.Resampling.BICUBIC)
