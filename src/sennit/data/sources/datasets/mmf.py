"""The annotations that MMF keeps in .npy files, which it calls imdb."""

from collections.abc import Iterator
from itertools import islice

from sennit.data.io import storage
from sennit.data.io.pickles import load_npy
from sennit.data.sources.files import FileSource
from sennit.data.sources.table import Row
from sennit.errors import BadSample, Place, SennitError
from sennit.files import display

_MMF_KEYS = {
    "text": ("question_str", "caption_str"),
    "answers": ("answers", "valid_answers", "all_answers"),
    "regions": ("feature_path",),
}
"""For each column, MMF's names for it. The first that a row has is taken."""


class MmfImdbSource(FileSource):
    """Reads MMF's pickled array of dicts. `regions` is its `feature_path`."""

    def parse(self, file: str) -> Iterator[Row]:
        with storage.opened(file) as binary:
            try:
                rows = load_npy(binary)
            except BadSample as bad:
                raise SennitError.of([bad.at(Place(display(file)))]) from bad
        rows = rows.get("data", []) if isinstance(rows, dict) else rows
        if not len(rows) or not isinstance(rows[0], dict):
            fix = "give annotations as the source, and name feature files in a `regions` or `array` field."
            raise SennitError("format-unknown", "holds an array of numbers, not rows.", fix, Place(display(file)))
        has_header = "image_id" not in rows[0]
        for number, row in islice(enumerate(rows, 1), int(has_header), None):
            record = dict(row)
            for column, keys in _MMF_KEYS.items():
                if present := [key for key in keys if key in row]:
                    record[column] = row[present[0]]
            yield Row(record, number)
