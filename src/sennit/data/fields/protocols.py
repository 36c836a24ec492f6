"""What a field can do beyond loading. Each protocol is optional, and is met by having its members.

The loader, the doctor, `show`, the report and the exporter ask through these, so a plugin is treated as a built-in is.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

import numpy as np

from sennit.batch import Input
from sennit.data.fields.base import Field, Item
from sennit.data.sample import Sample
from sennit.data.sources.base import Source
from sennit.errors import Finding, Place

Survey = Any
"""What a field found in a split, as plain JSON values of its own choosing."""

# Learning from the data, before the first batch.


@runtime_checkable
class Links(Protocol):
    def link(self, fields: Mapping[str, Field]) -> None:
        """Agrees on shared settings with the other fields."""


@runtime_checkable
class Surveys(Protocol):
    def needs_survey(self) -> bool:
        """Tells whether `survey` is to be run, as it need not be when the settings state everything."""

    def survey(self, samples: Iterable[Sample]) -> Survey:
        """Goes through one source of a split. The result is cached."""


@runtime_checkable
class Fits(Protocol):
    def fit(self, surveys: list[Survey], example: Sample | None) -> None:
        """Fills in the settings that come from the training split. A saved model gives no surveys and no example."""


@runtime_checkable
class FitsUnderOverrides(Protocol):
    def fit_as(self, overrides: Mapping[str, object], surveys: list[Survey], example: Sample | None) -> None:
        """Calls `fit` under the first source's own settings."""


@runtime_checkable
class ReviewsSurvey(Protocol):
    def review(self, survey: Survey, source: Source, training: bool) -> Iterable[Finding]:
        """Yields what the survey of a source shows to be wrong. An error stops the run."""


@runtime_checkable
class FindsUnlabelled(Protocol):
    def unlabelled_rows(self, survey: Survey) -> list[int]:
        """Returns the rows that the data set itself marks as having no target. They are left out."""


@runtime_checkable
class HasLengths(Protocol):
    def measure(self, samples: Sequence[Sample]) -> list[list[int]] | None:
        """Returns for each record the most tokens that each of its samples can have, or None if it cannot tell."""


@runtime_checkable
class CountsSamples(Protocol):
    def count_samples(self, sample: Sample) -> int:
        """Returns how many samples a record gives, for a field that expands and can tell that without `measure`."""


# What a sample's content is.


@runtime_checkable
class HasIdentity(Protocol):
    def identity(self, sample: Sample) -> str | None:
        """Returns a name that is the same for samples that share this content, such as two captions' image."""


@runtime_checkable
class HasVersion(Protocol):
    def version(self, sample: Sample) -> str | None:
        """Returns a name that changes whenever what `load` gives could. None keeps the sample out of caches."""


@runtime_checkable
class HasContent(Protocol):
    def content(self, sample: Sample) -> str:
        """Returns, for a sample that has a version, one that does not depend on where its files lie."""


@runtime_checkable
class NamesFiles(Protocol):
    def file_names(self, sample: Sample) -> list[str]:
        """Returns the files that a row names, as it spells them. A relative name starts at `sample.folder`."""


@runtime_checkable
class ReadsSegments(Protocol):
    def segment_columns(self) -> list[str]:
        """Lists the columns that say which part of a file a row means. Each prediction repeats them."""


@runtime_checkable
class HasGroups(Protocol):
    def group(self, sample: Sample) -> str:
        """Returns what keeps rows on one side of a split. It holds no folder, so that the data can be moved."""


@runtime_checkable
class SharesFiles(Protocol):
    @property
    def can_share_files(self) -> bool:
        """Tells whether rows of different groups can hold the same file."""

    def files(self, sample: Sample) -> list[str]:
        """Returns a key for each file of a row, with no folder in it. Rows that share one stay on one side."""


# The model.


@runtime_checkable
class DescribesInput(Protocol):
    def input(self, example: Item) -> Input:
        """Returns the keys and sizes that a model is built for."""


@runtime_checkable
class GivesRows(Protocol):
    def batch_rows(self, item: Item) -> list[Item]:
        """Returns the rows of a batch that `collate` makes of one item, where those can be several."""


@runtime_checkable
class Saves(Protocol):
    def save(self, folder: Path) -> dict[str, Any]:
        """Returns settings that make this fitted field again. Files go into `folder`, and are named by a Path."""


@runtime_checkable
class ChangesForPrediction(Protocol):
    def for_prediction(self) -> Field | None:
        """Returns the field that reads rows without their targets, or None if prediction does without it."""


# Showing.


@runtime_checkable
class Describes(Protocol):
    def describe(self, sample: Sample, item: Item) -> object:
        """Returns JSON values for `show` and the report."""


@runtime_checkable
class HasPictures(Protocol):
    def pictures(self, sample: Sample, item: Item) -> list[np.ndarray]:
        """Returns RGB pictures of an item, as [height, width, 3] bytes."""


@runtime_checkable
class MakesPairs(Protocol):
    @property
    def makes_pairs(self) -> bool:
        """Tells whether the samples are sentence pairs under the present settings."""

    def pair_row(self, sample: Sample) -> dict[str, object]:
        """Returns the row that `prepare --pairs` writes for a sample."""


# Checking.


@runtime_checkable
class Truncates(Protocol):
    """Says what a field cuts off. A field may also have `truncation_note`, a sentence on what a cut costs."""

    @property
    def max_length(self) -> int:
        """The most tokens that a sample keeps."""

    def tokens_cut(self, sample: Sample, item: Item) -> int:
        """Returns how many tokens `max_length` took from a sample."""


@runtime_checkable
class HasThumbnail(Protocol):
    def thumbnail(self, sample: Sample, side: int) -> np.ndarray | None:
        """Returns the row's one RGB picture, uncropped, to be compared by its look. `side` pixels are enough."""


@runtime_checkable
class HasVocabulary(Protocol):
    @property
    def tokenizer_name(self) -> str | None:
        """The hub name or folder that the vocabulary is from, if it has one."""

    def vocabulary(self) -> Mapping[str, int]:
        """Returns the id of each token."""


@runtime_checkable
class HasClasses(Protocol):
    @property
    def names(self) -> list[str]:
        """The classes, in the order of the model's outputs."""

    @property
    def is_multi_label(self) -> bool:
        """Tells whether a row can have several classes."""


@dataclass
class Tally:
    """Sums an amount over the rows that the doctor loads. A row is affected if its amount is above 0."""

    total: float = 0
    rows: int = 0
    affected: int = 0
    first: Place = field(default_factory=Place)
    """Where the first affected row is."""

    def add(self, amount: float, sample: Sample) -> None:
        """Adds one row's amount."""
        if amount > 0:
            self.first = self.first if self.affected else sample.place
            self.affected += 1
        self.total += amount
        self.rows += 1

    @property
    def mean(self) -> float:
        """The mean amount of a row."""
        return self.total / max(self.rows, 1)

    @property
    def share(self) -> float:
        """The share of the rows that are affected."""
        return self.affected / max(self.rows, 1)


@runtime_checkable
class ChecksRows(Protocol):
    """Makes findings from the rows that a check loads.

    `tallies` belongs to one field and one split, and gives an empty Tally for any new key.
    """

    def tally(self, sample: Sample, item: Item, tallies: Mapping[str, Tally]) -> None:
        """Adds what it measures of a loaded row."""

    def review_tallies(self, tallies: Mapping[str, Tally], split: str) -> Iterable[Finding]:
        """Yields what the sums show to be wrong."""
