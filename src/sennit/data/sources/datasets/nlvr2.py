"""The sentences of NLVR2, each about a pair of images."""

from collections.abc import Iterator

from sennit.data.columns import Record
from sennit.data.sources.datasets.base import Layout, lacking
from sennit.data.sources.formats.json_files import json_lines
from sennit.data.sources.formats.json_walk import Item
from sennit.data.sources.table import Guess, Row
from sennit.errors import BadSample, Finding


class Nlvr2Source(Layout):
    """Gives a row for each sentence about `image0` and `image1`. `image` holds both."""

    image_columns = ("image0", "image1")

    def image_names(self) -> list[str]:
        return ["{column}", "{directory}/{column}"]

    def __getitem__(self, row: int) -> Record:
        record = super().__getitem__(row)
        return {**record, "image": [record["image0"], record["image1"]]}

    def columns(self) -> list[str]:
        return ["image", *super().columns()]

    def parse(self, file: str) -> Iterator[Row | Finding | Guess]:
        for row in json_lines(file, self.settings.encoding):
            if not isinstance(row, Row) or isinstance(row.record, BadSample):
                yield row
            elif bad := lacking(Item("the file", row.record, row.line or 0, "", True), "identifier", "sentence"):
                yield bad
            else:
                pair = str(row.record["identifier"]).rpartition("-")[0]
                images = {f"image{side}": f"{pair}-img{side}.png" for side in (0, 1)}
                yield Row({**images, "text": row.record["sentence"], **row.record}, row.line)
