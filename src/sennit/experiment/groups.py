"""Which rows of a scored split belong together, such as the questions on one picture."""

from contextlib import suppress

import numpy as np

from sennit.data.sources.base import Source
from sennit.errors import SennitError
from sennit.experiment.assembly import Experiment
from sennit.experiment.schema import DataSettings
from sennit.experiment.splits import groups_of
from sennit.hashing import number
from sennit.training.evaluation import Evaluation


def mark_groups(experiment: Experiment, split: str, result: Evaluation) -> None:
    """Gives each row its `cluster`, by the rule that keeps rows on one side of a share. A stream's rows get none."""
    for name, scored in result.parts.items():
        samples = experiment.parts[name].samples(split)
        if samples.stream:
            continue
        by_source = [_groups(source, experiment.parts[name].settings.data) for source in samples.sources]
        rows = [*scored.rows, *(answer.row for answer in scored.answers)]
        for row, sample in zip(rows, samples.pick([row.id for row in rows]), strict=True):
            # A hash of the group, so that an interval does not depend on the order of the rows.
            cluster = number(sample.origin, int(by_source[sample.origin][sample.row])) >> 1
            for part in (row, *(row.parts or {}).values()):
                part.cluster = cluster


def _groups(source: Source, data: DataSettings) -> np.ndarray:
    """A test file may lack the columns of `group_by`, which only a share of train needs."""
    for settings in (data, data.model_copy(update={"group_by": None})):
        with suppress(SennitError):
            return groups_of(source, settings)
    return np.arange(len(source))
